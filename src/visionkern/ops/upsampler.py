"""Private ops of Falcon Perception's upsampler. A map is [height, width, channels]."""

import torch
from torch import Tensor

from ..reference import upsampler as reference
from ..reference.upsampler import CHANNELS, GROUPS, TAPS
from .checks import FLOATS, expect, expect_head_size, expect_writable
from .registry import define, recomputed

MAX_CELLS = 256  # on a side. A GPU keeps a row of a tile's cells in one 64-bit mask
MAX_SIDE = 2**16

_FLOAT32 = (torch.float32,)


def _expect_map(name: str, x: Tensor, *channels: int | str) -> None:
    expect(name, x, ("height", "width", *channels), FLOATS)
    if 0 in x.shape:
        raise ValueError(f"{name} must not be empty, but its shape is {list(x.shape)}")


def _expect_norm(x: Tensor, moments: Tensor | None, gain: Tensor | None, bias: Tensor | None) -> None:
    if not (moments is None) == (gain is None) == (bias is None):
        raise ValueError("moments, gain and bias must be given together")
    expect("moments", moments, (2, GROUPS), _FLOAT32)
    expect("gain", gain, (CHANNELS,), (x.dtype,))
    expect("bias", bias, (CHANNELS,), (x.dtype,))


def _pixel_linear_outputs(
    into: Tensor,
    x: Tensor,
    weight: Tensor,
    moments: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
    stem: Tensor | None,
    turns: Tensor | None,
) -> tuple[Tensor]:
    _expect_map("into", into, CHANNELS)
    expect_writable(into=into)
    for name, given in ("x", x), ("residual", residual):
        if stem is not None and given is not None and given.shape[-1:] == (3,):
            expect(name, given, (*into.shape[:2], 3), _FLOAT32)
        else:
            expect(name, given, into.shape, (into.dtype,))
    expect("weight", weight, (CHANNELS, CHANNELS), (into.dtype,))
    _expect_norm(into, moments, gain, bias)
    expect("stem", stem, (3, CHANNELS), _FLOAT32)
    expect("turns", turns, ("side", 2, 2, CHANNELS), _FLOAT32)
    if turns is not None and any(turns.shape[0] < length for length in into.shape[:2]):
        raise ValueError(f"turns has {turns.shape[0]} places, too few for a map of {list(into.shape)}")
    return (into.new_empty((2, GROUPS), dtype=torch.float32),)


# into = rotate(silu(group_norm(x)) @ weight.T + residual), and its moments for the next norm. The norm with
# its SiLU, the residual and the rotation are each optional. `x` and `residual` may be `into` itself, or
# float32 colours that stand for their matmul with `stem`.
pixel_linear = define(
    "pixel_linear(Tensor(a!) into, Tensor x, Tensor weight, Tensor? moments, Tensor? gain, Tensor? bias, "
    "float eps, Tensor? residual, Tensor? stem, Tensor? turns) -> Tensor",
    _pixel_linear_outputs,
    reference.pixel_linear,
)


def _pixel_pool_outputs(
    x: Tensor, moments: Tensor, gain: Tensor, bias: Tensor, eps: float, residual: Tensor, factor: int
) -> tuple[Tensor, Tensor]:
    _expect_map("x", x, CHANNELS)
    expect("residual", residual, x.shape, (x.dtype,))
    if any(given is None for given in (moments, residual)):
        raise TypeError("moments and residual must be tensors, not None")
    _expect_norm(x, moments, gain, bias)
    if factor < 1 or x.shape[0] % factor or x.shape[1] % factor:
        raise ValueError(f"factor must divide the sides of {list(x.shape)}, but it is {factor}")
    shape = x.shape[0] // factor, x.shape[1] // factor, CHANNELS
    return x.new_empty(shape), x.new_empty(shape)


# The means over squares of pixels, of silu(group_norm(x)) and of the residual.
pixel_pool = define(
    "pixel_pool(Tensor x, Tensor moments, Tensor gain, Tensor bias, float eps, Tensor residual, int factor) "
    "-> (Tensor, Tensor)",
    _pixel_pool_outputs,
    reference.pixel_pool,
)


def _unified_outputs(x: Tensor, basis: Tensor) -> tuple[Tensor]:
    _expect_map("x", x, "channels")
    expect("basis", basis, (CHANNELS, TAPS, TAPS), (x.dtype,))
    return (x.new_empty((*x.shape[:2], CHANNELS)),)


# Every channel under every filter, then a softmax and a mean. The kernels hold one pixel's responses at most.
unify_features = define(
    "unify_features(Tensor x, Tensor basis) -> Tensor",
    _unified_outputs,
    reference.unify_features,
    recomputed(reference.unify_features),
)


def _expect_qkv(q: Tensor, k: Tensor, v: Tensor, side: int) -> None:
    _expect_map("q", q, "heads", "dim")
    expect_head_size("q", q)
    expect("k", k, ("cells", "cells", *q.shape[2:]), (q.dtype,))
    expect("v", v, (*k.shape[:3], "dim"), (q.dtype,))
    cells = k.shape[0]
    if k.shape[1] != cells or not 1 <= cells <= MAX_CELLS:
        raise ValueError(f"k must be a square of 1 to {MAX_CELLS} cells a side, not {list(k.shape)}")
    if not all(length <= side <= MAX_SIDE for length in (cells, *q.shape[:2])):
        raise ValueError(
            f"side must cover q of {list(q.shape)} and k of {list(k.shape)}, "
            f"and be at most {MAX_SIDE}, but it is {side}"
        )


def _attention_outputs(q: Tensor, k: Tensor, v: Tensor, side: int) -> tuple[Tensor]:
    _expect_qkv(q, k, v, side)
    expect_head_size("v", v)
    return (q.new_empty((*q.shape[:3], v.shape[3])),)


def _logits_outputs(q: Tensor, k: Tensor, v: Tensor, side: int, count: int) -> tuple[Tensor]:
    _expect_qkv(q, k, v, side)
    if not 0 <= count <= v.shape[3]:
        raise ValueError(f"count must be 0 to {v.shape[3]}, the width of v, not {count}")
    return (q.new_empty((count, *q.shape[:2]), dtype=torch.float32),)


# q [height, width, heads, dim] is the top left of a square of `side` pixels, over which the cells of k and v
# are spread. A pixel sees the cells within a tenth of the side.
local_attention = define(
    "local_attention(Tensor q, Tensor k, Tensor v, int side) -> Tensor",
    _attention_outputs,
    reference.local_attention,
    recomputed(reference.local_attention),
)
# The same for the first `count` columns of v, summed over the heads, as float32 [count, height, width].
# Tensor cores need v padded to a multiple of 32 columns.
local_logits = define(
    "local_logits(Tensor q, Tensor k, Tensor v, int side, int count) -> Tensor",
    _logits_outputs,
    reference.local_logits,
    recomputed(reference.local_logits),
)
