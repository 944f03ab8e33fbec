"""Builders of `key_ranges` for `ops.hybrid_attention`. Each returns int32 [queries, 1, 2]."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["full", "hybrid"]


def hybrid(is_image: Tensor, cu_seqlens: Tensor | Sequence[int] | None = None) -> Tensor:
    """Causal in each document, and bidirectional inside each run of image tokens.

    Args:
        is_image: bool `[tokens]`. A run of image tokens ends with its document.
        cu_seqlens: `[documents + 1]`, where each document starts, and then the number of tokens. By default
            there is one document.

    Returns:
        int32 `[tokens, 1, 2]`, on the device of is_image.
    """
    is_image = torch.as_tensor(is_image)
    if is_image.dtype != torch.bool:
        raise TypeError(f"is_image must be torch.bool, not {is_image.dtype}")
    if is_image.ndim != 1:
        raise ValueError(f"is_image must have shape [tokens], not {list(is_image.shape)}")
    tokens = is_image.shape[0]
    positions = torch.arange(tokens, device=is_image.device)
    begins = torch.zeros_like(positions)
    if cu_seqlens is not None:
        starts = _read_starts("cu_seqlens", cu_seqlens, tokens).to(is_image.device)
        begins = starts[torch.searchsorted(starts, positions, right=True) - 1]
    # A token sees up to the end of its run, and a text token is a run of its own.
    continues = is_image & is_image.roll(-1) & (begins == begins.roll(-1))
    ends = (positions + 1).masked_fill(continues, tokens).flip(0).cummin(0).values.flip(0)
    return torch.stack([begins, ends], -1)[:, None].int()


def full(cu_seqlens_q: Tensor | Sequence[int], cu_seqlens_k: Tensor | Sequence[int]) -> Tensor:
    """Every query of a sequence sees every key of that sequence: encoders and cross-attention.

    Args:
        cu_seqlens_q: `[sequences + 1]`, where each sequence's queries start, and then their number.
        cu_seqlens_k: the same for the keys.

    Returns:
        int32 `[queries, 1, 2]`.
    """
    queries, keys = _read_starts("cu_seqlens_q", cu_seqlens_q), _read_starts("cu_seqlens_k", cu_seqlens_k)
    if queries.shape != keys.shape:
        raise ValueError(
            f"cu_seqlens_q has {len(queries) - 1} sequences, but cu_seqlens_k has {len(keys) - 1}"
        )
    return torch.stack([keys[:-1], keys[1:]], -1).repeat_interleave(queries.diff(), dim=0)[:, None].int()


def _read_starts(name: str, given: Tensor | Sequence[int], total: int | None = None) -> Tensor:
    starts = torch.as_tensor(given)
    if starts.ndim != 1 or starts.shape[0] == 0:
        raise ValueError(f"{name} must have shape [sequences + 1], not {list(starts.shape)}")
    if starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be torch.int32 or torch.int64, not {starts.dtype}")
    # Values can be read only outside a traced graph; the op still checks the ranges made from them.
    if not torch.compiler.is_compiling():
        last = int(starts[-1])
        if starts[0] != 0 or (starts.diff() < 0).any() or total not in (None, last) or last >= 2**31:
            raise ValueError(f"{name} must rise from 0 to {total or 'the number of tokens'}, but is {starts}")
    return starts.long()
