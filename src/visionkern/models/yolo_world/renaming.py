"""From Ultralytics' or the authors' tensors to ours. A ValueError says why they are not YOLO-World's."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..weights import Rules, rename
from .config import YoloWorldConfig

_NORM_EPS = 1e-3
_HEAD_DIM = 32

_OFFICIAL: Rules = (
    (r"^backbone\.image_model\.stem\.", "backbone.0."),
    (r"^backbone\.image_model\.stage4\.2\.conv(\d)\.", r"backbone.9.cv\1."),
    *(
        (rf"^backbone\.image_model\.stage{stage + 1}\.{part}\.", f"backbone.{2 * stage + part + 1}.")
        for stage in range(4)
        for part in range(2)
    ),
    (r"^neck\.(top_down|bottom_up|downsample)_layers\.", r"\1."),
    (r"^neck\.text_enhancer\.", "pooling."),
    (r"\.projections\.(\d)\.conv\.", r".projections.\1."),
    (r"\.main_conv\.", ".cv1."),
    (r"\.final_conv\.", ".cv2."),
    (r"\.blocks\.(\d+)\.conv(\d)\.", r".m.\1.cv\2."),
    (r"\.attn_block\.", ".attn."),
    (r"\.guide_fc\.", ".gl."),
    (r"\.project_conv\.", ".proj_conv."),
    (r"^bbox_head\.head_module\.reg_preds\.(\d)\.", r"heads.\1.box."),
    (r"^bbox_head\.head_module\.cls_preds\.(\d)\.", r"heads.\1.embed."),
    (r"^bbox_head\.head_module\.cls_contrasts\.(\d)\.", r"heads.\1.contrast."),
)
_OURS = re.compile(r"(backbone\.\d|(top_down|downsample|bottom_up)\.[01]|pooling|heads\.[012])\.")
_UNUSED = re.compile(
    r"\.num_batches_tracked$|\.dfl\.|\.head_module\.proj$|\.total_(ops|params)$"
    r"|^(clip_model|backbone\.text_model|data_preprocessor)\.|^(embeddings|txt_feats)$"
)
# A name that gives away a relative, in the order to look for them.
_RELATIVES = (
    (r"\.(reprta|savpe|lrpc)\.", "it is a YOLOE model, not YOLO-World"),
    (r"\.(proto|proto_pred|seg_preds)\.", "it is a segmentation model; only YOLO-World's detectors load"),
    (
        r"\.guide_(weight|convs)\b|\.cls_contrasts\.\d\.conv\.",
        "it is re-parameterised, with one vocabulary folded in; load the checkpoint that it was made from",
    ),
    (r"^adapter\.", "it is prompt-tuned with an MLP adapter, which is not supported; tune it without one"),
)


def our_tensors(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    _refuse_relatives("\n".join(stored))
    official = any(name.startswith("backbone.image_model.") for name in stored)
    rules = _OFFICIAL if official else _ultralytics_rules("model.16.proj.weight" in stored)
    tensors = {}
    for name, tensor in stored.items():
        if _UNUSED.search(name):
            continue
        if not _OURS.match(ours := rename(name, rules)):
            raise ValueError(f"its layers are not those of YOLO-World v1 or v2, which have no {name}")
        if not tensor.is_floating_point():
            raise ValueError(f"{name} is {tensor.dtype}; load the weights from before quantisation")
        if ours.endswith(("contrast.bias", "contrast.logit_scale")) and tensor.numel() == 1:
            tensor = tensor.reshape((1,) if ours.endswith("bias") else ())
        tensors[ours] = tensor
    _unfuse(tensors)
    return tensors


def config_of(tensors: Mapping[str, Tensor], image_size: int) -> YoloWorldConfig:
    def width(layer: str) -> int:
        if f"{layer}.weight" not in tensors:
            raise ValueError(f"it is not a whole YOLO-World detector: the weights of {layer} are missing")
        return len(tensors[f"{layer}.weight"])

    config = YoloWorldConfig(
        widths=[width(f"backbone.{layer}.conv") for layer in (0, 1, 3, 5, 7)],
        depth=len({name.split(".")[3] for name in tensors if name.startswith("backbone.2.m.")}),
        version=1 if "pooling.proj.weight" in tensors else 2,
        text_dim=width("heads.0.embed.2"),
        box_width=width("heads.0.box.0.conv"),
        class_width=width("heads.0.embed.0.conv"),
        image_size=image_size,
    )
    if ("heads.0.contrast.norm.weight" in tensors) != (config.version == 2):
        raise ValueError(
            "it mixes YOLO-World's versions: v1 has image-pooling attention, v2 has BatchNorm in its "
            "contrastive head, and this has both or neither"
        )
    for layer in "top_down.0", "top_down.1", "bottom_up.0", "bottom_up.1":
        heads = tensors.get(f"{layer}.attn.bias", ())
        if width(f"{layer}.attn.gl") != _HEAD_DIM * len(heads):
            raise ValueError(f"the attention heads of {layer} are not {_HEAD_DIM} wide, as YOLO-World's are")
    return config


def _refuse_relatives(names: str) -> None:
    def has(pattern: str) -> bool:
        return re.search(pattern, names, re.MULTILINE) is not None

    if not has(r"^(model\.0\.conv|backbone\.(image_model\.)?stem\.conv)\.weight$"):
        first = names.partition("\n")[0]
        raise ValueError(
            f"its tensors, such as {first}, are not YOLO-World's; "
            "any other model needs its config.json beside its weights"
        )
    for pattern, cause in _RELATIVES:
        if has(pattern):
            raise ValueError(cause)
    if not has(r"\.(cv4|cls_contrasts)\.0\.logit_scale$"):
        raise ValueError("it is a plain YOLO model with fixed classes, such as YOLOv8, not YOLO-World")
    if not has(r"\.(gl|guide_fc)\.weight$"):
        raise ValueError("its neck takes no text (the 'efficient neck'), which is not supported")


def _ultralytics_rules(pooling: bool) -> Rules:
    later = ["downsample.0", None, "bottom_up.0", "downsample.1", None, "bottom_up.1", "head"]
    layers = {12: "top_down.0", 15: "top_down.1"} | dict(enumerate(["pooling"] * pooling + later, 16))
    return (
        (r"^model\.(\d)\.", r"backbone.\1."),
        *((rf"^model\.{index}\.", f"{ours}.") for index, ours in layers.items() if ours),
        (r"^head\.cv2\.(\d)\.", r"heads.\1.box."),
        (r"^head\.cv3\.(\d)\.", r"heads.\1.embed."),
        (r"^head\.cv4\.(\d)\.", r"heads.\1.contrast."),
    )


def _unfuse(tensors: dict[str, Tensor]) -> None:
    """Where a BatchNorm was folded into its convolution, puts back one that only adds the bias."""
    for layer in [name.removesuffix("conv.bias") for name in tensors if name.endswith(".conv.bias")]:
        if f"{layer}bn.weight" not in tensors:
            bias = tensors[f"{layer}bn.bias"] = tensors.pop(f"{layer}conv.bias")
            for name, value in ("weight", 1), ("running_mean", 0), ("running_var", 1 - _NORM_EPS):
                tensors[f"{layer}bn.{name}"] = torch.full_like(bias, value, dtype=torch.float32)
