"""Layers over the ops. Each names its parameters as its hosts do."""

from .attention import ChannelAttention, HybridAttention, WindowAttention
from .contrastive import ContrastiveHead
from .davit import DaViT, DaViTBlock
from .deformable import DeformableAttention
from .fourier import FourierEncoder
from .location import LocationQuantizer
from .mask_head import MaskHead
from .nms import BatchedNMS
from .text_guided import ImagePoolingAttention, TextGuidedCSPLayer

__all__ = [
    "BatchedNMS",
    "ChannelAttention",
    "ContrastiveHead",
    "DaViT",
    "DaViTBlock",
    "DeformableAttention",
    "FourierEncoder",
    "HybridAttention",
    "ImagePoolingAttention",
    "LocationQuantizer",
    "MaskHead",
    "TextGuidedCSPLayer",
    "WindowAttention",
]
