"""Loads a Falcon checkpoint as the variant that its weights make it."""

import torch

from ...data.checkpoint import Checkpoint
from .. import weights
from ..predictor import Predictor
from .config import FalconConfig
from .modules import Falcon
from .ocr import OcrPredictor
from .perception import DetectionPredictor, SegmentationPredictor
from .vocabulary import Vocabulary


def load_falcon(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Predictor:
    vocabulary = Vocabulary.from_checkpoint(checkpoint)
    tensors = weights.read(checkpoint, lambda name: name, device, dtype, wide={"freqs_cis_golden"})
    config = FalconConfig.of(checkpoint.config, tensors)
    with weights.without_storage():
        module = Falcon(config, vocabulary.specials(config.perception_heads))
    weights.assign(module, tensors, checkpoint)
    return predictor_for(module, vocabulary)


def predictor_for(module: Falcon, vocabulary: Vocabulary) -> Predictor:
    if not (config := module.config).perception_heads:
        return OcrPredictor(module, vocabulary)
    return (SegmentationPredictor if config.do_segmentation else DetectionPredictor)(module, vocabulary)
