"""What `accelerate` does in one call of a model, and why it leaves the rest."""

from collections import defaultdict
from collections.abc import Iterator
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..runtime.scope import listener
from .adapter import Adapter


@dataclass(frozen=True)
class Row:
    work: str
    reason: str  # why torch does it; empty if our kernels do
    calls: int
    layers: tuple[str, ...]  # as `named_modules` has them; none for work without weights


@dataclass(frozen=True)
class Report:
    """Prints as a table. `swapped` and `left` are its rows."""

    swapped: tuple[Row, ...]
    left: tuple[Row, ...]

    def __repr__(self) -> str:
        return "\n".join((*_lines("On our kernels", self.swapped), *_lines("Left to torch", self.left)))


def _lines(title: str, rows: tuple[Row, ...]) -> Iterator[str]:
    yield f"{title}:" if rows else f"{title}: nothing"
    for row in rows:
        where = f" ({row.layers[0] or 'the model'}{', ...' * (len(row.layers) > 1)})" if row.layers else ""
        yield f"{row.calls:5} x {row.work}{where}{': ' * bool(row.reason)}{row.reason}"


def report(model: nn.Module, /, *inputs: Any, **named: Any) -> Report:
    """Calls `model(*inputs, **named)` once, and says which of its work our kernels did, and why not the rest.

    The choice follows the shapes, the dtype and the modes, so call it as you call the model: for inference,
    under `torch.no_grad()`.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(x, Adapter) for x in model.modules()):
        raise ValueError("report takes a model that has been through visionkern.accelerate")
    if not (inputs or named):
        raise TypeError("what is swapped depends on the input, so give one: report(model, images)")
    names: dict[int, str] = {}
    for name, layer in model.named_modules():
        names |= dict.fromkeys(map(id, (layer, *layer.parameters(False), *layer.buffers(False))), name)
    heard = defaultdict[tuple[str, str], list[str | None]](list)
    context = copy_context()
    context.run(listener.set, lambda owner, *what: heard[what].append(names.get(id(owner))))
    context.run(model, *inputs, **named)
    rows = [
        Row(*what, len(owners), tuple(dict.fromkeys(x for x in owners if x is not None)))
        for what, owners in sorted(heard.items(), key=lambda item: -len(item[1]))
    ]
    return Report(tuple(x for x in rows if not x.reason), tuple(x for x in rows if x.reason))
