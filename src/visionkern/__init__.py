"""Fast kernels and thin PyTorch models for vision-language perception."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

from . import masks, nn, ops, reference

__version__ = version("visionkern")

__all__ = [
    "CheckpointError",
    "Encoded",
    "Generation",
    "Masks",
    "Predictor",
    "Result",
    "accelerate",
    "bench",
    "cpt",
    "fit",
    "load",
    "load_image",
    "masks",
    "metrics",
    "nn",
    "ops",
    "reference",
    "register_attention",
]

if TYPE_CHECKING:
    from . import bench, cpt, metrics
    from .apps.fit import fit
    from .data.errors import CheckpointError
    from .data.images import load_image
    from .data.result import Generation, Result
    from .data.rle import Masks
    from .hosts import accelerate
    from .hosts.attention_backend import register_attention
    from .models.load import load
    from .models.predictor import Predictor
    from .models.steps import Encoded
else:
    # Imported on first use, so that whoever wants only the ops does not wait for the models.
    _HOMES = {
        "accelerate": "hosts",
        "register_attention": "hosts.attention_backend",
        "CheckpointError": "data.errors",
        "load_image": "data.images",
        "Generation": "data.result",
        "Result": "data.result",
        "Masks": "data.rle",
        "fit": "apps.fit",
        "load": "models.load",
        "Encoded": "models.steps",
        "Predictor": "models.predictor",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'visionkern' has no attribute {name!r}")
        module = import_module(f".{_HOMES.get(name, name)}", __name__)
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
