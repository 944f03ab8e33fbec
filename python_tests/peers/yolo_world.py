"""Ultralytics' YOLO-World with random weights, and the same weights in the authors' format.

Importing ultralytics patches torch.save and changes thread settings, so tests go through `Oracle`, which
runs this file's functions in another process.
"""

import argparse
import functools
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
import traceback
import types
from collections import OrderedDict
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import numpy as np
import torch
import torch.nn.functional as F

CLASSES = ["person", "cat", "cup", "traffic light", "Straße"]
_DETECTIONS = 40  # a photo, at a threshold of 0.25


@functools.cache
def _settings_folder():
    return tempfile.TemporaryDirectory(prefix="ultralytics-")


@functools.cache
def peer():
    """The ultralytics package, kept off the network and out of the user's settings."""
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = _settings_folder().name
    import ultralytics.nn.tasks

    ultralytics.settings.update(sync=False)
    return ultralytics


def load(path):
    """Its `YOLO` object."""
    return peer().YOLO(str(Path(path).resolve(strict=True)))  # it would download a missing file


def _module(path):
    return load(path).model.float().eval()


@torch.no_grad()
def make(folder, size="n", version=2, classes=CLASSES):
    """Writes a checkpoint as Ultralytics does, and returns its path. `classes` are names, or their number."""
    names = [f"class {i}" for i in range(classes)] if isinstance(classes, int) else list(classes)
    stem = f"yolov8{size}-world{'v2' if version == 2 else ''}"
    path = Path(folder) / f"{stem}.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng([]):
        package = peer()
        torch.manual_seed(version)
        model = package.nn.tasks.WorldModel(f"{stem}.yaml", verbose=False)
        model.txt_feats = F.normalize(torch.randn(1, len(names), 512), dim=2)
        model.names = dict(enumerate(names))
        model.model[-1].nc = len(names)
        _randomise(model, version)
        _calibrate(model)
    content = {"model": model.half(), "ema": None, "train_args": {"task": "detect", "imgsz": 640}}
    torch.save(content | {"epoch": -1, "optimizer": None, "version": package.__version__}, path)
    return path


def _randomise(model, version):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
            module.weight.uniform_(0.5, 1)
            module.bias.normal_(0, 0.3)
        if hasattr(module, "gl"):
            module.gl.weight.normal_()
            module.bias.normal_(-1, 0.5)
    # Around zero, SiLU compounds contrast from layer to layer: one photo would give nothing, the next 300.
    for module in model.model[:-1].modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.bias += 1
    for box, contrast in zip(model.model[-1].cv2, model.model[-1].cv4, strict=True):
        box[-1].weight *= 5
        box[-1].bias.copy_(-0.3 * torch.arange(16).repeat(4))  # small boxes, or few would outlast NMS
        contrast.logit_scale.normal_(3.4 if version == 1 else 0.4, 0.05)


def _calibrate(model):
    """Fits the norms' statistics to photos, and each level's bias so that a few anchors pass 0.25."""
    import skimage.data

    photos = [torch.from_numpy(getattr(skimage.data, name)()) for name in ("astronaut", "chelsea", "coffee")]
    images = torch.full((len(photos), 3, 384, 384), 114 / 255)
    for image, photo in zip(images, photos, strict=True):
        height = 384 * photo.shape[0] // photo.shape[1]
        image[:, :height] = F.interpolate(photo.movedim(2, 0)[None] / 255, (height, 384), mode="bilinear")[0]
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1
    logits = model.train()(images)["scores"].amax(1).split([48**2, 24**2, 12**2], 1)
    for norm in norms:
        norm.momentum = 0.03
    for level, contrast in zip(logits, model.model[-1].cv4, strict=True):
        passing = _DETECTIONS / 3 / (level.shape[1] * (640 / 384) ** 2)
        contrast.bias += torch.tensor(0.25).logit() - level.quantile(1 - passing)
    model.eval()


@torch.no_grad()
def forward(path, images, text_embeddings=None):
    """Boxes [b, anchors, 4] as x1, y1, x2, y2, and scores [b, anchors, classes], in float32."""
    model = _module(path)
    if text_embeddings is not None:
        model.txt_feats = text_embeddings.float().reshape(-1, *text_embeddings.shape[-2:])
        model.model[-1].nc = text_embeddings.shape[-2]
    output = model(images.float())[0].mT
    centres, sides = output[..., :2], output[..., 2:4]
    return torch.cat([centres - sides / 2, centres + sides / 2], 2), output[..., 4:].contiguous()


