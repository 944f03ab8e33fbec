"""The classes and settings of torch's layers that our kernels implement. The gate refuses all others."""

from typing import Any

from torch import nn

from ..runtime.gate import Kind

_CONV_SIZES = "in_channels", "out_channels", "kernel_size", "output_padding"  # the weight's shape decides
_PLAIN_CONV: dict[str, Any] = {"dilation": (1, 1), "padding_mode": "zeros"}


def _is_square(conv: nn.Conv2d) -> bool:
    pairs = conv.stride, conv.padding
    if not all(type(pair) is tuple and len(pair) == 2 and pair[0] == pair[1] for pair in pairs):
        return False
    return int(conv.padding[0]) < min(conv.weight.shape[2:])


def _is_depthwise(conv: nn.Conv2d) -> bool:
    return conv.weight.shape == (conv.groups, 1, 3, 3) and conv.bias is not None


def _is_affine(norm: Any) -> bool:
    return norm.weight is not None and norm.bias is not None


def _is_frozen(norm: nn.BatchNorm2d) -> bool:
    return not norm.training and norm.running_mean is not None and _is_affine(norm)


def layer_norm(*classes: type | str) -> Kind:
    free = "normalized_shape", "eps", "elementwise_affine"
    return Kind(*classes, free=free, check=lambda norm: _is_affine(norm) and norm.weight.ndim == 1)


IDENTITY = Kind(nn.Identity)
SEQUENTIAL = Kind(nn.Sequential)
SILU = Kind(nn.SiLU, free=("inplace",))
SOFTMAX = Kind(nn.Softmax, dim=-1)
IDLE_DROPOUT = Kind(nn.Dropout, free=("p", "inplace"), check=lambda x: not (x.training and x.p))
LINEAR = Kind(nn.Linear, free=("in_features", "out_features"))
CONV = Kind(nn.Conv2d, free=(*_CONV_SIZES, "stride", "padding"), check=_is_square, groups=1, **_PLAIN_CONV)
POINTWISE = Kind(
    nn.Conv2d,
    free=_CONV_SIZES,
    check=lambda conv: conv.weight.shape[2:] == (1, 1),
    groups=1,
    stride=(1, 1),
    padding=(0, 0),
    **_PLAIN_CONV,
)
DEPTHWISE = Kind(
    nn.Conv2d,
    free=(*_CONV_SIZES, "groups"),
    check=_is_depthwise,
    stride=(1, 1),
    padding=(1, 1),
    **_PLAIN_CONV,
)
LAYER_NORM = layer_norm(nn.LayerNorm)
RMS_NORM = Kind(
    nn.RMSNorm,
    free=("normalized_shape", "eps", "elementwise_affine"),
    check=lambda norm: len(norm.normalized_shape) == 1,
)
BATCH_NORM = Kind(
    nn.BatchNorm2d,
    free=("num_features", "eps", "momentum", "affine", "track_running_stats"),
    check=_is_frozen,
    any_dtype=True,
)


def group_norm(groups: int) -> Kind:
    return Kind(nn.GroupNorm, free=("num_channels", "eps", "affine"), check=_is_affine, num_groups=groups)
