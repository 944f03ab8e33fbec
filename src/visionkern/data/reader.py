"""Decodes pages and frames, a little ahead of the model."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from . import output
from .inputs import Item, cause
from .pages import Pages, open_pages

# One run of pictures is decoded while the last is used. A run ends at either limit.
_RUN_PICTURES, _RUN_BYTES = 4, 32 << 20


class Picture(NamedTuple):
    item: Item
    image: Path | Image.Image | None  # a plain image is left to the model's own reader
    time: float | None = None
    error: str | None = None


class Reader:
    def __init__(self, dpi: float, stills: Callable[[Item], Path] | None = None) -> None:
        """`stills` names the JPEG that each page or frame is also saved as."""
        self._dpi, self._stills = dpi, stills
        self._decoder = ThreadPoolExecutor(1, "visionkern-decoder")  # PDFium allows no more
        self._open: tuple[str, Pages] | None = None

    def pictures(self, items: Iterator[Item]) -> Iterator[Picture]:
        coming = self._decoder.submit(self._run, items)
        while run := coming.result():
            coming = self._decoder.submit(self._run, items)
            while run:
                yield run.popleft()

    def read(self, item: Item) -> Picture:
        path = item.file.path
        if item.file.error:
            return Picture(item, None, error=item.file.error)
        if item.file.unit is None:
            return Picture(item, Path(path))
        try:
            if self._open and self._open[0] != path:
                self._close_file()
            self._open = self._open or (path, open_pages(Path(path), self._dpi))
            image = self._open[1].read(item.part)
        except Exception as error:
            return Picture(item, None, error=cause(error))
        if self._stills:
            try:
                content = output.encoded(image, ".jpg", quality=95)
            except (OSError, ValueError) as error:
                reason = f"it cannot be saved as a JPEG ({cause(error)}); write .jsonl"
                return Picture(item, None, error=reason)
            output.write_file(content, iter([self._stills(item)]), overwrite=True)
        return Picture(item, image, self._open[1].time)

    def close(self) -> None:
        self._decoder.shutdown(cancel_futures=True)
        self._close_file()

    def _run(self, items: Iterator[Item]) -> deque[Picture]:
        run, held = deque[Picture](), 0
        for item in items:
            run.append(self.read(item))
            if isinstance(image := run[-1].image, Image.Image):
                held += 4 * image.width * image.height
            if len(run) == _RUN_PICTURES or held >= _RUN_BYTES:
                break
        return run

    def _close_file(self) -> None:
        if self._open:
            (_, pages), self._open = self._open, None
            pages.close()
