"""Falcon's fused ops, timed at the sizes of a prefill of 512 x 512 pixels."""

import torch

from ...reference import falcon as reference
from .. import falcon as ops
from . import Cost, Draw, Samples, Timed, Work, ints, register
from .axes import need, shape


def _norm(dtype: torch.dtype, tokens: int, channels: int) -> Work:
    x, residual = torch.randn(2, tokens, channels).to(dtype)
    return Work(
        lambda: ops.add_rms_norm(x, residual, None, 1e-5)[1],
        {"add + rms_norm": lambda: torch.nn.functional.rms_norm(x + residual, (channels,), eps=1e-5)},
        0,
        4 * x.nbytes,
    )


@register(Timed(_norm, "1029x1024"), like=lambda x, **_: shape(*x.shape))
def add_rms_norm(draw: Draw) -> Samples:
    for channels in 1040, 270:
        yield *draw(2, 2, channels), draw(channels), 1e-5


def _gate(dtype: torch.dtype, tokens: int, channels: int) -> Work:
    x = torch.randn(tokens, 2 * channels).to(dtype)
    return Work(
        lambda: ops.squared_relu_gate(x),
        {"torch ops": lambda: x[:, ::2].relu().square() * x[:, 1::2]},
        0,
        3 * x.nbytes // 2,
    )


@register(Timed(_gate, "1029x3072"), like=lambda x: shape(len(x), x.shape[1] // 2))
def squared_relu_gate(draw: Draw) -> Samples:
    for channels in 48, 30:
        yield (draw(3, channels),)


def _rotate(dtype: torch.dtype, tokens: int, heads: int, dim: int, *, kv_heads: int = 0) -> Work:
    kv_heads = kv_heads or heads
    need(heads % kv_heads == 0, "kv_heads must divide heads")
    qkv, turns = (
        torch.randn(tokens, heads + 2 * kv_heads, dim).to(dtype),
        torch.randn(tokens, heads, dim),
    )
    caches, slots = (
        [qkv.new_zeros(tokens, 1, count, dim) for count in (heads, kv_heads)],
        torch.arange(tokens),
    )

    def peer() -> torch.Tensor:
        q, *written = reference.rotated(qkv, turns, heads, 1e-5)
        for cache, x in zip(caches, written, strict=True):
            cache[:, 0].index_copy_(0, slots, x)
        return q

    moved = qkv.nbytes + turns.nbytes + 2 * caches[0].nbytes + caches[1].nbytes
    return Work(lambda: ops.rotate_qkv(qkv, turns, *caches, slots, 1e-5), {"torch ops": peer}, 0, moved)


# Of the KV cache, only the new tokens are written.
@register(
    Timed(_rotate, "1029x16x128,kv_heads=8"),
    like=lambda qkv, k_cache, v_cache, **_: shape(len(qkv), *k_cache.shape[2:], kv_heads=v_cache.shape[2]),
    cost=lambda qkv, **_: Cost(bytes=2 * qkv.nbytes),
)
def rotate_qkv(draw: Draw) -> Samples:
    for dim in 128, 132:
        caches = draw(2, 3, 4, dim), draw(2, 3, 2, dim)
        yield draw(3, 8, dim), draw.float32(3, 4, dim), *caches, ints(4, -1, 2), 1e-5


@register()
def merge_attention(draw: Draw) -> Samples:
    for dim in 64, 5:
        yield draw(2, 3, dim), draw.float32(2, 3), draw(2, 3, dim), draw.float32(2, 3)


@register()
def choose_boxes(draw: Draw) -> Samples:
    centres, sizes = draw(2, 2, 2, 300)
    earlier = (centres.argmax(2).float() / 300)[:, None].repeat(1, 3, 1)
    yield centres, sizes, ints([5, 7, 5], [5, 5, 7]), earlier, ints(1, 1), ints(1, 1).float() / 64, 7
