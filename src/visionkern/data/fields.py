"""The values of annotation files, read as people write them. Each error says what would work."""

import io
import json
import math
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .dataset import Box, Spans
from .images import MAX_PIXELS
from .rle import run_lengths

MOST_LISTED = 100


class AnnotationError(ValueError):
    """`problems` has a line for each fault; the message has the first hundred."""

    def __init__(self, source: str, problems: Sequence[str]) -> None:
        super().__init__(source, problems)
        self.source, self.problems = source, list(problems)

    def lines(self) -> list[str]:
        count = len(self.problems)
        if count == 1:
            return [f"{self.source}: {self.problems[0]}"]
        rest = [f"  and {count - MOST_LISTED} more"] if count > MOST_LISTED else []
        shown = [f"  {problem}" for problem in self.problems[:MOST_LISTED]]
        return [f"{self.source} has {count} problems:", *shown, *rest]

    def __str__(self) -> str:
        return "\n".join(self.lines())


class Problems:
    """Collects the faults of a file, so that one run names them all."""

    def __init__(self, source: object) -> None:
        self.source = str(source)
        self.found: list[str] = []

    @contextmanager
    def of(self, place: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.found.append(f"{place}: {str(error).removeprefix(f'{place}: ')}")

    def raise_any(self) -> None:
        if self.found:
            raise AnnotationError(self.source, self.found)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise type(error)(f"{path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start} is not {error.encoding}; save it as UTF-8") from None


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that hold anything. `splitlines` would also cut inside a string, at a form feed, say."""
    lines = (line.strip() for line in io.StringIO(text, newline=None))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def parse_json(content: str) -> Any:
    try:
        return json.loads(content)
    except (RecursionError, ValueError) as error:
        raise ValueError(f"not JSON: {error}") from None


def required(record: Any, key: str) -> Any:
    if not isinstance(record, dict):
        raise ValueError(f"must be an object with {key!r}, not {record!r:.60}")
    if record.get(key) is None:
        raise ValueError(f"has no {key!r}; it has {', '.join(k for k in record if k != key) or 'nothing'}")
    return record[key]


def listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"{what} must be a list, not {value!r:.60}")
    return value


def number(value: Any, what: str) -> float:
    with suppress(OverflowError, TypeError, ValueError):
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    raise ValueError(f"{what} must be a finite number such as 12.5, not {value!r:.60}")


def whole(value: Any, what: str) -> int:
    with suppress(ValueError):
        if type(value) is int or (isinstance(value, str) and value.strip().isdecimal()):
            return int(value)  # through a float, a long id would lose digits
        if number(value, what).is_integer():
            return int(float(value))
    raise ValueError(f"{what} must be a whole number, not {value!r:.60}")


def identifier(value: Any, what: str) -> int | str:
    """7, 7.0 and "7" are one id. Any other string is an id too."""
    if isinstance(value, str) and not value.strip().removeprefix("-").removesuffix(".0").isdecimal():
        return name(value, what)
    return whole(value, what)


def flag(value: Any, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("0", "0.0", "false", "no", "none", "", "1", "1.0", "true", "yes"):
        raise ValueError(f"{what} must be 0 or 1, not {value!r:.60}")
    return word in ("1", "1.0", "true", "yes")


def string(value: Any, what: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"{what} must be a string, not {value!r:.60}")
    return str(value)


def name(value: Any, what: str) -> str:
    if not (text := string(value, what).strip()):
        raise ValueError(f"{what} is empty")
    return unicodedata.normalize("NFC", text)


def image_size(width: Any, height: Any) -> tuple[int, int]:
    size = whole(width, "width"), whole(height, "height")
    if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"its size is {size[0]} x {size[1]}, but an image has 1 to {MAX_PIXELS:,} pixels")
    return size


def corners(bbox: Any) -> Box:
    """Of COCO's x, y, width, height."""
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"bbox must be [x, y, width, height], not {bbox!r:.60}")
    x, y, width, height = (number(value, "each value of bbox") for value in bbox)
    if width < 0 or height < 0:
        raise ValueError(f"bbox {bbox} has a negative size; it must be [x, y, width, height]")
    return x, y, x + width, y + height


def on_image(box: Box, size: tuple[int, int]) -> Box:
    """A box may overhang its image, as some of COCO's do."""
    if box[0] > size[0] or box[1] > size[1] or box[2] < 0 or box[3] < 0:
        raise ValueError(
            f"its box, from ({box[0]:g}, {box[1]:g}) to ({box[2]:g}, {box[3]:g}), lies outside the "
            f"{size[0]} x {size[1]} image; give it in that image's pixels"
        )
    return box


def spans(value: Any, caption: str | None, what: str) -> Spans:
    read = []
    for span in listed(value, what):
        if not isinstance(span, list) or len(span) != 2:
            raise ValueError(f"{what} must be a list of [start, end] characters, not {value!r:.60}")
        if caption is None:
            raise ValueError(f"{what} points into a caption, but the image has no 'caption'")
        start, end = (whole(edge, f"each end of {what}") for edge in span)
        if not 0 <= start < end <= len(caption):
            raise ValueError(
                f"{what} [{start}, {end}] is not inside the caption {caption!r:.80}; "
                f"a span needs 0 <= start < end <= {len(caption)}"
            )
        read.append((start, end))
    return tuple(read)


def segmentation(value: Any, size: tuple[int, int]) -> Any:
    """COCO's polygons or RLE, checked, since pycocotools trusts them with its memory."""
    if not value:
        return None
    if isinstance(value, dict):
        return _rle(value, size)
    try:
        rings = [[float(x) for x in listed(ring, "a ring")] for ring in value]
    except (OverflowError, TypeError, ValueError):
        raise ValueError(f"segmentation must be RLE or [[x, y, x, y, ...], ...], not {value!r:.60}") from None
    for ring in filter(None, rings):
        if len(ring) % 2:
            raise ValueError(f"a polygon has {len(ring)} values, but needs an x and a y for each point")
        if not math.isfinite(sum(ring)) or max(-min(ring), max(ring)) > 10 * max(size):
            raise ValueError(f"a polygon lies far outside the {size[0]} x {size[1]} image; give its pixels")
    return rings


def _rle(value: dict[str, Any], size: tuple[int, int]) -> dict[str, Any]:
    width, height = size
    shape = [whole(side, "an RLE's size") for side in listed(value.get("size"), "an RLE's size")]
    if shape != [height, width]:
        raise ValueError(f"its mask's size is {shape}, but the image's [height, width] is {[height, width]}")
    counts = value.get("counts")
    if isinstance(counts, str):
        # The last character of a run is below "P".
        sound = "0" <= min(counts, default="") <= max(counts, default="") <= "o" and counts[-1] < "P"
        runs = run_lengths(counts) if sound else []
    else:
        runs = counts = [whole(run, "each run of an RLE") for run in listed(counts, "an RLE's counts")]
    if min(runs, default=-1) < 0 or sum(runs) != width * height:
        raise ValueError(f"its mask is damaged: the runs do not cover {width} x {height} pixels")
    return {"size": shape, "counts": counts}
