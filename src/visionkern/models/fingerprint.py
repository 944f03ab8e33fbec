"""Tells when what was computed from a module's weights has gone stale."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from ..ops import backend

_PROBES = 8  # values of each weight that are compared


class Fingerprint:
    """A module's weights and layers as they are now. The tree is walked once, so `matches` is quick.

    A write through `.data` leaves no version, but shows in a few values unless it is sparse. An adapter or a
    hook may change its ways without a trace: then the outputs are not `foreseeable`.
    """

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._tables: list[dict[Any, Any]] = [
            every_module._global_forward_hooks,
            every_module._global_forward_pre_hooks,
            *(table for m in self._modules for table in (m._forward_hooks, m._forward_pre_hooks)),
        ]
        held = [x for m in self._modules for x in (*m._parameters.values(), *m._buffers.values())]
        self._tensors = [x for x in held if x is not None and type(x) in (Tensor, nn.Parameter)]
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        self.foreseeable = (
            not any(self._tables)
            and len(self._versioned) == sum(x is not None for x in held)
            and all(
                type(m).__module__.startswith(("visionkern.", "torch.nn.modules."))
                and "forward" not in vars(m)
                for m in self._modules
            )
        )
        self._tables += (table for m in self._modules for table in (m._modules, m._parameters, m._buffers))
        # Contiguous pieces of one dtype are joined by a few launches on a GPU, and others by one each.
        self._probes = [_piece_of(x.detach()) for x in self._tensors if x.is_floating_point() and x.numel()]
        self._members = list(self._current_members())  # holding them keeps their ids unique
        self._marks, self._values = self._current_marks(), self._current_values()

    def matches(self, root: nn.Module) -> bool:
        return (
            root is self._modules[0]
            and self._current_marks() == self._marks
            and self._current_values() == self._values
        )

    def _current_members(self) -> chain[Any]:
        return chain([vars(m).get("forward") for m in self._modules], *map(dict.values, self._tables))

    def _current_marks(self) -> tuple[Any, ...]:
        return (
            backend.current(),
            list(map(id, self._current_members())),
            [(type(m), m.training) for m in self._modules],
            [(x.data_ptr(), x.dtype, x.shape) for x in self._tensors],
            [x._version for x in self._versioned],
        )

    def _current_values(self) -> bytes:
        return torch.cat(self._probes).float().cpu().numpy().tobytes()


def _piece_of(x: Tensor) -> Tensor:
    count = 1 if 0 in x.stride() else x.numel()
    size = min(_PROBES, count)
    return x.as_strided((size,), (1,), x.storage_offset() + (count - size) // 2)
