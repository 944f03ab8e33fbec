"""How tokens are chosen. Most names and their meanings are those of transformers' `generate`."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Literal

from ..checks import expect_number
from ..ops.beams import MAX_BEAMS
from ..reference.beams import Rules
from .repeats import FEWEST_LOOP_TOKENS


@dataclass(frozen=True)
class SearchSettings:
    decoder_start_token_id: int
    eos_token_id: int
    bos_token_id: int | None = None
    forced_bos_token_id: int | None = None  # the first token
    forced_eos_token_id: int | None = None  # the last token at the length limit
    other_eos_token_id: int | None = None  # ends an answer too; only for a search with one beam
    max_new_tokens: int = 1024
    min_new_tokens: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False
    no_repeat_ngram_size: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    seed: int | None = None  # None draws from torch's global generator
    loop_tokens: int | None = None  # an answer is cut off once so many only repeat; only for one beam

    def __post_init__(self) -> None:
        expect_number("max_new_tokens", self.max_new_tokens, 1, whole=True)
        expect_number("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens, whole=True)
        expect_number("num_beams", self.num_beams, 1, MAX_BEAMS, whole=True)
        expect_number("length_penalty", self.length_penalty, -20, 20)
        expect_number("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, whole=True)
        if self.early_stopping not in (True, False, "never"):
            raise ValueError(f"early_stopping must be True, False or 'never', not {self.early_stopping!r}")
        if self.do_sample not in (True, False):
            raise TypeError(f"do_sample must be True or False, not {self.do_sample!r}")
        if self.do_sample:
            expect_number("temperature", self.temperature, 1e-5)
            expect_number("top_k", self.top_k, 0, whole=True)
            expect_number("top_p", self.top_p, 0, 1)
        if self.seed is not None:
            expect_number("seed", self.seed, 0, 2**63, whole=True)
        if self.loop_tokens is not None:
            expect_number("loop_tokens", self.loop_tokens, FEWEST_LOOP_TOKENS, whole=True)
            object.__setattr__(self, "loop_tokens", int(self.loop_tokens))
            if self.num_beams > 1:
                raise ValueError(f"loop_tokens needs num_beams=1, not {self.num_beams}")
        for name in "max_new_tokens", "num_beams":  # their product would overflow a narrow numpy integer
            object.__setattr__(self, name, int(getattr(self, name)))

    @property
    def rules(self) -> Rules:
        return self.rules_after(())

    def rules_after(self, lead: Sized) -> Rules:
        """What the device needs of these, where the start token follows some others."""
        # An n-gram longer than any answer bans nothing, whatever its length.
        ngram = min(self.no_repeat_ngram_size, self.max_new_tokens + 1)
        tokens = self.bos_token_id, self.eos_token_id, self.forced_bos_token_id, self.forced_eos_token_id
        counts = self.num_beams, len(lead) + self.max_new_tokens, len(lead) + int(self.min_new_tokens), ngram
        return Rules._make(
            -1 if value is None else int(value) for value in (*counts, *tokens, self.other_eos_token_id)
        )
