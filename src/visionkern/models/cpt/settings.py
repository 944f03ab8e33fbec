"""How a question is put: the colours, their opacity and the sentence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

from ...checks import expect_number, expect_unicode

RGB = tuple[int, int, int]
Colors = str | Sequence[str] | Mapping[str, Sequence[int]]

# The authors' shades, which they searched for with VinVL.
PALETTE: Mapping[str, RGB] = MappingProxyType(
    {
        "red": (240, 0, 30),
        "blue": (0, 10, 255),
        "yellow": (255, 255, 25),
        "purple": (155, 50, 210),
        "green": (0, 255, 0),
    }
)
ALPHA = 127 / 255
MAX_REGIONS = 1000

_QUERY, _BLANK = "{query}", "{color}"


@dataclass(frozen=True)
class Cloze:
    """A sentence with a blank. The blank is not marked in the text, so no user's words can pass for it."""

    before: str
    after: str = ""

    def fill(self, word: str) -> str:
        """The sentence with `word` in its blank."""
        return self.before + word + self.after


@dataclass(frozen=True)
class Settings:
    colors: Colors = "red"
    alpha: float = ALPHA
    fill: Literal["mask", "box"] = "mask"  # a region without a mask is always a box
    template: str = f"{_QUERY} is in {_BLANK} color."
    contrast: bool = False  # score against `none_word`, which tuning teaches
    none_word: str = "none"
    iou_threshold: float = 0.5  # regions that overlap this much never share a copy
    max_regions: int = 100  # of a detector's

    def __post_init__(self) -> None:
        object.__setattr__(self, "colors", read_colors(self.colors))
        expect_alpha(self.alpha)
        expect_number("iou_threshold", self.iou_threshold, 0, 1)
        expect_number("max_regions", self.max_regions, 1, MAX_REGIONS, whole=True)
        for name, kind in ("alpha", float), ("iou_threshold", float), ("max_regions", int):
            object.__setattr__(self, name, kind(getattr(self, name)))  # JSON takes no numpy number
        if self.fill not in ("mask", "box"):
            raise ValueError(f"fill must be 'mask' or 'box', not {self.fill!r}")
        if not isinstance(self.contrast, bool):
            raise TypeError(f"contrast must be True or False, not {self.contrast!r}")
        if not isinstance(self.template, str) or {self.template.count(x) for x in (_QUERY, _BLANK)} != {1}:
            raise ValueError(
                f"template must hold {_QUERY} and {_BLANK} once each, as {Settings.template!r} does, "
                f"not {self.template!r}"
            )
        expect_words([*self.palette, self.none_word])

    @property
    def palette(self) -> dict[str, RGB]:
        assert isinstance(self.colors, dict)
        return self.colors

    @property
    def words(self) -> list[str]:
        """What the scorer is asked about: the colours in order, then with `contrast` the word for none."""
        return [*self.palette, *[self.none_word] * self.contrast]

    @property
    def query_comes_first(self) -> bool:
        return self.template.index(_QUERY) < self.template.index(_BLANK)

    def cloze(self, expression: str) -> Cloze:
        expect_unicode("expression", expression)
        if not (query := expression.replace(".", "").strip()):
            raise ValueError(f"the expression {expression!r:.40} has no words; give one like 'the left dog'")
        # Splitting first keeps a "{color}" in the query from becoming the blank.
        before, after = (part.replace(_QUERY, query) for part in self.template.split(_BLANK))
        return Cloze(before, after)


def read_colors(colors: Any) -> dict[str, RGB]:
    """From words of the palette, or a mapping of any words to their RGB."""
    if not isinstance(colors, Mapping):
        words = [colors] if isinstance(colors, str) else colors
        if not isinstance(words, Sequence) or not all(isinstance(w, str) and w in PALETTE for w in words):
            raise ValueError(
                f"colors must be among {', '.join(PALETTE)}, or a mapping such as "
                f"{{'orange': (255, 128, 0)}}, not {colors!r:.80}"
            )
        expect_words(words)
        colors = {word: PALETTE[word] for word in words}
    expect_words(list(colors))
    read = {word: read_rgb(rgb) for word, rgb in colors.items()}
    if len(set(read.values())) < len(read):
        raise ValueError(f"each colour needs an RGB of its own, but these are {read}")
    return read


def read_rgb(rgb: Any) -> RGB:
    try:
        red, green, blue = rgb
        for value in rgb:
            expect_number("a channel", value, 0, 255, whole=True)
    except (TypeError, ValueError):
        raise ValueError(f"an RGB colour is three whole numbers from 0 to 255, not {rgb!r:.60}") from None
    return int(red), int(green), int(blue)


def expect_words(words: Sequence[str]) -> None:
    if isinstance(words, str) or not words or not all(isinstance(w, str) and w.strip() for w in words):
        raise ValueError(f"the colour words must be one or more words in a list, not {words!r:.80}")
    if len(set(words)) < len(words):
        raise ValueError(f"no colour word may come twice, or be the word for none: {list(words)}")


def expect_alpha(alpha: float) -> None:
    expect_number("alpha, the tint's opacity,", alpha, 0, 1)
    if round(alpha * 255) == 0:
        raise ValueError(f"an alpha of {alpha} tints nothing; the least is 1/255, and the default 127/255")
