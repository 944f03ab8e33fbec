"""transformers' DETR checkpoints, with timm's ResNet or its own, to our names and back."""

import torch
from torch import Tensor

from ...data.checkpoint import Checkpoint
from .. import weights
from .config import DetrConfig
from .modules import Detr

_TO_OURS = (
    (r"^model\.", ""),
    (r"^backbone\.(conv_encoder\.)?model\.", "backbone."),
    (r"\.embedder\.embedder\.", ".layer.0."),
    (r"\.shortcut\.convolution\.", ".downsample.0."),
    (r"\.shortcut\.normalization\.", ".downsample.1."),
    *((rf"\.encoder\.stages\.{i}\.layers\.", f".layer{i + 1}.") for i in range(4)),
    *((rf"\.layer\.{i}\.convolution\.", f".conv{i + 1}.") for i in range(3)),
    *((rf"\.layer\.{i}\.normalization\.", f".bn{i + 1}.") for i in range(3)),
    (r"^(encoder|decoder)\.layers\.", r"\1."),
    (r"^decoder\.layernorm\.", "decoder_norm."),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.", "."),
    *((rf"^bbox_predictor\.layers\.{i}\.", f"bbox_predictor.{2 * i}.") for i in range(3)),
)
_TO_STORED = (
    (r"^backbone\.conv1\.", "backbone.embedder.embedder.convolution."),
    (r"^backbone\.bn1\.", "backbone.embedder.embedder.normalization."),
    (r"\.downsample\.0\.", ".shortcut.convolution."),
    (r"\.downsample\.1\.", ".shortcut.normalization."),
    *((rf"\.layer{i + 1}\.", f".encoder.stages.{i}.layers.") for i in range(4)),
    *((rf"\.conv{i + 1}\.", f".layer.{i}.convolution.") for i in range(3)),
    *((rf"\.bn{i + 1}\.", f".layer.{i}.normalization.") for i in range(3)),
    (r"^backbone\.", "backbone.conv_encoder.model."),
    (r"^(encoder|decoder)\.", r"\1.layers."),
    (r"^decoder_norm\.", "decoder.layernorm."),
    *((rf"^bbox_predictor\.{2 * i}\.", f"bbox_predictor.layers.{i}.") for i in range(3)),
    (r"^(?!bbox_predictor|class_labels)", "model."),
)


def our_name(name: str) -> str | None:
    return None if name.endswith(".num_batches_tracked") else weights.rename(name, _TO_OURS)


def peer_name(layer: str) -> str:
    """Of a layer outside the backbone, in transformers' model. Its files keep older names."""
    rules = *_TO_STORED, (r"\.out_proj\.", ".o_proj."), (r"\.(fc\d)\.", r".mlp.\1.")
    return weights.rename(f"{layer}.", rules)[:-1]


def load_module(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Detr:
    with weights.without_storage():
        module = Detr(DetrConfig.from_json(checkpoint.config))
    weights.assign(module, weights.read(checkpoint, our_name, device, dtype), checkpoint)
    return module


def stored_tensors(module: Detr) -> dict[str, Tensor]:
    """The weights as transformers stores them with its own ResNet."""
    ours = weights.savable(module, lambda: Detr(module.config))
    return {weights.rename(name, _TO_STORED): tensor for name, tensor in ours.items()}
