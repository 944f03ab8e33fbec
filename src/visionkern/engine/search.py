"""The host's half of a beam search: its finished hypotheses, and when to stop.

Which beams go on never depends on either, so the device can run ahead. Greedy search and sampling are cases
of this search, and it chooses as transformers' `generate` does.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..checks import not_finite
from .repeats import ends_in_loop, spelled
from .settings import SearchSettings


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...]  # from the start token on
    log_probs: tuple[float, ...]  # the model's, per token; 0 for one that was forced
    score: float
    truncated: bool = False


class _Link(NamedTuple):
    token: int
    log_prob: float
    before: "_Link | None"

    def path(self) -> tuple[tuple[int, ...], tuple[float, ...]]:
        """The tokens up to this one, and their log-probabilities."""
        links = [self]
        while links[-1].before is not None:
            links.append(links[-1].before)
        tokens, log_probs, _ = zip(*reversed(links), strict=True)
        return tokens, log_probs


class Search:
    def __init__(self, settings: SearchSettings) -> None:
        self.settings, self.steps = settings, 0
        self.answer = ""  # so far, as `repeats.py` spells it; only a search with one beam has it
        self._beams = [(0.0, _Link(settings.decoder_start_token_id, 0.0, None))]
        self._finished: list[tuple[float, _Link, bool]] = []  # with its score, and whether it was cut off

    @property
    def done(self) -> bool:
        return not self._beams

    @property
    def best(self) -> Hypothesis:
        score, last, truncated = self._finished[0]
        return Hypothesis(*last.path(), score, truncated)

    def open_beams(self) -> list[tuple[float, tuple[int, ...]]]:
        """Their scores and tokens, in the order in which the device holds them."""
        return [(score, last.path()[0]) for score, last in self._beams]

    def follow(self, ranked: list[list[float]]) -> None:
        """Takes in one step's candidates, as `advance_beams` ranked them."""
        if math.isnan(ranked[0][0]):
            raise not_finite("the model's logits")
        settings = self.settings
        self.steps += 1
        if settings.num_beams == 1:
            self.answer += spelled(int(ranked[0][2]))
        last = self.steps == settings.max_new_tokens or self._loops()
        beams: list[tuple[float, _Link]] = []
        for rank, (score, parent, token, log_prob) in enumerate(ranked):
            if score == -math.inf:
                break
            link = _Link(int(token), log_prob, self._beams[int(parent)][1])
            ends = token in (settings.eos_token_id, settings.other_eos_token_id)
            if not last and not ends:
                beams.append((score, link))
            elif rank < settings.num_beams:
                cut = last and (not ends or settings.rules.forced_at(self.steps - 1) >= 0)
                self._finished.append((self._normalised(score, self.steps), link, cut))
        self._finished = sorted(self._finished, key=lambda each: -each[0])[: settings.num_beams]
        if not beams and not self._finished:
            raise ValueError("every token is banned; change no_repeat_ngram_size or lower min_new_tokens")
        settled = beams and self._settled(beams[0][0])
        self._beams = [] if settled else beams[: settings.num_beams]

    def _loops(self) -> bool:
        tokens, fewest = self.settings.loop_tokens, self.settings.min_new_tokens
        return tokens is not None and self.steps >= fewest and ends_in_loop(self.answer, tokens)

    def _normalised(self, score: float, length: int) -> float:
        return score / length**self.settings.length_penalty

    def _settled(self, leading: float) -> bool:
        """Whether enough beams have finished, and the leading open one is not expected to beat them."""
        settings = self.settings
        if len(self._finished) < settings.num_beams:
            return False
        worst = self._finished[-1][0]
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            return self._normalised(leading, settings.max_new_tokens) <= worst
        return self._normalised(leading, self.steps) <= worst or settings.early_stopping is True