def loss(path, images, texts, boxes, text_ids, owners):
    """Its training loss, and the gradient of its first convolution. Boxes are x1, y1, x2, y2 in pixels."""
    model = _module(path).train().requires_grad_()
    model.args, model.model[-1].nc = peer().cfg.get_cfg(), texts.shape[1]
    low, high = (boxes / torch.tensor(images.shape[:1:-1] * 2)).chunk(2, 1)
    batch = {"img": images, "txt_feats": texts, "cls": text_ids[:, None].float(), "batch_idx": owners.float()}
    parts = model.loss(batch | {"bboxes": torch.cat([(low + high) / 2, high - low], 1)})[0]
    parts.sum().backward()
    named = dict(zip(("ciou", "region_text", "dfl"), parts.detach(), strict=True))
    return named, model.model[0].conv.weight.grad


def predict(path, image_path, **options):
    """Boxes, scores and class ids. The options are Ultralytics' own, such as `conf`, `iou` and `imgsz`."""
    found = load(path).predict(str(image_path), **{"device": "cpu", "verbose": False} | options)[0].boxes
    return found.xyxy.clone(), found.conf.clone(), found.cls.long()


def from_onnx(path, photo, **options):
    """Its names, and the photo's rows of box, score and class."""
    peer()
    from ultralytics import YOLO

    (found,) = YOLO(path).predict(photo, verbose=False, device="cpu", **options)
    return list(found.names.values()), found.boxes.data


def dataset(yaml):
    """Its loader's names, and each image's rows of class, x, y, width and height in pixels."""
    peer()
    from unittest import mock

    from ultralytics.data import YOLODataset, utils

    with mock.patch.object(utils, "check_font"):  # it would download one
        data = utils.check_det_dataset(str(yaml), autodownload=False)
    rows = []
    for each in (
        x for split in ("train", "val") for x in YOLODataset(data[split], data=data, augment=False).labels
    ):
        centres, sides = (torch.from_numpy(each["bboxes"]) * torch.tensor(each["shape"][::-1] * 2)).chunk(
            2, 1
        )
        rows.append(torch.cat([torch.from_numpy(each["cls"]), centres - sides / 2, sides], 1))
    return list(data["names"].values()), rows


def call(function, *args):
    """Runs a test's own function beside ultralytics. It is named as "module:function"."""
    peer()
    return pkgutil.resolve_name(function)(*args)


def state_dict(path):
    return dict(_module(path).state_dict())


def save_fused(path, target):
    """As a user does who saves after predicting, which folds the BatchNorms."""
    torch.save({"model": _module(path).fuse(verbose=False), "train_args": {"task": "detect"}}, target)
    return target


def save_named(path, target, names):
    """With other names, or with none, over the same embeddings."""
    model = _module(path)
    model.names = names
    if names is None:
        del model.names
    torch.save({"model": model.half(), "train_args": {"task": "detect"}}, target)
    return target


def names(path):
    """Those of its results."""
    return list(load(path).predict(np.zeros((32, 32, 3), np.uint8), verbose=False)[0].names.values())


def save_untrained(yaml, target):
    """Any of its architectures, such as "yolov8n-seg.yaml"."""
    torch.save({"model": peer().YOLO(yaml).model.half()}, target)
    return target


def to_official(pt_path, pth_path, clip_folder=None, legacy=False):
    """Writes the weights of an Ultralytics file as mmengine would have."""
    tensors = state_dict(pt_path)
    version = 1 if any(".projections." in name for name in tensors) else 2
    official = OrderedDict()
    for name, tensor in tensors.items():
        if ".dfl." not in name:
            scalar = ".cv4." in name and tensor.numel() == 1
            official[_official_name(name, version)] = tensor.reshape(()) if scalar else tensor
    if clip_folder is not None:
        from safetensors.torch import load_file

        clip = load_file(Path(clip_folder, "model.safetensors"))
        clip["text_model.embeddings.position_ids"] = torch.arange(77)[None]  # older transformers stored it
        official |= {f"backbone.text_model.model.{k}": v for k, v in clip.items() if k.startswith("text_")}
    meta = {"epoch": 100, "seed": np.int64(7), "cfg": "img_scale = (\n    640,\n    640,\n)\n"}
    with pretend_classes("mmengine.logging.history_buffer", "HistoryBuffer") as (history_buffer,):
        losses = history_buffer(_log_history=np.linspace(9, 1, 20), _count_history=np.ones(20, np.int64))
        hub = {
            "log_scalars": OrderedDict({"train/loss": losses}),
            "runtime_info": {"args": argparse.Namespace(work_dir=Path("runs")), "best": np.float64(0.2)},
        }
        content = {"meta": meta, "state_dict": official, "message_hub": hub}
        torch.save(content, pth_path, _use_new_zipfile_serialization=not legacy)
    return pth_path


