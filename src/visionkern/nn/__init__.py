"""Layers over the ops. Each keeps the shape it is given, and names its parameters as its hosts do."""

from .attention import ChannelAttention, HybridAttention, WindowAttention
from .davit import DaViT, DaViTBlock
from .fourier import FourierEncoder
from .location import LocationQuantizer
from .mask_head import MaskHead

__all__ = [
    "ChannelAttention",
    "DaViT",
    "DaViTBlock",
    "FourierEncoder",
    "HybridAttention",
    "LocationQuantizer",
    "MaskHead",
    "WindowAttention",
]
