"""Window, channel and hybrid attention, and their backward passes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import masks, ops
from . import Cost, Draw, Samples, Timed, Work, ints, register

HEAD_SIZES = 32, 64, 128, 20  # those that are tuned, and one that is not


def with_backward(cases: Sequence[Timed], backward_flops: float) -> Iterator[Timed]:
    """Both passes of each. The second takes `backward_flops` times the FLOPs of the first.

    That is 2.5 where the logits must be computed again, and 2 where they are small enough to keep.
    """

    def make(forward: Timed, dtype: torch.dtype) -> Work:
        work = forward.make(dtype)
        with torch.no_grad():
            grad = torch.randn_like(work.ours())

        def both(call: Callable[[], Tensor], leaves: tuple[Tensor, ...]) -> Tensor:
            with torch.enable_grad():
                return torch.autograd.grad(call(), leaves, grad)[0]

        ours, peer = (partial(both, *pair) for pair in zip((work.ours, work.peer), work.leaves, strict=True))
        # The backward pass reads four tensors and writes three.
        return Work(ours, peer, int(work.flops * (1 + backward_flops)), work.bytes * 11 // 4)

    return (replace(each, make=partial(make, each), quick=False) for each in cases if not each.must_compile)


def _window(side: int, heads: int, dtype: torch.dtype, batch: int = 1, dim: int = 32, size: int = 12) -> Work:
    qkv = torch.randn(batch, side, side, 3, heads, dim).to(dtype).requires_grad_()
    count = side // size

    def peer() -> Tensor:
        windows = qkv.view(-1, size, count, size, 3, heads, dim).transpose(1, 2)
        wq, wk, wv = windows.reshape(-1, size * size, 3, heads, dim).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(wq, wk, wv).transpose(1, 2)
        return (
            out.reshape(-1, count, size, size, heads, dim)
            .transpose(1, 2)
            .reshape(batch, side, side, heads, dim)
        )

    def ours() -> Tensor:
        return ops.window_attention(*ops.split_qkv(qkv), size)

    return Work(ours, peer, 4 * qkv.numel() // 3 * size * size, 4 * qkv.nbytes // 3, ((qkv,), (qkv,)))


def _swin(side: int, heads: int, size: int, dtype: torch.dtype, batch: int = 1, dim: int = 32) -> Work:
    qkv = torch.randn(batch, side, side, 3, heads, dim).to(dtype).requires_grad_()
    count, shift, area = side // size, size // 2, size * size
    bias = torch.randn(heads, area, area).requires_grad_()
    wrapped = (torch.arange(side) >= side - shift).view(count, size)
    parts = (2 * wrapped[:, None, :, None] + wrapped[None, :, None, :]).reshape(-1, 1, area)
    apart = torch.where(parts[..., None] == parts[..., None, :], 0.0, -100.0)

    def peer() -> Tensor:
        windows = (
            qkv.roll((-shift, -shift), (1, 2)).view(-1, size, count, size, 3, heads, dim).transpose(1, 2)
        )
        wq, wk, wv = windows.reshape(-1, area, 3, heads, dim).permute(2, 0, 3, 1, 4)
        mask = (bias + apart).to(dtype).expand(batch, -1, -1, -1, -1).flatten(0, 1)
        out = F.scaled_dot_product_attention(wq, wk, wv, mask).transpose(1, 2)
        out = out.reshape(-1, count, size, size, heads, dim).transpose(1, 2)
        return out.reshape(batch, side, side, heads, dim).roll((shift, shift), (1, 2))

    def ours() -> Tensor:
        return ops.window_attention(*ops.split_qkv(qkv), size, shift=shift, bias=bias)

    pairs = batch * ((count - 1) * area + shift**2 + (size - shift) ** 2) ** 2  # that are not masked
    return Work(ours, peer, 4 * pairs * heads * dim, 4 * qkv.nbytes // 3, ((qkv, bias), (qkv, bias)))


def _window_cost(q: Tensor, window_size: int, **_: object) -> Cost:
    return Cost(4 * q.numel() * window_size**2, q.dtype, part="attention")


_ROLLED = "roll + partition + SDPA"
_WINDOWS = (
    Timed("192x192x4x32", "partition + SDPA", partial(_window, 192, 4)),
    Timed("48x48x16x32", "partition + SDPA", partial(_window, 48, 16), quick=True),
    Timed(
        "16x192x192x4x32", "partition + SDPA", partial(_window, 192, 4, batch=16), quick=True, gpu_only=True
    ),
    Timed("16x48x48x16x32", "partition + SDPA", partial(_window, 48, 16, batch=16), gpu_only=True),
    Timed("Swin 7x7, 8x56x56x3x32", _ROLLED, partial(_swin, 56, 3, 7, batch=8)),
    Timed("Swin 12x12, 96x96x4x32", _ROLLED, partial(_swin, 96, 4, 12)),
    Timed("Swin 7x7, 128x56x56x3x32", _ROLLED, partial(_swin, 56, 3, 7, batch=128), gpu_only=True),
)


@register(*_WINDOWS, cost=_window_cost)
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


def _channel(side: int, groups: int, dtype: torch.dtype, batch: int = 1, dim: int = 32) -> Work:
    qkv = torch.randn(batch, side * side, 3, groups, dim).to(dtype).requires_grad_()

    def peer() -> Tensor:
        q, k, v = qkv.unbind(2)
        weights = (q.permute(0, 2, 3, 1) @ k.transpose(1, 2) / side).softmax(-1)
        return (v.transpose(1, 2) @ weights.mT).transpose(1, 2).contiguous()

    flops, size = 4 * qkv.numel() // 3 * dim, 4 * qkv.nbytes // 3
    return Work(lambda: ops.channel_attention(*ops.split_qkv(qkv)), peer, flops, size, ((qkv,), (qkv,)))


_CHANNELS = (
    Timed("192x192x4x32", "matmul + softmax", partial(_channel, 192, 4), quick=True),
    Timed("48x48x16x32", "matmul + softmax", partial(_channel, 48, 16)),
    Timed(
        "16x192x192x4x32", "matmul + softmax", partial(_channel, 192, 4, batch=16), quick=True, gpu_only=True
    ),
    Timed("16x48x48x16x32", "matmul + softmax", partial(_channel, 48, 16, batch=16), gpu_only=True),
)


@register(*_CHANNELS)
def channel_attention(draw: Draw) -> Samples:
    for dim in HEAD_SIZES:
        yield *draw(3, 1, 530, 1, dim), None


@register(*with_backward(_CHANNELS, 2))
def channel_attention_backward(draw: Draw) -> Samples:
    for q, *rest in channel_attention(draw):
        yield draw(*q.shape), q, *rest


def _hybrid(tokens: int, image: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    q, k, v = (torch.randn(tokens, heads, dim).to(dtype) for _ in range(3))
    ranges = masks.hybrid(torch.arange(tokens) < image)
    visible = torch.arange(tokens) < ranges[:, :, 1]
    # The peer's heads come first in memory.
    theirs = tuple(x.transpose(0, 1).contiguous().transpose(0, 1).requires_grad_() for x in (q, k, v))
    mask = None if image == tokens else visible

    def peer() -> Tensor:
        hq, hk, hv = (x.transpose(0, 1)[None] for x in theirs)
        return F.scaled_dot_product_attention(hq, hk, hv, mask)[0].transpose(0, 1)

    return Work(
        lambda: ops.hybrid_attention(q, k, v, ranges),
        peer,
        4 * int(visible.sum()) * heads * dim,
        4 * q.nbytes,
        (tuple(x.requires_grad_() for x in (q, k, v)), theirs),
    )


def _flex(tokens: int, image: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    from torch.nn.attention import flex_attention as flex  # imports the compiler, which takes seconds

    q, k, v = (torch.randn(tokens, heads, dim).to(dtype) for _ in range(3))
    ranges = masks.hybrid(torch.arange(tokens) < image)
    mask = flex.create_block_mask(
        lambda b, h, query, key: (key <= query) | (key < image), None, None, tokens, tokens, str(q.device)
    )
    hq, hk, hv = (x.transpose(0, 1)[None].contiguous() for x in (q, k, v))
    return Work(
        lambda: ops.hybrid_attention(q, k, v, ranges),
        lambda: flex.flex_attention(hq, hk, hv, block_mask=mask)[0].transpose(0, 1),
        4 * int(ranges[:, 0, 1].sum()) * heads * dim,
        4 * q.nbytes,
    )


def _hybrid_cost(q: Tensor, key_ranges: Tensor, **_: object) -> Cost:
    return Cost(4 * int(key_ranges.diff().sum()) * q[0].numel(), q.dtype, part="attention")


_PAGE, _PREFILL = "3865(3838)x16x128", (3865, 3838, 16, 128)
_HYBRIDS = (
    Timed("2048(2021)x16x128", "SDPA with a mask", partial(_hybrid, 2048, 2021, 16, 128)),
    Timed("590x12x64", "SDPA", partial(_hybrid, 590, 590, 12, 64), quick=True),
    Timed(_PAGE, "SDPA with a mask", partial(_hybrid, *_PREFILL), quick=True, gpu_only=True),
    Timed(_PAGE, "FlexAttention", partial(_flex, *_PREFILL), quick=True, gpu_only=True, must_compile=True),
)


@register(*_HYBRIDS, cost=_hybrid_cost)
def hybrid_attention(draw: Draw) -> Samples:
    ranges = ints(*([[0, 70], [75, 80 + i]] for i in range(40)), [[0, 0], [120, 125]])
    for dim, width in *zip(HEAD_SIZES, HEAD_SIZES, strict=True), (64, 32):
        qkv = draw(41, 2, dim), draw(125, 1, dim), draw(125, 1, width)
        yield *qkv, ranges, None, draw.float32(2), draw.float32(41, 3) > 0


@register(*with_backward(_HYBRIDS, 2.5))
def hybrid_attention_backward(draw: Draw) -> Samples:
    for q, k, v, *rest in islice(hybrid_attention(draw), len(HEAD_SIZES)):
        yield draw(*q.shape[:2], v.shape[2]), draw.float32(*q.shape[:2]), q, k, v, *rest
