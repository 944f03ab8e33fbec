"""Repeats in an answer: those that are worth drafting from, and those that are a loop.

An answer is held as a string with a character for each token, since Python searches strings fast.
"""

import sys
from collections.abc import Mapping

MOST_DRAFTED = 3  # a CPU's step of up to four rows mostly waits for the weights
FEWEST_LOOP_TOKENS = 16

_LOOP_TURNS = 4
_MATCHES = (3, 5, 8)  # the last tokens that must have come before, for a draft of one, two and three
_ROWS_A_STEP = 4  # so many drafted rows are taken to cost as much as a step
_TOKENS_A_MISS = 16


def spelled(token: int) -> str:
    return chr(token % (sys.maxunicode + 1))


def ends_in_loop(answer: str, tokens: int) -> bool:
    """Whether so many of its last tokens are one block, four times or more."""
    if len(answer) < tokens:
        return False
    tail = answer[-tokens:]
    period = tail.find(tail[: tokens - tokens // _LOOP_TURNS], 1)
    return period > 0 and tail[period:] == tail[:-period]


class Drafter:
    """Guesses an answer's next tokens, as long as the steps that it saved have paid for its rows."""

    def __init__(self, sequels: Mapping[int, int], ngrams: bool) -> None:
        self._sequels, self._ngrams = sequels, ngrams
        self.rows = self.saved = 0  # the tokens that were drafted, and those of them that were right

    def draft(self, answer: str, most: int) -> list[int]:
        credit = MOST_DRAFTED + len(answer) // _TOKENS_A_MISS + self.saved * _ROWS_A_STEP - self.rows
        most = min(most, credit, MOST_DRAFTED)
        if most < 1 or not answer:
            return []
        if (last := ord(answer[-1])) in self._sequels:
            return [self._sequels[last]]
        guess = ""
        for count, length in enumerate(_MATCHES[:most] if self._ngrams else (), 1):
            if (start := answer.rfind(answer[-length:], 0, -1)) < 0:
                break
            guess = (answer[start + length :][:count] * count)[:count]  # a short period goes round again
        return list(map(ord, guess))
