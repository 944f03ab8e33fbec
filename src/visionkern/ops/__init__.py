"""The ops. `visionkern.reference` defines each in plain PyTorch."""

from ..reference.nms import Detections
from . import beams, checksum, falcon, fused, int8, upsampler  # noqa: F401 (so that every op is registered)
from .box_nms import batched_nms, detection_nms, nms
from .cache import append_kv, copy_pages
from .channel import channel_attention
from .coords import dequantize_coords, quantize_coords
from .detection import max_sigmoid_attention
from .forking import prepare_for_forks
from .fourier import fourier_encode
from .fused_qkv import split_qkv
from .hybrid import hybrid_attention
from .instance_masks import binarize_masks, decode_masks, mask_logits
from .mask_suppression import mask_nms
from .paged import paged_attention
from .window import window_attention

prepare_for_forks()

__all__ = [
    "Detections",
    "append_kv",
    "batched_nms",
    "binarize_masks",
    "channel_attention",
    "copy_pages",
    "decode_masks",
    "dequantize_coords",
    "detection_nms",
    "fourier_encode",
    "hybrid_attention",
    "mask_logits",
    "mask_nms",
    "max_sigmoid_attention",
    "nms",
    "paged_attention",
    "quantize_coords",
    "split_qkv",
    "window_attention",
]
