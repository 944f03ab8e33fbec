"""torch's `scaled_dot_product_attention`, on the kernels of `hybrid_attention` where they are faster."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..reference import sdpa as reference
from ..reference.capture import eager
from . import backend, hybrid, mask_ranges
from .checks import FLOATS, MAX_HEAD_SIZE, autocast, autocasting
from .registry import recomputed

_TENSORS = Tensor, torch.nn.Parameter
_LANES = 16  # the kernel gives each query a vector lane, so fewer take as long
_MIN_PRODUCTS = 1 << 22  # for each thread, from which the kernel repays the Python around it
# The kernel takes [tokens, heads, dim]. The first 0, 1 or 2 axes of [batch, heads, tokens, dim] are packed
# into its tokens, and the others into its heads, by these orders and their inverses.
_ORDERS = (2, 0, 1, 3), (0, 2, 1, 3), (0, 1, 2, 3)
_INVERSES = (1, 2, 0, 3), (0, 2, 1, 3), (0, 1, 2, 3)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with its arguments, results and errors.

    On a CPU it runs `hybrid_attention`'s kernels, which skip the keys that the mask hides. What they do not
    cover, or would do more slowly, is left to torch.

    Args:
        query: `[..., heads, queries, dim]`. The axes before the last two broadcast.
        key: `[..., key_heads, keys, dim]`.
        value: `[..., key_heads, keys, value_dim]`.
        attn_mask: broadcasts to `[..., heads, queries, keys]`. True shows a key, and floats are added to the
            logits. The kernels take masks that only hide keys, and leave each query up to two runs of them.
        dropout_p: the share of the weights to drop. Any but 0 is left to torch.
        is_causal: query i sees keys 0 to i.
        scale: defaults to `dim ** -0.5`.
        enable_gqa: grouped-query attention, in which `key_heads` divides `heads`.

    Returns:
        `[..., heads, queries, value_dim]`.
    """
    args = query, key, value, attn_mask, dropout_p, is_causal
    out = try_attention(*args, scale=scale, enable_gqa=enable_gqa)
    if isinstance(out, str):
        return reference.scaled_dot_product_attention(*args, scale=scale, enable_gqa=enable_gqa)
    return out


def try_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | str:
    """The result by our kernels, or why torch's path is the one to take. Bad arguments are torch's too."""
    if reason := refusal(query, key, value, attn_mask):
        return reason
    if dropout_p != 0:
        return "dropout"
    if not (type(is_causal) is type(enable_gqa) is bool) or (is_causal and attn_mask is not None):
        return "an unusual is_causal or enable_gqa"
    if scale is not None and not (isinstance(scale, (float, int)) and math.isfinite(scale)):
        return "a scale that is no finite number"
    if not torch.backends.cuda.flash_sdp_enabled():  # the flag serves a CPU too
        return "sdpa_kernel chose a back end"
    leading = _leading_axes(query, key, value, attn_mask, enable_gqa)
    if leading is None:
        return "shapes that the kernel does not take"
    (queries, dim), (keys, value_dim) = query.shape[-2:], value.shape[-2:]
    trains = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    if reason := slower(query, math.prod(leading), queries, keys, dim + value_dim, _cost(attn_mask)):
        return reason
    q, k, v, mask = autocast(query, key, value, attn_mask)
    if not (q.dtype == k.dtype == v.dtype and q.dtype in FLOATS):
        return "a dtype that the kernel does not take"
    ranges = _ranges(mask, queries, keys, is_causal, q.dtype, trains)
    if isinstance(ranges, str):
        return ranges

    alike = q.ndim == k.ndim and q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1]
    alike = alike and (enable_gqa or _heads(k) in (1, _heads(q)))
    # Where torch's own fused kernel runs, its result lies in memory as the query does. Callers rely on that.
    fused = alike and dim == value_dim and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    like = q if fused and q.ndim in (3, 4) and (mask is None or mask.ndim in (2, q.ndim)) else None
    bounds = ranges.bounds[(None,) * (max(len(leading), 2) + 3 - ranges.bounds.ndim)]
    if ranges.drowned is not None:
        q = torch.where(torch.from_numpy(ranges.drowned), 0, q)
    if not alike or q.ndim != 4:
        *batch, heads = leading or (1,)
        key_heads = max(_heads(k), _heads(v))
        q = q.expand(*batch, heads, queries, dim).reshape(-1, heads, queries, dim)
        k, v = (x.expand(*batch, key_heads, -1, -1).reshape(-1, key_heads, *x.shape[-2:]) for x in (k, v))
        if math.prod(bounds.shape[:-4]) > 1:
            bounds = np.broadcast_to(bounds, (*batch, *bounds.shape[-4:]))
        bounds = bounds.reshape(-1, *bounds.shape[-4:])
    out = _Attention.apply(q, k, v, bounds, scale) if trains else _attend(q, k, v, bounds, scale)[0]
    if like is None:
        return out.contiguous().view(*leading, queries, value_dim)
    out, wanted = out if like.ndim == 4 else out[0], torch.empty_like(like)
    same = all(n == 1 or a == b for n, a, b in zip(out.shape, out.stride(), wanted.stride(), strict=True))
    return out if same else wanted.copy_(out)


