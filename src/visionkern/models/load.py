"""From a name, hub id, folder or file to a predictor."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from ..checks import expect_number
from ..data.checkpoint import Checkpoint
from ..data.errors import CheckpointError, first_line
from ..nn.quantized import QUANTIZE
from ..ops.checks import FLOATS
from ..runtime.modes import defaulting_to_cpu
from . import quantized
from .families import families, in_words, option_names
from .predictor import Predictor
from .record import Family
from .source import Source, folder_or_id, identify

DEFAULT_MODEL = "florence-2-base"
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memory: int | None = None,
    quantize: str | None = None,
    **own: Any,
) -> Predictor:
    """Loads a model, or a PEFT adapter on its base model, by short name, hub id, folder or weights file.

    Its family and sizes are read from the files. `revision` is a branch, tag or commit on the hub, and
    `subfolder` the folder inside `source` that holds the model. `base` replaces the model that an adapter
    names. The default device is "cuda" where there is one, and otherwise the CPU. The default dtype is
    float32 on the CPU; elsewhere it is bfloat16 for Falcon and float16 for the others. `memory` is the
    budget, in bytes, for the KV cache and image features. `quantize="int8"` trades a little accuracy for
    speed and memory. `quantize="float16"` halves the bytes that a CPU reads for each token, and still
    computes in float32. A model that was saved quantised loads so.

    Other keywords are a family's own. YOLO-World has `text_encoder`, the folder or hub id of the CLIP that it
    embeds names with.
    """
    if unknown := own.keys() - option_names("load_options"):
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    if not isinstance(revision, str | None):
        raise TypeError(f"revision is a branch, tag or commit as a string, not {revision!r}")
    inside, beneath = (None if path is None else os.fspath(path) for path in (subfolder, base))
    found = identify(os.fspath(source), revision, inside, beneath)
    return build(found, device=device, dtype=dtype, memory=memory, quantize=quantize, **own)


def build(
    source: Source,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memory: int | None = None,
    quantize: str | None = None,
    frozen: bool = False,
    **own: Any,
) -> Predictor:
    """Only now is the family's code imported, so one that cannot be does not stop the others.

    A `frozen` model's owner will only predict with it.
    """
    place, name, kind, family = read_device(device), source.name, source.kind, source.family
    if memory is not None:
        expect_number("memory, in bytes,", memory, 1, 2**50)
    if dtype not in (None, *DTYPES, *FLOATS):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if quantize not in (None, *QUANTIZE):
        raise ValueError(f"quantize must be 'int8', 'float16' or None, not {quantize!r}")
    if quantize and not family.quantizable.get(quantize):
        others = in_words(x.name for x in families() if x.quantizable.get(quantize))
        raise ValueError(f"quantize={quantize!r} is for {others}, and {name} is a {kind} model")
    for option in (x for x in own if own[x] is not None and not family.takes(x)):
        others = in_words(x.name for x in families() if x.takes(option))
        raise ValueError(f"{option} is for {others}, and {name} is a {kind} model")
    dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype or _default_dtype(family, place)
    if quantize == "float16" and (place.type, dtype) != ("cpu", torch.float32):
        raise ValueError("quantize='float16' is for float32 on a CPU; otherwise pass dtype='float16'")
    files = source.files if isinstance(source.files, Checkpoint) else None
    if (stored := files and files.open_quantized()) and quantize not in (None, stored):
        raise ValueError(f"{name} was saved in {stored}; leave out quantize, or load the model it came from")
    loader, own = family.code(family.loader), taken_by(family, own)
    try:
        with defaulting_to_cpu():
            model: Predictor = loader(source.files, place, dtype, **own)
    except CheckpointError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(f"{name}: its settings do not describe a {kind} model: {cause}") from error
    model.memory, model.quantize = None if memory is None else int(memory), stored or quantize
    model.commits = source.commits
    if files and dtype == torch.float32 and (stored or not quantize):  # otherwise it has lost bits
        model._loaded_from = files.own_files()
    halved = (
        family.quantizable.get("float16") if frozen and (place.type, dtype) == ("cpu", torch.float32) else ()
    )
    if files and stored:
        quantized.restore(model.module, files)
    elif quantize:
        quantized.quantize(model.module, quantize, family.quantizable[quantize])
    elif halved and quantized.fits_float16(model.module, halved):  # it changes no answer
        quantized.quantize(model.module, "float16", halved)
    model._frozen = frozen
    return model


def build_any_family(source: Source, **options: Any) -> Predictor:
    """Passes over the options of other families, which `build` refuses."""
    others = {name for name in option_names("load_options") if not source.family.takes(name)}
    return build(source, **{name: value for name, value in options.items() if name not in others})


def taken_by(family: Family, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are its own load options, as its loader takes them."""
    given = ((x, options[x.name]) for x in family.load_options if options.get(x.name) not in (None, ""))
    return {x.name: folder_or_id(value) if x.kind == "model" else value for x, value in given}


def _default_dtype(family: Family, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    if family.gpu_dtype == torch.bfloat16 and device.type == "cuda":
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    return family.gpu_dtype


def has_bfloat16(device: torch.device) -> bool:
    """In a GPU's tensor cores. torch's own test also counts emulation, which is slower than float32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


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


def read_devices(devices: str | None) -> list[str]:
    """Of a list with commas, in which "cuda" is every visible GPU. It opens a context on none."""
    found = []
    for name in map(str.strip, (default_device() if devices is None else devices).split(",")):
        cards = [f"cuda:{index}" for index in range(torch.cuda.device_count() * name.startswith("cuda"))]
        if name == "cuda" and cards:
            found += cards
        else:
            found.append(name if name in cards else str(read_device(name)))
    return found
