"""What `run` reads beside the files that `label` does: URLs, standard input, pipes and cameras."""

import mimetypes
import os
import string
import sys
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.error import HTTPError, URLError
from urllib.parse import quote, unquote, urlsplit

from ..data.decoding.base import open_file
from ..data.inputs import SUFFIXES, File, Inputs, cause, find_inputs
from ..data.pages import CAMERAS

ENDLESS = sys.maxsize  # a camera's frames

_MOST_BYTES, _PATIENCE = 4 << 30, 30
_PAGED = {b"%PDF": ".pdf"} | dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), ".tif")


def read_inputs(names: Sequence[str], own: Sequence[Path], every: int, dpi: float, scratch: Path) -> Inputs:
    """One that cannot be read keeps its place, with its error. Streams are copied into `scratch`."""
    inputs = Inputs([], Path(), every)
    for number, name in enumerate(names):
        try:
            if name.isdecimal() and not os.path.exists(name):
                path = str(CAMERAS / str(int(name)))
                inputs.files.append(
                    File(f"camera {name}", path, stem=f"camera-{name}", unit="frame", parts=ENDLESS)
                )
            elif copy := _copied(name, scratch / str(number)):
                (file,) = find_inputs([str(copy)], (), every, dpi).files
                inputs.files.append(file._replace(source=name))
            else:
                # What is asked for inside an output's folder is wanted, as "*.jpg" is with `--out .`.
                place = Path(os.path.realpath(os.path.expanduser(name)))
                others = (x for x in own if not place.is_relative_to(os.path.realpath(x)))
                found = find_inputs([name], others, every, dpi)
                inputs.files.extend(x._replace(stem=Path(x.source).stem) for x in found.files)
                for reason, skipped in found.skipped.items():
                    inputs.skipped.setdefault(reason, []).extend(skipped)
        except (HTTPException, OSError, ValueError) as error:
            inputs.files.append(File(name, name, error=cause(error)))
    return inputs


def _copied(name: str, folder: Path) -> Path | None:
    if name.lower().startswith(("http://", "https://")):
        with _opened(name) as reply:
            path = PurePosixPath(unquote(urlsplit(name).path))
            suffixes = path.suffix.lower(), mimetypes.guess_extension(reply.headers.get_content_type())
            copy = _stored(reply, folder, path.stem[:40], next((x for x in suffixes if x in SUFFIXES), None))
            if reply.length:
                raise ValueError(f"the download ended {reply.length:,} bytes early")
            return copy
    if "://" in name and not os.path.exists(name):
        raise ValueError("only http and https URLs are read")
    if name == "-":
        if sys.stdin.isatty():
            raise ValueError("pipe an image or a PDF into it")
        return _stored(sys.stdin.buffer, folder, "stdin", None)
    if Path(name).is_fifo():
        with open_file(name) as pipe:
            return _stored(pipe, folder, Path(name).stem, None)
    return None


def _opened(url: str) -> HTTPResponse:
    """Spaces and accents are escaped, as a browser does."""
    parts = urlsplit(url)
    path, query = (quote(os.fsencode(x), string.punctuation) for x in (parts.path, parts.query))
    escaped = parts._replace(path=path, query=query).geturl()
    request = urllib.request.Request(escaped, headers={"User-Agent": "visionkern"})
    try:
        reply: HTTPResponse = urllib.request.urlopen(request, timeout=_PATIENCE)
    except HTTPError as error:
        error.close()
        raise
    except URLError as error:
        reason = getattr(error.reason, "strerror", None) or error.reason
        raise OSError(f"it cannot be fetched: {reason}") from None
    return reply


def _stored(stream: IO[bytes], folder: Path, stem: str, suffix: str | None) -> Path:
    """An image is read by its content, so only a file of pages needs its suffix."""
    folder.mkdir()
    piece = stream.read(1 << 20)
    stem = "".join(x if x.isalnum() else "_" for x in stem) or "image"
    path = folder / f"{stem}{suffix or _PAGED.get(piece[:4], '.image')}"
    with path.open("wb") as file:
        while piece:
            if file.write(piece) and file.tell() > _MOST_BYTES:
                raise ValueError(f"it has over {_MOST_BYTES:,} bytes; save it as a file first")
            piece = stream.read(1 << 20)
    return path
