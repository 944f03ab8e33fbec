"""From a short name, hub id, folder or file to a model's files and its family."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..checks import nearest
from ..data import hub
from ..data.checkpoint import ADAPTER_CONFIG, SUBFOLDER_HINT, Checkpoint
from ..data.errors import CheckpointError
from .families import families, model_types, short_names
from .record import Family, Release


@dataclass(frozen=True)
class Source:
    name: str
    kind: str  # its model type
    files: Checkpoint | Path  # a path for one of a family's `single_files`
    commits: dict[str, str] = field(default_factory=dict)  # of all that came from the hub, by hub id

    @property
    def family(self) -> Family:
        return model_types()[self.kind]


def identify(
    name: str,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | None = None,
    commits: Mapping[str, str] | None = None,
) -> Source:
    """`commits` are those of an earlier `Source`, for work that must go on with the same files."""
    commits = commits or {}
    name, revision, file = release = _release(name, revision, commits)
    if family := _single_file_family(release):
        if subfolder or base or (revision and not file):
            raise CheckpointError(f"{file or name}: it is one file; leave out revision, subfolder and base")
        if file:
            return _download(family, name, revision, file)
        return Source(name, family.model_types[0], Path(name).expanduser())
    checkpoint = files = Checkpoint(name, revision, subfolder)
    if files.is_adapter(based=base is not None):
        checkpoint = _base_of(files, base, commits)
        checkpoint.adapter = files
    elif base is not None:
        raise files.error(f"base is for an adapter, and there is no {ADAPTER_CONFIG}")
    if (kind := _kind(checkpoint)) not in model_types():
        known = ", ".join(model_types())
        raise checkpoint.error(f"its model_type is {kind!r}, and visionkern loads {known}; {SUBFOLDER_HINT}")
    if checkpoint.adapter and not model_types()[kind].adaptable:
        raise files.error(f"its base is a {kind} model, which takes no adapter; merge it with PEFT")
    return Source(name, kind, checkpoint, files.commits | checkpoint.commits)


def resolved_name(name: str, revision: str | None = None) -> str:
    """The same for a short name and its hub id, and for every path to one folder."""
    if os.path.exists(path := os.path.expanduser(name)):
        return os.path.realpath(path)
    repository, pinned, file = short_names().get(name.lower(), Release(name))
    return "@".join(filter(None, (f"{repository}/{file}" if file else repository, revision or pinned)))


def _release(name: str, revision: str | None, commits: Mapping[str, str]) -> Release:
    release = Release(name)
    if "/" not in name and not (name and os.path.exists(os.path.expanduser(name))):
        if name.lower() not in short_names():
            hint = nearest(name, short_names())
            advice = f"the short names are {', '.join(short_names())}"
            raise CheckpointError(f"{name}: no such folder or file{hint}; {_address(name) or advice}")
        release = short_names()[name.lower()]
    return release._replace(revision=commits.get(release.repository) or revision or release.revision)


def _single_file_family(release: Release) -> Family | None:
    """The family of a model that is one file, or None for any other."""
    name, _, file = release
    if file:
        return next(x for x in families() if any(each.file == file for each in x.releases.values()))
    path = os.path.expanduser(name)
    family = next(
        (x for x in families() if x.single_files and name.lower().endswith(x.single_files.suffixes)), None
    )
    if family is None or os.path.isdir(path):
        return None
    if not os.path.exists(path):
        raise CheckpointError("; ".join(filter(None, (f"{name}: no such file", _address(name)))))
    with suppress(CheckpointError):  # any config.json may lie beside it
        if model_types().get(_kind(Checkpoint(name)), family) is not family:
            return None
    return family


def _address(name: str) -> str | None:
    known = (x.single_files.addresses.get(Path(name).name) for x in families() if x.single_files)
    return next((f"download it from {address}" for address in known if address), None)


def _download(family: Family, repository: str, revision: str | None, file: str) -> Source:
    advice = f"; {family.single_files.advice}" if family.single_files else ""
    try:
        folder = hub.download(repository, [file], revision)
    except CheckpointError as error:
        raise CheckpointError(f"{error}{advice}") from None
    if not (folder / file).exists():
        raise CheckpointError(f"{repository}: the hub did not give {file}{advice}")
    return Source(repository, family.model_types[0], folder / file, {repository: folder.name})


def _base_of(adapter: Checkpoint, base: str | None, commits: Mapping[str, str]) -> Checkpoint:
    settings, revision = adapter.json(ADAPTER_CONFIG), None
    if base is None:
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not (base and isinstance(base, str) and isinstance(revision, str | None)):
            raise adapter.error("it is an adapter that does not name its base model; give that as base")
    try:
        release = _release(base, revision if hub.is_hub_id(base) else None, commits)
        if family := _single_file_family(release):
            raise CheckpointError(f"{base}: {family.name} takes no adapter")
        checkpoint = Checkpoint(release.repository, release.revision)
        if checkpoint.has(ADAPTER_CONFIG) and not checkpoint.is_whole():
            raise checkpoint.error("it is an adapter too")
    except CheckpointError as error:
        raise adapter.error(f"its base model does not load ({error}); give one that does as base") from None
    return checkpoint


def _kind(checkpoint: Checkpoint) -> str:
    kind, named = str(checkpoint.config.get("model_type")), str(checkpoint.config.get("architectures"))
    known = (pair for family in families() for pair in family.architectures.items())
    return next((ours for ours, name in known if name in named), kind)


def folder_or_id(source: str | os.PathLike[str]) -> str:
    """A folder is read later, perhaps from another working directory."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else path
