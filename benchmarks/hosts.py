"""Other packages' models, at their released sizes, and how each is called."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks import checkpoints
from python_tests.peers.random_weights import randomise


@dataclass
class Host:
    name: str
    model: torch.nn.Module
    run: Callable  # from a model and a batch of images to one tensor
    size: tuple[int, int]
    training_batch: int = 0  # none, if it is not trained


def _logits(model, images):
    return model(images).logits


def _features(model, images):
    return model(images).last_hidden_state


def _boxes(out):
    """Queries whose scores nearly tie may come in either order."""
    return out.pred_boxes.sort(1).values


def _released(repository, kind, run, size, training_batch=0):
    import transformers

    return Host(
        repository, getattr(transformers, kind).from_pretrained(repository), run, size, training_batch
    )


def _timm(name):
    import timm

    return Host(f"timm's `{name}`", timm.create_model(name), lambda model, x: model(x), (224, 224), 8)


def _florence2():
    import transformers

    tower = transformers.Florence2VisionBackbone(transformers.Florence2VisionConfig())
    tower.set_attn_implementation("sdpa")
    return Host("transformers' Florence-2-base tower", tower, _features, (768, 768), 1)


def _grounding_dino():
    import transformers

    model = randomise(transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig()))
    text = torch.tensor([[101, 1037, 4937, 1012, 1037, 6556, 2491, 1012, 102]])  # a cat. a remote control.
    return Host("Grounding DINO tiny", model, lambda model, x: _boxes(model(x, text)), (800, 1066))


def _rt_detr():
    import transformers

    model = randomise(transformers.RTDetrForObjectDetection(transformers.RTDetrConfig(num_labels=80)))
    return Host("RT-DETR-R50", model, lambda model, x: _boxes(model(x)), (640, 640))


def _yolo_world():
    from python_tests.peers import yolo_world as peer

    threads = torch.get_num_threads()
    module = peer.load(checkpoints.yolo_world()).model.float().requires_grad_()
    torch.set_num_threads(threads)

    def run(model, x):
        out = model(x)
        return torch.cat([out["boxes"], out["scores"]], 1) if model.training else out[0]

    return Host("ultralytics' YOLO-World-s v2", module, run, (640, 640), 2)


_CLASSIFIER = "AutoModelForImageClassification", _logits, (224, 224)
HOSTS = {
    "swin": partial(_released, "microsoft/swin-tiny-patch4-window7-224", *_CLASSIFIER, 8),
    "timm-swin": partial(_timm, "swin_tiny_patch4_window7_224"),
    "dinov2": partial(_released, "facebook/dinov2-small", "AutoModel", _features, (224, 224)),
    "vit": partial(_released, "google/vit-base-patch16-224", *_CLASSIFIER),
    "detr": partial(_released, "facebook/detr-resnet-50", "DetrForObjectDetection", _logits, (800, 1066)),
    "resnet": partial(_released, "microsoft/resnet-50", *_CLASSIFIER),
    "convnext": partial(_timm, "convnext_tiny"),
    "grounding-dino": _grounding_dino,
    "rt-detr": _rt_detr,
    "florence2": _florence2,
    "davit": partial(_timm, "davit_tiny"),
    "yolo-world": _yolo_world,
}
