import torch
from torch import Tensor

__all__ = ["dequantize_coords", "quantize_coords"]


def quantize_coords(
    coords: Tensor, size: tuple[float, float], *, bins: int = 1000, rule: str = "florence"
) -> Tensor:
    if rule == "florence":
        scaled = coords.float() / _per_axis(coords, size[0] / bins, size[1] / bins)
    else:
        scaled = coords.float() / _per_axis(coords, *size) * (bins - 1)
    return scaled.nan_to_num(0).floor().clamp(0, bins - 1).long()


def dequantize_coords(
    tokens: Tensor, size: tuple[float, float], *, bins: int = 1000, rule: str = "florence"
) -> Tensor:
    clamped = tokens.float().clamp(0, bins - 1)
    if rule == "florence":
        return (clamped + 0.5) * _per_axis(tokens, size[0] / bins, size[1] / bins)
    return clamped / (bins - 1) * _per_axis(tokens, *size)


def _per_axis(like: Tensor, x: float, y: float) -> Tensor:
    return torch.tensor([x, y], dtype=torch.float32, device=like.device).repeat(like.shape[-1] // 2)
