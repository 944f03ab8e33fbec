"""Window, channel and hybrid attention, and their backward passes."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, wraps
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import masks, ops
from . import Cost, Draw, Peers, Samples, Timed, Work, ints, register
from .axes import need, shape

HEAD_SIZES = 32, 64, 128, 20  # those that are tuned, and one that is not


def with_backward(cases: Sequence[Timed], backward_flops: float) -> Iterator[Timed]:
    """Both passes of each. The second takes `backward_flops` times the FLOPs of the first.

    That is 2.5 where the logits must be computed again, and 2 where they are small enough to keep.
    """

    def both_passes(forward: Callable[..., Work]) -> Callable[..., Work]:
        @wraps(forward)  # for its axes
        def build(dtype: torch.dtype, **axes: Any) -> Work:
            work = forward(dtype, **axes)
            with torch.no_grad():
                grad = torch.randn_like(work.ours())

            def both(call: Callable[[], Tensor], leaves: tuple[Tensor, ...]) -> Tensor:
                with torch.enable_grad():
                    return torch.autograd.grad(call(), leaves, grad)[0]

            ours = partial(both, work.ours, work.leaves[0])
            peers: Peers = {name: partial(both, call, work.leaves[1]) for name, call in work.peers.items()}
            # The backward pass reads four tensors and writes three.
            return Work(ours, peers, int(work.flops * (1 + backward_flops)), work.bytes * 11 // 4)

        return build

    return (replace(x, build=both_passes(x.build), quick=False) for x in cases if not x.must_compile)


def _window(
    dtype: torch.dtype,
    batch: int,
    height: int,
    width: int,
    heads: int,
    dim: int,
    *,
    window: int = 12,
    shift: int = 0,
    bias: bool = False,
) -> Work:
    need(shift < window, "shift must be below window")
    qkv = torch.randn(batch, height, width, 3, heads, dim).to(dtype).requires_grad_()
    table = torch.randn(heads, window**2, window**2).requires_grad_() if bias else None
    below, right = -height % window, -width % window
    across = (width + right) // window

    def partition(x: Tensor) -> Tensor:
        x = F.pad(x, (0, 0, 0, right, 0, below)) if below or right else x
        x = x.roll((-shift, -shift), (1, 2)) if shift else x
        return (
            x.view(-1, window, across, window, x.shape[3]).transpose(1, 2).reshape(-1, window**2, x.shape[3])
        )

    # Tokens see those of their own part: what the roll wraps round is apart, and the padding is part 0.
    parts = 1 + 2 * (torch.arange(height) < shift)[:, None] + (torch.arange(width) < shift)
    parts = partition(parts[None, :, :, None])[:, None]
    sees = parts == parts.mT if shift else parts.mT > 0
    hidden = torch.where(sees, 0.0, -100.0).to(dtype) if shift or below or right else None

    def peer() -> Tensor:
        wq, wk, wv = partition(qkv.flatten(3)).unflatten(2, (3, heads, dim)).permute(2, 0, 3, 1, 4)
        mask = None if table is None else table[None].to(dtype)
        if hidden is not None:
            mask = (hidden if mask is None else mask + hidden).expand(batch, -1, -1, -1, -1).flatten(0, 1)
        out = F.scaled_dot_product_attention(wq, wk, wv, mask).transpose(1, 2)
        out = out.reshape(-1, across, window, window, heads, dim).transpose(1, 2)
        out = out.reshape(batch, height + below, width + right, heads, dim)
        return (out.roll((shift, shift), (1, 2)) if shift else out)[:, :height, :width]

    def ours() -> Tensor:
        return ops.window_attention(*ops.split_qkv(qkv), window, shift=shift, bias=table)

    def pairs(side: int) -> int:
        """Along one side, of those that are not masked."""
        whole, rest = divmod(max(side - shift, 0), window)
        return min(shift, side) ** 2 + whole * window**2 + rest**2

    flops = 4 * batch * pairs(height) * pairs(width) * heads * dim
    leaves = (qkv,) if table is None else (qkv, table)
    name = "roll + partition + SDPA" if shift else "partition + SDPA"
    return Work(ours, {name: peer}, flops, 4 * qkv.nbytes // 3, (leaves, leaves))


def _window_cost(q: Tensor, window_size: int, **_: object) -> Cost:
    return Cost(4 * q.numel() * window_size**2, q.dtype, part="attention")


def _like_window(q: Tensor, window_size: int, shift: int, bias: Tensor | None, **_: object) -> str:
    return shape(*q.shape, window=window_size, shift=shift, bias=bias is not None)


_WINDOWS = (
    Timed(_window, "192x192x4x32"),
    Timed(_window, "48x48x16x32", quick=True),
    Timed(_window, "16x192x192x4x32", quick=True, gpu_only=True),
    Timed(_window, "16x48x48x16x32", gpu_only=True),
    # Swin's
    Timed(_window, "8x56x56x3x32,window=7,shift=3,bias=true"),
    Timed(_window, "96x96x4x32,shift=6,bias=true"),
    Timed(_window, "128x56x56x3x32,window=7,shift=3,bias=true", gpu_only=True),
)


@register(*_WINDOWS, cost=_window_cost, like=_like_window)
def window_attention(draw: Draw) -> Samples:
    for dim, window in (32, 12), *((dim, 5) for dim in HEAD_SIZES):
        yield *draw(3, 1, window + 1, window, 1, dim), window, None, *draw(2, 1, dim), 0, None
    for dim, window, shift in (32, 9, 1), (32, 5, 3), (20, 3, 2):
        qkv, bias = draw(3, 1, window + 1, window, 1, dim), draw.float32(1, window**2, window**2)
        yield *qkv, window, None, *draw(2, 1, dim), shift, bias


@register(*with_backward(_WINDOWS, 2.5))
def window_attention_backward(draw: Draw) -> Samples:
    for q, *rest in islice(window_attention(draw), 1, None):
        yield draw(*q.shape), q, *rest


def _channel(dtype: torch.dtype, batch: int, height: int, width: int, groups: int, dim: int) -> Work:
    qkv = torch.randn(batch, height * width, 3, groups, dim).to(dtype).requires_grad_()

    def peer() -> Tensor:
        q, k, v = qkv.unbind(2)
        weights = (q.permute(0, 2, 3, 1) @ k.transpose(1, 2) / (height * width) ** 0.5).softmax(-1)
        return (v.transpose(1, 2) @ weights.mT).transpose(1, 2).contiguous()

    def ours() -> Tensor:
        return ops.channel_attention(*ops.split_qkv(qkv))

    flops, size = 4 * qkv.numel() // 3 * dim, 4 * qkv.nbytes // 3
    return Work(ours, {"matmul + softmax": peer}, flops, size, ((qkv,), (qkv,)))


_CHANNELS = (
    Timed(_channel, "192x192x4x32", quick=True),
    Timed(_channel, "48x48x16x32"),
    Timed(_channel, "16x192x192x4x32", quick=True, gpu_only=True),
    Timed(_channel, "16x48x48x16x32", gpu_only=True),
)


def _like_channel(q: Tensor, **_: object) -> str:
    """Only the number of tokens is known, and only that matters."""
    batch, tokens, *heads = q.shape
    height = max(side for side in range(1, math.isqrt(tokens) + 1) if tokens % side == 0)
    return shape(batch, height, tokens // height, *heads)


@register(*_CHANNELS, like=_like_channel)
def channel_attention(draw: Draw) -> Samples:
    for dim in HEAD_SIZES:
        yield *draw(3, 1, 530, 1, dim), None


@register(*with_backward(_CHANNELS, 2))
def channel_attention_backward(draw: Draw) -> Samples:
    for q, *rest in channel_attention(draw):
        yield draw(*q.shape), q, *rest


def _visible(tokens: int, keys: int, text: Any) -> Any:
    """The pairs of a query and a key, when the last `text` tokens are causal."""
    return tokens * (keys - text) + text * (text + 1) // 2


def _hybrid(
    dtype: torch.dtype,
    batch: int,
    tokens: int,
    heads: int,
    dim: int,
    *,
    text: int = 0,
    keys: int = 0,
    kv_heads: int = 0,
) -> Work:
    """An image's tokens, which all see each other, and then `text` causal ones."""
    keys, kv_heads = keys or tokens, kv_heads or heads
    need(text <= min(tokens, keys), "text cannot be more than the tokens or the keys")
    need(heads % kv_heads == 0, "kv_heads must divide heads")
    q = torch.randn(batch * tokens, heads, dim).to(dtype)
    k, v = (torch.randn(batch * keys, kv_heads, dim).to(dtype) for _ in range(2))
    ends, starts = (torch.arange(keys - tokens, keys) + 1).clamp(min=keys - text), torch.arange(batch) * keys
    ranges = (starts[:, None, None] + torch.stack([0 * ends, ends], 1)).view(-1, 1, 2).int()
    # The peer's heads come first in memory.
    theirs = tuple(
        x.transpose(0, 1).contiguous().transpose(0, 1).detach().requires_grad_() for x in (q, k, v)
    )
    causal = keys == tokens <= text + 1
    mask = torch.arange(keys) < ends[:, None] if text and not causal else None

    def peer() -> Tensor:
        hq, hk, hv = (x.unflatten(0, (batch, -1)).transpose(1, 2) for x in theirs)
        out = F.scaled_dot_product_attention(hq, hk, hv, mask, is_causal=causal, enable_gqa=heads > kv_heads)
        return out.transpose(1, 2).flatten(0, 1)

    mine = tuple(x.requires_grad_() for x in (q, k, v))
    return Work(
        lambda: ops.hybrid_attention(q, k, v, ranges),
        {"SDPA" if mask is None else "SDPA with a mask": peer},
        4 * batch * _visible(tokens, keys, text) * heads * dim,
        2 * (q.nbytes + k.nbytes),
        (mine, theirs),
    )


