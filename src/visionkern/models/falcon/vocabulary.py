"""Falcon's tokens. The special ones are spelled <|name|>, and are found by name."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from ...checks import expect_unicode
from ...data.checkpoint import Checkpoint
from ..tokens import keep_literal

_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")


class Specials(NamedTuple):
    """The ids that the module itself needs."""

    opening: tuple[int, ...]  # before an image's patches
    coord: int
    size: int


class Vocabulary:
    def __init__(self, files: Mapping[str, str]) -> None:
        """`files` are the texts of the tokenizer's files, which a saved checkpoint repeats."""
        self.files = dict(files)
        stored = json.loads(files["tokenizer.json"])
        for token in stored["added_tokens"]:
            token["special"] |= bool(re.fullmatch(r"<\|.+\|>", token["content"]))
        self.tokenizer = Tokenizer.from_str(json.dumps(stored))
        keep_literal(self.tokenizer)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "Vocabulary":
        files = {name: text for name in _FILES if (text := checkpoint.text(name)) is not None}
        if "tokenizer.json" not in files:
            raise checkpoint.error("tokenizer.json is missing; copy it from the model that this came from")
        try:
            return cls(files)
        except Exception as error:  # the library raises nothing narrower
            raise checkpoint.error(f"tokenizer.json is damaged: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.files,)  # see `keep_literal`

    def __getitem__(self, name: str) -> int:
        if (found := self.tokenizer.token_to_id(f"<|{name}|>")) is None:
            raise ValueError(f"tokenizer.json is not Falcon's: it lacks <|{name}|>")
        return found

    def specials(self, boxes: bool) -> Specials:
        opening = self["image_cls"], *(self[f"image_reg_{i}"] for i in range(1, 5))
        return Specials(opening, *((self["coord"], self["size"]) if boxes else (-1, -1)))

    def encode(self, text: str) -> list[int]:
        expect_unicode("prompt", text)
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, token_ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=False).strip()
