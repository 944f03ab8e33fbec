"""A whole decode step, from the last tokens to the next, that the host need not wait for."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..ops import beams, fused
from .pages import PagePool
from .replay import Replay
from .sampling import Sampler
from .state import State
from .step import Step


class Stepper:
    """Steps every place of a state. Its shapes are fixed, so requests come and go without a new recording."""

    def __init__(
        self, decode: Callable[[Step], Tensor], pool: PagePool, state: State, sampling: bool
    ) -> None:
        self.places, self._state, self._sampling = len(state.scores), state, sampling
        width = state.scores.shape[1]
        starts = torch.arange(
            0, self.places * width + 1, width, dtype=torch.int32, device=state.scores.device
        )
        # Drawing takes torch's generators, so a step that samples is replayed only up to there.
        step = partial(_score if sampling else _search, decode, Step(pool, state, starts), state)
        self._replay = Replay(step, [*state, starts, pool.memory])

    def __call__(self, samplers: dict[int, Sampler]) -> None:
        """`samplers` are by place."""
        outputs = self._replay()
        if not self._sampling:
            return
        logits, banned, log_probs, tokens = outputs
        offers = log_probs.clone(), log_probs, tokens
        for place, sampler in samplers.items():
            first, count = place * self._state.scores.shape[1], sampler.settings.num_beams
            rows = slice(first, first + count)
            drawn = sampler.draw(logits[rows], banned[rows], self._state.scores[place, :count])
            offers[0][rows] = -torch.inf
            for offer, part in zip(offers, drawn, strict=True):
                offer[rows, : part.shape[1]] = part
        _advance(self._state, *offers)


def _score(decode: Callable[[Step], Tensor], step: Step, state: State) -> tuple[Tensor, ...]:
    logits, banned = decode(step), beams.banned_tokens(state.paths, state.cursor, state.rules)
    return logits, banned, *fused.top_tokens(logits, banned, state.ranked.shape[2])


def _search(decode: Callable[[Step], Tensor], step: Step, state: State) -> tuple[Tensor, ...]:
    *_, log_probs, tokens = _score(decode, step, state)
    _advance(state, log_probs, log_probs, tokens)
    return ()


def _advance(state: State, *offers: Tensor) -> None:
    beams.advance_beams(*offers, state.rules, state.scores, state.paths, state.cursor, state.ranked)
