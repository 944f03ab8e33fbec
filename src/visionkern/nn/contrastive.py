"""Scores image embeddings against texts."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.backend import on_gpu
from ..reference.precision import einsum, widen
from .fusion import channels_last
from .norms import affine, batch_norm
from .text_guided import batched_texts, expect_map


class Classifier(NamedTuple):
    """In float32: logits = (weight·x + bias) / |spread·(x, 1)| + shift, or without the last two."""

    weight: Tensor
    bias: Tensor
    spread: Tensor | None = None
    shift: Tensor | None = None


class ContrastiveHead(nn.Module):
    """From embeddings [batch, height, width, dim] and texts to logits [batch, height, width, texts].

    Embeddings pass a batch norm, as in YOLO-World v2, or are scaled to unit length, as in v1.
    """

    def __init__(self, dim: int = 512, *, use_batch_norm: bool = True) -> None:
        super().__init__()
        self.dim = dim
        self.norm = batch_norm(dim) if use_batch_norm else None
        self.bias = nn.Parameter(torch.full((1,), -10.0))
        self.logit_scale = nn.Parameter(torch.full((), -1.0 if use_batch_norm else math.log(1 / 0.07)))

    def forward(self, embeddings: Tensor, texts: Tensor) -> Tensor:
        expect_map(embeddings, self.dim)
        texts = (
            F.normalize(batched_texts(texts, embeddings.shape[0], self.dim), dim=2) * self.logit_scale.exp()
        )
        return self.normalized(embeddings) @ texts.transpose(-1, -2)[:, None] + self.bias

    def normalized(self, embeddings: Tensor) -> Tensor:
        if self.norm is None:
            return F.normalize(widen(embeddings), dim=3).to(embeddings.dtype)
        return channels_last(self.norm, embeddings)

    def folded(self, conv: nn.Conv2d, texts: Tensor) -> Classifier:
        """This head for texts [texts, dim], merged with the 1x1 convolution that makes its embeddings."""
        assert conv.bias is not None
        embed = widen(torch.cat([conv.weight.flatten(1), conv.bias[:, None]], 1))
        texts = F.normalize(widen(texts), dim=1) * widen(self.logit_scale).exp()
        if self.norm is not None:
            scale, shift = affine(self.norm)
            embed = embed * scale[:, None]
            embed[:, -1] += shift
        merged = einsum("kd,dc->kc", texts, embed)
        weight, bias = merged[:, :-1].contiguous(), merged[:, -1].contiguous()
        if self.norm is not None:
            return Classifier(weight, bias + self.bias)
        # R of a QR keeps every length, in about a quarter of the channels. A CUDA graph cannot hold one.
        spread = embed if on_gpu(embed.device) else torch.linalg.qr(embed, mode="r").R
        return Classifier(weight, bias, spread, widen(self.bias))
