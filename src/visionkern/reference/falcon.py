"""The private fused ops between Falcon's GEMMs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import precision
from .paged import append_kv

CENTRE_TRIES = 10


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = precision.widen(x) + (0 if residual is None else residual)
    return total.to(x.dtype), (_rms_norm(total, eps) * (1 if weight is None else weight)).to(x.dtype)


def squared_relu_gate(x: Tensor) -> Tensor:
    return (F.relu(precision.widen(x[:, 0::2])).square() * x[:, 1::2]).to(x.dtype)


def rotated(qkv: Tensor, turns: Tensor, heads: int, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values. Each query head rotates a copy of its group's key by its own angles."""
    kv_heads = (qkv.shape[1] - heads) // 2
    q, k, v = qkv.split([heads, kv_heads, kv_heads], 1)
    cos, sin = turns[..., 0::2], turns[..., 1::2]

    def rotate(x: Tensor) -> Tensor:
        a, b = _rms_norm(precision.widen(x), eps).unflatten(2, (-1, 2)).unbind(3)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], 3).flatten(2).to(qkv.dtype)

    return rotate(q), rotate(k.repeat_interleave(heads // kv_heads, 1)), v


def rotate_qkv(
    qkv: Tensor, turns: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor, eps: float
) -> Tensor:
    q, k, v = rotated(qkv, turns, k_cache.shape[2], eps)
    append_kv(k, v, k_cache, v_cache, slot_mapping)
    return q


def merge_attention(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> Tensor:
    unseen = a_lse.isneginf() & b_lse.isneginf()
    shares = torch.stack([a_lse, b_lse]).softmax(0).masked_fill(unseen, 0)[..., None]
    return (a * shares[0] + b * shares[1]).to(a.dtype)


def choose_boxes(
    centres: Tensor,
    sizes: Tensor,
    tokens: Tensor,
    earlier: Tensor,
    positions: Tensor,
    distances: Tensor,
    centre_token: int,
) -> Tensor:
    def best_bins(logits: Tensor, count: int) -> Tensor:
        padded = F.pad(logits.masked_fill(logits.isnan(), -math.inf), (0, count), value=-math.inf)
        values, bins = (x[..., :count] for x in padded.sort(descending=True, stable=True))
        return bins.masked_fill(values.isneginf(), 0).float().mT

    offers, span = best_bins(centres, CENTRE_TRIES) / centres.shape[2], math.log2(sizes.shape[2])
    reached = torch.arange(tokens.shape[1], device=tokens.device) <= positions[:, None]
    counted = (tokens == centre_token) & reached
    near = (offers[:, :, None] - earlier[:, None].float()).abs().amax(3) < distances[:, None, None].float()
    first_fresh = (near & counted[:, None]).any(2).int().argmin(1)
    chosen = offers[torch.arange(len(offers), device=offers.device), first_fresh]
    return torch.cat([chosen, (best_bins(sizes, 1)[:, 0] / (sizes.shape[2] - 1) * span - span).exp2()], 1)
