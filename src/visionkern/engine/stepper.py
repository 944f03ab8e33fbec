"""A whole decode step, from the last tokens to the next, that the host need not wait for."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..ops import backend, beams, fused
from ..runtime import gate
from ..runtime.device import pack, unpack, upload
from ..runtime.graph import Graph
from ..runtime.scratch import Scratch
from .pages import PagePool
from .request import Decoder
from .sampling import Sampler
from .state import State
from .step import Sequences, Step, Table, table_of


def is_recordable(decoder: Decoder, device: torch.device) -> bool:
    return backend.processor_for(device) is not None and gate.is_plain(decoder.module)


class Stepper:
    """Steps every place of a state. Its shapes are fixed, so requests come and go without a new recording."""

    def __init__(
        self, decoder: Decoder, pool: PagePool, state: State, pages: int, sampling: bool, scratch: Scratch
    ) -> None:
        """`pages` is the most that a context can have."""
        places, width, positions = state.shape
        self._sampling, self._state, self._table_size = sampling, state, (state.scores.numel(), places, pages)
        flat, shapes = pack(table_of([], *self._table_size))
        self._contexts = upload(flat, pool.device)
        tokens, at, slots, lengths = (row.view(-1) for row in state.cursor.unbind(1))
        tables = (
            Table(state.paths[:, 1].view(len(tokens), -1), lengths, None),
            Table(*unpack(self._contexts, shapes)),
        )
        first_notes = torch.arange(len(tokens), device=pool.device) // width * (positions + 1)
        rest = state.notes, first_notes, state.paths[:, 0, 0], state.dials
        step = Step(pool, tokens, at, slots, *tables, *rest)
        recordable = is_recordable(decoder, pool.device)
        decode = decoder.decode if recordable else partial(_decode_copy, decoder)
        # Drawing takes torch's generators, so a step that samples is replayed only up to there.
        self._step = partial(_score if sampling else _search, decode, step, state)
        self.graph = Graph(pool.device, scratch) if recordable else None

    def set_contexts(self, sequences: Sequences) -> None:
        """The vacant places follow, and see nothing."""
        upload(pack(table_of(sequences, *self._table_size))[0], self._contexts.device, self._contexts)

    def __call__(self, samplers: dict[int, Sampler]) -> None:
        """`samplers` are by place."""
        outputs = self.graph.run(self._step) if self.graph else self._step()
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


def _decode_copy(decoder: Decoder, step: Step) -> Tensor:
    """A hook may keep what it is given, and the next step overwrites the state."""
    return decoder.decode(replace(step, tokens=step.tokens.clone(), positions=step.positions.clone()))


def _score(decode: Callable[[Step], Tensor], step: Step, state: State) -> tuple[Tensor, ...]:
    logits, banned = decode(step), beams.banned_tokens(state.paths, state.cursor, state.rules)
    return logits, banned, *fused.top_tokens(logits, banned, state.ranked.shape[2])


def _search(decode: Callable[[Step], Tensor], step: Step, state: State) -> tuple[Tensor, ...]:
    *_, log_probs, tokens = _score(decode, step, state)
    _advance(state, log_probs, log_probs, tokens)
    return ()


def _advance(state: State, *offers: Tensor) -> None:
    beams.advance_beams(*offers, state.rules, state.scores, state.paths, state.cursor, state.ranked)
