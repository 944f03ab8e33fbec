"""Runs other packages' models on our kernels."""

import logging
import warnings
from collections import Counter
from typing import TypeVar

from torch import nn

from . import timm_davit, transformers_florence2, ultralytics_yolo
from .adapter import Adapter, adopt

_ADAPTERS = timm_davit.ADAPTERS | transformers_florence2.ADAPTERS | ultralytics_yolo.ADAPTERS
_log = logging.getLogger("visionkern")

Model = TypeVar("Model", bound=nn.Module)


def accelerate(module: Model) -> Model:
    """Swaps our layers into transformers' Florence-2, timm's DaViT or ultralytics' YOLO-World, in place.

    Parameters, hooks and state-dict keys stay as they are. The logger "visionkern" says what was swapped.
    Returns `module`, with a warning if it has no layer that we know.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}")
    swapped = Counter[str]()
    # Once it has predicted, ultralytics' YOLO does so with a copy of its model.
    copied = getattr(getattr(vars(module).get("predictor"), "model", None), "model", None)
    for layer in *module.modules(), *(copied.modules() if isinstance(copied, nn.Module) else ()):
        kind = type(layer)
        # By name, so that no host is imported. A subclass may compute something else, and is left alone.
        if adapter := _ADAPTERS.get(f"{kind.__module__}.{kind.__name__}"):
            adopt(layer, adapter)
            swapped[kind.__name__] += 1
    name = type(module).__name__
    if swapped:
        _log.info("accelerated %s: %s", name, ", ".join(f"{n} {kind}" for kind, n in swapped.items()))
    elif not any(isinstance(layer, Adapter) for layer in module.modules()):
        warnings.warn(
            f"nothing in this {name} was accelerated: visionkern knows transformers' own Florence-2 (not the "
            "remote code), timm's DaViT and ultralytics' YOLO-World",
            stacklevel=2,
        )
    return module
