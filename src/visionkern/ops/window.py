from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import attention as reference
from ..reference import attention_backward
from .checks import autocast, expect, expect_same_qkv
from .registry import define, recomputed

MAX_WINDOW_SIZE = 4096


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    *,
    softmax_scale: float | None = None,
    pad_key: Tensor | None = None,
    pad_value: Tensor | None = None,
) -> Tensor:
    """Attention inside square windows of an image, which start at its top left corner.

    q, k, v and the result are [batch, height, width, heads, dim]. Windows on the right and bottom edges are
    partial. Given `pad_key` and `pad_value`, both [heads, dim], their missing tokens are attended with those
    values, as DaViT does. The scale defaults to `dim ** -0.5`.
    """
    q, k, v, pad_key, pad_value = autocast(q, k, v, pad_key, pad_value)
    return _op(q, k, v, window_size, softmax_scale, pad_key, pad_value)


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    scale: float | None,
    pad_key: Tensor | None,
    pad_value: Tensor | None,
) -> tuple[Tensor]:
    expect_same_qkv(q, k, v, ("batch", "height", "width", "heads", "dim"), scale)
    if not 1 <= window_size <= MAX_WINDOW_SIZE:
        raise ValueError(f"window_size must be 1 to {MAX_WINDOW_SIZE}, not {window_size}")
    if (pad_key is None) != (pad_value is None):
        raise ValueError("pad_key and pad_value go together: give both or neither")
    expect("pad_key", pad_key, q.shape[3:], (q.dtype,))
    expect("pad_value", pad_value, q.shape[3:], (q.dtype,))
    return (q.new_empty(q.shape),)


def _backward_outputs(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, window_size: int, *rest: Any
) -> tuple[Tensor, ...]:
    _outputs(q, k, v, window_size, *rest)
    expect("grad", grad, q.shape, (q.dtype,))
    batch, height, width, heads, dim = q.shape
    down, across = ((side + window_size - 1) // window_size for side in (height, width))
    windows = 0 if rest[-1] is None or not heads else batch * down * across
    return q.new_empty((batch, height, width, 3 * heads, dim)), q.new_empty((windows, 2, heads, dim))


def _gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    if torch.is_grad_enabled():  # a second derivative is wanted
        return recomputed(reference.window_attention)(grads, args)
    found, shares = _backward(*grads, **args)
    return dict(
        zip(("q", "k", "v", "pad_key", "pad_value"), (*found.tensor_split(3, 3), *shares.sum(0)), strict=True)
    )


_op = define(
    "window_attention(Tensor q, Tensor k, Tensor v, int window_size, float? softmax_scale, "
    "Tensor? pad_key, Tensor? pad_value) -> Tensor",
    _outputs,
    reference.window_attention,
    _gradient,
)
_backward = define(
    "window_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, int window_size, "
    "float? softmax_scale, Tensor? pad_key, Tensor? pad_value) -> (Tensor, Tensor)",
    _backward_outputs,
    attention_backward.window_attention_backward,
)
