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

    Windows on the right and bottom edges are partial. It follows autocast, accumulates in float32, and has
    first and second derivatives.

    Args:
        q: `[batch, height, width, heads, dim]` in float32, bfloat16 or float16. `dim` is 1 to 256.
        k: like q.
        v: like q.
        window_size: a window's side, 1 to 4096.
        softmax_scale: defaults to `dim ** -0.5`.
        pad_key: `[heads, dim]`. A partial window's missing tokens are attended with this key, as DaViT does.
            By default they are masked.
        pad_value: `[heads, dim]`, their value. Give both or neither.

    Returns:
        A tensor with the shape and dtype of q.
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
