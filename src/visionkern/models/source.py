"""From a short name, hub id, folder or file to a model's files and its family."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..data import hub
from ..data.checkpoint import ADAPTER_CONFIG, SUBFOLDER_HINT, Checkpoint
from ..data.errors import CheckpointError
from .families import ARCHITECTURES, FAMILIES, SHORT_NAMES, YOLO_WORLD, Release

_ULTRALYTICS_ASSETS = "https://github.com/ultralytics/assets/releases/download/v8.4.0"


@dataclass(frozen=True)
class Source:
    name: str
    kind: str  # a key of `FAMILIES`
    files: Checkpoint | Path  # a released YOLO-World is one file, with no config
    commits: dict[str, str] = field(default_factory=dict)  # of all that came from the hub, by hub id


def identify(
    name: str,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | None = None,
    commits: Mapping[str, str] | None = None,
) -> Source:
    """`commits` are those of an earlier `Source`, for work that must go on with the same files."""
    commits = commits or {}
    name, revision, file = _release(name, revision, commits)
    if file or _is_single_file(name):
        if subfolder or base or (revision and not file):
            raise CheckpointError(f"{file or name}: it is one file; leave out revision, subfolder and base")
        return _download(name, revision, file) if file else Source(name, YOLO_WORLD, Path(name).expanduser())
    checkpoint = files = Checkpoint(name, revision, subfolder)
    if files.is_adapter(based=base is not None):
        checkpoint = _base_of(files, base, commits)
        checkpoint.adapter = files
    elif base is not None:
        raise files.error(f"base is for an adapter, and there is no {ADAPTER_CONFIG}")
    if (kind := _kind(checkpoint)) not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise checkpoint.error(f"its model_type is {kind!r}, and visionkern loads {known}; {SUBFOLDER_HINT}")
    if checkpoint.adapter and not FAMILIES[kind].adaptable:
        raise files.error(f"its base is a {kind} model, which takes no adapter; merge it with PEFT")
    return Source(name, kind, checkpoint, files.commits | checkpoint.commits)


def resolved_name(name: str, revision: str | None = None) -> str:
    """The same for a short name and its hub id, and for every path to one folder."""
    if os.path.exists(path := os.path.expanduser(name)):
        return os.path.realpath(path)
    repository, pinned, file = SHORT_NAMES.get(name.lower(), Release(name))
    return "@".join(filter(None, (f"{repository}/{file}" if file else repository, revision or pinned)))


def _release(name: str, revision: str | None, commits: Mapping[str, str]) -> Release:
    release = Release(name)
    if "/" not in name and not (name and os.path.exists(os.path.expanduser(name))):
        if name.lower() not in SHORT_NAMES:
            advice = f"the short names are {', '.join(SHORT_NAMES)}"
            raise CheckpointError(f"{name}: no such folder or file; {_address(name) or advice}")
        release = SHORT_NAMES[name.lower()]
    return release._replace(revision=commits.get(release.repository) or revision or release.revision)


def _is_single_file(name: str) -> bool:
    path = os.path.expanduser(name)
    if not name.lower().endswith((".pt", ".pth")) or os.path.isdir(path):
        return False
    if not os.path.exists(path):
        raise CheckpointError("; ".join(filter(None, (f"{name}: no such file", _address(name)))))
    with suppress(CheckpointError):  # any config.json may lie beside it
        return _kind(Checkpoint(name)) not in FAMILIES.keys() - {YOLO_WORLD}
    return True


def _address(name: str) -> str | None:
    known = re.fullmatch(r"yolov8[smlx]-world(v2)?\.pt", file := Path(name).name)
    return f"download it from {_ULTRALYTICS_ASSETS}/{file}" if known else None


def _download(repository: str, revision: str | None, file: str) -> Source:
    other = f"Ultralytics' files load too, as {_ULTRALYTICS_ASSETS}/yolov8s-worldv2.pt does"
    try:
        folder = hub.download(repository, [file], revision)
    except CheckpointError as error:
        raise CheckpointError(f"{error}; {other}") from None
    if not (folder / file).exists():
        raise CheckpointError(f"{repository}: the hub did not give {file}; {other}")
    return Source(repository, YOLO_WORLD, folder / file, {repository: folder.name})


def _base_of(adapter: Checkpoint, base: str | None, commits: Mapping[str, str]) -> Checkpoint:
    settings, revision = adapter.json(ADAPTER_CONFIG), None
    if base is None:
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not (base and isinstance(base, str) and isinstance(revision, str | None)):
            raise adapter.error("it is an adapter that does not name its base model; give that as base")
    try:
        name, revision, file = _release(base, revision if hub.is_hub_id(base) else None, commits)
        if file or _is_single_file(name):
            raise CheckpointError(f"{base}: YOLO-World takes no adapter")
        checkpoint = Checkpoint(name, revision)
        if checkpoint.has(ADAPTER_CONFIG) and not checkpoint.is_whole():
            raise checkpoint.error("it is an adapter too")
    except CheckpointError as error:
        raise adapter.error(f"its base model does not load ({error}); give one that does as base") from None
    return checkpoint


def _kind(checkpoint: Checkpoint) -> str:
    kind, named = str(checkpoint.config.get("model_type")), str(checkpoint.config.get("architectures"))
    return next((ours for ours, name in ARCHITECTURES.items() if name in named), kind)


def folder_or_id(source: str | os.PathLike[str]) -> str:
    """A folder is read later, perhaps from another working directory."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else path
