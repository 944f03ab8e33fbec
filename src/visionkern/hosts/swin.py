"""Swin's attention in transformers and timm, without their roll, partition and mask."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..nn import kinds
from ..nn.attention import attend_windows
from ..runtime import gate
from ..runtime.gate import Kind
from ..runtime.scope import bare, note
from . import davit
from .adapter import Adapter

_TRANSFORMERS, _TIMM = "transformers.models.swin.modeling_swin", "timm.models.swin_transformer"
_WORK, _LACKING = "window attention", "our kernel lacks one of its settings, hooks or inputs"


def _are_linear(*layers: nn.Module) -> bool:
    """Any other might depend on seeing windows."""
    return all(gate.matches(layer, kinds.LINEAR) for layer in layers)


def _is_plain_in_transformers(layer: Any) -> bool:
    dropping = layer.training and layer.attention_dropout
    return (
        not dropping
        and layer.config._attn_implementation in ("sdpa", "visionkern")  # "eager" also gives the weights
        and _are_linear(layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj)
    )


def _is_plain_in_timm(layer: Any) -> bool:
    return (
        all(gate.matches(x, kinds.IDLE_DROPOUT) for x in (layer.attn_drop, layer.proj_drop))
        and gate.matches(layer.softmax, kinds.SOFTMAX)
        and _are_linear(layer.qkv, layer.proj)
    )


_IN_TRANSFORMERS = Kind(f"{_TRANSFORMERS}.SwinAttention", check=_is_plain_in_transformers)
_IN_TIMM = Kind(f"{_TIMM}.WindowAttention", free=("fused_attn",), check=_is_plain_in_timm)


class _Layer(Adapter):
    def forward(self, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.host.forward(self, *inputs, **named)
        allowed = (
            len(inputs) == 2
            and gate.allows(inputs[0], (self.attention, _IN_TRANSFORMERS), differentiable=True)
            and gate.matches(self.dropout, kinds.IDLE_DROPOUT)
            and gate.has_own_forward(self.host)
        )
        if allowed and not named.get("always_partition"):
            self.set_shift_and_window_size(inputs[1])
        if allowed and self.attention.relative_position_bias.window_size == (self.window_size,) * 2:
            note(self.attention, _WORK)
            return self.scoped(_Layer._unpartitioned, *inputs), None
        note(self.attention, _WORK, _LACKING)
        return self.scoped(self.host.forward, *inputs, **named)

    def _unpartitioned(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        layer, normed = self.attention, self.layernorm_before(x).unflatten(1, size)
        attend = partial(
            attend_windows,
            (layer.q_proj, layer.k_proj, layer.v_proj),
            layer.o_proj,
            shift=int(self.shift_size),
            bias=layer.relative_position_bias()[0],
            scale=layer.scaling,
        )

        def branch(residual: Tensor | None) -> Tensor:
            residual = None if residual is None else residual.unflatten(1, size)
            return bare(attend, normed, layer.num_attention_heads, self.window_size, residual).flatten(1, 2)

        x = davit.add(x, branch, self.drop_path)
        return self.mlp(self.layernorm_after(x)) + x


class _TimmBlock(Adapter):
    def _attn(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.host._attn(self, x)
        layer, (window, across), (shift, sideways) = self.attn, self.window_size, self.shift_size
        # timm pads after the roll, and its mask is made for one size of map.
        whole = x.shape[1] % window == x.shape[2] % window == 0
        masked = self.dynamic_mask or x.shape[1:3] == tuple(self.input_resolution)
        if not (
            gate.allows(x, (layer, _IN_TIMM), differentiable=True)
            and (window, shift) == (across, sideways)
            and (not shift or (whole and masked))
            and layer.qkv.out_features == 3 * x.shape[3]
        ):
            note(layer, _WORK, _LACKING)
            return self.host._attn(self, x)
        note(layer, _WORK)
        options = {"shift": shift, "bias": layer._get_rel_pos_bias()[0]}
        attend = partial(attend_windows, **options, scale=None if layer.fused_attn else layer.scale)
        return bare(attend, layer.qkv, layer.proj, x, layer.num_heads, window, None)


ADAPTERS: dict[str, type[Adapter]] = {
    f"{_TRANSFORMERS}.SwinLayer": _Layer,
    f"{_TIMM}.SwinTransformerBlock": _TimmBlock,
}
