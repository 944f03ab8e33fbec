"""Beam search."""

import torch

from ...reference.beams import Rules
from . import Draw, Samples, ints, register


@register(dtypes=[torch.int32])
def banned_tokens(draw: Draw) -> Samples:
    paths = ints([[[2, 5, 6, 5, 0], [2, 5, 5, 7, 0]], [[0, 1, 3, 5, 7], [0, 2, 4, 6, 8]]])
    yield paths, ints([[5, 7], [3, 3], [5, 6], [4, 4]]), ints(Rules(2, 5, 4, 2, 0, 2, -1, -1))


@register(dtypes=[torch.float32])
def advance_beams(draw: Draw) -> Samples:
    paths, cursor, rules = next(banned_tokens(draw))
    gains, tokens = (
        draw.float32(2, 4).sort(descending=True).values,
        ints([4, 9, 2, 1], [2, 3, 8, 6]).long(),
    )
    yield gains, gains - 1, tokens, rules, draw.float32(1, 2), paths, cursor, draw.float32(1, 2, 4, 4)
