"""GEMMs and GEMVs with their epilogues, and the fused ops between them."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _C
from ...reference.fused import activate
from .. import backend, fused, gemm
from . import Cost, Draw, Peers, Samples, Timed, Work, register
from .axes import need, shape


def _conv_norm(dtype: torch.dtype, batch: int, height: int, width: int, channels: int) -> Work:
    x = torch.randn(batch, height, width, channels).to(dtype)
    kernel = (torch.randn(channels, 1, 3, 3) / 3).to(dtype)
    conv_bias, weight, bias = torch.randn(3, channels).to(dtype)

    def peer() -> Tensor:
        mixed = x + F.conv2d(x.movedim(3, 1), kernel, conv_bias, padding=1, groups=channels).movedim(1, 3)
        return F.layer_norm(mixed, (channels,), weight, bias)

    return Work(
        lambda: fused.conv_norm(x, kernel, conv_bias, weight, bias, 1e-5)[1],
        {"conv2d + layer_norm": peer},
        0,
        3 * x.nbytes,
    )


@register(
    Timed(_conv_norm, "192x192x128"), Timed(_conv_norm, "48x48x512"), like=lambda x, **_: shape(*x.shape)
)
def conv_norm(draw: Draw) -> Samples:
    for channels in 64, 30:
        yield draw(1, 3, 10, channels), draw(channels, 1, 3, 3), *draw(3, channels), 1e-5


def _add_norm(dtype: torch.dtype, rows: int, channels: int) -> Work:
    x, residual = torch.randn(2, rows, channels).to(dtype)
    weight, bias = torch.randn(2, channels).to(dtype)
    return Work(
        lambda: fused.add_norm(x, residual, weight, bias, 1e-5),
        {"add + layer_norm": lambda: F.layer_norm(x + residual, (channels,), weight, bias)},
        0,
        3 * x.nbytes,
    )


@register(Timed(_add_norm, "590x768"), like=lambda x, **_: shape(*x.shape))
def add_norm(draw: Draw) -> Samples:
    for channels in 256, 30:
        yield *draw(2, 9, channels), *draw(2, channels), 1e-5


def _named(first: str, activation: str, residual: bool = False) -> str:
    return " + ".join([first, *["add"] * residual, *[activation] * (activation != "none")])


def linear_peers(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none", residual: Tensor | None = None
) -> Peers:
    """On a CPU, torch gives a linear layer to MKL and a convolution to oneDNN, and either may be faster."""

    def finished(y: Tensor) -> Tensor:
        return activate(y if residual is None else y.add_(residual), activation)

    planes, filters = x[None, None].movedim(3, 1), weight[:, None, None].movedim(3, 1)
    peers: Peers = {"linear": lambda: finished(F.linear(x, weight, bias))}
    if x.is_cpu:
        peers["1x1 conv2d"] = lambda: finished(F.conv2d(planes, filters, bias)[0, :, 0].T)
    return {_named(name, activation, residual is not None): call for name, call in peers.items()}


def _gemv(dtype: torch.dtype, rows: int, inputs: int, outputs: int, *, activation: str = "none") -> Work:
    x, weight = torch.randn(rows, inputs).to(dtype), (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    return Work(
        lambda: fused.few_row_linear(x, weight, None, activation),
        linear_peers(x, weight, None, activation),
        2 * rows * weight.numel(),
        weight.nbytes,
    )


@register(
    Timed(_gemv, "3x768x51289", aliases=("gemv",)),
    like=lambda x, weight, activation, **_: shape(*x.shape, len(weight), activation=activation),
    cost=lambda x, weight, **_: Cost(2 * len(x) * weight.numel(), x.dtype, part="GEMV"),
)
def few_row_linear(draw: Draw) -> Samples:
    for inputs in 296, 36, 30:
        yield draw(11, inputs), draw(20, inputs), draw(20), "gelu"


def _gemm(
    dtype: torch.dtype,
    rows: int,
    inputs: int,
    outputs: int,
    *,
    activation: str = "none",
    residual: bool = False,
) -> Work:
    need(activation == "none" or not residual, "a GEMM takes an activation or a residual, and not both")
    x, weight = torch.randn(rows, inputs).to(dtype), (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    terms = (
        torch.randn(outputs).to(dtype),
        activation,
        torch.randn(rows, outputs).to(dtype) if residual else None,
    )
    return Work(
        lambda: gemm.linear(x, weight, *terms),
        linear_peers(x, weight, *terms),
        2 * rows * weight.numel(),
        x.nbytes + weight.nbytes + (1 + residual) * rows * outputs * x.element_size(),
    )


def _convolve(
    dtype: torch.dtype,
    batch: int,
    height: int,
    width: int,
    inputs: int,
    outputs: int,
    *,
    kernel: int = 3,
    stride: int = 1,
    padding: int = -1,  # half of the kernel
    activation: str = "none",
    residual: bool = False,
) -> Work:
    x = torch.randn(batch, height, width, inputs).to(dtype)
    weight = (torch.randn(outputs, kernel, kernel, inputs) / kernel * inputs**-0.5).to(dtype)
    bias, padding = torch.randn(outputs).to(dtype), kernel // 2 if padding < 0 else padding
    size = fused.convolved_shape(x, weight, stride, padding)
    added = torch.randn(size).to(dtype) if residual else None

    def peer(layout: torch.memory_format) -> Callable[[], Tensor]:
        planes, filters, *rest = (
            each.movedim(3, 1).contiguous(memory_format=layout)
            for each in (x, weight, added)
            if each is not None
        )

        def call() -> Tensor:
            y = F.conv2d(planes, filters, bias, stride, padding)
            return activate(y.add_(*rest) if rest else y, activation).movedim(1, 3)

        return call

    name = _named("conv2d", activation, residual)
    return Work(
        lambda: gemm.conv(x, weight, None, bias, stride, padding, activation, added),
        {name: peer(torch.channels_last), f"{name}, NCHW": peer(torch.contiguous_format)},
        2 * math.prod(size[:3]) * weight.numel(),  # of the direct way, which Winograd's can outrun
        x.nbytes + weight.nbytes + (1 + residual) * math.prod(size) * x.element_size(),
    )


_GEMM = Timed(_gemm, "2304x512x2048,activation=gelu", op="gemm", aliases=("linear", "matmul"))


def _like_gemm(x: Tensor, outputs: int, **options: object) -> Timed:
    return _GEMM.at(shape(math.prod(x.shape[:-1]), x.shape[-1], outputs, **options))


def _like_convolve(
    x: Tensor,
    weight: Tensor,
    stride: int,
    padding: int,
    activation: str = "none",
    residual: Tensor | None = None,
    **_: object,
) -> str | Timed | None:
    outputs, kernel, across, inputs = weight.shape
    if kernel != across or inputs != x.shape[3] or padding >= kernel:
        return None
    epilogue = {"activation": activation, "residual": residual is not None}
    if kernel == stride == x.shape[1] == 1 and (activation == "none" or residual is None):
        return _like_gemm(x, outputs, **epilogue)
    padding = -1 if padding == kernel // 2 else padding
    return shape(*x.shape, outputs, kernel=kernel, stride=stride, padding=padding, **epilogue)


def _like_conv2d(
    input: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    **others: object,
) -> str | Timed | None:
    plain = len({*stride}) == len({*padding}) == max(dilation) == 1 and not others.get("transposed")
    if not plain or input.ndim != 4 or weight.ndim != 4:
        return None
    return _like_convolve(input.movedim(1, 3), weight.movedim(1, 3), stride[0], padding[0])


def int8_cost(flops: float) -> Cost:
    """With VNNI an int8 GEMM has four times the peak of float32, and on AMX twice that of bfloat16."""
    if backend.current() == "amx":
        return Cost(flops / 2, torch.bfloat16, part="GEMM")
    return Cost(flops / (4 if _C.has_byte_dot() else 3), torch.float32, part="GEMM")


def _convolve_cost(out: Tensor, weight: Tensor, stride: int, **_: object) -> Cost:
    """Winograd's convolution makes a quarter of the multiplications, in float32."""
    flops, on_amx = 2 * out.numel() * weight[0].numel(), backend.current() == "amx"
    if weight.dtype == torch.int8:
        return int8_cost(flops)
    if weight.shape[1:3] == (3, 3) and stride == 1 and not (on_amx and out.dtype == torch.bfloat16):
        return Cost(flops / 4, torch.float32, part="GEMM")
    return Cost(flops, out.dtype, part="GEMM")


