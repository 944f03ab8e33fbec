"""Lists of images and their captions: CSV, TSV, JSON Lines, or any annotation file that has captions."""

import csv
import io
import re
from pathlib import Path
from typing import Any

from . import fields
from .annotations import image_roots, read_dataset
from .dataset import Sample, folded
from .folders import ImageFolder

_COLUMNS = ("file_name", "filename", "image"), ("caption", "text")
_STRAY_QUOTE = re.compile(r'\t"(?!(?:[^"\t]|"")*"(?:[\t\r\n]|$))')  # it opens a field, and does not close it


def read_captions(path: Path, images: Path | None) -> list[Sample]:
    """Samples without instances. Those of a list have no size, as no image is opened."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", ".jsonl"):
        samples = [each for each in read_dataset(path, images).samples if each.caption is not None]
    else:
        samples, problems, finder = [], fields.Problems(path), ImageFolder(*image_roots(path.parent, images))
        for line, row in _rows(path):
            with problems.of(f"line {line}"):
                name, caption = _fields(fields.parse_json(row) if isinstance(row, str) else row)
                if name.strip() or caption.strip():
                    image = finder.find(fields.name(name, "its file name"))
                    samples.append(Sample(line, image, (0, 0), (), caption))
        problems.raise_any()
    if not samples:
        raise ValueError(f"{path} has no captions")
    return samples


def _rows(path: Path) -> list[tuple[int, Any]]:
    text = fields.read_text(path)
    if path.suffix.lower() == ".jsonl":
        return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    header = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t|", key=header.count)
    # Spreadsheets quote between tabs too, and scripts leave a caption's own quotes as they are.
    bare = delimiter == "\t" and _STRAY_QUOTE.search(text)
    reader = csv.DictReader(
        io.StringIO(text.lstrip(), newline=""),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
        restval="",
    )
    try:
        _fields(dict.fromkeys(reader.fieldnames or (), ""))
        return [(reader.line_num, row) for row in reader]
    except (csv.Error, ValueError) as error:
        raise ValueError(f"{path}: line {reader.line_num}: {error}") from None


def _fields(row: Any) -> tuple[str, str]:
    if not isinstance(row, dict):
        raise ValueError(f"must be an object, not {row!r:.60}")
    if any(row.get(None, ())):
        raise ValueError("it has more fields than the header; put quotes around a caption that has a comma")
    named = {folded(name).replace(" ", "_"): value for name, value in row.items() if name is not None}
    found = [named[name] or "" for names in _COLUMNS for name in [x for x in names if x in named][:1]]
    if len(found) < len(_COLUMNS):
        raise ValueError(f"it needs a file_name and a caption, but has {', '.join(named) or 'nothing':.200}")
    return fields.string(found[0], "its file name"), fields.string(found[1], "its caption")