def _official_name(name, version):
    _, index, *rest = name.split(".")
    layers = ["stem"] + [f"stage{stage}.{part}" for stage in (1, 2, 3, 4) for part in (0, 1)] + ["stage4.2"]
    layers = [f"backbone.image_model.{layer}" for layer in layers]
    layers += [None, None, "neck.top_down_layers.0", None, None, "neck.top_down_layers.1"]
    layers += ["neck.text_enhancer"] if version == 1 else []
    for level in 0, 1:
        layers += [f"neck.downsample_layers.{level}", None, f"neck.bottom_up_layers.{level}"]
    layer = [*layers, "bbox_head.head_module"][int(index)]
    if layer.startswith("bbox_head"):
        rest[0] = {"cv2": "reg_preds", "cv3": "cls_preds", "cv4": "cls_contrasts"}[rest[0]]
    elif layer.endswith("stage4.2"):
        rest[0] = rest[0].replace("cv", "conv")
    elif rest[0] == "projections":
        rest.insert(2, "conv")
    elif rest[0] == "m":
        rest[:3] = "blocks", rest[1], rest[2].replace("cv", "conv")
    elif rest[0] == "attn":
        rest[:2] = "attn_block", {"gl": "guide_fc", "proj_conv": "project_conv", "bias": "bias"}[rest[1]]
    else:
        rest[0] = {"cv1": "main_conv", "cv2": "final_conv"}.get(rest[0], rest[0])
    return ".".join([layer, *rest])


@contextmanager
def pretend_classes(module, *names, base=argparse.Namespace):
    """Classes of a package that is not installed, which can be pickled while this is open."""
    parts = module.split(".")
    packages = [".".join(parts[: i + 1]) for i in range(len(parts))]
    added = {name: types.ModuleType(name) for name in packages if name not in sys.modules}
    classes = [type(name, (base,), {"__module__": module}) for name in names]
    vars(added[module]).update(zip(names, classes, strict=True))
    sys.modules.update(added)
    try:
        yield classes
    finally:
        for name in added:
            del sys.modules[name]


def make_clip(folder, projection_dim=512):
    """Writes a tiny CLIPModel and a tokenizer with a few merges, and returns the folder."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    from .random_weights import randomise

    letters = sorted(ByteLevel.alphabet())
    merges = [("c", "a"), ("ca", "t</w>"), ("d", "o"), ("do", "g</w>"), ("e", "r"), ("o", "n</w>")]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
    vocab = {token: i for i, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    transformers.CLIPTokenizer(vocab=vocab, merges=merges, model_max_length=77).save_pretrained(folder)
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32).save_pretrained(folder)
    sizes = {"intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Heads are 64 wide in every released CLIP, whose configs also have these stale token ids.
    text = sizes | {"hidden_size": 128, "vocab_size": len(vocab), "bos_token_id": 0, "eos_token_id": 2}
    vision = sizes | {"hidden_size": 16, "image_size": 32, "patch_size": 16}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=projection_dim)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = transformers.CLIPModel(config)
        randomise(model.text_model)
        model.save_pretrained(folder)
    return folder


class Oracle:
    """This file's functions, run in one long-lived process. Close it, or use it in a `with`."""

    def __init__(self):
        command = [sys.executable, "-m", "python_tests.peers.yolo_world"]
        root = Path(__file__).parents[2]
        env = os.environ | {"OMP_WAIT_POLICY": "passive"}  # its idle threads would slow the tests
        self._process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, cwd=root, env=env)

    def _call(self, name, *args, **options):
        pickle.dump((name, os.getcwd(), args, options), self._process.stdin)
        self._process.stdin.flush()
        failure, result = pickle.load(self._process.stdout)
        if failure:
            raise RuntimeError(f"ultralytics failed:\n{failure}")
        return result

    make = functools.partialmethod(_call, "make")
    forward = functools.partialmethod(_call, "forward")
    call = functools.partialmethod(_call, "call")
    dataset = functools.partialmethod(_call, "dataset")
    from_onnx = functools.partialmethod(_call, "from_onnx")
    loss = functools.partialmethod(_call, "loss")
    predict = functools.partialmethod(_call, "predict")
    state_dict = functools.partialmethod(_call, "state_dict")
    save_fused = functools.partialmethod(_call, "save_fused")
    save_named = functools.partialmethod(_call, "save_named")
    names = functools.partialmethod(_call, "names")
    save_untrained = functools.partialmethod(_call, "save_untrained")
    to_official = functools.partialmethod(_call, "to_official")

    def close(self):
        self._process.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what ultralytics prints must not mix with the replies
    while sys.stdin.buffer.peek(1):
        name, folder, args, options = pickle.load(sys.stdin.buffer)
        try:
            os.chdir(folder)
            reply = None, globals()[name](*args, **options)
        except Exception:
            reply = traceback.format_exc(), None
        replies.write(pickle.dumps(reply))
        replies.flush()


if __name__ == "__main__":
    _serve()
