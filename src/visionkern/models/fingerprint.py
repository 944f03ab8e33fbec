"""Tells when what was computed from a module's weights has gone stale."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from ..ops import backend

_PROBES = 8  # values of each weight that are compared


def fingerprint(root: nn.Module) -> tuple[Hashable, bool]:
    """What changes with a module's weights and layers, and whether its outputs follow from those alone.

    An adapter or a hook may change its ways without a trace. A write through `.data` leaves no version, but
    shows in a few values unless it is sparse.
    """
    marks: list[Hashable] = [backend.current()]
    probes: list[Tensor] = []
    foreseeable = not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
    for module in root.modules():
        hooks = (*module._forward_hooks, *module._forward_pre_hooks)
        marks.append((id(module), hooks, id(vars(module).get("forward"))))
        ours = type(module).__module__.startswith(("visionkern.", "torch.nn.modules."))
        foreseeable &= ours and not hooks and "forward" not in vars(module)
        for x in *module._parameters.values(), *module._buffers.values():
            if type(x) not in (Tensor, nn.Parameter):
                foreseeable &= x is None
            elif x is not None and x.numel():
                foreseeable &= not x.is_inference()  # which keeps no version
                marks.append((x.data_ptr(), x.dtype, x.shape, 0 if x.is_inference() else x._version))
                count, last = min(_PROBES, x.numel()), 0 if 0 in x.stride() else x.numel() - 1
                probes.append(x.as_strided((count,), (last // max(1, count - 1),)))
    return (*marks, foreseeable, torch.cat(probes).float().cpu().numpy().tobytes()), foreseeable
