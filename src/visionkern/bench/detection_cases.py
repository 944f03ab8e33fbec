"""The ops of YOLO-World's neck and head."""

from .case import Case

CASES: tuple[Case, ...] = ()
