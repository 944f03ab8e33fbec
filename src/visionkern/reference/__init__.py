"""Each op in plain PyTorch: its definition. Names and signatures are those of `visionkern.ops`.

These also take float64 and any device. They spend memory freely and check only indices.
"""

from .attention import channel_attention, hybrid_attention, window_attention
from .coords import dequantize_coords, quantize_coords
from .fourier import fourier_encode
from .instance_masks import binarize_masks, decode_masks, mask_logits, mask_nms
from .paged import append_kv, copy_pages, paged_attention

__all__ = [
    "append_kv",
    "binarize_masks",
    "channel_attention",
    "copy_pages",
    "decode_masks",
    "dequantize_coords",
    "fourier_encode",
    "hybrid_attention",
    "mask_logits",
    "mask_nms",
    "paged_attention",
    "quantize_coords",
    "window_attention",
]
