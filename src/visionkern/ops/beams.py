"""The private ops of beam search. `reference/beams.py` describes the state that they share."""

import torch
from torch import Tensor

from ..reference import beams as reference
from .checks import expect, expect_writable
from .registry import define

MAX_BEAMS = 256
MAX_POSITIONS = 1 << 24

_INT, _FLOAT = (torch.int32,), (torch.float32,)


def _expect_state(paths: Tensor, cursor: Tensor, rules: Tensor) -> tuple[int, int, int]:
    expect("paths", paths, ("requests", 2, "beams", "positions"), _INT)
    requests, _, beams, positions = paths.shape
    if not (1 <= beams <= MAX_BEAMS and positions <= MAX_POSITIONS):
        raise ValueError(
            f"paths hold 1 to {MAX_BEAMS} beams of up to {MAX_POSITIONS} positions, not {list(paths.shape)}"
        )
    expect("cursor", cursor, (requests, 4, beams), _INT)
    expect("rules", rules, (requests, len(reference.Rules._fields)), _INT)
    return requests, beams, positions


def _banned_outputs(paths: Tensor, cursor: Tensor, rules: Tensor) -> tuple[Tensor]:
    requests, beams, positions = _expect_state(paths, cursor, rules)
    return (paths.new_empty((requests * beams, 2 + positions)),)


# The tokens that may not follow each beam, among -1s: the ends while it is too soon, and those that would
# repeat an n-gram.
banned_tokens = define(
    "banned_tokens(Tensor paths, Tensor cursor, Tensor rules) -> Tensor",
    _banned_outputs,
    reference.banned_tokens,
)


def _advance_outputs(
    gains: Tensor,
    log_probs: Tensor,
    tokens: Tensor,
    rules: Tensor,
    scores: Tensor,
    paths: Tensor,
    cursor: Tensor,
    ranked: Tensor,
) -> tuple[()]:
    requests, beams, _ = _expect_state(paths, cursor, rules)
    expect("gains", gains, (requests * beams, "candidates"), _FLOAT)
    expect("log_probs", log_probs, gains.shape, _FLOAT)
    expect("tokens", tokens, gains.shape, (torch.int64,))
    expect("scores", scores, (requests, beams), _FLOAT)
    expect("ranked", ranked, (requests, "steps", gains.shape[1], 4), _FLOAT)
    if not (ranked.shape[1] and 1 <= gains.shape[1] <= 2 * MAX_BEAMS):
        raise ValueError(
            f"ranked holds a step or more of 1 to {2 * MAX_BEAMS} candidates, not {list(ranked.shape)}"
        )
    expect_writable(scores=scores, paths=paths, cursor=cursor, ranked=ranked)
    return ()


# Ranks the candidates of a request's beams, and makes beams of the best that do not end. Each beam lists its
# candidates by falling gain, which is what one adds to its score. Ties go to the lower beam. A NaN at the
# head of a beam's log_probs ends the request, and its ranked scores are NaN.
advance_beams = define(
    "advance_beams(Tensor gains, Tensor log_probs, Tensor tokens, Tensor rules, Tensor(a!) scores, "
    "Tensor(b!) paths, Tensor(c!) cursor, Tensor(d!) ranked) -> ()",
    _advance_outputs,
    reference.advance_beams,
)
