"""Checkpoint files, in a folder or on the hub. No code in them is ever run."""

import glob
import json
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from . import hub
from .errors import CheckpointError, first_line

FORMAT_VERSION, QUANTIZED_VERSION = 1, 2  # the second only adds quantised layers
VERSION_KEY, QUANTIZED_KEY = "visionkern_format_version", "visionkern_quantize"
QUANTIZED_FILE = "quantized.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
SUBFOLDER_HINT = "if the model is in a folder inside it, give that as subfolder"

LFS_POINTER = b"version https://git-lfs"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# What is read, and so downloaded, beside the weights. An adapter's files replace its base's by the group.
SETTINGS = (
    ("config.json",),
    ("generation_config.json",),
    ("preprocessor_config.json", "processor_config.json"),
    ("tokenizer.json",),
    ("tokenizer_config.json",),
    ("special_tokens_map.json",),
    ("added_tokens.json",),
    ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"),
)
_LISTS = ADAPTER_CONFIG, *(f"{name}.index.json" for name in WEIGHT_FILES)


class Checkpoint:
    """A model's or an adapter's files. `source` is a folder, a file in one, or a hub id."""

    adapter: "Checkpoint | None" = None  # on this model; its own settings take the place of the model's
    _hollow = False  # whether its reader will fill the quantised weights

    def __init__(self, source: str, revision: str | None = None, subfolder: str | None = None) -> None:
        self.source, self._inside = source, PurePosixPath(subfolder or "")
        if self._inside.is_absolute() or ".." in self._inside.parts:
            raise self.error(f"subfolder must be a folder inside it, not {subfolder!r}")
        self.commits: dict[str, str] = {}  # by hub id
        path, self._remote = Path(source).expanduser(), hub.is_hub_id(source)
        if self._remote:
            root = self._download(chain(*SETTINGS, _LISTS), revision)
            self.commits[source] = root.name
        elif not os.path.exists(path):
            raise self.error("no such folder or file, and not a short name or a hub id")
        elif revision is not None or (subfolder and not path.is_dir()):
            raise self.error("revision is for a hub id, and subfolder for a hub id or a folder; leave it out")
        else:
            root = path if path.is_dir() else path.parent
        self.folder = root / self._inside
        whole = path.is_file() and path.suffix != ".json" and not re.search(r"-\d+-of-\d+$", path.stem)
        self._named = path if whole else None

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.text("config.json") is None:
            where = f" in {self._inside}" if self._inside.parts else ""
            raise self.error(f"there is no config.json{where}, which says what model it is; {SUBFOLDER_HINT}")
        config = self.json("config.json")
        if (version := config.get(VERSION_KEY, FORMAT_VERSION)) not in (FORMAT_VERSION, QUANTIZED_VERSION):
            raise self.error(f"its format version is {version!r}, and this visionkern reads 1 and 2; upgrade")
        return config

    @property
    def quantized(self) -> str | None:
        """How some of its layers were quantised before it was saved."""
        kind = self.json("config.json").get(QUANTIZED_KEY)
        if kind not in (None, "int8", "float16"):
            raise self.error(f"its {QUANTIZED_KEY} is {kind!r:.40}, not 'int8' or 'float16'; upgrade")
        return kind

    def open_quantized(self) -> str | None:
        """From now on, `tensors` gives a quantised weight as a tensor without storage."""
        self._hollow = self.adapter is None
        return self.quantized

    @property
    def location(self) -> str:
        """What another library loads it by."""
        return self.source if self._remote else str(self.folder)

    def own_files(self) -> dict[Path, tuple[int, int]]:
        """The `stamp` of each that a save in its place may replace. A base's are not an adapter's own."""
        if self.adapter and self.adapter.folder.resolve() != self.folder.resolve():
            return self.adapter.own_files()
        names = (
            (self._named.name,)
            if self._named and self._named.name not in WEIGHT_FILES
            else chain(*SETTINGS, WEIGHT_FILES, [QUANTIZED_FILE])
        )
        return {x: stamp(x) for name in names if (x := self.folder.resolve() / name).is_file()}

    def is_adapter(self, based: bool = False) -> bool:
        """A whole model beside an adapter is its merge, unless the adapter names it, or is given a base."""
        if not self.has(ADAPTER_CONFIG):
            return False
        if self._named:
            return self._named.name in ADAPTER_FILES
        if based or not self.is_whole():
            return True
        base = str(self.json(ADAPTER_CONFIG).get("base_model_name_or_path"))
        itself = base == self.source or os.path.realpath(base) == os.path.realpath(self.folder)
        return itself and VERSION_KEY not in self.config  # our own save has merged it

    def is_whole(self) -> bool:
        there = (self.has(f"{name}.index.json") or self.path(name).exists() for name in WEIGHT_FILES)
        return self.has("config.json") and any(there)

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {cause}")

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def path(self, name: str) -> Path:
        """Of a file or a folder among these, downloaded whole."""
        if self._remote:
            self._download([glob.escape(name), f"{glob.escape(name)}/*"], self.commits[self.source])
        return (self.folder / name).absolute()

    def text(self, name: str) -> str | None:
        """A file's text, or None if there is no such file."""
        group = next((group for group in SETTINGS if name in group), ())
        if self.adapter and any(map(self.adapter.has, group)):
            return self.adapter.text(name)
        try:
            return (self.folder / name).read_text("utf-8-sig") if self.has(name) else None
        except (OSError, UnicodeError) as error:
            raise self.error(f"{name} cannot be read as UTF-8 text: {error}") from None

    def stamps(self) -> list[Any]:
        """What changes when the model does: its settings, and the size and time of its local weights."""
        kinds = () if self._remote else (".safetensors", ".bin", ".pt", ".pth")
        weights = (
            [self._named] if self._named else sorted(x for x in self.folder.iterdir() if x.suffix in kinds)
        )
        own = [*map(self.text, chain(*SETTINGS, _LISTS)), *((x.name, *stamp(x)) for x in weights)]
        return own + (self.adapter.stamps() if self.adapter else [])

    def json(self, name: str) -> dict[str, Any]:
        """A file's JSON object, which is empty if there is no such file."""
        text = self.text(name)
        try:
            content = {} if text is None else json.loads(text)
        except (RecursionError, ValueError) as error:
            raise self.error(f"{name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise self.error(f"{name} must hold a JSON object")
        return content

    def tensors(self, *names: str) -> Iterator[tuple[str, Tensor]]:
        """Each tensor of the first of these files, or of the model. It may be a map, so copy it."""
        if (kind := None if names else self.quantized) and not self._hollow:
            raise self.error(f"it was saved in {kind}; this needs the model that it came from")
        for path in self._weight_files(names or WEIGHT_FILES):
            try:
                with path.open("rb") as file:
                    if file.read(len(LFS_POINTER)) == LFS_POINTER:
                        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
                for name, x in (
                    _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
                ):
                    yield (
                        name,
                        x.new_empty(x.shape[:-1], device="meta") if kind and x.shape[-1:] == (0,) else x,
                    )
            except pickle.UnpicklingError:
                raise self.error(
                    f"{path.name} is damaged, or holds more than tensors and is not safe to load"
                ) from None
            except Exception as error:  # the unpickler raises every kind
                raise self.error(f"{path.name} is missing or damaged: {first_line(error)}") from None

    def _weight_files(self, names: Sequence[str]) -> list[Path]:
        if self._named and QUANTIZED_FILE not in names:
            return [self._named]
        for name in names:
            shards = sorted(set(self.json(f"{name}.index.json").get("weight_map", {}).values()))
            if any(Path(shard).name != shard for shard in shards):
                raise self.error(f"{name}.index.json names a file outside its folder")
            # A single file wins, as saving into a folder leaves older shards behind.
            if (single := self.path(name)).exists():
                return [single]
            if shards:
                return [self.path(shard) for shard in shards]
        raise self.error(f"there are no weights: neither {' nor '.join(names)}")

    def _download(self, patterns: Iterable[str], revision: str | None) -> Path:
        inside = PurePosixPath(glob.escape(str(self._inside)))
        return hub.download(self.source, [str(inside / pattern) for pattern in patterns], revision)


def stamp(path: Path) -> tuple[int, int]:
    """A file's size and time of change."""
    return (status := path.stat()).st_size, status.st_mtime_ns


def _read_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    with safe_open(path, "pt") as file:
        names = list(file.keys())
    # A map that stayed open would keep every page read so far resident, beside its copy.
    for name in names:
        with safe_open(path, "pt") as file:
            yield name, file.get_tensor(name)


def _read_pickle(path: Path) -> Iterator[tuple[str, Tensor]]:
    content = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise TypeError("it is not a state dict of names and tensors")
    while content:
        yield content.popitem()
