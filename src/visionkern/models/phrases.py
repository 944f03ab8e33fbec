"""The noun phrases of an English sentence, through TextBlob, which is imported at the first one."""

import functools
import re
import unicodedata
from typing import Any

from ..extras import needs_extra
from ..guard import Guard

# A sentence becomes one letter a token: Article, other Determiner, adJective, Noun, pluralS, Verb, verb in
# -s (Z), Participle, "can" (K), auXiliary, Owner or number, preposition (I), Conjunction or comma, or "-".
_BY_TAG = {"DT": "D", "JJ": "J", "JJR": "J", "JJS": "J", "NN": "N", "NNP": "N", "NNS": "S", "NNPS": "S"}
_BY_TAG |= {"VB": "V", "VBP": "V", "VBZ": "Z", "VBG": "P", "VBN": "P", "PRP$": "O", "CD": "O", "POS": "O"}
_BY_TAG |= {"IN": "I", "CC": "C", ",": "C"}
_BY_WORD = dict.fromkeys(("a", "an", "the"), "A") | {"can": "K", "that": "-"}
_BY_WORD |= dict.fromkeys(("is", "are", "am", "be", "been", "being", "has", "have", "do", "does"), "X")
_BY_WORD |= dict.fromkeys(("'re", "'ve", "'ll", "'d", "'m"), "X")
# The tagger gives each word its commonest tag wherever it stands, so "bear", "sink" and "stop" are verbs and
# "orange" is an adjective. These go by the neighbours.
_REPAIRS = (
    (r"(?<=[AJO])P(?=[JNS])", "J"),  # a parked car
    (r"(?<=[AJO])[VZK]", "N"),  # a bear, two sinks
    (r"(?:^|(?<=[NI])|(?<=[NS]C))V(?![ADO])", "N"),  # stop sign, teddy bear, toilet and sink
    (r"(?<=N)K(?![VX])", "N"),  # trash can
    (r"([AO]J*)J(?![JNSP]|C+[JP])", r"\1N"),  # an orange, but not a yellow and black bowl
)
_PHRASE = re.compile(r"[AD]?J*[NS]+")
_CLITIC = re.compile(r"(?<=\w)['\u2019](s|re|ve|ll|d|m)$", re.IGNORECASE)
_TOKEN = re.compile(r"\w+(?:(?:[-'\u2019&]|(?<=\d)[.,](?=\d))\w+)*|\S")
_LEXICON = Guard()  # TextBlob's seems ready as soon as it has begun to fill


def one_sentence(texts: list[str]) -> str:
    """The prompt of the task `ground`."""
    if len(texts) != 1:
        raise ValueError(f"ground takes one sentence as its prompt, not {len(texts)}; detect takes a list")
    return texts[0]


def noun_phrases(sentence: str) -> list[tuple[int, int]]:
    """Half-open spans of characters, in order."""
    spans = _tokens(sentence)
    letters = _letters([sentence[start:end] for start, end in spans]) if spans else ""
    for pattern, replacement in _REPAIRS:
        letters = re.sub(pattern, replacement, letters)
    return [(spans[found.start()][0], spans[found.end() - 1][1]) for found in _PHRASE.finditer(letters)]


def _tokens(sentence: str) -> list[tuple[int, int]]:
    """TextBlob's own tokenizer rewrites the text, and keeps no offsets."""
    # To `re`, a combining accent is no part of a word.
    marks = {ord(char): "a" for char in set(sentence) if unicodedata.category(char).startswith("M")}
    spans = []
    for token in _TOKEN.finditer(sentence.translate(marks)):
        start, end = token.span()
        if clitic := _CLITIC.search(token.group()):
            spans.append((start, start + clitic.start()))
            start += clitic.start()
        spans.append((start, end))
    return spans


def _letters(tokens: list[str]) -> str:
    words = [_spelling(token) for token in tokens]
    tagged = _LEXICON.run(lambda: _tagger().tag(" ".join(words), tokenize=False), _empty_lexicon)
    letters = ""
    for token, word, (_, tag) in zip(tokens, words, tagged, strict=True):
        if tag == "RB" and word.endswith("ly") and token.istitle() and letters:  # Emily
            tag = "NN"
        letters += "X" if word.endswith("n't") else _BY_WORD.get(word) or _BY_TAG.get(tag, "-")
    return letters


def _spelling(token: str) -> str:
    """As the lexicon has it. The tagger takes what it does not know for a noun, be it an emoji."""
    word = token.lower().replace("\u2019", "'")
    if word in (",", "'s", *_BY_WORD) or word[0].isalnum():
        # It takes any compound for an adjective, though a t-shirt is a shirt.
        return word.rpartition("-")[2] if re.match(r"\w-", word) else word
    return "."


def _empty_lexicon() -> None:
    _tagger()
    from textblob.en import lexicon

    lexicon.__dict__.pop("get", None)  # its first use replaces the method that would fill it
    dict.clear(lexicon)


@functools.cache
def _tagger() -> Any:
    with needs_extra("text", "finding noun phrases"):
        from textblob.en.taggers import PatternTagger
    return PatternTagger()
