"""What `run --out` writes: pictures, videos, or one Markdown file."""

import glob
import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from ..data import output
from ..data.inputs import File, Inputs, Item
from ..data.result import Result
from ..extras import needs_extra

if TYPE_CHECKING:
    from ..data.video_writer import VideoWriter

VIDEOS, DOCUMENT = (".mp4", ".mov", ".mkv"), ".md"

_FIGURES = "_figures"


class Outputs(ExitStack):
    """Names each file after its input, or as `--out` does, with a number where that name is taken."""

    def __init__(self, out: str, overwrite: bool) -> None:
        super().__init__()
        path = Path(os.path.expanduser(out))
        named = bool(path.suffix) and out.endswith(path.suffix) and not path.is_dir()
        if named and path.suffix.lower() in (".avi", ".webm", ".json", ".jsonl", ".txt", ".pdf"):
            known = ", ".join([*output.PICTURES, *VIDEOS, DOCUMENT])
            raise ValueError(f"--out is a folder or one of {known}; the JSON is on stdout")
        named = named and path.suffix.lower() in (*output.PICTURES, *VIDEOS, DOCUMENT)
        self.folder, self._stem, self._suffix = (
            (path.parent, path.stem, path.suffix) if named else (path, "", "")
        )
        self.kind, self._overwrite = self._suffix.lower(), overwrite
        self._spared, self._names = set[str](), dict[tuple[Path, str, str], Iterator[Path]]()
        self._video: tuple[File, VideoWriter] | None = None
        self._open = self.enter_context(ExitStack())
        self._document: Path | None = None

    def own_folders(self) -> list[Path]:
        """Those in which an earlier run left its pictures."""
        if self.kind != DOCUMENT:
            return [] if self.kind else [self.folder]
        stem = glob.escape(self._stem)
        return [x for number in ("", "-[0-9]*") for x in self.folder.glob(f"{stem}{number}{_FIGURES}")]

    def expect(self, inputs: Inputs) -> None:
        self._spared, self._several = {_key(x.path) for x in inputs.files}, len(inputs.files) > 1
        for file in inputs.files if self.kind in VIDEOS else ():
            if file.unit != "frame" and not file.error:
                raise ValueError(f"{file.source} is no video; give --out a folder, which takes both")
        output.make_folder(self.folder)

    def write(self, item: Item, result: Result) -> Path | None:
        if self.kind == DOCUMENT:
            return self._write_page(item, result)
        if result.error:
            return None
        if item.file.unit == "frame" and self.kind not in output.PICTURES:
            return self._write_frame(item, result)
        suffix = self._suffix or ".png"
        content = output.encoded(result.plot(), suffix, **output.PICTURES[suffix.lower()])
        return self._create(content, self.folder, self._stem or item.stem, suffix)

    def stopped_before(self, item: Item) -> None:
        if self._document:
            output.append(
                self._document, _notice(self._place(item), "and what follows were not read").encode()
            )

    def _create(self, content: bytes, folder: Path, stem: str, suffix: str) -> Path:
        free = (x for x in output.numbered(folder, stem, suffix) if _key(x) not in self._spared)
        path = output.write_file(
            content, self._names.setdefault((folder, stem, suffix), free), self._overwrite
        )
        self._spared.add(_key(path))
        return path

    def _write_frame(self, item: Item, result: Result) -> Path:
        with needs_extra("video", "writing a video"):
            from ..data.video_writer import VideoWriter
        if self._video is None or self._video[0] is not item.file:
            self._open.close()
            path = self._create(b"", self.folder, self._stem or item.file.stem, self._suffix or VIDEOS[0])
            self._video = item.file, VideoWriter(path)
            self._open.callback(self._video[1].close)
        self._video[1].add(result.plot, result.time)
        return self._video[1].path

    def _place(self, item: Item) -> str:
        return str(item) if self._several or not item.file.unit else f"{item.file.unit} {item.number}"

    def _write_page(self, item: Item, result: Result) -> Path:
        """Each page is there as soon as it is read."""
        if not result.error and result.text is None:
            raise output.WriteError(f"this task gives no text for a {DOCUMENT} file; try --model falcon-ocr")
        document = self._document = self._document or self._create(b"", self.folder, self._stem, self._suffix)
        place = self._place(item)
        text = (
            _notice(place, f"could not be read: {result.error}")
            if result.error
            else self._text(item, result, document)
        )
        cut = _notice(place, "was cut off, at --max-new-tokens or in a loop") if result.truncated else ""
        heading = f"<!-- {_literal(place).replace('--', '- -')} -->"
        output.append(document, f"{heading}\n\n{text}{cut}".encode(errors="replace"))
        return document

    def _text(self, item: Item, result: Result, document: Path) -> str:
        from ..models.falcon.layout import Region, markdown

        if result.texts is None or result.quads is not None:
            return f"{result.text}\n\n"
        regions = [Region((0, 0, 0, 0), label, 1) for label in result.labels or ()]
        texts, places = [*result.texts], [i for i, x in enumerate(regions) if x.kind is None]
        folder = document.with_name(document.stem + _FIGURES)
        for number, place, crop in zip(count(1), places, result[places].crops() if places else ()):
            output.make_folder(folder)
            path = self._create(output.encoded(crop, ".png"), folder, f"{item.stem}.{number}", ".png")
            texts[place] = f"![figure]({quote(os.fsencode(f'{folder.name}/{path.name}'))})"
        return f"{markdown(regions, texts)}\n\n"


def _notice(place: str, what: str) -> str:
    return f"> **Missing text:** `{_literal(f'{place} {what}')}`\n\n"


def _literal(text: str) -> str:
    return " ".join(text.replace("`", "'").split())


def _key(path: str | Path) -> str:
    return os.path.realpath(path).casefold()  # some file systems ignore case
