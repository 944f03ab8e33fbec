"""Lists of images and their captions: CSV, TSV, JSON Lines, or any annotation file that has captions."""

import csv
import io
import os
import re
from pathlib import Path
from typing import Any

from . import fields
from .annotations import read_dataset
from .answers import JSON_LINES
from .dataset import Sample, folded
from .folders import NamedImages

_NAMES, _CAPTIONS = ("file_name", "filename", "image"), ("caption", "text")
_ABOVE_HEADER = 100  # lines, at most
# It opens a field, and does not close it. With both tabs and line ends inside, it is several rows.
_STRAY_QUOTE = re.compile(r'\t"(?!(?:(?:[^"\t]|"")*|(?:[^"\r\n]|"")*)"(?:[\t\r\n]|$))')


def read_captions(path: Path, images: Path | None) -> list[Sample]:
    """Samples without instances. Those of a list have no size, as no image is opened."""
    if path.suffix.lower() not in (".csv", ".tsv", ".txt", *JSON_LINES):
        samples = [each for each in read_dataset(path, images).samples if each.caption is not None]
    else:
        samples, problems, finder = [], fields.Problems(path), NamedImages(path.parent, images)
        text = fields.read_text(path)
        rows = fields.numbered_lines(text) if path.suffix.lower() in JSON_LINES else _table(path, text)
        for line, row in rows:
            with problems.of(f"line {line}"):
                name, caption, others = _fields(fields.parse_json(row) if isinstance(row, str) else row)
                if name.strip() or caption.strip():
                    fields.name(name, "its file name")
                    samples.append(Sample(line, finder.meant(name, **others), (0, 0), (), caption))
        problems.raise_any()
    if not samples:
        raise ValueError(f"{path} has no captions")
    return samples


def _table(path: Path, text: str) -> list[tuple[int, dict[str | None, Any]]]:
    lines = io.StringIO(text, newline="").readlines()
    above, delimiter, header = _header(path, lines)
    # Spreadsheets quote between tabs too, and scripts leave a caption's own quotes as they are.
    bare = delimiter == "\t" and _STRAY_QUOTE.search("".join(lines[above:]))
    reader = csv.DictReader(
        lines[above:],
        header,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
        restval="",
    )
    try:
        return [(above + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise ValueError(f"{path}: line {above + reader.reader.line_num}: {error}") from None


def _header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line, delimiter and names. A title, or Excel's `sep=`, may stand above it."""
    delimiters = ",;\t|"
    for number, line in enumerate(lines[: _ABOVE_HEADER + 1], 1):
        if stated := re.match(r'"?sep=([^"\r\n])', line, re.IGNORECASE):
            delimiters += stated[1]
        for delimiter in delimiters if len(line) < csv.field_size_limit() else "":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter, skipinitialspace=True))
            names = [_column(cell) for cell in cells]
            if set(names) & set(_NAMES) and set(names) & set(_CAPTIONS):
                if twice := [name for name in (*_NAMES, *_CAPTIONS) if names.count(name) > 1]:
                    raise ValueError(f"{path}: line {number}: two columns are named {twice[0]}; rename one")
                return number, delimiter, names
    first = next((line.strip() for line in lines if line.strip()), "")
    raise ValueError(f"{path}: its header needs a file_name and a caption, but it starts with {first!r:.200}")


def _column(name: str) -> str:
    return folded(name).replace(" ", "_")


def _fields(row: Any) -> tuple[str, str, dict[str, Any]]:
    """The file name, the caption, and any further columns that name the image."""
    if not isinstance(row, dict):
        raise ValueError(f"must be an object, not {row!r:.60}")
    if "schema_version" in row:  # a result of `run` or `label`, whose source starts from the working folder
        if row.keys() & {"page", "frame"}:
            raise ValueError("it is of a page or a frame, which only `label`'s COCO file saves; give that")
        row = row | {"file_name": os.path.abspath(fields.string(row.get("source"), "its source"))}
        row.pop("caption", None)  # what was asked
    if any(row.get(None, ())):
        raise ValueError("it has more fields than the header; put quotes around a caption that has a comma")
    named = {_column(key): value or "" for key, value in row.items() if key is not None}
    names, captions = ([key for key in keys if key in named] for keys in (_NAMES, _CAPTIONS))
    if not (names and captions):
        raise ValueError(f"it needs a file_name and a caption, but has {', '.join(named) or 'nothing':.200}")
    name, caption = fields.string(named[names[0]], "its file name"), named[captions[0]]
    return name, fields.string(caption, "its caption"), {key: named[key] for key in names[1:]}
