"""What is timed. `visionkern bench`, `benchmarks/` and the tests all read these lists."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import masks, ops
from ..ops import fused, gemm, int8
from . import detection_cases, falcon_cases, mask_cases, nms_cases, upsampler_cases
from .case import Case, Work, with_backward


def _window(side: int, heads: int, dtype: torch.dtype, batch: int = 1, dim: int = 32, size: int = 12) -> Work:
    qkv = torch.randn(batch, side, side, 3, heads, dim).to(dtype).requires_grad_()
    count = side // size

    def peer() -> Tensor:
        windows = qkv.view(-1, size, count, size, 3, heads, dim).transpose(1, 2)
        wq, wk, wv = windows.reshape(-1, size * size, 3, heads, dim).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(wq, wk, wv).transpose(1, 2)
        return (
            out.reshape(-1, count, size, size, heads, dim)
            .transpose(1, 2)
            .reshape(batch, side, side, heads, dim)
        )

    def ours() -> Tensor:
        return ops.window_attention(*ops.split_qkv(qkv), size)

    return Work(ours, peer, 4 * qkv.numel() // 3 * size * size, 4 * qkv.nbytes // 3, ((qkv,), (qkv,)))


def _channel(side: int, groups: int, dtype: torch.dtype, batch: int = 1, dim: int = 32) -> Work:
    qkv = torch.randn(batch, side * side, 3, groups, dim).to(dtype).requires_grad_()

    def peer() -> Tensor:
        q, k, v = qkv.unbind(2)
        weights = (q.permute(0, 2, 3, 1) @ k.transpose(1, 2) / side).softmax(-1)
        return (v.transpose(1, 2) @ weights.mT).transpose(1, 2).contiguous()

    flops, size = 4 * qkv.numel() // 3 * dim, 4 * qkv.nbytes // 3
    return Work(lambda: ops.channel_attention(*ops.split_qkv(qkv)), peer, flops, size, ((qkv,), (qkv,)))


def _hybrid(tokens: int, image: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    q, k, v = (torch.randn(tokens, heads, dim).to(dtype) for _ in range(3))
    ranges = masks.hybrid(torch.arange(tokens) < image)
    visible = torch.arange(tokens) < ranges[:, :, 1]
    # The peer's heads come first in memory.
    theirs = tuple(x.transpose(0, 1).contiguous().transpose(0, 1).requires_grad_() for x in (q, k, v))
    mask = None if image == tokens else visible

    def peer() -> Tensor:
        hq, hk, hv = (x.transpose(0, 1)[None] for x in theirs)
        return F.scaled_dot_product_attention(hq, hk, hv, mask)[0].transpose(0, 1)

    return Work(
        lambda: ops.hybrid_attention(q, k, v, ranges),
        peer,
        4 * int(visible.sum()) * heads * dim,
        4 * q.nbytes,
        (tuple(x.requires_grad_() for x in (q, k, v)), theirs),
    )


def _flex(tokens: int, image: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    from torch.nn.attention import flex_attention as flex  # imports the compiler, which takes seconds

    q, k, v = (torch.randn(tokens, heads, dim).to(dtype) for _ in range(3))
    ranges = masks.hybrid(torch.arange(tokens) < image)
    mask = flex.create_block_mask(
        lambda b, h, query, key: (key <= query) | (key < image), None, None, tokens, tokens, str(q.device)
    )
    hq, hk, hv = (x.transpose(0, 1)[None].contiguous() for x in (q, k, v))
    return Work(
        lambda: ops.hybrid_attention(q, k, v, ranges),
        lambda: flex.flex_attention(hq, hk, hv, block_mask=mask)[0].transpose(0, 1),
        4 * int(ranges[:, 0, 1].sum()) * heads * dim,
        4 * q.nbytes,
    )


def _paged(sequences: int, keys: int, heads: int, dim: int, dtype: torch.dtype, page_size: int = 16) -> Work:
    pages = sequences * keys // page_size
    q = torch.randn(sequences, heads, dim).to(dtype)
    k, v = (torch.randn(pages, page_size, heads, dim).to(dtype) for _ in range(2))
    table = torch.randperm(pages).view(sequences, -1).int()
    lengths = torch.full((sequences,), keys, dtype=torch.int32)
    hk, hv = (x[table].flatten(1, 2).transpose(1, 2).contiguous() for x in (k, v))
    return Work(
        lambda: ops.paged_attention(q, k, v, table, lengths),
        lambda: F.scaled_dot_product_attention(q[:, :, None], hk, hv)[:, :, 0],
        4 * k.numel(),
        2 * k.nbytes,
    )


def _append(tokens: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    k, v = torch.randn(tokens, 2, heads, dim).to(dtype).unbind(1)
    mine, theirs = torch.zeros(2, 2, 64, 16, heads, dim, dtype=dtype)
    slots = torch.randperm(64 * 16)[:tokens]

    def ours() -> Tensor:
        ops.append_kv(k, v, mine[0], mine[1], slots)
        return mine

    def peer() -> Tensor:
        theirs[0].flatten(0, 1).index_copy_(0, slots, k)
        theirs[1].flatten(0, 1).index_copy_(0, slots, v)
        return theirs

    return Work(ours, peer, 0, 4 * k.nbytes)


def _copy(pages: int, heads: int, dim: int, dtype: torch.dtype) -> Work:
    mine = torch.randn(2, 2 * pages, 16, heads, dim).to(dtype)
    theirs = mine.clone()
    source, target = torch.randperm(2 * pages).view(2, -1)

    def ours() -> Tensor:
        ops.copy_pages(mine[0], mine[1], source, target)
        return mine

    def peer() -> Tensor:
        for cache in theirs:
            cache.index_copy_(0, target, cache.index_select(0, source))
        return theirs

    return Work(ours, peer, 0, mine.nbytes)


def _quantize(boxes: int, dtype: torch.dtype) -> Work:
    coords = (torch.rand(boxes, 4) * 480).to(dtype)
    steps = torch.tensor([0.64, 0.48] * 2)
    return Work(
        lambda: ops.quantize_coords(coords, (640, 480)),
        lambda: (coords / steps).floor().clamp(0, 999).long(),
        0,
        coords.nbytes + 8 * coords.numel(),
    )


def _dequantize(boxes: int, dtype: torch.dtype) -> Work:
    tokens = torch.randint(1000, (boxes, 4))
    steps = torch.tensor([0.64, 0.48] * 2)
    return Work(
        lambda: ops.dequantize_coords(tokens, (640, 480)),
        lambda: (tokens + 0.5) * steps,
        0,
        12 * tokens.numel(),
    )


def _conv_norm(side: int, channels: int, dtype: torch.dtype) -> Work:
    x = torch.randn(1, side, side, channels).to(dtype)
    kernel = (torch.randn(channels, 1, 3, 3) / 3).to(dtype)
    conv_bias, weight, bias = torch.randn(3, channels).to(dtype)

    def peer() -> Tensor:
        mixed = x + F.conv2d(x.movedim(3, 1), kernel, conv_bias, padding=1, groups=channels).movedim(1, 3)
        return F.layer_norm(mixed, (channels,), weight, bias)

    # No FLOPs are counted for glue: its arithmetic is float32 in any dtype, and small beside its traffic.
    return Work(lambda: fused.conv_norm(x, kernel, conv_bias, weight, bias, 1e-5)[1], peer, 0, 3 * x.nbytes)


def _add_norm(rows: int, channels: int, dtype: torch.dtype) -> Work:
    x, residual = torch.randn(2, rows, channels).to(dtype)
    weight, bias = torch.randn(2, channels).to(dtype)
    return Work(
        lambda: fused.add_norm(x, residual, weight, bias, 1e-5),
        lambda: F.layer_norm(x + residual, (channels,), weight, bias),
        0,
        3 * x.nbytes,
    )


def _linear(rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> Work:
    x, weight = torch.randn(rows, inputs).to(dtype), (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    return Work(
        lambda: fused.few_row_linear(x, weight, None, "none"),
        lambda: F.linear(x, weight),
        2 * rows * weight.numel(),
        weight.nbytes,
    )


def _int8_linear(rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> Work:
    x, weight = (
        torch.randn(rows, inputs).to(dtype),
        torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8),
    )
    scale, whole = torch.full((outputs,), 2.0**-11), (weight * 2.0**-11).to(dtype)
    return Work(
        lambda: int8.int8_linear(x, weight, scale, None, None, "none", False),
        lambda: F.linear(x, whole),
        2 * rows * weight.numel(),
        weight.nbytes,
    )


def _convolve(height: int, width: int, inputs: int, outputs: int, taps: int, dtype: torch.dtype) -> Work:
    x = torch.randn(1, height, width, inputs).to(dtype)
    weight = (torch.randn(outputs, taps, taps, inputs) / taps * inputs**-0.5).to(dtype)
    bias = torch.randn(outputs).to(dtype)
    return Work(
        lambda: gemm.conv(x, weight, None, bias, 1, taps // 2, "gelu"),
        lambda: F.gelu(F.conv2d(x.movedim(3, 1), weight.movedim(3, 1), bias, 1, taps // 2)).movedim(1, 3),
        2 * height * width * weight.numel(),  # of the direct way, which Winograd's can outrun
        x.nbytes + weight.nbytes + x.nbytes // inputs * outputs,
    )


def _top_tokens(rows: int, vocabulary: int, dtype: torch.dtype, count: int = 6) -> Work:
    logits, banned = torch.randn(rows, vocabulary).to(dtype), torch.randint(vocabulary, (rows, 2))
    return Work(
        lambda: fused.top_tokens(logits, banned, count)[0],
        lambda: logits.float().log_softmax(1).scatter_(1, banned, -torch.inf).topk(count).values,
        0,
        logits.nbytes,
    )


CASES: tuple[Case, ...] = (
    Case("window_attention", "192x192x4x32", "partition + SDPA", partial(_window, 192, 4)),
    Case("window_attention", "48x48x16x32", "partition + SDPA", partial(_window, 48, 16), quick=True),
    Case("channel_attention", "192x192x4x32", "matmul + softmax", partial(_channel, 192, 4), quick=True),
    Case("channel_attention", "48x48x16x32", "matmul + softmax", partial(_channel, 48, 16)),
    Case("hybrid_attention", "2048(2021)x16x128", "SDPA with a mask", partial(_hybrid, 2048, 2021, 16, 128)),
    Case("hybrid_attention", "590x12x64", "SDPA", partial(_hybrid, 590, 590, 12, 64), quick=True),
    Case("paged_attention", "8x2048x16x128", "SDPA, unpaged", partial(_paged, 8, 2048, 16, 128), quick=True),
    Case("append_kv", "590x12x64", "index_copy_", partial(_append, 590, 12, 64)),
    Case("copy_pages", "32x16x12x64", "index_copy_", partial(_copy, 32, 12, 64)),
    Case("quantize_coords", "100000x4", "torch ops", partial(_quantize, 100_000)),
    Case("dequantize_coords", "100000x4", "torch ops", partial(_dequantize, 100_000)),
    Case("conv_norm", "192x192x128", "conv2d + layer_norm", partial(_conv_norm, 192, 128)),
    Case("conv_norm", "48x48x512", "conv2d + layer_norm", partial(_conv_norm, 48, 512)),
    Case("add_norm", "590x768", "add + layer_norm", partial(_add_norm, 590, 768)),
    Case("few_row_linear", "3x768x51289", "linear", partial(_linear, 3, 768, 51289)),
    Case("int8_linear", "3x768x51289", "linear, unquantised", partial(_int8_linear, 3, 768, 51289)),
    Case("convolve", "48x48x512 to 2048", "conv2d + gelu", partial(_convolve, 48, 48, 512, 2048, 1)),
    Case("convolve", "50x67x256, 3x3", "conv2d + gelu", partial(_convolve, 50, 67, 256, 256, 3)),
    Case("top_tokens", "3x51289", "log_softmax + topk", partial(_top_tokens, 3, 51289)),
    *falcon_cases.CASES,
    *mask_cases.CASES,
    *upsampler_cases.CASES,
    *nms_cases.CASES,
    *detection_cases.CASES,
)


def _both_passes(cases: tuple[Case, ...]) -> tuple[Case, ...]:
    # Attention over keys must make its logits again, and a channel's are small enough to keep.
    products = {"window_attention": 2.5, "channel_attention": 2, "hybrid_attention": 2.5}
    return tuple(
        Case(f"{case.op}_backward", case.shape, case.peer, with_backward(case.make, products[case.op]))
        for case in cases
        if case.op in products and not case.must_compile
    )


CASES += _both_passes(CASES)

# Sizes that fill a GPU.
_WINDOWS, _GROUPS = "partition + SDPA", "matmul + softmax"
_PAGE, _PREFILL = "3865(3838)x16x128", (3865, 3838, 16, 128)
GPU_CASES: tuple[Case, ...] = (
    Case("window_attention", "16x192x192x4x32", _WINDOWS, partial(_window, 192, 4, batch=16), quick=True),
    Case("window_attention", "16x48x48x16x32", _WINDOWS, partial(_window, 48, 16, batch=16)),
    Case("channel_attention", "16x192x192x4x32", _GROUPS, partial(_channel, 192, 4, batch=16), quick=True),
    Case("channel_attention", "16x48x48x16x32", _GROUPS, partial(_channel, 48, 16, batch=16)),
    Case("hybrid_attention", _PAGE, "SDPA with a mask", partial(_hybrid, *_PREFILL), quick=True),
    Case(
        "paged_attention", "32x2048x16x128", "SDPA, unpaged", partial(_paged, 32, 2048, 16, 128), quick=True
    ),
    Case(
        "hybrid_attention", _PAGE, "FlexAttention", partial(_flex, *_PREFILL), quick=True, must_compile=True
    ),
)
GPU_CASES += _both_passes(GPU_CASES)


def cases_for(device: torch.device) -> tuple[Case, ...]:
    return CASES if device.type == "cpu" else (*GPU_CASES, *(replace(case, quick=False) for case in CASES))
