"""Checks of what a user gives, and of what a model gives back."""

import math
from numbers import Integral, Real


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
