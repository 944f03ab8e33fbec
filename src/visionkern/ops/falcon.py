"""The private fused ops between Falcon's GEMMs."""

import torch
from torch import Tensor

from ..reference import falcon as reference
from .checks import FLOATS, INDICES, expect, expect_caches, expect_head_size, expect_writable
from .registry import define, recomputed

MAX_BINS = 1 << 24

_INT, _FLOAT = (torch.int32,), (torch.float32,)


def _norm_outputs(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    expect("x", x, ("rows", "channels"), FLOATS)
    expect("residual", residual, x.shape, (x.dtype,))
    expect("weight", weight, x.shape[1:], (x.dtype,))
    return x.new_empty(x.shape), x.new_empty(x.shape)


# x + residual, and the RMS norm of that sum.
add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor? residual, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _norm_outputs,
    reference.add_rms_norm,
    recomputed(reference.add_rms_norm),
)


def _gate_outputs(x: Tensor) -> tuple[Tensor]:
    expect("x", x, ("rows", "channels"), FLOATS)
    if x.shape[1] % 2:
        raise ValueError(f"x holds pairs of a gate and a value, so it cannot have {x.shape[1]} channels")
    return (x.new_empty((x.shape[0], x.shape[1] // 2)),)


# relu(gate)² · value, of channels that run gate, value, gate, value...
squared_relu_gate = define(
    "squared_relu_gate(Tensor x) -> Tensor",
    _gate_outputs,
    reference.squared_relu_gate,
    recomputed(reference.squared_relu_gate),
)


def _rotate_outputs(
    qkv: Tensor, turns: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor, eps: float
) -> tuple[Tensor]:
    expect_caches(k_cache, v_cache)
    expect_writable(k_cache=k_cache, v_cache=v_cache)
    expect_head_size("the keys", k_cache)
    (heads, dim), kv_heads = k_cache.shape[2:], v_cache.shape[2]
    if dim % 4 or v_cache.shape[3] != dim or not 1 <= kv_heads <= heads or heads % kv_heads:
        raise ValueError(
            "the caches need one head size, a multiple of 4, and value heads that divide the key heads; "
            f"they are {list(k_cache.shape)} and {list(v_cache.shape)}"
        )
    expect("qkv", qkv, ("tokens", heads + 2 * kv_heads, dim), (k_cache.dtype,))
    tokens = qkv.shape[0]
    expect("turns", turns, (tokens, 1 if turns.shape[1:2] == (1,) else heads, dim), _FLOAT)
    expect("slot_mapping", slot_mapping, (tokens,), INDICES)
    return (qkv.new_empty((tokens, heads, dim)),)


# Gives queries and keys a weightless RMS norm, then RoPE: each neighbouring pair is rotated by the cosine and
# sine that `turns` holds in its place. Returns the queries, and writes the KV cache as `append_kv` does.
rotate_qkv = define(
    "rotate_qkv(Tensor qkv, Tensor turns, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slot_mapping, "
    "float eps) -> Tensor",
    _rotate_outputs,
    reference.rotate_qkv,
)


def _merge_outputs(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor]:
    expect("a", a, ("queries", "heads", "dim"), FLOATS)
    expect("b", b, a.shape, (a.dtype,))
    expect("a_lse", a_lse, a.shape[:2], _FLOAT)
    expect("b_lse", b_lse, a.shape[:2], _FLOAT)
    return (a.new_empty(a.shape),)


# Attention over two sets of keys, from the output and log-sum-exp of each.
merge_attention = define(
    "merge_attention(Tensor a, Tensor a_lse, Tensor b, Tensor b_lse) -> Tensor",
    _merge_outputs,
    reference.merge_attention,
)


def _choose_outputs(
    centres: Tensor,
    sizes: Tensor,
    tokens: Tensor,
    earlier: Tensor,
    positions: Tensor,
    distances: Tensor,
    centre_token: int,
) -> tuple[Tensor]:
    expect("centres", centres, ("rows", 2, "bins"), FLOATS)
    rows = centres.shape[0]
    expect("sizes", sizes, (rows, 2, "bins"), (centres.dtype,))
    for bins in centres.shape[2], sizes.shape[2]:
        if not 2 <= bins <= MAX_BINS:
            raise ValueError(f"an axis has 2 to {MAX_BINS} bins, not {bins}")
    expect("tokens", tokens, (rows, "positions"), _INT)
    expect("earlier", earlier, (*tokens.shape, 2), _FLOAT)
    expect("positions", positions, (rows,), _INT)
    expect("distances", distances, (rows,), _FLOAT)
    return (earlier.new_empty((rows, 4)),)


# Each row's x, y, height and width, as fractions of the image, from the logits of their bins. `earlier` holds
# a centre wherever `tokens` holds `centre_token`, up to the row's position. A centre that is nearer to one
# of those than the row's distance, on both axes, gives way to the next best bins; after ten, the first stays.
choose_boxes = define(
    "choose_boxes(Tensor centres, Tensor sizes, Tensor tokens, Tensor earlier, Tensor positions, "
    "Tensor distances, int centre_token) -> Tensor",
    _choose_outputs,
    reference.choose_boxes,
)
