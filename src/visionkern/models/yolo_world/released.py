"""YOLO-World's single-file checkpoints: Ultralytics' `.pt` and the authors' `.pth`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ...data.errors import CheckpointError, first_line
from ...data.pickled import attributes, modules, read_pickled, state_dict
from .config import YoloWorldConfig
from .renaming import config_of, our_tensors

_TOWER = "backbone.text_model.model."
# What DataParallel, torch.compile and Ultralytics' own YOLO class put before a model's names.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|model\.(?=[a-z_]))+")
_COCO_NAMES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,stop sign,"
    "parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,backpack,umbrella,handbag,"
    "tie,suitcase,frisbee,skis,snowboard,sports ball,kite,baseball bat,baseball glove,skateboard,surfboard,"
    "tennis racket,bottle,wine glass,cup,fork,knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,"
    "hot dog,pizza,donut,cake,chair,couch,potted plant,bed,dining table,toilet,tv,laptop,mouse,remote,"
    "keyboard,cell phone,microwave,oven,toaster,sink,refrigerator,book,clock,vase,scissors,teddy bear,"
    "hair drier,toothbrush"
)

_Vocabulary = tuple[list[str] | None, Tensor | None]


@dataclass(frozen=True)
class Released:
    config: YoloWorldConfig
    tensors: dict[str, Tensor]  # under our names, in the stored dtype
    names: list[str] | None  # the stored vocabulary
    text_embeddings: Tensor | None  # float32 [names, text_dim]; tuned prompts need not be unit rows
    text_tower: dict[str, Tensor] | None  # under the names of CLIPTextModelWithProjection


def read_released(source: str | os.PathLike[str]) -> Released:
    """The format is told from the content."""
    path = Path(source)
    content = read_pickled(path)
    try:
        return _understand(content, path.name)
    except ValueError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except (AttributeError, LookupError, RecursionError, TypeError) as error:  # a pickle can hold anything
        raise CheckpointError(f"{path}: it is not a YOLO-World checkpoint: {first_line(error)}") from error


def _understand(content: Any, file_name: str) -> Released:
    entries = content if isinstance(content, dict) else {}
    # mmengine has already put its averaged weights in state_dict.
    places = "ema", "model", "state_dict", "model_state_dict"
    model = next((entries[place] for place in places if entries.get(place) is not None), content)
    found = model if isinstance(model, dict) else state_dict(model)
    stored = {_WRAPPERS.sub("", name): x.detach() for name, x in found.items() if isinstance(x, Tensor)}
    if not stored:
        raise ValueError("it holds neither a model nor a state dict")
    tensors = our_tensors(stored)
    _check_activations(model)
    meta = attributes(entries.get("meta"))
    config = config_of(tensors, _image_size(attributes(entries.get("train_args")), meta, file_name))
    if "embeddings" in stored:
        names, embeddings = _tuned_prompts(stored["embeddings"], meta, config.text_dim)
    else:
        names, embeddings = _vocabulary(model, config.text_dim)
    return Released(config, tensors, names, embeddings, _text_tower(stored))


def _check_activations(model: Any) -> None:
    """Ultralytics lets a model's YAML choose another, which leaves no trace in the tensors."""
    for prefix, module in modules(model):
        kind = type(module).__name__.rpartition(".")[2]
        if prefix.endswith(".act.") and "clip_model." not in prefix and kind not in ("SiLU", "Identity"):
            raise ValueError(f"its activation is {kind}, and only YOLO-World's own, SiLU, is supported")


def _image_size(train_args: dict[str, Any], meta: dict[str, Any], file_name: str) -> int:
    size: Any = train_args.get("imgsz")
    if scale := re.search(r"^img_scale\s*=\s*[(\[]\s*(\d+),\s*(\d+)", str(meta.get("cfg")), re.MULTILINE):
        size = [int(side) for side in scale.groups()]
    sides = size if isinstance(size, list | tuple) else [size]
    if sides and all(isinstance(side, int) and side > 0 for side in sides):
        return -(-max(sides) // 32) * 32
    # How the authors name the files that they tuned at that size.
    return 1280 if re.search(r"1280ft|^[smlx]_stage2-", file_name) else 640


def _vocabulary(model: Any, dim: int) -> _Vocabulary:
    """Ultralytics sets names and embeddings apart, so either may be stale or a placeholder."""
    parts = (attributes(module) for _, module in modules(model))
    owner = next((part for part in parts if "txt_feats" in part), {})
    names, embeddings = owner.get("names"), owner.get("txt_feats")
    if not isinstance(embeddings, Tensor) or embeddings.shape[-1:] != (dim,):
        return None, None
    embeddings = embeddings.detach().float().reshape(-1, dim)
    if not (len(embeddings) and ((embeddings.norm(dim=1) - 1).abs() < 0.05).all()):  # or it is a placeholder
        return None, None
    if isinstance(names, dict):
        names = [names.get(index, names.get(str(index))) for index in range(len(names))]
    if not names:  # as in the released files, whose names Ultralytics supplies
        coco = _COCO_NAMES.split(",")
        names = coco if len(embeddings) == len(coco) else [f"class{i}" for i in range(len(embeddings))]
    if not (isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names)):
        return None, None
    if len(embeddings) == len(names) + 1:  # its set_classes embeds the background " ", and drops the name
        names = [*names, " "]
    return ([str(name) for name in names], embeddings) if len(names) == len(embeddings) else (None, None)


def _tuned_prompts(embeddings: Tensor, meta: dict[str, Any], dim: int) -> _Vocabulary:
    """Their names are those of the training set, or else their numbers."""
    if embeddings.ndim != 2 or embeddings.shape[1] != dim:
        raise ValueError(f"its prompt embeddings are {list(embeddings.shape)}, not [prompts, {dim}]")
    names = attributes(meta.get("dataset_meta")).get("classes")
    if not isinstance(names, list | tuple) or [type(name) for name in names] != [str] * len(embeddings):
        names = range(len(embeddings))
    return [str(name) for name in names], embeddings.float()


def _text_tower(stored: dict[str, Tensor]) -> dict[str, Tensor] | None:
    tower = {
        name.removeprefix(_TOWER): tensor
        for name, tensor in stored.items()
        if name.startswith(_TOWER) and not name.endswith(".position_ids")
    }
    if tower and "text_projection.weight" not in tower:
        raise ValueError("its text encoder is not transformers' CLIP, the only one that is supported")
    return tower or None
