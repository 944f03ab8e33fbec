"""What the device knows of the running requests. A step reads and writes nothing else but the cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..reference.beams import Rules


class Shape(NamedTuple):
    places: int
    beams: int
    positions: int


class Beam(NamedTuple):
    score: float
    tokens: list[int]
    slots: list[int]  # of those tokens, and of some to come


class State(NamedTuple):
    """Each request has a place along the first axis. `reference/beams.py` describes the first five."""

    rules: Tensor
    scores: Tensor
    paths: Tensor
    cursor: Tensor
    ranked: Tensor
    notes: Tensor  # what the decoder noted for each token
    dials: Tensor

    @classmethod
    def vacant(cls, shape: Shape, steps: int, notes: int, device: torch.device) -> "State":
        """With room for what is ranked in so many steps."""
        places, beams, positions = shape

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # Transposed, so that each field of all the beams is one tensor.
        state = cls(
            zeros(places, len(Rules._fields), dtype=torch.int32),
            zeros(places, beams),
            zeros(2, places, beams, positions, dtype=torch.int32).transpose(0, 1),
            zeros(4, places, beams, dtype=torch.int32).transpose(0, 1),
            zeros(places, steps, Rules.candidates_for(beams), 4),
            zeros(places, positions + 1, notes),
            zeros(places),
        )
        state.vacate(slice(None))
        return state

    @property
    def shape(self) -> Shape:
        places, _, beams, positions = self.paths.shape
        return Shape(places, beams, positions)

    def take_over(self, other: "State") -> None:
        """As much as both have room for."""
        for new, old in zip(self, other, strict=True):
            shared = tuple(slice(min(sizes)) for sizes in zip(new.shape, old.shape, strict=True))
            new[shared] = old[shared]

    def first(self, places: int) -> "State":
        return State(*(x[:places] for x in self))

    def start(
        self, place: int, rules: Rules, beams: Sequence[Beam], dial: float, notes: Tensor | None
    ) -> None:
        """Begins or resumes a search in a vacant place. A beam that is not open has a score of -inf."""
        new, count, length = self.paths.new_tensor, len(beams), len(beams[0].tokens)
        self.rules[place], self.dials[place] = new(rules), dial
        self.scores[place, :count] = self.scores.new_tensor([beam.score for beam in beams])
        self.paths[place, 0, :count, :length] = new([beam.tokens for beam in beams])
        self.list_slots(place, 0, [beam.slots for beam in beams])
        alive = [beam for beam in beams if beam.score > -math.inf]
        cursors = [(beam.tokens[-1], length - 1, beam.slots[length - 1], length) for beam in alive]
        self.cursor[place, :, : len(cursors)] = new(cursors).T
        if notes is not None:
            self.notes[place, : len(notes)] = notes

    def list_slots(self, place: int, first: int, slots: list[list[int]]) -> None:
        """Gives each beam its slots from a position on."""
        self.paths[place, 1, : len(slots), first : first + len(slots[0])] = self.paths.new_tensor(slots)

    def move(self, source: int, target: int) -> None:
        for x in self:
            x[target] = x[source]

    def vacate(self, place: int | slice) -> None:
        """A vacant place is still computed, but reads no keys and writes none."""
        self.scores[place], self.cursor[place] = -math.inf, 0
        self.cursor[place, 2] = -1
