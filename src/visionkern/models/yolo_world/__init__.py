"""YOLO-World: open-vocabulary detection."""

from ..record import Family, Option, Release, SingleFiles

MODEL_TYPE = "yolo_world"

_ASSETS = "https://github.com/ultralytics/assets/releases/download/v8.4.0"
_ULTRALYTICS = [f"yolov8{size}-world{version}.pt" for size in "smlx" for version in ("", "v2")]
_V1 = "clip_base_dual_vlpan_2e-3adamw_32xb16_100e_o365_goldg"
_RELEASES = {
    "s": "v2_s_obj365v1_goldg_pretrain-55b943ea",
    "m": "v2_m_obj365v1_goldg_pretrain-c6237d5b",
    "l": "v2_l_obj365v1_goldg_pretrain-a82b1fe3",
    "x": "v2_x_obj365v1_goldg_cc3mlite_pretrain-8698fbfa",
    "v1-s": f"s_{_V1}_train_pretrained-18bea4d2",
    "v1-m": f"m_{_V1}_train_pretrained-2b7bd1be",
    "v1-l": f"l_{_V1}_train_pretrained-0e566235",
    "v1-x": f"x_{_V1}_cc3mlite_train_pretrained-8cf6b025",
}
_TEXT_ENCODER = Option("text_encoder", "model", "the CLIP or sentence encoder that embeds names")

FAMILY = Family(
    __name__,
    "YOLO-World",
    model_types=(MODEL_TYPE,),
    single_files=SingleFiles(
        (".pt", ".pth"),
        {file: f"{_ASSETS}/{file}" for file in _ULTRALYTICS},
        f"Ultralytics' files load too, as {_ASSETS}/yolov8s-worldv2.pt does",
    ),
    releases={
        f"yolo-world-{size}": Release("wondervictor/YOLO-World", file=f"yolo_world_{file}.pth")
        for size, file in _RELEASES.items()
    },
    loader="predictor:YoloWorldPredictor.from_checkpoint",
    exporter="exporting:network",
    quantizable={"int8": ("*.conv",)},
    adaptable=False,
    load_options=(_TEXT_ENCODER,),
    predict_options=(
        Option("max_detections", "int", "the most boxes of an image"),
        Option("background", "switch", "add a blank class, and drop what it wins"),
        Option("multi_label", "switch", "keep every class of a box that passes the threshold"),
        Option("class_agnostic", "switch", "let boxes of different classes suppress each other"),
        Option("embeddings", "switch", "give each object's embedding"),
    ),
    recipes={"YOLO-World": "recipe:YoloWorldRecipe"},
    train_options=(
        Option("queries", "int", "the most for an image (80)"),
        _TEXT_ENCODER,
        Option("mosaic", "float", "the share of examples that join four images (1)"),
        Option("scale", "float", "how far an image is shrunk or enlarged (0.5)"),
        Option(
            "model_box_weight", "float", "of the box losses of model labels (0, or 1 if there are no others)"
        ),
    ),
    untrained={f"yolo-world-{size}": "untrained:untrained" for size in "nsmlx"},
)
