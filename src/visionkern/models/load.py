"""From a name, hub id, folder or file to a predictor."""

import os

import torch

from ..data.checkpoint import Checkpoint, CheckpointError, first_line
from ..ops.checks import FLOATS
from .detr.predictor import DetrPredictor
from .florence2.predictor import Florence2Predictor
from .predictor import Predictor, defaulting_to_cpu

DEFAULT_MODEL = "florence-2-base"
SHORT_NAMES = {
    "florence-2-base": "microsoft/Florence-2-base",
    "florence-2-base-ft": "microsoft/Florence-2-base-ft",
    "florence-2-large": "microsoft/Florence-2-large",
    "florence-2-large-ft": "microsoft/Florence-2-large-ft",
    "detr-resnet-50": "facebook/detr-resnet-50",
}
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}

# By the `model_type` of config.json.
_FAMILIES: dict[str, type[Predictor]] = {"florence2": Florence2Predictor, "detr": DetrPredictor}


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Predictor:
    """Loads a model by short name, hub id, folder or weights file.

    Its family and sizes are read from the files. The default device is "cuda" where there is one, and
    otherwise the CPU. The default dtype is float32 on the CPU, and float16 elsewhere.
    """
    place = read_device(device)
    if dtype is None:
        dtype = torch.float32 if place.type == "cpu" else torch.float16
    if dtype not in (*DTYPES, *FLOATS):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    name = os.fspath(source)
    if "/" not in name and not (name and os.path.exists(name)):
        if name.lower() not in SHORT_NAMES:
            raise CheckpointError(
                f"{name}: no such folder or file; the short names are {', '.join(SHORT_NAMES)}"
            )
        name = SHORT_NAMES[name.lower()]
    checkpoint = Checkpoint(name)
    kind = str(checkpoint.config.get("model_type"))
    if kind not in _FAMILIES:
        raise checkpoint.error(f"its model_type is {kind!r}, and visionkern loads {' and '.join(_FAMILIES)}")
    try:
        with defaulting_to_cpu():
            return _FAMILIES[kind].from_checkpoint(
                checkpoint, place, DTYPES[dtype] if isinstance(dtype, str) else dtype
            )
    except CheckpointError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise checkpoint.error(f"its settings do not describe a {kind} model: {cause}") from error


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
