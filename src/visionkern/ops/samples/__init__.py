"""Small arguments for each op, in the order of its schema, that reach each variant of its CUDA kernel."""

import torch

from ..checks import FLOATS
from .core import CoreSamples
from .detection import DetectionSamples
from .falcon import FalconSamples
from .masks import MaskSamples
from .nms import NmsSamples
from .source import Source
from .upsampler import UpsamplerSamples


class Samples(CoreSamples, DetectionSamples, FalconSamples, MaskSamples, NmsSamples, UpsamplerSamples):
    """Has a method for each op, under its name."""


def dtypes_of(op: str) -> tuple[torch.dtype, ...]:
    """Those that its first argument can have."""
    return next((kind.dtypes[op] for kind in Source.__subclasses__() if op in kind.dtypes), FLOATS)