@register(
    Timed(_convolve, "50x67x256x256,activation=gelu", aliases=("conv", "conv2d", "convolution")),
    _GEMM,
    like=_like_convolve,
    like_aten={
        "conv2d": _like_conv2d,
        "convolution": _like_conv2d,
        "linear": lambda input, weight, **_: _like_gemm(input, math.prod(weight.shape[:-1])),
        "addmm": lambda mat1, mat2, **_: _like_gemm(mat1, mat2.shape[1]),
        "_addmm_activation": lambda mat1, mat2, **_: _like_gemm(mat1, mat2.shape[1], activation="relu"),
        "mm": lambda self, mat2: _like_gemm(self, mat2.shape[1]),
    },
    cost=_convolve_cost,
)
def convolve(draw: Draw) -> Samples:
    for inputs in 72, 3:
        for residual in draw(1, 10, 8, 20), draw(1, 5, 4, 20):
            out, shortcut = draw(2, 1, 10, 8, 20)
            operands = draw(1, 10, 8, inputs), draw(20, 3, 3, inputs), *draw.float32(2, 20)
            yield out, *operands, residual, shortcut, 1, 1, "silu"


def _epilogue(dtype: torch.dtype, batch: int, height: int, width: int, channels: int) -> Work:
    out, y, shortcut = torch.randn(3, batch, height, width, channels).to(dtype)
    affine = torch.randn(2, channels).to(dtype)
    scale, bias = affine.float()

    def ours() -> Tensor:
        fused.epilogue(out, y, scale, bias, None, shortcut, "silu")
        return out

    def peer() -> Tensor:
        return F.silu(torch.addcmul(affine[1], y, affine[0])) + shortcut

    return Work(ours, {"addcmul + silu + add": peer}, 0, 3 * y.nbytes)


