"""What a family says of itself, in its `__init__.py`. Reading that imports none of the family's code."""

import pkgutil
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

import torch


class Release(NamedTuple):
    repository: str
    revision: str | None = None
    file: str | None = None  # of a model that is one file, with no config


class SingleFiles(NamedTuple):
    """Checkpoints that are one file, with no config.json."""

    suffixes: tuple[str, ...]
    addresses: Mapping[str, str]  # where well-known ones are downloaded, by their names
    advice: str  # for when the hub does not give a release


@dataclass(frozen=True)
class Option:
    """A keyword that the command line has a flag for. The value of a "model" is a folder or a hub id."""

    name: str
    kind: Literal["switch", "int", "float", "text", "model"]
    help: str
    _: KW_ONLY
    choices: tuple[object, ...] | None = None
    repeated: bool = False
    spelling: str | None = None  # of the flag, if that is not the name's

    @property
    def flag(self) -> str:
        return self.spelling or flag_of(self.name)


@dataclass(frozen=True, eq=False)
class Family:
    """Code is named as "module:attribute", inside `package`."""

    package: str
    name: str
    _: KW_ONLY
    # Its files.
    model_types: tuple[str, ...]  # of config.json
    architectures: Mapping[str, str] = field(default_factory=dict)  # by model type; these overrule it
    single_files: SingleFiles | None = None
    releases: Mapping[str, Release] = field(default_factory=dict)  # by short name
    # Loading and predicting.
    loader: str  # (files, device, dtype, **load options) -> Predictor
    gpu_dtype: torch.dtype = torch.float16  # the default there; a CPU's is float32
    # The layers that each kind of `quantize` changes, as glob patterns. Heads that regress coordinates stay.
    quantizable: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    adaptable: bool = True  # whether its loader merges PEFT's adapters
    load_options: tuple[Option, ...] = ()
    predict_options: tuple[Option, ...] = ()  # beside the flags that all families share
    exporter: str | None = None  # (model, names, image size) -> the `Network` that goes into an ONNX file
    stack: str = ""  # the package that loads its saved folders, if it has no exporter
    # Training.
    recipes: Mapping[str, str] = field(default_factory=dict)  # by `Predictor.family`
    train_options: tuple[Option, ...] = ()
    # By the names that --from-scratch takes: (name, the data's texts, **load options) -> Predictor.
    untrained: Mapping[str, str] = field(default_factory=dict)
    # New models from others' weights: (commits, **train options of the kind "model") -> (Predictor, origin).
    warm_starts: Mapping[str, str] = field(default_factory=dict)

    def code(self, name: str) -> Any:
        return pkgutil.resolve_name(f"{self.package}.{name}")

    def takes(self, load_option: str) -> bool:
        return any(option.name == load_option for option in self.load_options)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
