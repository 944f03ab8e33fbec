"""From a name, hub id, folder or file to a predictor."""

import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..data.checkpoint import Checkpoint, CheckpointError, first_line
from ..engine.settings import expect_number
from ..ops.checks import FLOATS
from .detr.predictor import DetrPredictor
from .falcon import variants as falcon
from .falcon.config import OCR_ARCHITECTURE, PERCEPTION_ARCHITECTURE
from .florence2.predictor import Florence2Predictor
from .predictor import Predictor, defaulting_to_cpu

DEFAULT_MODEL = "florence-2-base"
SHORT_NAMES = {
    "florence-2-base": "microsoft/Florence-2-base",
    "florence-2-base-ft": "microsoft/Florence-2-base-ft",
    "florence-2-large": "microsoft/Florence-2-large",
    "florence-2-large-ft": "microsoft/Florence-2-large-ft",
    "falcon-perception": "tiiuae/Falcon-Perception",
    "falcon-perception-300m": "tiiuae/Falcon-Perception-300M",
    "falcon-ocr": "tiiuae/Falcon-OCR",
    "detr-resnet-50": "facebook/detr-resnet-50",
}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}


class _Family(NamedTuple):
    load: Callable[[Checkpoint, torch.device, torch.dtype], Predictor]
    gpu_dtype: Callable[[torch.device], torch.dtype] = lambda device: torch.float16


# By the `model_type` of config.json.
_FAMILIES = {
    "florence2": _Family(Florence2Predictor.from_checkpoint),
    "falcon_perception": _Family(falcon.load_falcon, falcon.gpu_dtype),
    "falcon_ocr": _Family(falcon.load_falcon, falcon.gpu_dtype),
    "detr": _Family(DetrPredictor.from_checkpoint),
}
# Falcon's own loader reads only the architecture, so its fine-tunes may name nothing else.
_ARCHITECTURES = {PERCEPTION_ARCHITECTURE: "falcon_perception", OCR_ARCHITECTURE: "falcon_ocr"}


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memory: int | None = None,
) -> Predictor:
    """Loads a model by short name, hub id, folder or weights file.

    Its family and sizes are read from the files. The default device is "cuda" where there is one, and
    otherwise the CPU. The default dtype is float32 on the CPU; elsewhere it is bfloat16 for Falcon and
    float16 for the others. `memory` is the budget, in bytes, for keys, values and image features.
    """
    place = read_device(device)
    if memory is not None:
        expect_number("memory, in bytes,", memory, 1, 2**50)
    if dtype not in (None, *DTYPES, *FLOATS):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    name = os.fspath(source)
    if "/" not in name and not (name and os.path.exists(name)):
        if name.lower() not in SHORT_NAMES:
            raise CheckpointError(
                f"{name}: no such folder or file; the short names are {', '.join(SHORT_NAMES)}"
            )
        name = SHORT_NAMES[name.lower()]
    checkpoint = Checkpoint(name)
    kind, named = str(checkpoint.config.get("model_type")), str(checkpoint.config.get("architectures"))
    kind = next((ours for name, ours in _ARCHITECTURES.items() if name in named), kind)
    if kind not in _FAMILIES:
        raise checkpoint.error(f"its model_type is {kind!r}, and visionkern loads {', '.join(_FAMILIES)}")
    family = _FAMILIES[kind]
    if dtype is None:
        dtype = torch.float32 if place.type == "cpu" else family.gpu_dtype(place)
    try:
        with defaulting_to_cpu():
            model = family.load(checkpoint, place, DTYPES[dtype] if isinstance(dtype, str) else dtype)
    except CheckpointError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise checkpoint.error(f"its settings do not describe a {kind} model: {cause}") from error
    model.memory = None if memory is None else int(memory)
    return model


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
