from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NoReturn, overload

import torch
from torch import Tensor

from ..reference import attention as reference
from ..reference import attention_backward
from ..reference.attention_backward import Gradients
from .checks import FLOATS, INDICES, as_float32, autocast, expect, packed_outputs
from .registry import define


@overload
def hybrid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_ranges: Tensor,
    *,
    softmax_scale: float | None = ...,
    sinks: Tensor | None = ...,
    key_mask: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def hybrid_attention(
    q: Tensor, k: Tensor, v: Tensor, key_ranges: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def hybrid_attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_ranges: Tensor,
    *,
    softmax_scale: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over packed tokens, where each query sees up to two ranges of keys.

    Tiles of keys outside the ranges are skipped, and a query that sees no key gives zeros. A sequence's
    result is the same to the bit in any batch, unless its ranges interleave with another's. It follows
    autocast, accumulates in float32, and has a first derivative only.

    Args:
        q: `[queries, heads, dim]` in float32, bfloat16 or float16. `dim` is 1 to 256.
        k: `[keys, key_heads, dim]` in q's dtype. For grouped-query attention, `key_heads` divides `heads`.
        v: `[keys, value_heads, value_dim]` in q's dtype. `value_heads` divides `heads` too, and `value_dim`
            is 1 to 256.
        key_ranges: int32 or int64 `[queries, 1 or 2, 2]`, half-open and disjoint; see `visionkern.masks`. A
            bad range raises ValueError on a CPU, and makes its row NaN on a GPU.
        softmax_scale: defaults to `dim ** -0.5`.
        sinks: `[heads]`, attention sinks. Each is one more unscaled logit with a zero value.
        key_mask: bool `[queries, m]` for the last m keys of each query's last range. False hides a key.
        return_lse: also return the log-sum-exp of the logits and the sink, as float32 `[queries, heads]`. It
            is -inf where there is neither.

    Returns:
        `[queries, heads, value_dim]` in q's dtype, or a pair of that and the log-sum-exp.
    """
    out, lse = attend(*autocast(q, k, v), key_ranges, softmax_scale, as_float32(sinks), key_mask)
    return (out, lse) if return_lse else out


def _outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_ranges: Tensor,
    scale: float | None,
    sinks: Tensor | None,
    key_mask: Tensor | None,
) -> tuple[Tensor, Tensor]:
    expect("q", q, ("queries", "heads", "dim"), FLOATS)
    expect("k", k, ("keys", "heads", q.shape[2]), (q.dtype,))
    expect("v", v, (k.shape[0], "heads", "dim"), (q.dtype,))
    expect("key_ranges", key_ranges, (q.shape[0], "1 or 2", 2), INDICES)
    if not 1 <= key_ranges.shape[1] <= 2:
        raise ValueError(f"key_ranges must hold 1 or 2 ranges for each query, not {key_ranges.shape[1]}")
    expect("key_mask", key_mask, (q.shape[0], "m"), (torch.bool,))
    return packed_outputs(q, k, v, scale, sinks)


def hybrid_gradients(
    grad_out: Tensor, grad_lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Gradients:
    """Of q, k, v and the sinks."""
    if not q.shape[0]:  # no kernel runs for an empty first result
        return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v), grad_lse.sum(0)
    dq, dk, dv, shares = attend_backward(grad_out, grad_lse, q, k, v, *rest)
    return dq, dk, dv, shares.sum(0)


def _backward_outputs(
    grad_out: Tensor, grad_lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Gradients:
    _outputs(q, k, v, *rest)
    expect("grad_out", grad_out, (*q.shape[:2], v.shape[2]), (q.dtype,))
    expect("grad_lse", grad_lse, q.shape[:2], (torch.float32,))
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), grad_lse.new_empty(q.shape[:2])


def no_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "hybrid and paged attention have no second derivative; visionkern.reference's do"
    )


def _gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
    return dict(zip(("q", "k", "v", "sinks"), hybrid_gradients(*grads, *args.values()), strict=True))


attend = define(
    "hybrid_attention(Tensor q, Tensor k, Tensor v, Tensor key_ranges, float? softmax_scale, "
    "Tensor? sinks, Tensor? key_mask) -> (Tensor, Tensor)",
    _outputs,
    partial(reference.hybrid_attention, return_lse=True),
    _gradient,
)
attend_backward = define(
    "hybrid_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor q, Tensor k, Tensor v, "
    "Tensor key_ranges, float? softmax_scale, Tensor? sinks, Tensor? key_mask) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _backward_outputs,
    attention_backward.hybrid_attention_backward,
    no_second_derivative,
)
