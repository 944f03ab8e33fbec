"""What the device knows of the running requests. A step reads and writes nothing else but the cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .pages import slots_of
from .settings import SearchSettings


class State(NamedTuple):
    """Each request has a place along the first axis. `reference/beams.py` describes the first five."""

    rules: Tensor
    scores: Tensor
    paths: Tensor
    cursor: Tensor
    ranked: Tensor
    context: Tensor  # the block table of the prompt's keys
    context_lengths: Tensor

    @classmethod
    def vacant(
        cls, places: int, searches: list[SearchSettings], context_pages: int, steps: int, device: torch.device
    ) -> "State":
        """With room for any of the searches, and for what is ranked in so many steps."""
        beams, positions = max(s.num_beams for s in searches), max(s.max_new_tokens for s in searches)
        candidates = max(s.rules.candidates for s in searches)

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # Transposed, so that each field of all the beams is one tensor.
        state = cls(
            zeros(places, len(searches[0].rules)),
            zeros(places, beams, dtype=torch.float32),
            zeros(2, places, beams, positions).transpose(0, 1),
            zeros(4, places, beams).transpose(0, 1),
            zeros(places, steps, candidates, 4, dtype=torch.float32),
            zeros(places, context_pages),
            zeros(places),
        )
        state.vacate(slice(None))
        return state

    def first(self, places: int) -> "State":
        return State(*(x[:places] for x in self))

    def start(
        self, place: int, search: SearchSettings, context: list[int], length: int, own: list[int]
    ) -> None:
        """Begins a search in a vacant place, with the pages of its prompt and those for its beams."""
        beams, positions = search.num_beams, search.max_new_tokens
        slots = slots_of(own, beams * positions).view(positions, beams).T
        self.rules[place] = slots.new_tensor(search.rules)
        self.scores[place, 0] = 0
        self.paths[place, 0, :, 0] = search.decoder_start_token_id
        self.paths[place, 1, :beams, :positions] = slots
        self.cursor[place, :, 0] = slots.new_tensor([search.decoder_start_token_id, 0, int(slots[0, 0]), 1])
        self.context[place, : len(context)] = slots.new_tensor(context)
        self.context_lengths[place] = length

    def move(self, source: int, target: int) -> None:
        for x in self:
            x[target] = x[source]

    def vacate(self, place: int | slice) -> None:
        """A vacant place is still computed, but reads no keys and writes none."""
        self.scores[place], self.cursor[place], self.context_lengths[place] = -math.inf, 0, 0
        self.cursor[place, 2] = -1
