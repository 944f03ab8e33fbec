"""What the device knows of the running requests. A step reads and writes nothing else but the cache."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..reference.beams import Rules
from ..runtime.device import bucket, integers, upload


class Shape(NamedTuple):
    places: int
    beams: int
    positions: int


class Beam(NamedTuple):
    score: float
    tokens: list[int]
    slots: list[int]  # of those tokens, and of some to come


class Begun(NamedTuple):
    place: int
    rules: Rules
    beams: Sequence[Beam]  # one that is not open has a score of -inf
    dial: float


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

    def start(self, places: Tensor, *fields: Tensor) -> tuple[()]:
        """Begins or resumes searches, from the arrays of `starting`."""
        rules, scores, paths, cursor, dials = fields
        targets = self.rules, self.scores, self.paths[..., : paths.shape[3]], self.cursor, self.dials
        places, sources = (
            places.long(),
            (rules, scores.view(torch.float32), paths, cursor, dials.view(torch.float32)),
        )
        for target, source in zip(targets, sources, strict=True):
            target.index_copy_(0, places, source)
        return ()

    def starting(self, searches: Sequence[Begun]) -> list[NDArray[Any]]:
        """The arguments of `start`, on the host. The last search is repeated to fill a bucket."""
        (_, width, positions), device = self.shape, self.rules.device
        searches = [*searches, *[searches[-1]] * (bucket(len(searches), device, 1) - len(searches))]
        listed = min(positions, bucket(max(len(each.beams[0].slots) for each in searches), device, 1))
        scores = np.full((len(searches), width), -math.inf, np.float32)
        paths, cursor = (
            np.zeros((len(searches), *shape), np.int32) for shape in ((2, width, listed), (4, width))
        )
        cursor[:, 2] = -1
        for row, search in enumerate(searches):
            for index, (score, tokens, slots) in enumerate(search.beams):
                scores[row, index], last = score, len(tokens) - 1
                paths[row, 0, index, : len(tokens)], paths[row, 1, index, : len(slots)] = tokens, slots
                if score > -math.inf:
                    cursor[row, :, index] = tokens[last], last, slots[last], len(tokens)
        places, rules, _, dials = zip(*searches, strict=True)
        return [integers(places), integers(rules), scores, paths, cursor, np.array(dials, np.float32)]

    def list_slots(self, place: int, first: int, slots: list[list[int]]) -> None:
        """Gives each beam its slots from a position on."""
        upload(
            integers(slots),
            self.paths.device,
            self.paths[place, 1, : len(slots), first : first + len(slots[0])],
        )

    def move(self, source: int, target: int) -> None:
        for x in self:
            x[target] = x[source]

    def branch(self, position: int, draft: Sequence[int]) -> None:
        """Makes each place after the first a copy of its one beam, further on by one more drafted token.

        They list the same slots, so each sees the keys of those before it. Their scores start from 0.
        """
        rows, end = len(draft) + 1, position + len(draft) + 1
        for x in self.rules, self.paths, self.notes[:, : position + 1], self.dials:
            x[1:rows] = x[0]
        slots = self.paths[0, 1, 0, position + 1 : end].tolist()
        cursor = integers([draft, range(position + 1, end), slots, range(position + 2, end + 1)])
        self.cursor[1:rows, :, 0] = torch.from_numpy(cursor).T
        self.paths[1:rows, 0, 0, position + 1 : end], self.scores[1:rows] = self.cursor[1:rows, 0, 0], 0

    def accept(self, position: int, count: int, score: float) -> None:
        """After a step of those places, moves the first on to where so many drafted tokens led."""
        for place in range(1, count + 1):
            self.notes[0, position + place + 1] = self.notes[place, position + place + 1]
        self.paths[0], self.cursor[0], self.scores[0] = self.paths[count], self.cursor[count], score

    def vacate(self, place: slice) -> None:
        """A vacant place is still computed, but reads no keys and writes none."""
        self.scores[place].fill_(-math.inf)
        self.cursor[place].zero_()
        self.cursor[place, 2].fill_(-1)
