"""The shapes that a model calls, with the timed case that stands for each."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..ops.cases import Timed, all_cases
from ..runtime.recorder import leaves
from .machine import DTYPES
from .timer import elapsed

_Key = tuple[str, str | None, str | None]  # the op, shape and dtype
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Called:
    """All the calls of one op at one shape.

    Attributes:
        op: as `time_op` takes it. One with no timed case has its name in torch, such as `aten::add`.
        shape: as `time_op` takes it, or None if no timed case does this work.
        dtype: likewise.
        calls: how many there were.
        share: their fraction of the time that the run spent in ops.
    """

    op: str
    shape: str | None
    dtype: str | None
    calls: int
    share: float


def shapes_called(call: Callable[[], object], *, runs: int = 1) -> list[Called]:
    """Runs a callable, and gives the ops that it called on this thread, by falling share of the time.

    torch's linear layers, convolutions and unmasked attention count as `gemm`, `convolve` and
    `hybrid_attention`, so it serves any PyTorch model. Run the model once before, to warm it up.
    More `runs` steady the shares. The counts are those of one run.
    """
    if runs < 1:
        raise ValueError(f"runs must be at least 1, not {runs}")
    with _Watcher() as watcher:
        for _ in range(runs):
            call()
    calls, seconds = Counter[_Key](), defaultdict[_Key, float](float)
    for (key, _), taken in watcher.taken.items():
        calls[key] += len(taken)
        seconds[key] += len(taken) * median(taken)  # a call that was interrupted does not swell its share
    total = sum(seconds.values())
    found = [Called(key[0], key[1], key[2], -(-calls[key] // runs), seconds[key] / total) for key in calls]
    return sorted(found, key=lambda each: -each.share)


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.taken: dict[tuple[_Key, object], list[float]] = defaultdict(list)  # and by the inputs' sizes
        self._likes = {
            name: (like, x.timed[0]) for x in all_cases().values() for name, like in x.like.items()
        }

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # to skip it, torch would first spend a second on importing it

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, results = kwargs or {}, []
        if getattr(op, "is_view", True):  # which takes no time; one that has no schema holds other ops
            return op(*args, **kwargs)
        spent = elapsed(lambda: results.append(op(*args, **kwargs)))
        case, dtype = self._case_of(op, args, kwargs), _dtype_of(args)
        key = (case.op, case.shape, dtype) if case and dtype else (op._schema.name, None, None)
        self.taken[key, tuple(x.numel() for x in leaves(args) if isinstance(x, Tensor))].append(spent)
        return results[0]

    def _case_of(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Timed | None:
        if op._schema.name not in self._likes or op._overloadname != "default":
            return None
        like, first = self._likes[op._schema.name]
        defaults = {each.name: each.default_value for each in op._schema.arguments}
        try:
            found = like(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)
            return first.at(found) if isinstance(found, str) else found
        except (ValueError, ZeroDivisionError):  # of an empty tensor
            return None


def _dtype_of(args: Any) -> str | None:
    """The narrowest, since a half kernel keeps its biases and scores in float32."""
    floats = [x.dtype for x in args if isinstance(x, Tensor) and x.is_floating_point()]
    return _NAMES.get(min(floats, key=lambda dtype: dtype.itemsize)) if floats else "float32"
