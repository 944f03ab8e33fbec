"""Who is watching a call: a compiler, an exporter, a tracer or a `torch.func` transform."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch.jit import is_tracing  # type: ignore[attr-defined]

# Under dynamo, some releases' `is_exporting()` is true for `torch.compile` too. torch 2.6 has neither it nor
# its flag, and sets the other only to export.
_FLAG = "_is_exporting_flag" if hasattr(torch.compiler, "_is_exporting_flag") else "_is_compiling_flag"


def exporting() -> bool:
    """Whether `torch.export`, an ONNX exporter or `torch.jit.trace` is making a program to run elsewhere."""
    return getattr(torch.compiler, _FLAG) or is_tracing()


def transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, for which kernels have no rules."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def eager() -> bool:
    return not (torch.compiler.is_compiling() or exporting() or transforming())


def mapping() -> bool:
    """Whether this runs under `vmap`, outside a compiler."""
    levels = () if torch.compiler.is_compiling() else _functorch.get_interpreter_stack() or ()
    return any(level.key() == _functorch.TransformType.Vmap for level in levels)


def is_mapped(x: torch.Tensor) -> bool:
    """Whether `vmap` gives each of its calls another x."""
    while _functorch.is_functorch_wrapped_tensor(x):
        if _functorch.is_batchedtensor(x):
            return True
        x = _functorch.get_unwrapped(x)
    return False


def can_read_values() -> bool:
    """Whether Python may branch on what a tensor holds."""
    return not (torch.compiler.is_compiling() or exporting() or mapping())


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """Hides a check from `torch.jit.trace`, which makes each size a tensor and warns when one is compared."""
    if not is_tracing():
        return function(*args)
    state = torch._C._get_tracing_state()
    try:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
        return function(*args)
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