def _flex(dtype: torch.dtype, tokens: int, heads: int, dim: int, *, text: int = 0) -> Work:
    from torch.nn.attention import flex_attention as flex  # imports the compiler, which takes seconds

    q, k, v = (torch.randn(tokens, heads, dim).to(dtype) for _ in range(3))
    image = tokens - text
    ranges = masks.hybrid(torch.arange(tokens) < image)
    mask = flex.create_block_mask(
        lambda b, h, query, key: (key <= query) | (key < image), None, None, tokens, tokens, str(q.device)
    )
    hq, hk, hv = (x.transpose(0, 1)[None].contiguous() for x in (q, k, v))
    return Work(
        lambda: ops.hybrid_attention(q, k, v, ranges),
        {"FlexAttention": lambda: flex.flex_attention(hq, hk, hv, block_mask=mask)[0].transpose(0, 1)},
        4 * _visible(tokens, tokens, text) * heads * dim,
        4 * q.nbytes,
    )


def _hybrid_shape(batch: int, tokens: int, heads: int, dim: int, text: int, keys: int, kv_heads: int) -> str:
    others = {"keys": keys * (keys != tokens), "kv_heads": kv_heads * (kv_heads != heads)}
    return shape(batch, tokens, heads, dim, text=text, **others)


def _like_hybrid(q: Tensor, k: Tensor, key_ranges: Tensor, **_: object) -> str | None:
    """Sequences of one length, with as much text as hides the same number of pairs."""
    batch = len(key_ranges[:, 0, 0].unique())
    if len(q) % batch or len(k) % batch:
        return None
    tokens, keys, pairs = len(q) // batch, len(k) // batch, int(key_ranges.diff().sum()) // batch
    text = min(range(min(tokens, keys) + 1), key=lambda text: abs(_visible(tokens, keys, text) - pairs))
    return _hybrid_shape(batch, tokens, q.shape[1], q.shape[2], text, keys, k.shape[1])


