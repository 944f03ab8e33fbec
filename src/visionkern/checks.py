"""Checks of what a user gives, and of what a model gives back."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real

# What ultralytics calls them.
_USUAL = {"conf": "threshold", "imgsz": "image_size", "iou": "iou_threshold", "max_det": "max_detections"}
_USUAL |= {"batch": "batch_size", "lr0": "learning_rate", "vid_stride": "every"}
_USUAL |= {f"--{theirs}".replace("_", "-"): f"--{ours}".replace("_", "-") for theirs, ours in _USUAL.items()}


def expect_number(
    name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False
) -> None:
    """Checks an option that a user gave."""
    kind = "a whole number" if whole else "a number"
    if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
        raise TypeError(f"{name} must be {kind}, not {value!r}")
    huge = isinstance(value, int) and value.bit_length() > 1000  # no float holds it
    if huge or not (low <= float(value) <= high and math.isfinite(value)):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {kind} {bounds}, not {value}")


def expect_unicode(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the {what} is not valid Unicode at character {error.start}") from None


def not_finite(what: str = "the model's outputs") -> FloatingPointError:
    return FloatingPointError(f"{what} are not finite: its weights are damaged, or need float32")


def nearest(given: object, known: Iterable[str]) -> str:
    """What to put after a name that is not known."""
    word, spellings = str(given)[:80].lower(), {name.lower(): name for name in known}
    likes = [_USUAL[word]] if _USUAL.get(word) in spellings else get_close_matches(word, spellings, 1, 0.65)
    return f" (did you mean {spellings[likes[0]]!r}?)" if likes else ""
