"""Labels captioned images, and writes them as COCO files with MDETR's fields."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.dataset import Sample
from ..data.images import load_image
from ..models.predictor import Predictor
from .proposals import Proposal, phrases_of, proposals
from .rescoring import Clip
from .selection import Rules, select

# Of one sample, as JSON: an `error`, or its `size`, `phrases`, `accepted` and `review`.
Record = dict[str, Any]

_CHUNK = 32  # samples that each model works on before the next has its turn


def label(
    samples: Sequence[Sample],
    models: Sequence[Predictor],
    clip: Clip | None,
    rules: Rules,
    options: dict[str, Any],
) -> Iterator[Record]:
    # Rescoring can lift a score to its square root.
    options = options | {"threshold": rules.threshold**2 if clip else rules.threshold}
    for start in range(0, len(samples), _CHUNK):
        chunk = samples[start : start + _CHUNK]
        phrases = [phrases_of(sample.caption or "") for sample in chunk]
        asked = [i for i, texts in enumerate(phrases) if texts]
        given = [chunk[i] for i in asked], [list(phrases[i]) for i in asked]
        each_model = [list(proposals(model, n, *given, options)) for n, model in enumerate(models)]
        answers = dict(zip(asked, zip(*each_model, strict=True), strict=True))
        for i, sample in enumerate(chunk):
            if errors := [answer for answer in answers.get(i, ()) if isinstance(answer, str)]:
                yield {"error": errors[0]}
                continue
            found = [each for answer in answers.get(i, ()) for each in answer if isinstance(each, Proposal)]
            if not found:
                yield {"accepted": [], "review": []}
                continue
            image, likeness = load_image(sample.path), 1.0
            if clip:
                caption = sample.caption or ""
                likeness, found = clip.rescored(image, caption, list(phrases[i]), found, rules.relabel)
            accepted, review = ([asdict(each) for each in group] for group in select(found, likeness, rules))
            yield {"size": image.size, "phrases": phrases[i], "accepted": accepted, "review": review}


def as_coco(
    samples: Sequence[Sample], records: Sequence[Record], part: str, root: Path, models: Sequence[str]
) -> dict[str, Any]:
    """The `accepted` or the `review` boxes, with the images that have any. An image's id is its caption's."""
    images, annotations, categories = [], list[Record](), dict[str, int]()
    for number, (sample, record) in enumerate(zip(samples, records, strict=True), 1):
        if not record.get(part):
            continue
        name, (width, height) = Path(os.path.relpath(sample.path, root)).as_posix(), record["size"]
        image = {"id": number, "file_name": name, "width": width, "height": height, "caption": sample.caption}
        images.append(image := image | {"model_labelled": True})
        for each in record[part]:
            left, top, right, bottom = each["box"]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": categories.setdefault(each["phrase"], len(categories) + 1),
                    "bbox": [round(x, 2) for x in (left, top, right - left, bottom - top)],
                    "area": round((right - left) * (bottom - top), 2),
                    "iscrowd": 0,
                    "tokens_positive": record["phrases"][each["phrase"]],
                    "score": round(each["score"], 4),
                    "models": [models[i] for i in each["models"]],
                }
            )
        # LVIS's field, for the phrases of which the other file has more boxes.
        if split := {x["phrase"] for x in record["accepted"]} & {x["phrase"] for x in record["review"]}:
            image["not_exhaustive_category_ids"] = sorted(categories[text] for text in split)
    info = {"description": "Model-labelled from captions by visionkern; no person checked these boxes."}
    return {
        "info": info | {"models": list(models)},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": id_, "name": name} for name, id_ in categories.items()],
    }
