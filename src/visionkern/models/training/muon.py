"""Muon for some groups of weights, and AdamW for the rest, as one optimiser."""

from typing import Any

import torch
from torch import Tensor

from ..load import has_bfloat16

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315  # five rounds of it bring the singular values near 1


def orthogonalised(matrix: Tensor) -> Tensor:
    """By Newton and Schulz's iteration, in bfloat16 only on a GPU that has it: others would crawl in it."""
    tall = len(matrix) > matrix.shape[1]
    x = (matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-7)
    x = x.bfloat16() if has_bfloat16(x.device) else x
    for _ in range(5):
        gram = x @ x.T
        rest = torch.addmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
        x = torch.addmm(x, rest, x, beta=_QUINTIC[0])
    return (x.T if tall else x).to(matrix.dtype)


class MuonAdamW(torch.optim.AdamW):
    """A group with `muon` takes orthogonal steps, which are scaled to the size of AdamW's."""

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, fused=True, **options)
        self._step_supports_amp_scaling = False  # so the scaler unscales, and skips a step that overflowed

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in (group for group in self.param_groups if group.get("muon")):
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:  # AdamW looks for a step in every state that it loads
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                direction = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                update = orthogonalised(direction.flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * 0.2 * max(update.shape) ** 0.5)
                weight.grad = None  # AdamW then passes it by
        super().step()
