"""A plain BART checkpoint in Florence-2's language half."""

from types import SimpleNamespace

import torch

from visionkern.data.checkpoint import Checkpoint
from visionkern.models import weights
from visionkern.models.config import from_keys
from visionkern.models.florence2.bart import Bart
from visionkern.models.florence2.config import TextConfig
from visionkern.models.florence2.decoder import Florence2Decoder
from visionkern.models.florence2.modules import Florence2
from visionkern.models.florence2.weights import our_name, read_tensors


def load_bart(source):
    checkpoint = Checkpoint(source)
    tensors, tied = read_tensors(
        checkpoint, lambda name: our_name(f"language_model.{name}"), "cpu", torch.float32
    )
    with weights.without_storage():
        bart = Bart(from_keys(TextConfig, checkpoint.config), tied)
    weights.assign(torch.nn.ModuleDict({"language_model": bart}), tensors, checkpoint)
    return bart


def bart_decoder(bart, vocabulary):
    """For the engine, as a Florence-2 with no tower."""
    module = object.__new__(Florence2)
    torch.nn.Module.__init__(module)
    module.language_model, module.config = bart, SimpleNamespace(text=bart.config)
    return Florence2Decoder(module, vocabulary)
