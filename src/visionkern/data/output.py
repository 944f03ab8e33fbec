"""How every file is written: under a lock, aside, and then published where nothing is in its way."""

import errno
import filecmp
import io
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from PIL import Image

# How Pillow is to write each suffix.
PICTURES: dict[str, dict[str, int]] = {
    ".png": {"compress_level": 1},
    **{suffix: {"quality": 95} for suffix in (".jpeg", ".jpg", ".webp")},
    **{suffix: {} for suffix in (".bmp", ".gif", ".tif", ".tiff")},
}

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS
_MOST_SYNCED = 100  # files; waiting for each of a dataset would take minutes
_NAME_BYTES = 200  # of an output's name, in those of its lock and its scratch folder


class WriteError(OSError):
    """The disk takes no more, or the folder is closed to us. Later outputs would fail too."""


@contextmanager
def locked(folder: Path, name: str = "", wait: bool = False) -> Iterator[None]:
    """Keeps other writers from `folder / name`. A thread may take its own lock again."""
    from filelock import FileLock, Timeout  # slow to import

    made = [each for each in (folder, *folder.parents) if not os.path.lexists(each)]
    with ExitStack() as stack:
        for each in reversed(made):
            stack.callback(_remove_if_empty, each)
        make_folder(folder)
        lock = FileLock(path := _hidden(folder.resolve(), name, "lock"), is_singleton=True)
        try:
            stack.enter_context(lock.acquire(timeout=-1 if wait else 0))
        except Timeout:
            raise OSError(f"another job is writing {folder / name}; stop it, or write elsewhere") from None
        except OSError as error:
            raise _unwritten(folder / name, error) from None
        if lock.lock_counter == 1:
            stack.callback(remove, path)
        try:
            yield
        except Exception as error:
            if isinstance(error, WriteError) or not (cause := _lack_of_room(error)):
                raise
            raise _unwritten(folder / name, cause) from None


@contextmanager
def staging(folder: Path, name: str = "", wait: bool = False) -> Iterator[Path]:
    """Takes the lock, and gives an empty folder on the same disk, which goes when the block ends."""
    with locked(folder, name, wait):
        remove(scratch := scratch_of(folder, name))  # of a writer that was killed
        try:
            scratch.mkdir()
            yield scratch
        except WriteError as error:  # of a writer inside this one
            raise WriteError(str(error).replace(str(scratch), str(folder / name))) from None
        finally:
            remove(scratch)


def scratch_of(folder: Path, name: str) -> Path:
    """It belongs to whoever holds the lock."""
    return _hidden(folder, name, "partial")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f"{folder} cannot be made a folder: {error.strerror}") from None


def expect_free(paths: Iterable[Path], overwrite: bool = False) -> None:
    """`overwrite` frees the place of a file, but not of a folder, a pipe or a device."""
    for path in filter(os.path.lexists, paths):
        if not overwrite:
            raise FileExistsError(
                f"{path} exists, and may hold your work; move it, write elsewhere, "
                "or replace it with --overwrite (overwrite=True in Python)"
            )
        if os.path.exists(path) and not path.is_file():
            raise FileExistsError(
                f"{path} {'is a folder' if path.is_dir() else 'is no file'}; write elsewhere"
            )


