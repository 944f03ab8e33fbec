"""The multi-scale deformable attention that each of transformers' models has a copy of."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..runtime import gate
from ..runtime.scope import bare, note
from .adapter import Adapter

_MODELS = (
    "deformable_detr grounding_dino lw_detr mm_grounding_dino omdet_turbo pp_doclayout_v2 pp_doclayout_v3 "
    "pp_doclayout_v4 rf_detr rt_detr"
)


class _Deformable(Adapter):
    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        if not named and len(inputs) == 7 and not torch.compiler.is_compiling():
            value, shapes, _, _, locations, weights, _ = inputs
            plain = all(gate.allows(x, differentiable=True) for x in (value, locations, weights))
            if plain and gate.has_own_forward(self.host):
                note(self, "deformable attention")
                return bare(ops.deformable_attention, value, shapes, locations, weights)
            note(self, "deformable attention", "its inputs are not plain float tensors")
        return self.host.forward(self, *inputs, **named)


ADAPTERS: dict[str, type[Adapter]] = {
    f"transformers.models.{name}.modeling_{name}.MultiScaleDeformableAttention": _Deformable
    for name in _MODELS.split()
}