def refusal(*tensors: Tensor | None) -> str | None:
    """Why no attention over these tensors is ours, whatever their shapes."""
    if not eager():
        return "compiled, traced or under torch.func"
    for x in tensors:
        if x is not None:
            if type(x) not in _TENSORS or x.is_nested or x.layout != torch.strided or x.is_neg():
                return "a nested, sparse or subclassed tensor"
            if not x.is_cpu:
                return "plain attention on a GPU is the vendor's"
    if any(x is None for x in tensors[:3]):
        return "a missing input"
    return None if backend.current().startswith(("avx", "amx")) else "no AVX2 kernels are in use"


def slower(query: Tensor, heads: int, queries: int, keys: int, dims: int, overhead: int) -> str | None:
    """Why torch is as fast.

    `heads` counts those of the whole batch, and `dims` a key's and a value's channels. `overhead` is the
    caller's other work, as the number of products that take as long.
    """
    wide = (torch.get_autocast_dtype("cpu") if autocasting(query) else query.dtype) == torch.float32
    if wide and queries < _LANES:  # in half precision torch is slower even so
        return "too few queries"
    products = heads * max(queries, _LANES) * keys * dims - overhead
    return "too small to gain" if products < _MIN_PRODUCTS * torch.get_num_threads() else None


def _cost(mask: Tensor | None) -> int:
    """Of reading it, in products."""
    if mask is None:
        return 0
    stored = math.prod(n for n, stride in zip(mask.shape, mask.stride(), strict=True) if stride)
    return stored * (16 if mask.dtype == torch.bool else 96)


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _leading_axes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, gqa: bool) -> tuple[int, ...] | None:
    """The result's axes before the last two, unless the shapes are wrong, empty or beyond the kernel."""
    shapes = [tuple(x.shape) for x in (q, k, v)]
    if min(map(len, shapes)) < 2 + gqa or any(0 in shape for shape in shapes):
        return None
    (queries, dim), (keys, key_dim), (values, value_dim) = (shape[-2:] for shape in shapes)
    if dim != key_dim or keys != values or max(dim, value_dim) > MAX_HEAD_SIZE:
        return None
    leading, of_keys, of_values = (shape[:-2] for shape in shapes)
    if gqa:
        if of_keys[-1] != of_values[-1] or leading[-1] % of_keys[-1]:
            return None
        of_keys, of_values = (*of_keys[:-1], leading[-1]), (*of_values[:-1], leading[-1])
    logits = leading
    if not leading == of_keys == of_values:
        try:
            logits = np.broadcast_shapes(leading, of_keys)
            leading = np.broadcast_shapes(logits, of_values)
        except ValueError:
            return None
    if mask is not None:
        pairs = zip(reversed(mask.shape), reversed((*logits, queries, keys)), strict=False)
        if not 2 <= mask.ndim <= len(logits) + 2 or any(n not in (1, wanted) for n, wanted in pairs):
            return None
    return leading if math.prod(leading) * keys < 2**31 - 1 else None


