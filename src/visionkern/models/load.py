"""From a name, hub id, folder or file to a predictor."""

import os
import pkgutil
from typing import Any

import torch

from ..checks import expect_number
from ..data.checkpoint import Checkpoint
from ..data.errors import CheckpointError, first_line
from ..nn import int8
from ..ops.checks import FLOATS
from ..runtime.modes import defaulting_to_cpu
from .families import FAMILIES, YOLO_WORLD, Family
from .predictor import Predictor
from .source import Source, folder_or_id, identify

DEFAULT_MODEL = "florence-2-base"
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
QUANTIZE = ("int8",)


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memory: int | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
) -> Predictor:
    """Loads a model, or a PEFT adapter on its base model, by short name, hub id, folder or weights file.

    Its family and sizes are read from the files. `revision` is a branch, tag or commit on the hub, and
    `subfolder` the folder inside `source` that holds the model. `base` replaces the model that an adapter
    names. The default device is "cuda" where there is one, and otherwise the CPU. The default dtype is
    float32 on the CPU; elsewhere it is bfloat16 for Falcon and float16 for the others. `memory` is the
    budget, in bytes, for keys, values and image features. `text_encoder` is the folder or hub id of the CLIP
    that YOLO-World embeds names with. `quantize="int8"` trades a little accuracy for speed and memory, in
    Florence-2, Falcon and DETR.
    """
    if not isinstance(revision, str | None):
        raise TypeError(f"revision is a branch, tag or commit as a string, not {revision!r}")
    inside, beneath = (None if path is None else os.fspath(path) for path in (subfolder, base))
    found = identify(os.fspath(source), revision, inside, beneath)
    return build(
        found, device=device, dtype=dtype, memory=memory, text_encoder=text_encoder, quantize=quantize
    )


def build(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memory: int | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
) -> Predictor:
    """Only now is the family's code imported, so one that cannot be does not stop the others."""
    place, name, kind, family = read_device(device), source.name, source.kind, FAMILIES[source.kind]
    if memory is not None:
        expect_number("memory, in bytes,", memory, 1, 2**50)
    if dtype not in (None, *DTYPES, *FLOATS):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if quantize not in (None, *QUANTIZE):
        raise ValueError(f"quantize must be 'int8' or None, not {quantize!r}")
    if quantize and not family.quantizable:
        raise ValueError(f"quantize is for Florence-2, Falcon and DETR, and {name} is a {kind} model")
    if text_encoder is not None and kind != YOLO_WORLD:
        raise ValueError(f"text_encoder is for YOLO-World, and {name} is a {kind} model")
    dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype or _default_dtype(family, place)
    own: dict[str, Any] = {"text_encoder": folder_or_id(text_encoder)} if text_encoder else {}
    loader = pkgutil.resolve_name(f"{__package__}.{family.loader}")
    try:
        with defaulting_to_cpu():
            model: Predictor = loader(source.files, place, dtype, **own)
    except CheckpointError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(f"{name}: its settings do not describe a {kind} model: {cause}") from error
    model.memory, model.quantize = None if memory is None else int(memory), quantize
    model.commits = source.commits
    if isinstance(source.files, Checkpoint) and dtype == torch.float32:  # a narrower one has lost bits
        model._loaded_from = source.files.own_files()
    for part in family.quantizable if quantize else ():
        setattr(model.module, part, int8.quantize(getattr(model.module, part)))
    return model


def build_any_family(source: Source, text_encoder: str | None = None, **options: Any) -> Predictor:
    """`build` refuses a text encoder for all but YOLO-World."""
    return build(source, text_encoder=text_encoder if source.kind == YOLO_WORLD else None, **options)


def _default_dtype(family: Family, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    if not family.overflows_float16:
        return torch.float16
    has_bfloat16 = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if has_bfloat16 else torch.float32


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def read_device(device: str | torch.device | None) -> torch.device:
    """With its index, once it has been seen to work."""
    device = default_device() if device is None else device
    try:
        probe = torch.zeros(1, device=device)
        probe.cpu()  # "meta" holds no data
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = first_line(error).partition(". ")[0]
        raise ValueError(f"the device {device!r} cannot be used ({cause}); 'cpu' always can") from None
    return probe.device
