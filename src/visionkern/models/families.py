"""What is known of each family before its code is imported."""

from dataclasses import dataclass
from typing import NamedTuple

YOLO_WORLD = "yolo_world"


@dataclass(frozen=True)
class Family:
    loader: str  # of a checkpoint, a device and a dtype; in this package, as `pkgutil.resolve_name` takes it
    quantizable: tuple[str, ...] = ()  # the parts that may be int8; heads that regress coordinates never are
    adaptable: bool = True  # whether PEFT's adapters are made for it
    overflows_float16: bool = False


_FALCON = Family("falcon.variants:load_falcon", ("layers", "output"), overflows_float16=True)
# By the `model_type` of config.json.
FAMILIES = {
    "florence2": Family(
        "florence2.predictor:Florence2Predictor.from_checkpoint",
        ("vision_tower", "multi_modal_projector", "language_model"),
    ),
    "falcon_perception": _FALCON,
    "falcon_ocr": _FALCON,
    "cpt": Family("cpt.predictor:CPT.from_checkpoint", adaptable=False),
    "dq_detr": Family("dq_detr.predictor:DqDetrPredictor.from_checkpoint"),
    "detr": Family(
        "detr.predictor:DetrPredictor.from_checkpoint", ("backbone", "input_projection", "encoder", "decoder")
    ),
    YOLO_WORLD: Family("yolo_world.predictor:YoloWorldPredictor.from_checkpoint", adaptable=False),
}
# Falcon's own loader reads only the architecture, so its fine-tunes may name nothing else.
ARCHITECTURES = {"falcon_perception": "FalconPerceptionForSegmentation", "falcon_ocr": "FalconOCRForCausalLM"}


class Release(NamedTuple):
    repository: str
    revision: str | None = None
    file: str | None = None  # of a model that is one file, with no config


def _yolo_world(name: str) -> Release:
    return Release("wondervictor/YOLO-World", file=f"yolo_world_{name}.pth")


_V1 = "clip_base_dual_vlpan_2e-3adamw_32xb16_100e_o365_goldg"
SHORT_NAMES = {
    "florence-2-base": Release("microsoft/Florence-2-base"),
    "florence-2-base-ft": Release("microsoft/Florence-2-base-ft"),
    "florence-2-large": Release("microsoft/Florence-2-large"),
    "florence-2-large-ft": Release("microsoft/Florence-2-large-ft"),
    "falcon-perception": Release("tiiuae/Falcon-Perception"),
    "falcon-perception-300m": Release("tiiuae/Falcon-Perception-300M"),
    "falcon-ocr": Release("tiiuae/Falcon-OCR", "fe757d59ecd79d4d68760162306a70a015761ad9"),  # v1.5
    "falcon-ocr-v1": Release("tiiuae/Falcon-OCR", "42ec56b72a23984ac059e7c8a6d397a8529423fe"),
    "detr-resnet-50": Release("facebook/detr-resnet-50"),
    "yolo-world-s": _yolo_world("v2_s_obj365v1_goldg_pretrain-55b943ea"),
    "yolo-world-m": _yolo_world("v2_m_obj365v1_goldg_pretrain-c6237d5b"),
    "yolo-world-l": _yolo_world("v2_l_obj365v1_goldg_pretrain-a82b1fe3"),
    "yolo-world-x": _yolo_world("v2_x_obj365v1_goldg_cc3mlite_pretrain-8698fbfa"),
    "yolo-world-v1-s": _yolo_world(f"s_{_V1}_train_pretrained-18bea4d2"),
    "yolo-world-v1-m": _yolo_world(f"m_{_V1}_train_pretrained-2b7bd1be"),
    "yolo-world-v1-l": _yolo_world(f"l_{_V1}_train_pretrained-0e566235"),
    "yolo-world-v1-x": _yolo_world(f"x_{_V1}_cc3mlite_train_pretrained-8cf6b025"),
}
