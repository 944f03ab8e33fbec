import math

import torch
from torch import Tensor, nn

from .. import ops
from ..runtime import gate
from . import fusion, kinds


class FourierEncoder(nn.Module):
    """Embeds coordinates [..., in_dim] as [..., out_dim], by a linear map of `features` cosines and sines.

    The coordinates stay in float32 whatever the weights' dtype: bfloat16 would merge half of 1024 bins.
    """

    def __init__(self, in_dim: int, features: int, out_dim: int) -> None:
        super().__init__()
        if features < 2 or features % 2:
            raise ValueError(
                f"features counts cosines and sines, so it must be even and positive, not {features}"
            )
        self.embed = nn.Linear(in_dim, features // 2, bias=False)
        self.transform = nn.Linear(features, out_dim, bias=False)

    def forward(self, coords: Tensor) -> Tensor:
        if gate.matches(self.embed, kinds.LINEAR) and self.embed.bias is None:
            encoded = ops.fourier_encode(coords, self.embed.weight)
        else:
            angles = 2 * math.pi * self.embed(coords.to(_dtype_of(self.embed))).float()
            encoded = torch.cat([angles.cos(), angles.sin()], -1)
        return fusion.linear(self.transform, encoded.to(_dtype_of(self.transform)))


def _dtype_of(module: nn.Module) -> torch.dtype:
    """A module that replaced a linear layer may have no `weight`, or one of integers."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return torch.float32
