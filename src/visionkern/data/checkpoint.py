"""Checkpoint files, in a folder or on the hub. No code in them is ever run."""

import json
import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

FORMAT_VERSION = 1
VERSION_KEY = "visionkern_format_version"

SCRATCH_PREFIX = ".saving-"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
LFS_POINTER = b"version https://git-lfs"


class CheckpointError(ValueError, OSError):
    """A checkpoint is missing, unreachable, damaged or of another kind."""


class Checkpoint:
    """`config.json` and the files beside it. `source` is a folder, a file in one, or a hub id."""

    def __init__(self, source: str) -> None:
        self.source = source
        path = Path(source).expanduser()
        self._remote = not path.exists()
        if self._remote and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
            raise CheckpointError(f"{source}: no such folder or file, and not a short name or a hub id")
        self.folder = self._download("*.json") if self._remote else path if path.is_dir() else path.parent
        whole = path.is_file() and path.suffix != ".json" and not re.search(r"-\d+-of-\d+$", path.stem)
        self._named = path if whole else None
        if not (self.folder / "config.json").is_file():
            if (self.folder / "adapter_config.json").is_file():
                raise self.error("this is a LoRA adapter; merge it into its base model and save that")
            raise self.error("there is no config.json, which says what model the weights are of")
        self.config = self.json("config.json")
        if (version := self.config.get(VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise self.error(
                f"its format version is {version!r}, and this visionkern reads {FORMAT_VERSION}; upgrade"
            )

    @property
    def location(self) -> str:
        """What another library loads it by."""
        return self.source if self._remote else str(self.folder)

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {cause}")

    def text(self, name: str) -> str | None:
        """A file's text, or None if there is no such file."""
        path = self.folder / name
        try:
            return path.read_text("utf-8-sig") if path.exists() else None
        except (OSError, UnicodeError) as error:
            raise self.error(f"{name} cannot be read as UTF-8 text: {error}") from None

    def json(self, name: str) -> dict[str, Any]:
        """A file's JSON object, which is empty if there is no such file."""
        try:
            content = {} if (text := self.text(name)) is None else json.loads(text)
        except json.JSONDecodeError as error:
            raise self.error(f"{name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise self.error(f"{name} must hold a JSON object")
        return content

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each stored tensor in turn. It may be a map of the file: copy what is to be kept."""
        for path in self._weight_files():
            try:
                with path.open("rb") as file:
                    if file.read(len(LFS_POINTER)) == LFS_POINTER:
                        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
                yield from _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
            except pickle.UnpicklingError:
                raise self.error(
                    f"{path.name} is damaged, or holds more than tensors and is not safe to load"
                ) from None
            except Exception as error:  # the unpickler raises every kind
                raise self.error(f"{path.name} is missing or damaged: {first_line(error)}") from None

    def _weight_files(self) -> list[Path]:
        if self._named:
            return [self._named]
        for name in _WEIGHT_FILES:
            shards = sorted(set(self.json(f"{name}.index.json").get("weight_map", {}).values()))
            if any(Path(shard).name != shard for shard in shards):
                raise self.error(f"{name}.index.json names a file outside its folder")
            if self._remote:
                self.folder = self._download(name, *shards)
            # A single file wins, as saving into a folder leaves older shards behind.
            if (self.folder / name).exists():
                return [self.folder / name]
            if shards:
                return [self.folder / shard for shard in shards]
        raise self.error(f"there are no weights: neither {' nor '.join(_WEIGHT_FILES)}")

    def _download(self, *patterns: str) -> Path:
        from huggingface_hub import snapshot_download  # slow to import
        from huggingface_hub.utils.tqdm import tqdm

        class Patient(tqdm):
            """Shows no progress bar for files that are cached or come at once."""

            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"delay": 1})

        try:
            return Path(snapshot_download(self.source, allow_patterns=list(patterns), tqdm_class=Patient))
        except Exception as error:  # the hub's errors share no base, and change with its HTTP client
            cause = first_line(error.__cause__ or error)
            raise self.error(
                f"not a local folder, and the hub did not give it ({cause}); check the name and "
                "the network, or pass a folder that holds the checkpoint"
            ) from None


def save(
    folder: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], texts: Mapping[str, str]
) -> None:
    """Writes a checkpoint. Files are moved in once all are whole, so a failure leaves an older one intact."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH_PREFIX) as scratch:
        stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        save_file(stored, Path(scratch, _WEIGHT_FILES[0]), {"format": "pt"})
        texts = {**texts, "config.json": as_json({**config, VERSION_KEY: FORMAT_VERSION})}
        for name, text in texts.items():
            Path(scratch, name).write_text(text, "utf-8")
        # safetensors makes its file private.
        shutil.copymode(Path(scratch, "config.json"), Path(scratch, _WEIGHT_FILES[0]))
        for name in (_WEIGHT_FILES[0], *texts):
            os.replace(Path(scratch, name), folder / name)


def as_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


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


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
