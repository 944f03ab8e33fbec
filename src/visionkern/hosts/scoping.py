"""Whether the outermost layer of a call opens a scope, which costs some Python for each op under it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..nn.rules import RULES
from ..ops import backend
from ..ops.checks import FLOATS, autocasting
from ..reference.capture import eager
from ..runtime.graph import is_watched
from ..runtime.scope import Scope, drop_stale, idle, note

# The multiply-adds that rules must take over to repay a scope, for each thread and each op that it sees.
_LEAST_WORK = 1_500_000
_ALL, _SMALL = "all its own work", "its layers are too small to gain"

repaid: Any = WeakIdKeyDictionary()  # for each layer, by the kind of call


def in_new_scope(layer: nn.Module, work: Callable[[], Any], inputs: Sequence[Any]) -> Any:
    """Unless the last such call did not repay one. That is counted and not timed, so all runs agree."""
    drop_stale()
    weight: Any = next(layer.parameters(), None)
    if not (reason := _unsuited(weight)):
        sizes = tuple(x.numel().bit_length() for x in inputs if isinstance(x, Tensor))
        threads, verdicts = torch.get_num_threads(), repaid.setdefault(layer, {})
        if verdicts.get(kind := (sizes, weight.dtype, torch.is_grad_enabled(), threads), True):
            result = (scope := Scope(RULES)).run(work)
            verdicts[kind] = scope.work >= _LEAST_WORK * threads * scope.calls
            if not verdicts[kind]:
                note(layer, f"{_ALL}, from the next call on", _SMALL)
            return result
    note(layer, _ALL, reason or _SMALL)
    return idle(work)


def _unsuited(weight: Tensor | None) -> str:
    if weight is None or weight.dtype not in FLOATS:
        return "its weights are not float32, bfloat16 or float16"
    if backend.on_gpu(weight.device):
        return "on a GPU, the vendors' kernels are the fastest"
    if not backend.current().startswith(("avx", "amx")):
        return "our GEMM needs AVX2"
    if autocasting(weight):
        return "autocast is on"
    watched = not eager() or is_watched() or torch._C._len_torch_function_stack()
    return "a tracer, a transform or another mode expects to see every call" if watched else ""
