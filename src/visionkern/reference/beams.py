"""The private ops that move a beam search on by a token, without leaving the device.

A search's state has a row for each request:

    rules    int32 [requests, 9]: the fields of `Rules`
    scores   float32 [requests, beams]; -inf where there is no beam
    paths    int32 [requests, 2, beams, positions]: each beam's tokens, and the cache slots that hold them.
             Past its last token a row lists the slots that it may use next.
    cursor   int32 [requests, 4, beams]: the last token, its position, its slot, and the length of the path.
             Where there is no beam the slot is -1 and the length 0.
    ranked   float32 [requests, steps, candidates, 4]: a ring of the latest steps' best candidates, each as
             score, parent, token and log-probability. A score of -inf fills a list that comes up short.

A request with no beam, or whose position lies outside its paths, is left as it is.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LONGEST_BOS_RUN = 3  # Florence-2-large opens with up to three <s>, and without a ban would never stop


class Rules(NamedTuple):
    """A token that is not set is -1."""

    beams: int
    max_new_tokens: int
    min_new_tokens: int
    ngram: int
    bos: int
    eos: int
    forced_bos: int
    forced_eos: int
    other_eos: int = -1

    @property
    def candidates(self) -> int:
        return self.candidates_for(self.beams)

    @staticmethod
    def candidates_for(beams: int) -> int:
        """Twice the beams leaves enough to go on with, even if every beam could also end here."""
        return 1 if beams == 1 else 2 * beams

    def forced_at(self, position: int) -> int:
        if position + 1 == self.max_new_tokens and self.forced_eos >= 0:
            return self.forced_eos
        return self.forced_bos if position == 0 else -1


def banned_tokens(paths: Tensor, cursor: Tensor, rules: Tensor) -> Tensor:
    requests, _, beams, positions = paths.shape
    banned = paths.new_full((requests, beams, 2 + positions), -1)
    for r, rule in enumerate(map(Rules._make, rules.tolist())):
        position, stem = int(cursor[r, 1, 0]), rule.ngram - 1
        if not 0 <= position < positions:
            continue
        if position < rule.min_new_tokens:
            banned[r, :, 0], banned[r, :, 1] = rule.eos, rule.other_eos
        for b, path in enumerate(paths[r, 0, :, : position + 1].tolist()):
            if rule.ngram < 1:
                found = [position] if path[-LONGEST_BOS_RUN:] == [rule.bos] * LONGEST_BOS_RUN else []
            else:
                found = [i for i in range(stem, len(path)) if path[i - stem : i] == path[len(path) - stem :]]
            banned[r, b, 2:][found] = paths[r, 0, b, found]
    return banned.flatten(0, 1)


def advance_beams(
    gains: Tensor,
    log_probs: Tensor,
    tokens: Tensor,
    rules: Tensor,
    scores: Tensor,
    paths: Tensor,
    cursor: Tensor,
    ranked: Tensor,
) -> None:
    beams, positions = paths.shape[2:]
    for r, rule in enumerate(map(Rules._make, rules.tolist())):
        position, alive, rows = int(cursor[r, 1, 0]), scores[r] > -math.inf, slice(r * beams, (r + 1) * beams)
        if not (0 <= position < positions and alive.any()):
            continue
        parents = torch.arange(beams, device=gains.device)[:, None].expand_as(gains[rows])
        offers = torch.stack([scores[r, :, None] + gains[rows], parents, tokens[rows], log_probs[rows]], 2)
        if (forced := rule.forced_at(position)) >= 0:
            offers = offers[:, :1]
            offers[:, 0, 0], offers[:, 0, 2], offers[:, 0, 3] = scores[r], forced, 0
        broken = bool(log_probs[rows][alive, 0].isnan().any())
        offers = offers[(offers[..., 0] > -math.inf) & (not broken)]
        best = offers[offers[:, 0].argsort(descending=True, stable=True)]
        best = best[: max(0, min(rule.candidates, ranked.shape[2]))]
        entries = ranked[r, position % ranked.shape[1]].zero_()
        entries[:, 0] = math.nan if broken else -math.inf
        entries[: len(best)] = best

        last = position + 1 >= min(rule.max_new_tokens, positions)
        going = (best[:, 2] != rule.eos) & (best[:, 2] != rule.other_eos)
        grown = best[going][: 0 if last else min(rule.beams, beams)]
        scores[r], cursor[r, 1], cursor[r, 2], cursor[r, 3] = -math.inf, position + bool(len(grown)), -1, 0
        if count := len(grown):
            paths[r, :, :count, : position + 1] = paths[r, :, grown[:, 1].long(), : position + 1]
            scores[r, :count], paths[r, 0, :count, position + 1] = grown[:, 0], grown[:, 2]
            cursor[r, ::2, :count], cursor[r, 3, :count] = paths[r, :, :count, position + 1], position + 2
