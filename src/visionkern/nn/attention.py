"""Attention layers: the projections around each attention op."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import masks, ops
from ..ops.backend import on_gpu
from ..ops.channel import projected_channel_attention
from ..ops.falcon import rotate_qkv
from ..reference.falcon import rotated
from ..runtime import gate
from . import fusion, kinds


class LayerCache(Protocol):
    """One layer's paged KV cache, in a pass over some new tokens."""

    @property
    def pages(self) -> tuple[Tensor, Tensor]: ...

    @property
    def slots(self) -> Tensor:
        """Where the new tokens' keys and values go."""

    def attend_own(self, q: Tensor) -> Tensor:
        """Over the tokens of each query's own sequence."""

    def attend_context(self, q: Tensor) -> Tensor:
        """Over its context, such as an encoder's output."""

    def attend(self, q: Tensor, sinks: Tensor) -> Tensor:
        """Over both at once, where the context is a prefix that sequences share."""


class KVCache(Protocol):
    def layer(self, index: int) -> LayerCache: ...


class DecodeCache(KVCache, Protocol):
    @property
    def positions(self) -> Tensor:
        """Of the new tokens, in their own sequences."""


class Blocks(NamedTuple):
    """In place of key ranges: packed sequences of equal lengths, each of which sees all its own keys."""

    sequences: int
    visible: Tensor | None = None  # bool [sequences, keys]


Mask = Tensor | Blocks


def separate(queries: Sequence[int], keys: Sequence[int], device: torch.device) -> Mask:
    """Each sequence, given by its lengths, sees all its own keys. torch has GPU kernels for equal ones."""
    if on_gpu(device) and all(n == lengths[0] for lengths in (queries, keys) for n in lengths):
        return Blocks(len(queries))
    return masks.full([0, *accumulate(queries)], [0, *accumulate(keys)]).to(device)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
    if not isinstance(mask, Blocks):
        return ops.hybrid_attention(q, k, v, mask)
    q, k, v = (x.unflatten(0, (mask.sequences, -1)).transpose(1, 2) for x in (q, k, v))
    visible = None if mask.visible is None else mask.visible[:, None, None]
    out = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=bool(q.shape[1] != k.shape[1]))
    return out.transpose(1, 2).flatten(0, 1)


_BIASED = gate.Kind(nn.Linear, free=kinds.LINEAR.free, check=lambda layer: layer.bias is not None)


def _head_size(dim: int, heads: int) -> int:
    if heads < 1 or dim % heads:
        raise ValueError(f"{heads} heads or groups do not divide a width of {dim}")
    return dim // heads


def _expect_input(x: Tensor, axes: tuple[str, ...], dim: int) -> None:
    if x.ndim != len(axes) + 1 or x.shape[-1] != dim:
        raise ValueError(f"x must have shape [{', '.join(axes)}, {dim}], not {list(x.shape)}")


def _of_zeros(layer: nn.Linear, x: Tensor) -> Tensor:
    """What the layer gives for a padded token. An adapter or a hook may add to its bias."""
    if not (torch.compiler.is_compiling() or gate.matches(layer, kinds.LINEAR)):
        return layer(x.new_zeros(1, 1, x.shape[3])).flatten()
    return x.new_zeros(layer.out_features) if layer.bias is None else layer.bias


