"""Attention layers: the projections around each attention op."""

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import products
from ..ops.processors import recycled
from . import glue


def _head_size(dim: int, heads: int) -> int:
    if heads < 1 or dim % heads:
        raise ValueError(f"{heads} heads or groups do not divide a width of {dim}")
    return dim // heads


def _expect_input(x: Tensor, axes: tuple[str, ...], dim: int) -> None:
    if x.ndim != len(axes) + 1 or x.shape[-1] != dim:
        raise ValueError(f"x must have shape [{', '.join(axes)}, {dim}], not {list(x.shape)}")


def attend_windows(
    qkv: nn.Linear, proj: nn.Linear, x: Tensor, heads: int, window_size: int, residual: Tensor | None
) -> Tensor:
    parts = 3, heads, x.shape[3] // heads
    q, k, v = ops.split_qkv(glue.linear(qkv, x).unflatten(3, parts))
    pad_key = pad_value = None
    if x.shape[1] % window_size or x.shape[2] % window_size:
        # An adapter or a hook may add to what a zero gives.
        plain = torch.compiler.is_compiling() or glue.is_plain(qkv, nn.Linear)
        blank = qkv.bias if plain else qkv(x.new_zeros(1, 1, x.shape[3]))
        _, pad_key, pad_value = q.new_zeros(parts) if blank is None else blank.view(parts)
    out = ops.window_attention(q, k, v, window_size, pad_key=pad_key, pad_value=pad_value)
    return glue.linear(proj, out.flatten(3), residual=residual)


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
    if (
        x.shape[0] == 1
        and x.shape[1] >= 2 * x.shape[2]
        and x.dtype == torch.float32
        and glue.inferring_on_cpu(x)
        and all(glue.is_plain(fc, nn.Linear) and fc.bias is not None for fc in (qkv, proj))
    ):
        return _folded(qkv, proj, x, parts, x.shape[1] ** -0.5 if scale is None else scale, residual, roles)
    thirds = ops.split_qkv(glue.linear(qkv, x).unflatten(2, parts))
    q, k, v = (thirds[i] for i in roles)
    out = ops.channel_attention(q, k, v, softmax_scale=scale)
    return glue.linear(proj, out.flatten(2), residual=residual)


def _folded(
    qkv: nn.Linear,
    proj: nn.Linear,
    x: Tensor,
    parts: tuple[int, int, int],
    scale: float,
    residual: Tensor | None,
    roles: tuple[int, int, int],
) -> Tensor:
    """Channel attention as one linear map, for a single image.

    QᵀK follows from XᵀX, and its softmax folds into the projections: two long products in place of four.
    """

    def times(a: Tensor, transposed: Tensor) -> Tensor:
        return products.linear(a, transposed, None, "none", None)

    tokens, mean = x.shape[1], x[0].mean(0, keepdim=True)
    centred = torch.sub(x, mean, out=recycled(x.new_empty(x.shape)))  # a large mean would drown the variance
    channels = recycled(x.new_empty(x.shape[2], tokens)).copy_(centred[0].T)
    wq, wk, wv = (qkv.weight.view(*parts, -1)[i] for i in roles)
    mean_q, mean_k, mean_v = (glue.linear(qkv, mean).view(*parts, 1)[i] for i in roles)
    logits = times(wq, times(channels, channels)) @ wk.mT + tokens * mean_q * mean_k.mT
    mixing = (logits * scale).softmax(2)
    weight = times(proj.weight, (mixing @ wv).flatten(0, 1).T)
    return products.linear(
        centred, weight, glue.linear(proj, (mixing @ mean_v).view(1, -1))[0], "none", residual
    )


class WindowAttention(nn.Module):
    """DaViT's attention inside square windows of x [batch, height, width, dim].

    DaViT pads the image with zeros and attends to the padding, whose keys and values are the bias of `qkv`.
    """

    def __init__(self, dim: int, num_heads: int, window_size: int, *, qkv_bias: bool = True) -> None:
        super().__init__()
        if window_size < 1:
            raise ValueError(f"window_size must be at least 1, not {window_size}")
        self.dim, self.window_size = dim, window_size
        self.parts = 3, num_heads, _head_size(dim, num_heads)
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        _expect_input(x, ("batch", "height", "width"), self.dim)
        return attend_windows(self.qkv, self.proj, x, self.parts[1], self.window_size, residual)


class ChannelAttention(nn.Module):
    """DaViT's attention between the channels of x [batch, tokens, dim].

    The scale defaults to Florence-2's, `tokens ** -0.5`.
    """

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

    The rows of `qkv` are all the query heads, then the key heads, then the value heads.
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
        heads = glue.linear(self.qkv, x).view(x.shape[0], sum(self.heads), self.head_dim)
        q, k, v = heads.split_with_sizes(self.heads, 1)
        return q, k, v

    def forward(self, x: Tensor, key_ranges: Tensor) -> Tensor:
        _expect_input(x, ("tokens",), self.dim)
        return glue.linear(self.proj, ops.hybrid_attention(*self.split(x), key_ranges).flatten(1))


class CrossAttention(nn.Module):
    """Attention whose queries, keys and values, each [tokens, dim], come from different inputs."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.parts = num_heads, _head_size(dim, num_heads)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(dim, dim) for _ in range(4))

    def queries(self, x: Tensor) -> Tensor:
        return glue.linear(self.q_proj, x).view(x.shape[0], *self.parts)

    def keys_values(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        shape = keys.shape[0], *self.parts
        return glue.linear(self.k_proj, keys).view(shape), glue.linear(self.v_proj, values).view(shape)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, key_ranges: Tensor) -> Tensor:
        out = ops.hybrid_attention(self.queries(queries), *self.keys_values(keys, values), key_ranges)
        return glue.linear(self.out_proj, out.flatten(1))
