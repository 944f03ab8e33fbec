"""What the hosts' DaViT blocks share, on x [batch, height, width, channels]."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..nn import glue
from ..nn.davit import mlp
from ..ops import fused
from .adapter import is_named, is_simple

_NORMS = "LayerNorm", "LayerNorm2d"  # timm has subclasses of torch's


def _fusable(norm: Any, x: Tensor) -> bool:
    return (
        glue.inferring(x) and is_named(norm, *_NORMS) and norm.bias is not None and norm.bias.dtype == x.dtype
    )


def normalize(norm: Any, x: Tensor) -> Tensor:
    if _fusable(norm, x):
        rows = x.reshape(-1, x.shape[3]).contiguous()
        return fused.add_norm(rows, None, norm.weight, norm.bias, norm.eps).view(x.shape)
    return norm(x.movedim(3, 1)).movedim(1, 3) if type(norm).__name__.endswith("2d") else norm(x)


def convolve(conv: Any, x: Tensor) -> Tensor:
    x = x.contiguous().movedim(3, 1)
    return (glue.conv(conv, x) if is_simple(conv) else conv(x)).movedim(1, 3)


def conv_norm(conv: Any, norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """x plus its depthwise convolution, and the norm of that sum."""
    if _fusable(norm, x) and glue.is_plain(conv, nn.Conv2d):
        return fused.conv_norm(x, conv.weight, conv.bias, norm.weight, norm.bias, norm.eps)
    x = x + conv(x.movedim(3, 1)).movedim(1, 3)
    return x, norm(x.flatten(1, 2)).view(x.shape)


def add(x: Tensor, branch: Callable[[Tensor | None], Tensor], drop_path: nn.Module) -> Tensor:
    """`x + drop_path(branch(None))`. Given x, the branch adds it."""
    idle = not drop_path.training and is_named(drop_path, "DropPath", "Florence2DropPath")
    if idle or is_named(drop_path, "Identity"):
        return branch(x)
    return x + drop_path(branch(None))


def called(layer: nn.Module, x: Tensor, residual: Tensor | None) -> Tensor:
    """A branch as its host runs it, for the sake of a hook or a replacement."""
    return layer(x) if residual is None else residual + layer(x).view(residual.shape)


def feed_forward(layer: Any, plain: bool, x: Tensor, normed: Tensor, drop_path: nn.Module) -> Tensor:
    """`plain` says that the layer is just `fc1`, the exact GELU and `fc2`."""
    rows = normed.flatten(1, 2)

    def branch(residual: Tensor | None) -> Tensor:
        return mlp(layer.fc1, layer.fc2, rows, residual) if plain else called(layer, rows, residual)

    return add(x.flatten(1, 2), branch, drop_path).view(x.shape)