def attend_windows(
    qkv: nn.Linear | tuple[nn.Linear, nn.Linear, nn.Linear],
    proj: nn.Linear,
    x: Tensor,
    heads: int,
    window_size: int,
    residual: Tensor | None,
    *,
    shift: int = 0,
    bias: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """`qkv` is one fused projection, or those of the queries, the keys and the values."""
    pad_key = pad_value = None
    # The padding comes first, for a hook that keeps the last call.
    padded = x.shape[1] % window_size or x.shape[2] % window_size
    if isinstance(qkv, tuple):
        if padded:
            pad_key, pad_value = (_of_zeros(layer, x).view(heads, -1) for layer in qkv[1:])
        q, k, v = (fusion.linear(layer, x).unflatten(3, (heads, -1)) for layer in qkv)
    else:
        if padded:
            _, pad_key, pad_value = _of_zeros(qkv, x).view(3, heads, -1)
        q, k, v = ops.split_qkv(fusion.linear(qkv, x).unflatten(3, (3, heads, -1)))
    out = ops.window_attention(
        q,
        k,
        v,
        window_size,
        softmax_scale=scale,
        pad_key=pad_key,
        pad_value=pad_value,
        shift=shift,
        bias=bias,
    )
    return fusion.linear(proj, out.flatten(3), residual=residual)


def relative_bias(table: Tensor, window_size: int) -> Tensor:
    """Swin's table [(2 * window_size - 1)², heads] as the bias of `window_attention`."""
    steps, side = torch.arange(window_size, device=table.device), 2 * window_size - 1
    places = (steps[:, None] * side + steps).flatten()
    index = places[:, None] - places + side * side // 2
    return table.T.index_select(1, index.flatten()).unflatten(1, index.shape)


def attend_channels(
    qkv: nn.Linear,
    proj: nn.Linear,
    x: Tensor,
    groups: int,
    scale: float | None,
    residual: Tensor | None,
    roles: tuple[int, int, int] = (0, 1, 2),
) -> Tensor:
    """`roles` says which thirds of `qkv` are the queries, the keys and the values."""
    parts = 3, groups, x.shape[2] // groups
    long = gate.allows(x, (qkv, _BIASED), (proj, _BIASED), cpu=True) and x.shape[1] >= 2 * x.shape[2]
    if long and x.shape[0] == 1 and x.dtype == torch.float32:
        weights: Any = [(layer.weight, layer.bias) for layer in (qkv, proj)]
        scale = x.shape[1] ** -0.5 if scale is None else scale
        return projected_channel_attention(x, weights[0], weights[1], groups, scale, roles, residual)
    thirds = ops.split_qkv(fusion.linear(qkv, x).unflatten(2, parts))
    q, k, v = (thirds[i] for i in roles)
    out = ops.channel_attention(q, k, v, softmax_scale=scale)
    return fusion.linear(proj, out.flatten(2), residual=residual)


def attend_rotated(
    qkv: Tensor,
    turns: Tensor,
    heads: int,
    eps: float,
    sinks: Tensor,
    key_ranges: Tensor | None,
    cache: LayerCache | None,
) -> Tensor:
    """Falcon's grouped-query attention, whose queries and keys get a weightless RMS norm and then RoPE.

    qkv is [tokens, heads + 2 * KV heads, dim]. The tokens see each other by `key_ranges`, or else the cache.
    """
    if cache is not None:
        return cache.attend(cache_rotated(qkv, turns, eps, cache), sinks).to(qkv.dtype)
    assert key_ranges is not None
    return ops.hybrid_attention(*rotated(qkv, turns, heads, eps), key_ranges, sinks=sinks)


def cache_rotated(qkv: Tensor, turns: Tensor, eps: float, cache: LayerCache) -> Tensor:
    """Appends the keys and values of `attend_rotated`, and gives its queries in the cache's dtype."""
    return rotate_qkv(qkv.to(cache.pages[0].dtype), turns, *cache.pages, cache.slots, eps)


class WindowAttention(fusion.Fusing):
    """DaViT's and Swin's attention inside square windows of x [batch, height, width, dim].

    Both pad the image with zeros and attend to the padding, whose keys and values are the bias of `qkv`.
    Swin has `relative_position_bias`, and in every second block a `shift` of half a window. It leaves out
    the shift where a map is no larger than a window; this layer shifts as it is told.
    """

    fuses = ("residual",)
    shift = 0  # also of a layer that was pickled without one

    def __init__(
        self,
        dim: int,
        num_heads: int,
        window_size: int,
        *,
        qkv_bias: bool = True,
        shift: int = 0,
        relative_position_bias: bool = False,
    ) -> None:
        super().__init__()
        if window_size < 1:
            raise ValueError(f"window_size must be at least 1, not {window_size}")
        if not 0 <= shift < window_size:
            raise ValueError(f"shift must be 0 to {window_size - 1}, below window_size, not {shift}")
        self.dim, self.window_size, self.shift = dim, window_size, shift
        self.parts = 3, num_heads, _head_size(dim, num_heads)
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)
        if relative_position_bias:
            table = nn.init.trunc_normal_(torch.empty((2 * window_size - 1) ** 2, num_heads), std=0.02)
            self.relative_position_bias_table = nn.Parameter(table)

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        _expect_input(x, ("batch", "height", "width"), self.dim)
        table, size = getattr(self, "relative_position_bias_table", None), self.window_size
        bias = None if table is None else relative_bias(table, size)
        return attend_windows(
            self.qkv, self.proj, x, self.parts[1], size, residual, shift=self.shift, bias=bias
        )


