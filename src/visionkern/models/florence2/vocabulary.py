"""Florence-2's tokens: BART's, then 1024 for places and structure."""

import json
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ...checks import expect_unicode
from ...data import hub
from ...data.checkpoint import Checkpoint
from ...nn import LocationQuantizer
from ..tokens import keep_literal

BINS = 1000
IMAGE_TOKEN = "<image>"

# Its tokenizer.json is Florence-2's, byte for byte. Some fine-tunes ship none.
_TOKENIZER_SOURCE = "facebook/bart-large-cnn"


def _pairs(*names: str) -> list[str]:
    return [tag for name in names for tag in (f"<{name}>", f"</{name}>")]


# Microsoft's files lack these; its code adds them in this order.
EXTRA_TOKENS = [
    *_pairs("od", "ocr"),
    *(f"<loc_{i}>" for i in range(BINS)),
    *_pairs("cap", "ncap", "dcap", "grounding", "seg"),
    "<sep>",
    *_pairs("region_cap", "region_to_desciption", "proposal", "poly"),
    "<and>",
]


def _barts_tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(hub.download(_TOKENIZER_SOURCE, ["tokenizer.json"]) / "tokenizer.json"))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in EXTRA_TOKENS])
        keep_literal(tokenizer)

        def find(token: str) -> int:
            if (found := tokenizer.token_to_id(token)) is None:
                raise ValueError(f"tokenizer.json is not BART's: it lacks {token}")
            return found

        self.bos, self.pad, self.eos = (find(token) for token in ("<s>", "<pad>", "</s>"))
        self.sep, self.poly_start, self.poly_end = (find(token) for token in ("<sep>", "<poly>", "</poly>"))
        self.locations = range(find("<loc_0>"), find("<loc_0>") + BINS)
        if find(f"<loc_{BINS - 1}>") != self.locations[-1]:
            raise ValueError("tokenizer.json does not have the location tokens in order")
        self.structure = {self.bos, self.pad, self.eos, *map(find, EXTRA_TOKENS)}
        self.quantizer = LocationQuantizer(BINS, first_token=self.locations.start)
        # Rows past these are padding that was never trained, and <image> is one of them.
        self.size: int = tokenizer.get_vocab_size()
        self.size -= tokenizer.token_to_id(IMAGE_TOKEN) == self.size - 1

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Vocabulary":
        text = checkpoint.text("tokenizer.json")
        try:
            tokenizer = _barts_tokenizer() if text is None else Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            problem = "is missing, and BART's could not stand in" if text is None else "is damaged"
            raise checkpoint.error(f"tokenizer.json {problem}: {error}") from None
        added = checkpoint.json("added_tokens.json")
        tokenizer.add_tokens(
            [token for token in sorted(added, key=added.__getitem__) if tokenizer.token_to_id(token) is None]
        )
        return cls(tokenizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.tokenizer,)  # see `keep_literal`

    @cached_property
    def _with_tags(self) -> Tokenizer:
        stored = json.loads(self.tokenizer.to_str())
        for token in stored["added_tokens"]:
            token["special"] = token["content"] in ("<s>", "<pad>", "</s>", IMAGE_TOKEN)
        tokenizer = Tokenizer.from_str(json.dumps(stored))
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(self, text: str, *, tags: bool = False) -> list[int]:
        """With `tags`, special tokens are matched, all but those that frame a prompt."""
        expect_unicode("prompt", text)
        return (self._with_tags if tags else self.tokenizer).encode(text, add_special_tokens=False).ids

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text of a whole run of tokens: a character may span several."""
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=False).strip()
