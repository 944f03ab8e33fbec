"""The upsampler's guide for inference: one pass over a map for each 1x1 convolution, and three maps in all.

Each pass returns the moments that the next one's norm needs. Weights are read from the modules at every call.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import backend, products
from ..ops.upsampler import new_map, pixel_linear, pixel_pool, unify_features
from ..reference.upsampler import GROUPS, group_moments

Layer = tuple[Any, Any]  # a group norm, and the 1x1 convolution after its SiLU


def guide(
    module: Any, image: Tensor, unit: Tensor, side: int, width: int, height: int
) -> tuple[Tensor, Tensor]:
    """An `Upsampler`'s projected queries and keys, from the normalised image and features."""
    queries, keys = _encode_pixels(module, image, unit, side, width, height)
    unified = unify_features(unit, module.key_features_encoder[0].basis[:, 0])
    keys = torch.cat([keys, _refine(module.key_features_encoder, unified)], 2)
    keys = F.pad(keys[None].movedim(3, 1), (1, 1, 1, 1), "reflect")[0].movedim(0, 2).contiguous()
    keys = _refine(module.aggregation, _convolve(module.aggregation[0], keys, 0).contiguous())
    queries, attention = _convolve(module.cross_decode.conv2d, queries, 1), module.cross_decode.cross_attn
    return (
        _project(queries, attention.norm_q, *attention.attention.third(0)),
        _project(keys, attention.norm_k, *attention.attention.third(1)),
    )


def _encode_pixels(
    module: Any, image: Tensor, unit: Tensor, side: int, width: int, height: int
) -> tuple[Tensor, Tensor]:
    """The pooled outputs of the query and key encoders."""
    canvas = len(image)
    encoded, trunk, spare = (new_map(unit, canvas) for _ in range(3))

    # The first layer's output is never stored: both passes that need it make it again from the colours.
    stem = module.image_encoder[0].weight.flatten(1).T.float().contiguous()
    layers = _layers(module.image_encoder)
    moments = _apply(layers[0], encoded, image, _stem_moments(image, stem), stem=stem)
    moments = _apply(layers[1], encoded, encoded, moments, residual=image, stem=stem)
    moments = _apply(layers[2], spare, encoded, moments)
    _apply(layers[3], encoded, spare, moments, residual=encoded, turns=module.rope.turns(canvas))

    def branch(encoder: Any, factor: int, columns: int, rows: int) -> Tensor:
        *layers, (norm, conv) = _layers(encoder)
        moments = _run(layers, trunk, spare, _multiply(encoder[0], trunk, encoded))
        # No norm follows, so only the wanted pixels matter, and the last product commutes with the mean.
        x, out = (whole[: rows * factor, : columns * factor] for whole in (spare, trunk))
        if factor == 1:
            _apply((norm, conv), out, x, moments, residual=out)
        else:
            x, out = pixel_pool(x, moments, norm.weight, norm.bias, norm.eps, out, factor)
            _multiply(conv, out, x, residual=out)
        return out

    keys = branch(module.key_encoder, canvas // len(unit), len(unit), len(unit))
    keys = keys.clone()  # if nothing was pooled, it is the map that the queries are about to take
    return branch(module.query_encoder, canvas // side, width, height), keys


def _stem_moments(image: Tensor, stem: Tensor) -> Tensor:
    """Those of `image @ stem`, from the mean and the covariance of the colours."""
    colours, weights = image.flatten(0, 1).double(), stem.double()
    mean = colours.mean(0)
    colours -= mean
    means = (mean @ weights).view(GROUPS, -1)
    variances = (colours.T @ colours / len(colours) @ weights * weights).sum(0).view(GROUPS, -1)
    return torch.stack([means.mean(1), variances.mean(1) + means.var(1, correction=0)]).float()


def _layers(encoder: Any) -> list[Layer]:
    return [(encoder[i].block[j], encoder[i].block[j + 2]) for i in (1, 2) for j in (0, 3)]


def _apply(
    layer: Layer,
    into: Tensor,
    x: Tensor,
    moments: Tensor,
    *,
    residual: Tensor | None = None,
    stem: Tensor | None = None,
    turns: Tensor | None = None,
) -> Tensor:
    norm, conv = layer
    weight = conv.weight.flatten(1)
    return pixel_linear(into, x, weight, moments, norm.weight, norm.bias, norm.eps, residual, stem, turns)


def _multiply(conv: Any, into: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
    return pixel_linear(into, x, conv.weight.flatten(1), None, None, None, 0.0, residual, None, None)


def _run(layers: Sequence[Layer], trunk: Tensor, spare: Tensor, moments: Tensor) -> Tensor:
    """Of each block's two layers, the first writes `spare` and the second adds to `trunk`."""
    for i, layer in enumerate(layers):
        if i % 2:
            moments = _apply(layer, trunk, spare, moments, residual=trunk)
        else:
            moments = _apply(layer, spare, trunk, moments)
    return moments


def _refine(encoder: Any, x: Tensor) -> Tensor:
    """An encoder's residual blocks, over x."""
    _run(_layers(encoder), x, torch.empty_like(x), group_moments(x))
    return x


def _convolve(conv: Any, x: Tensor, padding: int) -> Tensor:
    return products.conv(x[None].movedim(3, 1), conv.weight, None, None, 1, padding)[0].movedim(0, 2)


def _project(x: Tensor, norm: Any, weight: Tensor, bias: Tensor) -> Tensor:
    """`linear(norm(x))`, which may overwrite x."""
    if backend.on_gpu(x.device):
        return products.linear(norm(x), weight, bias, "none", None)
    # On a CPU, torch's RMS norm allocates and writes several maps.
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    lengths = torch.linalg.vector_norm(x, dim=2, keepdim=True).float()
    x *= (lengths.square_() / x.shape[2] + eps).rsqrt_().to(x.dtype)
    return products.linear(x, weight * norm.weight, bias, "none", None)
