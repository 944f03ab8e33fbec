"""GEMMs and GEMVs with their epilogues, and the fused ops between them."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backend, fused, gemm
from . import Cost, Draw, Samples, Timed, Work, register


def _conv_norm(side: int, channels: int, dtype: torch.dtype) -> Work:
    x = torch.randn(1, side, side, channels).to(dtype)
    kernel = (torch.randn(channels, 1, 3, 3) / 3).to(dtype)
    conv_bias, weight, bias = torch.randn(3, channels).to(dtype)

    def peer() -> Tensor:
        mixed = x + F.conv2d(x.movedim(3, 1), kernel, conv_bias, padding=1, groups=channels).movedim(1, 3)
        return F.layer_norm(mixed, (channels,), weight, bias)

    return Work(lambda: fused.conv_norm(x, kernel, conv_bias, weight, bias, 1e-5)[1], peer, 0, 3 * x.nbytes)


@register(
    Timed("192x192x128", "conv2d + layer_norm", partial(_conv_norm, 192, 128)),
    Timed("48x48x512", "conv2d + layer_norm", partial(_conv_norm, 48, 512)),
)
def conv_norm(draw: Draw) -> Samples:
    for channels in 64, 30:
        yield draw(1, 3, 10, channels), draw(channels, 1, 3, 3), *draw(3, channels), 1e-5


def _add_norm(rows: int, channels: int, dtype: torch.dtype) -> Work:
    x, residual = torch.randn(2, rows, channels).to(dtype)
    weight, bias = torch.randn(2, channels).to(dtype)
    return Work(
        lambda: fused.add_norm(x, residual, weight, bias, 1e-5),
        lambda: F.layer_norm(x + residual, (channels,), weight, bias),
        0,
        3 * x.nbytes,
    )


@register(Timed("590x768", "add + layer_norm", partial(_add_norm, 590, 768)))
def add_norm(draw: Draw) -> Samples:
    for channels in 256, 30:
        yield *draw(2, 9, channels), *draw(2, channels), 1e-5


def _linear(rows: int, inputs: int, outputs: int, dtype: torch.dtype) -> Work:
    x, weight = torch.randn(rows, inputs).to(dtype), (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    return Work(
        lambda: fused.few_row_linear(x, weight, None, "none"),
        lambda: F.linear(x, weight),
        2 * rows * weight.numel(),
        weight.nbytes,
    )


@register(
    Timed("3x768x51289", "linear", partial(_linear, 3, 768, 51289)),
    cost=lambda x, weight, **_: Cost(2 * len(x) * weight.numel(), x.dtype, part="GEMV"),
)
def few_row_linear(draw: Draw) -> Samples:
    for inputs in 296, 36, 30:
        yield draw(11, inputs), draw(20, inputs), draw(20), "gelu"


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


def _convolve_cost(out: Tensor, weight: Tensor, stride: int, **_: object) -> Cost:
    """Winograd's convolution makes a quarter of the multiplications, in float32."""
    flops, on_amx = 2 * out.numel() * weight[0].numel(), backend.current() == "amx"
    if weight.shape[1:3] == (3, 3) and stride == 1 and not (on_amx and out.dtype == torch.bfloat16):
        return Cost(flops / 4, torch.float32, part="GEMM")
    return Cost(flops, out.dtype, part="GEMM")


@register(
    Timed("48x48x512 to 2048", "conv2d + gelu", partial(_convolve, 48, 48, 512, 2048, 1)),
    Timed("50x67x256, 3x3", "conv2d + gelu", partial(_convolve, 50, 67, 256, 256, 3)),
    cost=_convolve_cost,
)
def convolve(draw: Draw) -> Samples:
    for inputs in 72, 3:
        for residual in draw(1, 10, 8, 20), draw(1, 5, 4, 20):
            out, shortcut = draw(2, 1, 10, 8, 20)
            operands = draw(1, 10, 8, inputs), draw(20, 3, 3, inputs), *draw.float32(2, 20)
            yield out, *operands, residual, shortcut, 1, 1, "silu"


def _epilogue(batch: int, side: int, channels: int, dtype: torch.dtype) -> Work:
    out, y, shortcut = torch.randn(3, batch, side, side, channels).to(dtype)
    affine = torch.randn(2, channels).to(dtype)
    scale, bias = affine.float()

    def ours() -> Tensor:
        fused.epilogue(out, y, scale, bias, None, shortcut, "silu")
        return out

    return Work(ours, lambda: F.silu(torch.addcmul(affine[1], y, affine[0])) + shortcut, 0, 3 * y.nbytes)


@register(Timed("32x80x80x128", "addcmul + silu + add", partial(_epilogue, 32, 80, 128), gpu_only=True))
def epilogue(draw: Draw) -> Samples:
    for channels, activation in (24, "silu"), (5, "gelu"):
        out, y, shortcut = draw(3, 2, 4, 6, channels)
        yield out, y, *draw.float32(2, channels), draw(2, 2, 3, channels), shortcut, activation
    yield *draw(2, 1, 3, 3, 8), None, None, draw(1, 3, 3, 8), None, "relu"


def _top_tokens(rows: int, vocabulary: int, dtype: torch.dtype, count: int = 6) -> Work:
    logits, banned = torch.randn(rows, vocabulary).to(dtype), torch.randint(vocabulary, (rows, 2))
    return Work(
        lambda: fused.top_tokens(logits, banned, count)[0],
        lambda: logits.float().log_softmax(1).scatter_(1, banned, -torch.inf).topk(count).values,
        0,
        logits.nbytes,
    )


@register(Timed("3x51289", "log_softmax + topk", partial(_top_tokens, 3, 51289)))
def top_tokens(draw: Draw) -> Samples:
    logits = draw(2, 2500)
    yield logits, logits.topk(3).indices[:, ::2], 4