def _ranges(
    mask: Tensor | None, queries: int, keys: int, is_causal: bool, dtype: torch.dtype, trains: bool
) -> mask_ranges.Ranges | str:
    if mask is None:
        return mask_ranges.unmasked(queries, keys, is_causal)
    if mask.dtype not in (torch.bool, torch.float32, dtype) or mask.requires_grad:
        return "a mask with a gradient or another dtype"
    if torch._C._len_torch_dispatch_stack():  # a recording would keep this mask's ranges for all others
        return "a mask under a dispatch mode"
    ranges = mask_ranges.read(mask, keys, torch.finfo(dtype).min)
    # A drowned row has gradients that zeroing its query would lose, and float16's minimum drowns nothing.
    if not isinstance(ranges, str) and ranges.drowned is not None and (trains or dtype == torch.float16):
        return "a row of the mask is all finfo.min"
    return ranges


def _pack(x: Tensor, axes: int) -> Tensor:
    batch, heads, _, dim = x.shape
    return x.permute(_ORDERS[axes]).reshape(-1, (batch * heads, heads, 1)[axes], dim)


def _unpack(x: Tensor, like: Tensor, axes: int) -> Tensor:
    return x.view(*(like.shape[i] for i in _ORDERS[axes][:3]), -1).permute(_INVERSES[axes])


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bounds: NDArray[np.int32], scale: float | None
) -> tuple[Tensor, int, Tensor]:
    """The result, how many axes were packed, and their key ranges.

    `bounds` is [batch, heads, queries, ranges, 2], where the first three may be 1.
    """
    (batch, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
    by_batch, by_head, by_token, _ = (k if keys > queries else q).stride()  # the other may need a copy
    # Pack the axes that lie outside the tokens in memory, and those along which the mask differs.
    axes = 2 if by_head > by_token and heads > 1 else 1 if by_batch > by_token or batch == 1 else 0
    axes = 2 if bounds.shape[1] > 1 else max(axes, bounds.shape[0] > 1)
    if bounds.shape[2] < queries:
        bounds = bounds.repeat(queries, 2)
    starts = np.arange((1, batch, batch * heads)[axes], dtype=np.int32)
    starts = starts.reshape(batch, heads, 1) // (heads // key_heads) if axes == 2 else starts[:, None, None]
    shifted = bounds.reshape(*bounds.shape[:2], -1) + starts * keys
    key_ranges = torch.from_numpy(shifted.reshape(-1, *bounds.shape[3:]))
    out, _ = hybrid.attend(_pack(q, axes), _pack(k, axes), _pack(v, axes), key_ranges, scale, None, None)
    return _unpack(out, q, axes), axes, key_ranges


class _Attention(torch.autograd.Function):
    """Its first derivative is the kernel's. A graph for a second one is made by torch's ops."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Any, scale: float | None) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.bounds, ctx.scale = bounds, scale
        out, ctx.axes, ctx.key_ranges = _attend(q, k, v, bounds, scale)
        return out.detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = inputs = ctx.saved_tensors
        if torch.is_grad_enabled() or not eager() or torch._C._functorch.is_legacy_batchedtensor(grad):
            bounds, keys = torch.tensor(ctx.bounds, device="cpu"), torch.arange(k.shape[2], device="cpu")
            mask = ((bounds[..., :1] <= keys) & (keys < bounds[..., 1:])).any(3)
            args = {"q": q, "k": k, "v": v, "mask": mask, "scale": ctx.scale}
            found = recomputed(_twice_differentiable)([grad], args)
            return *map(found.get, "qkv"), None, None
        grad, *packed = (_pack(x, ctx.axes) for x in (grad, *inputs))
        of_lse = grad.new_zeros(grad.shape[:2], dtype=torch.float32)
        grads = hybrid.attend_backward(grad, of_lse, *packed, ctx.key_ranges, ctx.scale, None, None)
        return *(_unpack(dx, x, ctx.axes) for dx, x in zip(grads, inputs, strict=False)), None, None


def _twice_differentiable(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """With a fifth axis torch takes its unfused path."""
    return reference.scaled_dot_product_attention(
        q[None], k[None], v[None], mask, scale=scale, enable_gqa=True
    )[0]
