"""Runs other packages' models on our kernels."""

import logging
import warnings
from collections import Counter
from typing import TypeVar

from torch import nn

from ..nn import quantized
from ..runtime import opacity
from . import deformable, swin, timm_davit, torch_layers, transformers_florence2, ultralytics_yolo
from .adapter import Adapter, adopt, can_adopt
from .report import report
from .scoping import repaid

_HOSTS = deformable, swin, timm_davit, torch_layers, transformers_florence2, ultralytics_yolo
_ADAPTERS = {name: adapter for host in _HOSTS for name, adapter in host.ADAPTERS.items()}
_log = logging.getLogger("visionkern")

Model = TypeVar("Model", bound=nn.Module)


def accelerate(module: Model, *, quantize: str | None = None) -> Model:
    """Puts our kernels under any model, in place, wherever they are faster.

    Parameters, hooks and state-dict keys stay as they are. `accelerate.report(module, *inputs)` says what is
    swapped in a call, and why the rest is not. Returns `module`, with a warning if it has no layer to swap.

    `quantize="int8"` or `"float16"` also replaces its wide layers by smaller ones, for inference only.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(module).__name__}")
    if quantize not in (None, *quantized.QUANTIZE):
        raise ValueError(f"quantize must be 'int8', 'float16' or None, not {quantize!r}")
    if quantize and type(module) in (nn.Linear, nn.Conv2d):
        raise ValueError("a layer cannot be replaced in place; put it in a torch.nn.Sequential")
    swapped = Counter[str]()
    # Once it has predicted, ultralytics' YOLO does so with a copy of its model.
    copied = getattr(getattr(vars(module).get("predictor"), "model", None), "model", None)
    for layer in *module.modules(), *(copied.modules() if isinstance(copied, nn.Module) else ()):
        repaid.pop(layer, None)  # it may have been edited since
        if can_adopt(layer) and (adapter := _adapter_for(layer, layer is module)):
            adopt(layer, adapter)
            swapped[type(layer).__name__] += 1
    if quantize:
        quantized.quantize(module, quantize, _is_wide)
    name = type(module).__name__
    if swapped:
        _log.info("accelerated %s: %s", name, ", ".join(f"{n} {kind}" for kind, n in swapped.items()))
    elif not any(isinstance(layer, Adapter) for layer in module.modules()):
        warnings.warn(
            f"nothing in this {name} was accelerated: it has no weights, or it is scripted, traced or "
            "visionkern's own",
            stacklevel=2,
        )
    return module


def _is_wide(_: str, layer: nn.Linear | nn.Conv2d) -> bool:
    """A narrow one would gain nothing, and is often a gate or a head for coordinates."""
    return min(layer.weight.shape[:2]) >= 64


def _adapter_for(layer: nn.Module, is_root: bool) -> type[Adapter] | None:
    # By name, so that no host is imported. A subclass may compute something else.
    if own := _ADAPTERS.get(f"{type(layer).__module__}.{type(layer).__name__}"):
        return own
    # A leaf keeps its class, as its caller's scope covers it. An opaque one must step out of that.
    holds_weights = (is_root or layer._modules) and next(layer.parameters(), None) is not None
    return Adapter if holds_weights or (not is_root and opacity.has_opaque_code(layer)) else None


accelerate.report = report  # type: ignore[attr-defined]
