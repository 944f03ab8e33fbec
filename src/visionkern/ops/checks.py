"""Argument checks and casts that ops share. The kernels rely on these checks for every shape and dtype."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..reference.capture import is_mapped, mapping
from ..reference.capture import transforming as transforming

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)
MAX_HEAD_SIZE = 256


def expect(name: str, x: Tensor | None, shape: Sequence[int | str], dtypes: Sequence[torch.dtype]) -> None:
    """Checks a tensor, unless it is None. A string in `shape` names an axis of any length."""
    if x is None:
        return
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    given = x.shape
    if given == shape:
        return
    if len(given) == len(shape):
        for length, wanted in zip(given, shape):  # noqa: B905 (lengths were just compared)
            if not isinstance(wanted, str) and length != wanted:
                break
        else:
            return
    raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(given)}")


def expect_head_size(name: str, x: Tensor) -> None:
    if not 1 <= x.shape[-1] <= MAX_HEAD_SIZE:
        raise ValueError(f"the head size of {name} must be 1 to {MAX_HEAD_SIZE}, not {x.shape[-1]}")


def expect_scale(scale: float | None) -> None:
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"softmax_scale must be finite, not {scale}")


def expect_same_qkv(q: Tensor, k: Tensor, v: Tensor, axes: Sequence[str], scale: float | None) -> None:
    expect("q", q, axes, FLOATS)
    expect("k", k, q.shape, (q.dtype,))
    expect("v", v, q.shape, (q.dtype,))
    expect_head_size("q", q)
    expect_scale(scale)


def packed_outputs(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Checks the heads of q [queries, heads, dim], k and v, and allocates the output and its log-sum-exp."""
    queries, heads, _ = q.shape
    for name, x in ("keys", k), ("values", v):
        if x.shape[-2] < 1 or heads % x.shape[-2]:
            raise ValueError(f"the {name} have {x.shape[-2]} heads, which must divide the {heads} of q")
        expect_head_size(f"the {name}", x)
    expect("sinks", sinks, (heads,), (torch.float32,))
    expect_scale(scale)
    return q.new_empty((queries, heads, v.shape[-1])), q.new_empty((queries, heads), dtype=torch.float32)


def expect_caches(k_cache: Tensor, v_cache: Tensor) -> None:
    expect("k_cache", k_cache, ("pages", "page_size", "heads", "dim"), FLOATS)
    pages, page_size, _, _ = k_cache.shape
    expect("v_cache", v_cache, (pages, page_size, "heads", "dim"), (k_cache.dtype,))
    if page_size < 1:
        raise ValueError("a cache's page_size must be at least 1")


def expect_writable(**tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.shape[-1] > 1 and x.stride(-1) != 1:
            raise ValueError(f"{name} is written in place, so its last axis must be contiguous")


def expect_unmapped(op: str, *tensors: Tensor) -> None:
    if mapping() and any(map(is_mapped, tensors)):
        raise ValueError(
            f"vmap cannot stack the results of {op}, whose lengths depend on the data; call it in a loop, "
            "or use detection_nms for a batch of boxes"
        )


def autocast(*tensors: Tensor | None) -> tuple[Any, ...]:
    """The tensors in the dtype of autocast, if it is on for the device of the first."""
    first = tensors[0]
    if not isinstance(first, Tensor):
        raise TypeError(f"expected a torch.Tensor, not {type(first).__name__}")
    if not autocasting(first):
        return tensors
    dtype = torch.get_autocast_dtype(first.device.type)
    return tuple(x.to(dtype) if x is not None and x.dtype in FLOATS else x for x in tensors)


def autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type)


def as_float32(x: Tensor | None) -> Tensor | None:
    """Widens a floating-point tensor, and leaves any other for `expect` to refuse."""
    return x.float() if x is not None and x.is_floating_point() else x
