"""Finds the images that an annotation file names."""

import filecmp
import os
import re
import unicodedata
import warnings
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from .images import IMAGE_SUFFIXES

Parts = tuple[str, ...]

_IMAGE_FOLDERS = "images", "flickr30k-images", "JPEGImages"
# Label Studio names an image by its place in the server's own storage, and exports it to images/.
# The number is its project's. A year is the user's own folder.
_STORED_ELSEWHERE = re.compile(r"(images|.*\bupload)/(?!(19|20)\d\d/)\d+/[^/]+$|.*\blocal-files/")
_QUERY = re.compile(r"(?<=local-files/)\?d=|\?[^/]*=.*")  # Label Studio's, which holds the path; any other


def name_parts(name: str) -> Parts:
    """A path's folders and file in NFC, whichever system wrote it."""
    path = PureWindowsPath(unicodedata.normalize("NFC", name))
    return path.parts[1:] if path.anchor else path.parts


def relative_name(path: Path, folder: Path) -> str:
    return "/".join(name_parts(os.path.relpath(path, folder)))


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """Sorted, and without hidden ones."""
    return sorted(x for x in folder.glob("[!.]*") if x.suffix.lower() in suffixes and not x.is_dir())


def images_under(folder: Path, deep: bool = True) -> list[Path]:
    found = files_in(folder, *IMAGE_SUFFIXES)
    for inner in sorted(folder.glob("[!.]*")) if deep else ():
        loops = inner.is_symlink() and folder.resolve().is_relative_to(inner.resolve())
        if inner.is_dir() and inner.name not in ("__MACOSX", "@eaDir") and not loops:
            found += images_under(inner)
    return found


def image_roots(folder: Path, images: str | os.PathLike[str] | None) -> list[Path]:
    """Where the images of the annotations in `folder` may be."""
    if images is None:
        return [*(folder / name for name in _IMAGE_FOLDERS if (folder / name).is_dir()), folder]
    if not (root := Path(images).expanduser()).is_dir():
        raise ValueError(f"{images} is not a folder; give the folder that holds the images")
    return [root]


class ImageFolder:
    def __init__(self, *roots: Path) -> None:
        self.roots = roots
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, name: str) -> Path:
        """The file, or else where it was expected."""
        parts, foreign = name_parts(name), _is_foreign(name)
        found = self._search(parts, len(parts) if foreign else 1)
        return found or self.roots[0].joinpath(*(parts[-1:] if foreign else parts))

    def exact(self, parts: Parts) -> Path | None:
        return self._search(parts, 1)

    def _search(self, parts: Parts, endings: int) -> Path | None:
        """The longest of a path's first endings that is under a root."""
        tried = (self._spelled(root, parts[start:]) for start in range(endings) for root in self.roots)
        return next(filter(None, tried), None)

    def _spelled(self, path: Path, parts: Parts) -> Path | None:
        """The path as the disk spells it: macOS decomposes accents, and Linux tells the two forms apart."""
        for part in parts:
            if path not in self._listings:
                names = [*os.listdir(path), ".."] if os.path.isdir(path) and os.access(path, os.R_OK) else []
                self._listings[path] = {unicodedata.normalize("NFC", name): name for name in names}
            # A folder such as /home may be entered and yet not listed.
            if part not in (listing := self._listings[path]) and (listing or not os.path.exists(path / part)):
                return None
            path /= listing.get(part, part)
        return path


class NamedImages(ImageFolder):
    """Those of one annotation file, which lies in `folder`. Two of its images never become one file."""

    def __init__(self, folder: Path, images: str | os.PathLike[str] | None) -> None:
        super().__init__(*image_roots(folder, images))
        self._given = images is not None
        self._names: dict[Path, str] = {}

    def meant(self, name: str, **others: object) -> Path:
        """`others` are the record's further fields that may name its image."""
        found = self._located(name)
        for field, other in others.items():
            # A URL that ends in the name says no more than it.
            if not isinstance(other, str) or ("://" in other and other.endswith(f"/{name}")):
                continue
            if (its := self._located(other)) is None or not its.is_file():
                continue
            if found is None and _unquoted(name.strip())[-1:] == name_parts(its.name):
                found, name = its, other
            elif found is None or not filecmp.cmp(found, its, shallow=False):
                raise ValueError(
                    f"its file name is of {found or name}, but its {field} is of {its}; correct one"
                )
        if found is None:
            return self.find(name.strip())
        if (earlier := self._names.setdefault(found, name)) != name:
            shorter, longer = sorted((_unquoted(earlier.strip()), _unquoted(name.strip())), key=len)
            beside = self._spelled(self.roots[-1], shorter)  # as a.png may be, beside images/a.png
            if longer[len(longer) - len(shorter) :] != shorter or beside not in (None, found):
                raise ValueError(
                    f"{name} and {earlier} are two images, but both would be read from {found}; "
                    "keep each in its own folder, and give the folder that holds those"
                )
        return found

    def _located(self, written: str) -> Path | None:
        # A file's own name may hold a backslash, or end in a space.
        if found := self._search(tuple(unicodedata.normalize("NFC", written).split("/")), 1):
            return found
        name = written.strip()
        here = Path(name) if os.path.isabs(name) and os.path.isfile(name) else None
        if here and not self._given:
            return here
        found = self._under_roots(name, name_parts(name)) or here or self._under_roots(name, _unquoted(name))
        if here and found and not here.samefile(found):
            given = self.roots[0]
            warnings.warn(f"images are read from {given}, though their full paths exist too", stacklevel=1)
        return found

    def _under_roots(self, name: str, parts: Parts) -> Path | None:
        if _is_foreign(name) or _STORED_ELSEWHERE.match(name.replace("\\", "/")):
            return self._search(parts, len(parts))
        return self._search(parts, min(len(parts), 2 if parts[:1] == ("images",) else 1))


def _is_foreign(name: str) -> bool:
    """Of an absolute path or a URL, only the end need hold on this machine."""
    return bool(PureWindowsPath(name).anchor) or "://" in name


def _unquoted(name: str) -> Parts:
    return name_parts(unquote(_QUERY.sub("", name)))
