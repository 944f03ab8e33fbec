"""What the hosts' DaViT blocks share, on x [batch, height, width, channels]."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..nn import fusion, kinds
from ..nn.davit import mlp
from ..runtime import gate

_TIMM = "timm.layers.norm"
NORM = kinds.layer_norm(nn.LayerNorm, f"{_TIMM}.LayerNorm")
_NORM_2D = kinds.layer_norm(f"{_TIMM}.LayerNorm2d")
_IDLE_DROP_PATH = gate.Kind(
    "timm.layers.drop.DropPath",
    "transformers.models.florence2.modeling_florence2.Florence2DropPath",
    "transformers.models.swin.modeling_swin.SwinDropPath",
    training=False,
)


def norm_2d(norm: Any, x: Tensor) -> Tensor:
    """For a norm that its host calls with [batch, channels, height, width]."""
    if gate.allows(x, (norm, _NORM_2D)):
        return fusion.norm(norm, x.contiguous(), kind=_NORM_2D)
    return fusion.channels_last(norm, x)


def add(x: Tensor, branch: Callable[[Tensor | None], Tensor], drop_path: nn.Module) -> Tensor:
    """`x + drop_path(branch(None))`. Given x, the branch adds it."""
    if gate.matches(drop_path, _IDLE_DROP_PATH) or gate.matches(drop_path, kinds.IDENTITY):
        return branch(x)
    return x + drop_path(branch(None))


def feed_forward(layer: Any, kind: gate.Kind, x: Tensor, normed: Tensor, drop_path: nn.Module) -> Tensor:
    """A layer of that `kind` is just `fc1`, the exact GELU and `fc2`."""
    rows = normed.flatten(1, 2)

    def branch(residual: Tensor | None) -> Tensor:
        if gate.matches(layer, kind):
            return mlp(layer.fc1, layer.fc2, rows, residual)
        return fusion.unfused(layer, rows, residual=residual)

    return add(x.flatten(1, 2), branch, drop_path).view(x.shape)


def sees_no_windows(attention: Any) -> bool:
    """Whether its projections may be given the whole map. A hook would expect to see windows."""
    return not any(gate.is_hooked(layer) for layer in (attention.qkv, attention.proj))
