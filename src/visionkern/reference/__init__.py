"""Each op in plain PyTorch: its definition. Names and signatures are those of `visionkern.ops`.

These also take float64 and any device. They spend memory freely and check only indices.
"""

from .attention import channel_attention, hybrid_attention, split_qkv, window_attention
from .coords import dequantize_coords, quantize_coords
from .detection import max_sigmoid_attention
from .fourier import fourier_encode
from .instance_masks import binarize_masks, decode_masks, mask_logits, mask_nms
from .nms import Detections, batched_nms, detection_nms, nms
from .paged import append_kv, copy_pages, paged_attention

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