def _like_sdpa(
    query: Tensor, key: Tensor, attn_mask: Tensor | None, is_causal: bool, **_: object
) -> str | None:
    if query.ndim != 4 or attn_mask is not None or (is_causal and query.shape[2] != key.shape[2]):
        return None
    batch, heads, tokens, dim = query.shape
    return _hybrid_shape(batch, tokens, heads, dim, (tokens - 1) * is_causal, key.shape[2], key.shape[1])


def _hybrid_cost(q: Tensor, key_ranges: Tensor, **_: object) -> Cost:
    return Cost(4 * int(key_ranges.diff().sum()) * q[0].numel(), q.dtype, part="attention")


_PAGE = "3865x16x128,text=27"
_HYBRIDS = (
    Timed(_hybrid, "2048x16x128,text=27"),
    Timed(_hybrid, "590x12x64", quick=True),
    Timed(_hybrid, _PAGE, quick=True, gpu_only=True),
    Timed(_flex, _PAGE, quick=True, gpu_only=True, must_compile=True),
)
_SDPAS = "scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"


@register(*_HYBRIDS, cost=_hybrid_cost, like=_like_hybrid, like_aten=dict.fromkeys(_SDPAS, _like_sdpa))
def hybrid_attention(draw: Draw) -> Samples:
    ranges = ints(*([[0, 70], [75, 80 + i]] for i in range(40)), [[0, 0], [120, 125]])
    for dim, width in *zip(HEAD_SIZES, HEAD_SIZES, strict=True), (64, 32):
        qkv = draw(41, 2, dim), draw(125, 1, dim), draw(125, 1, width)
        yield *qkv, ranges, None, draw.float32(2), draw.float32(41, 3) > 0


@register(*with_backward(_HYBRIDS, 2.5))
def hybrid_attention_backward(draw: Draw) -> Samples:
    for q, k, v, *rest in islice(hybrid_attention(draw), len(HEAD_SIZES)):
        yield draw(*q.shape[:2], v.shape[2]), draw.float32(*q.shape[:2]), q, k, v, *rest
