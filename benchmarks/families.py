"""One workload for each family, at its released size with random weights, so that it needs no network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.checkpoints import NAMES, sized
from benchmarks.falcon import answer_of
from benchmarks.models import TOKENS, YOLO_SIDE, load


@dataclass(frozen=True)
class Family:
    checkpoint: Callable[[], Path]
    dtype: str  # on a GPU
    prompt: str | list[str] | None = None
    options: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)  # of training
    around: Callable = lambda model: model

    def load(self, **loading):
        return self.around(load(self.checkpoint(), **loading))


def colour_prompts(florence):
    from visionkern.cpt import CPT, Florence2Scorer

    return CPT(Florence2Scorer(florence, image_size=sized(None, 64)))


_SMALL = sized({}, {"image_size": 64})
_TRAINED = {"image_size": sized(None, (64, 64))}
_FALCON = sized({}, {"image_size": 32, "min_image_size": 32})
_MASKS = {"task": "segment"} | answer_of(sized(3, 1)) | sized({}, {"upsample_ratio": 2, "pool_image": True})
_BEST = {"threshold": 0, "max_detections": 20, "image_size": YOLO_SIDE}
_REGIONS = [(170, 20, 440, 330), (340, 70, 460, 360)]

# The random Florence-2-base overflows float16.
FAMILIES = {
    "florence-2": Family(checkpoints.florence2, "bfloat16", None, TOKENS | _SMALL, _TRAINED),
    "falcon-perception": Family(
        checkpoints.falcon, "bfloat16", NAMES[0], _FALCON | _MASKS, _TRAINED | {"text_encoder": "none"}
    ),
    "falcon-ocr": Family(lambda: checkpoints.falcon("ocr"), "bfloat16", None, _FALCON | TOKENS, _TRAINED),
    "yolo-world": Family(checkpoints.own_yolo_world, "float16", None, _BEST, _TRAINED),
    "detr": Family(checkpoints.detr, "float16", None, _SMALL | {"threshold": 0}),
    "dq-detr": Family(checkpoints.dq_detr, "float16", NAMES, _SMALL | {"threshold": 0}, _TRAINED),
    "cpt": Family(checkpoints.florence2, "bfloat16", "the cup", {"regions": _REGIONS}, around=colour_prompts),
}
