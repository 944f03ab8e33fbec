"""Labelled samples as CPT's questions: an expression, its candidates, and which of those are right."""

import os
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checks import expect_number
from ...data.dataset import Box, Dataset, Sample, Spans
from ...data.images import load_image
from ...data.result import Result
from .predictor import CPT
from .regions import Regions, box_iou, by_path
from .settings import Cloze, Settings

RIGHT_IOU = 0.5  # a region is right above this


@dataclass(frozen=True)
class Example:
    path: Path
    size: tuple[int, int]
    text: Cloze
    regions: Regions
    ious: Tensor  # each region's with the nearest of the expression's boxes


def read_examples(
    model: CPT,
    samples: Dataset | Iterable[Sample],
    regions: Mapping[Any, Any] | None,
    settings: Settings,
    shots: int | None = None,
    seed: int = 0,
) -> list[Example]:
    """Of `shots` samples drawn at random, or of all. An example has at least one region."""
    listed = list(samples.samples if isinstance(samples, Dataset) else samples)
    if not listed or not all(isinstance(sample, Sample) for sample in listed):
        raise ValueError("samples must be a Dataset, or a list of one or more of its Samples")
    if regions is not None and not isinstance(regions, Mapping):
        raise TypeError("regions must map each image's path to its boxes, masks or Result")
    if shots is not None:
        expect_number("shots", shots, 1, len(listed), whole=True)
    table = None if regions is None else by_path(regions)
    annotated: dict[Path, dict[Box, None]] = defaultdict(dict)
    for sample in listed:
        annotated[sample.path] |= dict.fromkeys(x.box for x in sample.instances if not x.crowd)

    found: dict[Path, tuple[tuple[int, int], Regions]] = {}
    examples = []
    for sample in listed if shots is None else random.Random(seed).sample(listed, shots):
        try:
            phrases = _phrases(sample)
            texts = model._texts([phrase for phrase, _ in phrases], settings)
            if sample.path not in found:
                given = None if table is None else table.get(os.path.abspath(sample.path), {})
                if table is None and model.detector is None:
                    given = Result(boxes=_tensor(annotated[sample.path]))
                image = load_image(sample.path)
                found[sample.path] = image.size, model.candidates(image, given, settings)
            size, candidates = found[sample.path]
            if size != tuple(sample.size):
                raise ValueError(
                    f"it is labelled at a size of {sample.size}, but the upright image is {size}"
                )
        except ValueError as error:
            raise ValueError(f"sample {sample.id}: {error}") from None
        for text, (_, boxes) in zip(texts, phrases, strict=True):
            ious = torch.nn.functional.pad(box_iou(candidates.boxes, _tensor(boxes)), (0, 1)).amax(1)
            examples += [Example(sample.path, size, text, candidates, ious)] if len(candidates) else []
    if not any((example.ious > RIGHT_IOU).any() for example in examples):
        raise ValueError(
            f"no region has an IoU above {RIGHT_IOU} with a labelled box; give regions that hold the "
            "objects, or lower the detector's threshold"
        )
    return examples


def _phrases(sample: Sample) -> list[tuple[str, list[Box]]]:
    """A caption about one thing is an expression whole. One about several gives each phrase apart."""
    if (caption := sample.caption) is None:
        raise ValueError("it has no caption; visionkern.data.captions.with_captions makes them from classes")
    boxes: dict[Spans, list[Box]] = defaultdict(list)
    for instance in sample.instances:
        if not instance.crowd:
            boxes[instance.spans].append(instance.box)
    if len(boxes) > 1:
        boxes.pop((), None)  # objects that the caption does not mention
    if len(boxes) <= 1:
        return [(caption, next(iter(boxes.values()), []))]
    return [(" ".join(caption[start:end] for start, end in spans), own) for spans, own in boxes.items()]


def _tensor(boxes: Iterable[Box]) -> Tensor:
    return torch.tensor(list(boxes), dtype=torch.float32).view(-1, 4)
