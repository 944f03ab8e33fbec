"""Non-maximum suppression of clustered boxes."""

from .case import Case

CASES: tuple[Case, ...] = ()
