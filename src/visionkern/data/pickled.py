"""Torch files that hold other packages' objects, read without importing or running any of their code."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load as load_safetensors
from torch import Tensor
from torch._weights_only_unpickler import get_globals_in_pkl

from ..guard import Guard
from .checkpoint import LFS_POINTER
from .errors import CheckpointError, first_line

_REGISTRY = Guard()  # torch has one list of safe globals for the whole process


class Foreign:
    """Stands for an object of a class, or the result of a function, that was not imported.

    It has the attributes that were pickled, and its class has the original's dotted name.
    """

    def __new__(cls, *args: Any) -> "Foreign":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_pickled(path: Path) -> Any:
    """What `torch.save` wrote, on the CPU, with a `Foreign` for all but tensors and plain data."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
        if not start:
            raise ValueError("it is empty; download it again")
        if start == LFS_POINTER:
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        if start.startswith(b"PK"):
            return _load(path, _foreign_names(path))
        if start[8:9] == b"{":
            return load_safetensors(path.read_bytes())
        if start.startswith(pickle.PROTO):  # torch's format before 1.6, which some savers still ask for
            return _load(path, _legacy_names(path))
        raise ValueError("it is not a file that torch.save wrote")
    except pickle.UnpicklingError as error:
        # torch's own message begins by advising an unsafe load.
        cause = first_line(error.__context__ or error).partition(". ")[0]
        raise CheckpointError(
            f"{path}: it is damaged, or cannot be read without running its code ({cause}); "
            "save its state dict alone"
        ) from None
    except Exception as error:  # the unpickler raises every kind
        raise CheckpointError(f"{path}: cannot be read: {first_line(error)}") from None


def attributes(value: Any) -> dict[str, Any]:
    """A dict's items, or an object's attributes: settings come as either."""
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A pickled `nn.Module` and all inside it, each with the prefix of its tensors' names."""
    yield prefix, module
    for name, child in attributes(module).get("_modules", {}).items():
        yield from modules(child, f"{prefix}{name}.")


def state_dict(module: Any) -> dict[str, Tensor]:
    """A pickled `nn.Module`'s parameters and buffers."""
    return {
        prefix + name: tensor.detach()
        for prefix, part in modules(module)
        for kind in ("_parameters", "_buffers")
        for name, tensor in attributes(part).get(kind, {}).items()
        if isinstance(tensor, Tensor)
    }


def _foreign_names(path: Path) -> list[str]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is truncated; download it again")
    with zipfile.ZipFile(path) as archive:
        records = {Path(name).name for name in archive.namelist()}
        # torch never checks them, and can be told to write none.
        if any(record.CRC for record in archive.infolist()) and (damaged := archive.testzip()):
            raise ValueError(f"{damaged} in it fails its checksum; download it again")
    if "constants.pkl" in records:
        raise ValueError("it is a TorchScript export; load the checkpoint that it was exported from")
    if "data.pkl" not in records:
        raise ValueError("it is a zip archive that torch.save did not write; unpack it")
    # Or another thread's stand-ins would pass for safe.
    return _REGISTRY.run(lambda: torch.serialization.get_unsafe_globals_in_checkpoint(path))


def _legacy_names(path: Path) -> list[str]:
    """torch lists only a zip file's. Names that it allows anyway take precedence over their stand-ins."""
    with path.open("rb") as file:
        # The magic number, the format's version and a note on the system come before the object.
        return sorted(set[str]().union(*(get_globals_in_pkl(file) for _ in range(4))))


def _load(path: Path, names: list[str]) -> Any:
    stand_ins: list[Any] = [Foreign, *((_stand_in(name), name) for name in names)]

    def load() -> Any:
        # Given a path, torch would choose the format by its suffix.
        with path.open("rb") as file, torch.serialization.safe_globals(stand_ins):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)

    return _REGISTRY.run(load)


def _stand_in(name: str) -> type:
    members: dict[str, Any] = {}
    # torch puts items into no containers but the built-in ones.
    if re.search(r"(dict|Dict|CfgNode)$", name) and not name.startswith("torch."):
        members["__new__"] = lambda *args: OrderedDict()
    elif name == "collections.deque":
        members["__new__"] = lambda *args: []
    elif name == "copyreg._reconstructor":  # how an accelerated layer is saved as its host's
        members["__new__"] = lambda _, kind, *args: kind() if issubclass(kind, Foreign) else Foreign()
    # What these give may be called in turn. Ultralytics used to save through dill, where it was installed.
    elif name in ("builtins.getattr", "dill._dill._load_type"):
        members["__new__"] = lambda *args: Foreign
    return type(name, (Foreign,), members)
