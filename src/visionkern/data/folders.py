"""Finds the images that an annotation file names."""

import os
import unicodedata
from pathlib import Path, PureWindowsPath


def name_parts(name: str) -> tuple[str, ...]:
    """A path's folders and file in NFC, whichever system wrote it."""
    path = PureWindowsPath(unicodedata.normalize("NFC", name))
    return path.parts[1:] if path.anchor else path.parts


class ImageFolder:
    def __init__(self, *roots: Path) -> None:
        self.roots = roots
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, name: str) -> Path:
        """The file, or else where it was expected."""
        parts = name_parts(name)
        # Of an absolute path or a URL, only the end need hold on this machine.
        foreign = bool(PureWindowsPath(name).anchor) or "://" in name
        for start in range(len(parts) if foreign else 1):
            for root in self.roots:
                if found := self._spelled(root, parts[start:]):
                    return found
        if foreign and os.path.isfile(name):
            return Path(name)
        return self.roots[0].joinpath(*(parts[-1:] if foreign else parts))

    def _spelled(self, path: Path, parts: tuple[str, ...]) -> Path | None:
        """The path as the disk spells it: macOS decomposes accents, and Linux tells the two forms apart."""
        for part in parts:
            if path not in self._listings:
                names = [*os.listdir(path), ".."] if os.path.isdir(path) else []
                self._listings[path] = {unicodedata.normalize("NFC", name): name for name in names}
            if part not in self._listings[path]:
                return None
            path /= self._listings[path][part]
        return path
