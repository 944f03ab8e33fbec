"""Fast kernels and thin PyTorch models for vision-language perception."""

from importlib.metadata import version

from . import cpt, masks, metrics, nn, ops, reference
from .acceleration import accelerate
from .data.checkpoint import CheckpointError
from .data.images import load_image
from .data.result import Generation, Result
from .data.rle import Masks
from .models.load import load
from .models.predictor import Encoded, Predictor

__version__ = version("visionkern")

__all__ = [
    "CheckpointError",
    "Encoded",
    "Generation",
    "Masks",
    "Predictor",
    "Result",
    "accelerate",
    "cpt",
    "load",
    "load_image",
    "masks",
    "metrics",
    "nn",
    "ops",
    "reference",
]