def expect_apart(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Not even `overwrite` replaces what a command reads."""
    spellings = os.path.abspath, os.path.realpath
    there = tuple(os.path.join(spell(x), "") for x in outputs if os.path.exists(x) for spell in spellings)
    for each in inputs if there else ():
        if any(os.path.join(spell(each), "").startswith(there) for spell in spellings):
            raise ValueError(f"the output would replace the input {each}; write elsewhere")


def files_of(new: Path, target: Path) -> dict[Path, Path]:
    """For `publish`, to move a folder's files among others. Deeper ones go first."""
    files = sorted((x for x in new.rglob("*") if not x.is_dir()), key=lambda x: (-len(x.parts), x))
    return {target / x.relative_to(new): x for x in files}


def publish(staged: Mapping[Path, Path], overwrite: bool = False, own: Set[Path] = frozenset()) -> None:
    """Moves each target's staged file or folder into place, in order. None moves if one is in the way.

    `own` are files of the earlier output that this one succeeds: each is replaced, or else removed.
    A target that has the same content is left, so a writer that was killed here can do it all again.
    """
    moves = {target: new for target, new in staged.items() if overwrite or not _same(new, target)}
    for target, new in moves.items():
        expect_free([target], overwrite or target in own)
        if new.is_file() and not new.is_symlink() and len(moves) <= _MOST_SYNCED:
            with new.open("rb+") as file:
                os.fsync(file.fileno())  # what it replaces, or was made from, is about to go
    for target, new in moves.items():
        make_folder(target.parent)
        try:
            _move(new, target, overwrite or target in own)
        except OSError:
            expect_free([target], overwrite or target in own)
            raise
    for path in own - staged.keys():
        if not path.is_dir():
            remove(path)


def listed(folder: Path, names: object) -> set[Path]:
    """The paths in a stored list of an output's files. None leads out of its folder."""
    paths = (folder / name for name in names if isinstance(name, str)) if isinstance(names, list) else ()
    return {x for x in paths if Path(os.path.realpath(x.parent)).is_relative_to(os.path.realpath(folder))}


def write_file(content: bytes, paths: Iterator[Path], overwrite: bool = False) -> Path:
    """Writes to the first of some paths in one folder that is free. Many processes may do so at once."""
    first = next(paths)
    new = _hidden(first.parent, uuid.uuid4().hex, "partial")
    try:
        try:
            new.write_bytes(content)
        except OSError as error:
            raise _unwritten(first, error) from None
        for path in chain([first], paths):
            with suppress(FileExistsError):
                expect_free([path], overwrite)
                _move(new, path, overwrite)
                return path
        expect_free([path])
        raise FileExistsError(f"{path} was taken")
    finally:
        remove(new)


def append(path: Path, line: bytes) -> None:
    """To a file of ours. A write that fails leaves no half line."""
    end = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(line)
    except OSError as error:
        os.truncate(path, end)
        raise _unwritten(path, error) from None


def encoded(image: Image.Image, suffix: str, **settings: Any) -> bytes:
    image.save(file := io.BytesIO(), Image.registered_extensions()[suffix.lower()], **settings)
    return file.getvalue()


def numbered(folder: Path, stem: str, suffix: str) -> Iterator[Path]:
    """cat.png, cat-2.png and so on."""
    yield folder / f"{stem}{suffix}"
    yield from (folder / f"{stem}-{number}{suffix}" for number in count(2))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _move(new: Path, target: Path, overwrite: bool) -> None:
    """Without `overwrite`, the system itself refuses a target that appeared since it was looked for."""
    if new.is_dir():
        new.rename(target)  # which replaces nothing but an empty folder
    elif overwrite:
        new.replace(target)
    else:
        try:
            os.link(new, target, follow_symlinks=False)
        except FileExistsError:
            raise
        except (NotImplementedError, OSError):  # FAT, and many network disks, have no hard links
            target.touch(exist_ok=False)
            new.replace(target)


def _same(new: Path, target: Path) -> bool:
    if new.is_symlink() and target.is_symlink():
        return new.readlink() == target.readlink()
    if new.is_dir() and target.is_dir():
        names = sorted(os.listdir(new))
        return names == sorted(os.listdir(target)) and all(_same(new / x, target / x) for x in names)
    filecmp.clear_cache()
    return target.is_file() and filecmp.cmp(new, target, shallow=False)


def _hidden(folder: Path, name: str, ending: str) -> Path:
    short = os.fsencode(name)[:_NAME_BYTES].decode(errors="ignore")
    return folder / (f".{short}.{ending}" if name else f".visionkern.{ending}")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _unwritten(path: Path, error: OSError) -> WriteError:
    return WriteError(f"{path} cannot be written: {error.strerror}")


def _lack_of_room(error: BaseException | None) -> OSError | None:
    """torch raises its own error over the system's, and safetensors gives the number in its message."""
    if error is None:
        return None
    found = re.search(r"\(os error (\d+)\)", str(error))
    number = int(found[1]) if found else getattr(error, "errno", 0)
    return OSError(number, os.strerror(number)) if number in _NO_ROOM else _lack_of_room(error.__context__)