@register(Timed(_epilogue, "32x80x80x128", gpu_only=True), like=lambda y, **_: shape(*y.shape))
def epilogue(draw: Draw) -> Samples:
    for channels, activation in (24, "silu"), (5, "gelu"):
        out, y, shortcut = draw(3, 2, 4, 6, channels)
        yield out, y, *draw.float32(2, channels), draw(2, 2, 3, channels), shortcut, activation
    yield *draw(2, 1, 3, 3, 8), None, None, draw(1, 3, 3, 8), None, "relu"


def _top_tokens(dtype: torch.dtype, rows: int, vocabulary: int, *, count: int = 6) -> Work:
    need(count <= vocabulary, "count cannot be more than the vocabulary")
    logits, banned = torch.randn(rows, vocabulary).to(dtype), torch.randint(vocabulary, (rows, 2))

    def peer() -> Tensor:
        return logits.float().log_softmax(1).scatter_(1, banned, -torch.inf).topk(count).values

    return Work(
        lambda: fused.top_tokens(logits, banned, count)[0],
        {"log_softmax + topk": peer},
        0,
        logits.nbytes,
    )


@register(Timed(_top_tokens, "3x51289"), like=lambda logits, count, **_: shape(*logits.shape, count=count))
def top_tokens(draw: Draw) -> Samples:
    logits = draw(2, 2500)
    yield logits, logits.topk(3).indices[:, ::2], 4