class ChannelAttention(fusion.Fusing):
    """DaViT's attention between the channels of x [batch, tokens, dim].

    The scale defaults to Florence-2's, `tokens ** -0.5`.
    """

    fuses = ("residual",)

    def __init__(
        self, dim: int, num_groups: int, *, qkv_bias: bool = True, softmax_scale: float | None = None
    ) -> None:
        super().__init__()
        self.dim, self.softmax_scale = dim, softmax_scale
        self.parts = 3, num_groups, _head_size(dim, num_groups)
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        _expect_input(x, ("batch", "tokens"), self.dim)
        return attend_channels(self.qkv, self.proj, x, self.parts[1], self.softmax_scale, residual)


class HybridAttention(nn.Module):
    """Self-attention of packed x [tokens, dim] under `key_ranges`; see `visionkern.masks`.

    The rows of `qkv` are all the query heads, then the key heads, then the value heads. Fewer
    `num_kv_heads` give grouped-query attention.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if not 1 <= kv_heads <= num_heads or num_heads % kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads, but they are {kv_heads} and {num_heads}")
        self.dim, self.heads = dim, (num_heads, kv_heads, kv_heads)
        self.head_dim = _head_size(dim, num_heads) if head_dim is None else head_dim
        self.qkv = nn.Linear(dim, sum(self.heads) * self.head_dim, bias=bias)
        self.proj = nn.Linear(num_heads * self.head_dim, dim, bias=bias)

    def split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values of x, each [tokens, heads, head_dim]."""
        heads = fusion.linear(self.qkv, x).view(x.shape[0], sum(self.heads), self.head_dim)
        q, k, v = heads.split_with_sizes(self.heads, 1)
        return q, k, v

    def forward(self, x: Tensor, key_ranges: Mask | None, cache: LayerCache | None = None) -> Tensor:
        _expect_input(x, ("tokens",), self.dim)
        q, k, v = self.split(x)
        if cache is None:
            out = attend(q, k, v, key_ranges)  # type: ignore[arg-type]
        else:
            ops.append_kv(k, v, *cache.pages, cache.slots)
            out = cache.attend_own(q)
        return fusion.linear(self.proj, out.flatten(1))


class CrossAttention(nn.Module):
    """Attention whose queries, keys and values, each [tokens, dim], come from different inputs."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.parts = num_heads, _head_size(dim, num_heads)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(dim, dim) for _ in range(4))

    def queries(self, x: Tensor) -> Tensor:
        return fusion.linear(self.q_proj, x).view(x.shape[0], *self.parts)

    def keys_values(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        shape = keys.shape[0], *self.parts
        return fusion.linear(self.k_proj, keys).view(shape), fusion.linear(self.v_proj, values).view(shape)

    def fill(self, context: Tensor, cache: LayerCache) -> None:
        """Writes the keys and values that later calls with a cache attend to."""
        ops.append_kv(*self.keys_values(context, context), *cache.pages, cache.slots)

    def forward(
        self, queries: Tensor, keys: Any, values: Any, key_ranges: Any, cache: LayerCache | None = None
    ) -> Tensor:
        """With a cache, the keys, the values and their ranges are None."""
        q = self.queries(queries)
        out = cache.attend_context(q) if cache else attend(q, *self.keys_values(keys, values), key_ranges)
        return fusion.linear(self.out_proj, out.flatten(1))
