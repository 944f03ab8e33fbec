"""How far read text is from the true text."""

import unicodedata
from collections.abc import Iterable, Sequence

from ..data.dataset import Dataset
from ..data.result import Result
from . import needs
from .found import paired

_STRAIGHT = str.maketrans("\u2018\u2019\u201a\u201b\u201c\u201d\u201e\u201f", "''''\"\"\"\"")


def character_error_rate(texts: Sequence[str], truths: Sequence[str]) -> float:
    """All the edits over all the true characters, so it can pass 1.

    Both sides are put in NFC, with straight quotes, and one space for each run of white space.
    """
    return _error_rate(_plain(texts), _plain(truths))


def word_error_rate(texts: Sequence[str], truths: Sequence[str]) -> float:
    """As `character_error_rate`, over what white space separates."""
    return _error_rate([text.split() for text in _plain(texts)], [text.split() for text in _plain(truths)])


def ocr_error(dataset: Dataset, results: Iterable[Result]) -> dict[str, float]:
    """Each result's `text` against its annotations' texts, in the order of the file."""
    needs.texts(dataset)
    texts = [found.text for _, found in paired(dataset, results, "text")]
    truths = [needs.true_text(sample) for sample in dataset.samples]
    return {"CER": character_error_rate(texts, truths), "WER": word_error_rate(texts, truths)}


def _plain(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("texts and truths are lists, with a string for each page")
    return [" ".join(unicodedata.normalize("NFC", text).translate(_STRAIGHT).split()) for text in texts]


def _error_rate(texts: Sequence[Sequence[str]], truths: Sequence[Sequence[str]]) -> float:
    if len(texts) != len(truths):
        raise ValueError(f"there are {len(texts)} texts but {len(truths)} truths")
    if not any(truths):
        raise ValueError("the true texts are empty, so there is no rate of error")
    return sum(map(needs.edit_distance(), texts, truths)) / sum(map(len, truths))
