"""Which device a process trains on, and in what precision."""

import os

import torch

from ..models import load
from ..models.record import Family


def own_device(kind: str | None) -> torch.device:
    """Under `torchrun` it is selected before CUDA's first use, or each rank would open a context on GPU 0."""
    kind, rank = kind or load.default_device(), int(os.environ.get("LOCAL_RANK", -1))
    if kind == "cuda" and rank >= 0 and torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())  # Accelerate's choice
    return load.read_device(kind)


def default_precision(family: Family, device: torch.device) -> str:
    """A GPU without bfloat16 takes float16, with loss scaling, for the families that predict in it."""
    if load.has_bfloat16(device):
        return "bfloat16"
    return "float16" if device.type == "cuda" and family.gpu_dtype == torch.float16 else "float32"
