"""From a name, hub id, folder or file to a predictor."""

import os
from collections.abc import Callable
from contextlib import suppress

import torch

from ..data.checkpoint import Checkpoint, CheckpointError, first_line
from ..engine.settings import expect_number
from ..nn import int8
from ..ops.checks import FLOATS
from .cpt.predictor import CPT
from .detr.predictor import DetrPredictor
from .dq_detr.predictor import DqDetrPredictor
from .falcon import variants as falcon
from .falcon.config import OCR_ARCHITECTURE, PERCEPTION_ARCHITECTURE
from .florence2.predictor import Florence2Predictor
from .predictor import Predictor, defaulting_to_cpu
from .yolo_world import config as yolo
from .yolo_world import released
from .yolo_world.predictor import YoloWorldPredictor
from .yolo_world.weights import load_released, load_saved

DEFAULT_MODEL = "florence-2-base"
_HUB_IDS = {
    "florence-2-base": "microsoft/Florence-2-base",
    "florence-2-base-ft": "microsoft/Florence-2-base-ft",
    "florence-2-large": "microsoft/Florence-2-large",
    "florence-2-large-ft": "microsoft/Florence-2-large-ft",
    "falcon-perception": "tiiuae/Falcon-Perception",
    "falcon-perception-300m": "tiiuae/Falcon-Perception-300M",
    "falcon-ocr": "tiiuae/Falcon-OCR",
    "detr-resnet-50": "facebook/detr-resnet-50",
}
SHORT_NAMES = (*_HUB_IDS, *released.SHORT_NAMES)
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOATS}
QUANTIZE = ("int8",)

_YOLO_SUFFIXES = (".pt", ".pth")

# By the `model_type` of config.json.
_FAMILIES: dict[str, Callable[[Checkpoint, torch.device, torch.dtype], Predictor]] = {
    "florence2": Florence2Predictor.from_checkpoint,
    "falcon_perception": falcon.load_falcon,
    "falcon_ocr": falcon.load_falcon,
    "cpt": CPT.from_checkpoint,
    "dq_detr": DqDetrPredictor.from_checkpoint,
    "detr": DetrPredictor.from_checkpoint,
}
# The parts of each module whose products may be int8. Heads that regress coordinates never are.
_QUANTIZABLE = {
    "florence2": ("vision_tower", "multi_modal_projector", "language_model"),
    "falcon_perception": ("layers", "output"),
    "falcon_ocr": ("layers", "output"),
    "detr": ("backbone", "input_projection", "encoder", "decoder"),
}
_GPU_DTYPES = {"falcon_perception": falcon.gpu_dtype, "falcon_ocr": falcon.gpu_dtype}
# Falcon's own loader reads only the architecture, so its fine-tunes may name nothing else.
_ARCHITECTURES = {PERCEPTION_ARCHITECTURE: "falcon_perception", OCR_ARCHITECTURE: "falcon_ocr"}


def load(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    memory: int | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    quantize: str | None = None,
) -> Predictor:
    """Loads a model by short name, hub id, folder or weights file.

    Its family and sizes are read from the files. The default device is "cuda" where there is one, and
    otherwise the CPU. The default dtype is float32 on the CPU; elsewhere it is bfloat16 for Falcon and
    float16 for the others. `memory` is the budget, in bytes, for keys, values and image features.
    `text_encoder` is the folder or hub id of the CLIP that YOLO-World embeds names with.
    `quantize="int8"` trades a little accuracy for speed and memory, in Florence-2, Falcon and DETR.
    """
    place = read_device(device)
    if memory is not None:
        expect_number("memory, in bytes,", memory, 1, 2**50)
    if dtype not in (None, *DTYPES, *FLOATS):
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if quantize not in (None, *QUANTIZE):
        raise ValueError(f"quantize must be 'int8' or None, not {quantize!r}")
    name, checkpoint, kind = _identify(os.fspath(source))
    if quantize and kind not in _QUANTIZABLE:
        raise ValueError(f"quantize is for Florence-2, Falcon and DETR, and {name} is a {kind} model")
    if text_encoder is not None and kind != yolo.MODEL_TYPE:
        raise ValueError(f"text_encoder is for YOLO-World, and {name} is a {kind} model")
    if dtype is None:
        on_gpu = _GPU_DTYPES.get(kind, lambda _: torch.float16)
        dtype = torch.float32 if place.type == "cpu" else on_gpu(place)
    where = place, DTYPES[dtype] if isinstance(dtype, str) else dtype
    try:
        with defaulting_to_cpu():
            if checkpoint is not None and kind in _FAMILIES:
                model = _FAMILIES[kind](checkpoint, *where)
            else:
                loaded = load_released(name, *where) if checkpoint is None else load_saved(checkpoint, *where)
                model = YoloWorldPredictor(loaded, folder_or_id(text_encoder) if text_encoder else None)
    except CheckpointError:
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(f"{name}: its settings do not describe a {kind} model: {cause}") from error
    model.memory, model.quantize = None if memory is None else int(memory), quantize
    for part in _QUANTIZABLE[kind] if quantize else ():
        setattr(model.module, part, int8.quantize(getattr(model.module, part)))
    return model


def _identify(name: str) -> tuple[str, Checkpoint | None, str]:
    """A source's full name, its files and its family. A released YOLO-World is one file with no config."""
    if "/" not in name and not (name and os.path.exists(os.path.expanduser(name))):
        if name.lower() not in SHORT_NAMES:
            raise CheckpointError(
                f"{name}: no such folder or file; the short names are {', '.join(SHORT_NAMES)}"
            )
        if name.lower() in released.SHORT_NAMES:
            return name.lower(), None, yolo.MODEL_TYPE
        name = _HUB_IDS[name.lower()]
    if name.lower().endswith(_YOLO_SUFFIXES) and not os.path.isdir(path := os.path.expanduser(name)):
        if not os.path.exists(path):
            raise CheckpointError(f"{name}: no such file")
        with suppress(CheckpointError):  # any config.json may lie beside it
            if (kind := _kind(checkpoint := Checkpoint(name))) in _FAMILIES:
                return name, checkpoint, kind
        return path, None, yolo.MODEL_TYPE
    checkpoint, known = Checkpoint(name), (*_FAMILIES, yolo.MODEL_TYPE)
    if (kind := _kind(checkpoint)) not in known:
        raise checkpoint.error(f"its model_type is {kind!r}, and visionkern loads {', '.join(known)}")
    return name, checkpoint, kind


def _kind(checkpoint: Checkpoint) -> str:
    kind, named = str(checkpoint.config.get("model_type")), str(checkpoint.config.get("architectures"))
    return next((ours for name, ours in _ARCHITECTURES.items() if name in named), kind)


def folder_or_id(source: str | os.PathLike[str]) -> str:
    """A folder is read later, perhaps from another working directory."""
    path = os.path.expanduser(source)
    return os.path.abspath(path) if os.path.exists(path) else path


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
