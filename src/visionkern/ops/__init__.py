"""The ops. `visionkern.reference` defines each in plain PyTorch.

A wrong dtype raises TypeError, and a wrong shape or device raises ValueError, before anything is written.
Views whose last axis is contiguous are read in place. Kernels release the GIL, and on a CPU they use
`torch.get_num_threads()` threads.
"""

from importlib import import_module
from pkgutil import iter_modules

from ..reference.box_nms import Detections
from .box_nms import batched_nms, detection_nms, nms
from .cache import append_kv, copy_pages
from .channel import channel_attention
from .coords import dequantize_coords, quantize_coords
from .deformable import deformable_attention
from .detection import max_sigmoid_attention
from .forking import prepare_for_forks
from .fourier import fourier_encode
from .fused_qkv import split_qkv
from .hybrid import hybrid_attention
from .instance_masks import binarize_masks, decode_masks, mask_logits
from .mask_suppression import mask_nms
from .paged import paged_attention
from .window import window_attention

# Importing a module registers its ops, the private ones too. The package of cases waits until it is needed.
for _module in iter_modules(__path__):
    if not _module.ispkg:
        import_module(f".{_module.name}", __name__)

prepare_for_forks()

__all__ = [
    "Detections",
    "append_kv",
    "batched_nms",
    "binarize_masks",
    "channel_attention",
    "copy_pages",
    "decode_masks",
    "deformable_attention",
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
