"""Falcon's glue at the sizes of a prefill of 512 x 512 pixels, beside the references that define it."""

from functools import partial

import torch

from ..ops import falcon as ops
from ..reference import falcon as reference
from .case import Case, Work

_TOKENS, _HEADS, _SHARED, _DIM = 1029, 16, 8, 128


def _norm(channels: int, dtype: torch.dtype) -> Work:
    x, residual = torch.randn(2, _TOKENS, channels).to(dtype)
    return Work(
        lambda: ops.add_rms_norm(x, residual, None, 1e-5)[1],
        lambda: torch.nn.functional.rms_norm(x + residual, (channels,), eps=1e-5),
        0,
        4 * x.nbytes,
    )


def _gate(channels: int, dtype: torch.dtype) -> Work:
    x = torch.randn(_TOKENS, 2 * channels).to(dtype)
    return Work(
        lambda: ops.squared_relu_gate(x), lambda: x[:, ::2].relu().square() * x[:, 1::2], 0, 3 * x.nbytes // 2
    )


def _rotate(dtype: torch.dtype) -> Work:
    qkv, turns = (
        torch.randn(_TOKENS, _HEADS + 2 * _SHARED, _DIM).to(dtype),
        torch.randn(_TOKENS, _HEADS, _DIM),
    )
    caches, slots = (
        [qkv.new_zeros(_TOKENS, 1, heads, _DIM) for heads in (_HEADS, _SHARED)],
        torch.arange(_TOKENS),
    )

    def peer() -> torch.Tensor:
        q, *written = reference.rotated(qkv, turns, _HEADS, 1e-5)
        for cache, x in zip(caches, written, strict=True):
            cache[:, 0].index_copy_(0, slots, x)
        return q

    moved = qkv.nbytes + turns.nbytes + 2 * caches[0].nbytes + caches[1].nbytes
    return Work(lambda: ops.rotate_qkv(qkv, turns, *caches, slots, 1e-5), peer, 0, moved)


CASES = (
    Case("add_rms_norm", "1029x1024", "add + rms_norm", partial(_norm, 1024)),
    Case("squared_relu_gate", "1029x3072", "torch ops", partial(_gate, 3072)),
    Case("rotate_qkv", "1029x16x128", "torch ops", _rotate),
)
