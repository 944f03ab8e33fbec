from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference import attention as reference
from ..reference import attention_backward
from .checks import as_float32, autocast, expect, expect_same_qkv
from .registry import define, recomputed

MAX_WINDOW_SIZE, MAX_BIASED_WINDOW_SIZE = 4096, 64


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    *,
    softmax_scale: float | None = None,
    pad_key: Tensor | None = None,
    pad_value: Tensor | None = None,
    shift: int = 0,
    bias: Tensor | None = None,
) -> Tensor:
    """Attention inside square windows of an image, with Swin's shift and relative position bias if given.

    The image counts as padded to whole windows on the right and at the bottom. It follows autocast,
    accumulates in float32, and has first and second derivatives.

    Args:
        q: `[batch, height, width, heads, dim]` in float32, bfloat16 or float16. `dim` is 1 to 256.
        k: like q.
        v: like q.
        window_size: a window's side, 1 to 4096, or to 64 with a bias.
        softmax_scale: defaults to `dim ** -0.5`.
        pad_key: `[heads, dim]`. The padded tokens are attended with this key, as in DaViT and Swin. By
            default they are masked.
        pad_value: `[heads, dim]`, their value. Give both or neither.
        shift: 0 to `window_size - 1`. As if the padded image were rolled up and left by so many tokens, and
            the parts that wrapped round were masked from the others. The mask is -inf, where Swin adds -100.
        bias: `[heads, window_size², window_size²]` in any float dtype, added to the scaled logits in float32.
            Its axes are the query's and the key's places in their window, row by row. -inf hides a key, and
            a query that sees none gives zeros.

    Returns:
        A tensor with the shape and dtype of q.
    """
    q, k, v, pad_key, pad_value = autocast(q, k, v, pad_key, pad_value)
    return _op(q, k, v, window_size, softmax_scale, pad_key, pad_value, shift, as_float32(bias))


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    scale: float | None,
    pad_key: Tensor | None,
    pad_value: Tensor | None,
    shift: int,
    bias: Tensor | None,
) -> tuple[Tensor]:
    expect_same_qkv(q, k, v, ("batch", "height", "width", "heads", "dim"), scale)
    if not 1 <= window_size <= MAX_WINDOW_SIZE:
        raise ValueError(f"window_size must be 1 to {MAX_WINDOW_SIZE}, not {window_size}")
    if not 0 <= shift < window_size:
        raise ValueError(f"shift must be 0 to {window_size - 1}, below window_size, not {shift}")
    if bias is not None and window_size > MAX_BIASED_WINDOW_SIZE:
        raise ValueError(f"with a bias, window_size must be 1 to {MAX_BIASED_WINDOW_SIZE}, not {window_size}")
    expect("bias", bias, (q.shape[3], window_size**2, window_size**2), (torch.float32,))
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
    (batch, height, width, heads, dim), (pad_value, shift, bias) = q.shape, rest[-3:]
    if pad_value is None or not q.numel():
        shares = 0
    elif bias is None:
        down, across = (
            (side + -shift % window_size + window_size - 1) // window_size for side in q.shape[1:3]
        )
        shares = batch * down * across
    else:
        down, across = (reference.padded_side(side, window_size, shift) for side in q.shape[1:3])
        shares = batch * (down * across - height * width)
    return (
        q.new_empty((batch, height, width, 3 * heads, dim)),
        q.new_empty((shares, 2, heads, dim)),
        q.new_empty((0,) if bias is None else bias.shape, dtype=torch.float32),
    )


def _gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    if torch.is_grad_enabled():  # a second derivative is wanted
        return recomputed(reference.window_attention)(grads, args)
    dqkv, shares, dbias = _backward(*grads, **args)
    found = *dqkv.tensor_split(3, 3), *shares.sum(0), dbias if dqkv.numel() else torch.zeros_like(dbias)
    return dict(zip(("q", "k", "v", "pad_key", "pad_value", "bias"), found, strict=True))


_op = define(
    "window_attention(Tensor q, Tensor k, Tensor v, int window_size, float? softmax_scale, "
    "Tensor? pad_key, Tensor? pad_value, int shift, Tensor? bias) -> Tensor",
    _outputs,
    reference.window_attention,
    _gradient,
)
_backward = define(
    "window_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, int window_size, "
    "float? softmax_scale, Tensor? pad_key, Tensor? pad_value, int shift, Tensor? bias) "
    "-> (Tensor, Tensor, Tensor)",
    _backward_outputs,
    attention_backward.window_attention_backward,
)
