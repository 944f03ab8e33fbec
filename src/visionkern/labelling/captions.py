"""Labels captioned images, and writes them as COCO files with MDETR's fields."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.dataset import Sample
from ..data.images import load_image
from ..models.predictor import Predictor
from .proposals import phrases_of, proposals
from .rescoring import Clip
from .selection import Rules, select

# Of one sample, as JSON: an `error`, or its `size`, `phrases`, `accepted`, `review` and `truncated`.
Record = dict[str, Any]


def label(
    samples: Sequence[Sample],
    models: Sequence[Predictor],
    clip: Clip | None,
    rules: Rules,
    options: dict[str, Any],
) -> Iterator[Record]:
    # Rescoring can lift a score to its square root.
    options = options | {"threshold": rules.threshold**2 if clip else rules.threshold}
    phrases = [phrases_of(sample.caption or "") for sample in samples]
    asked = [i for i, texts in enumerate(phrases) if texts]
    given = [samples[i] for i in asked], [list(phrases[i]) for i in asked]
    each_model = [list(proposals(model, n, *given, options)) for n, model in enumerate(models)]
    answers = dict(zip(asked, zip(*each_model, strict=True), strict=True))
    for i, sample in enumerate(samples):
        if errors := [answer.error for answer in answers.get(i, ()) if answer.error]:
            yield {"error": errors[0]}
            continue
        record: Record = {
            "accepted": [],
            "review": [],
            "truncated": any(x.truncated for x in answers.get(i, ())),
        }
        if found := [each for answer in answers.get(i, ()) for each in answer.found]:
            likeness = 1.0
            if clip:
                image, caption = load_image(sample.path), sample.caption or ""
                likeness, found = clip.rescored(image, caption, list(phrases[i]), found, rules.relabel)
            accepted, review = ([asdict(each) for each in group] for group in select(found, likeness, rules))
            record |= {
                "size": answers[i][0].size,
                "phrases": phrases[i],
                "accepted": accepted,
                "review": review,
            }
        yield record


def as_coco(
    samples: Sequence[Sample], records: Sequence[Record], part: str, root: Path, models: Sequence[str]
) -> dict[str, Any]:
    """The `accepted` or the `review` boxes, with the images that have any. An image's id is its caption's."""
    images, annotations, categories = [], list[Record](), dict[str, int]()
    # A phrase has one id in both files, whatever the order of the captions.
    found = {x["phrase"] for record in records for key in ("accepted", "review") for x in record.get(key, ())}
    ids = {phrase: number for number, phrase in enumerate(sorted(found), 1)}
    for number, (sample, record) in enumerate(zip(samples, records, strict=True), 1):
        if not record.get(part):
            continue
        name, (width, height) = Path(os.path.relpath(sample.path, root)).as_posix(), record["size"]
        image = {"id": number, "file_name": name, "width": width, "height": height, "caption": sample.caption}
        images.append(
            image := image
            | {"model_labelled": True}
            | ({"truncated": True} if record.get("truncated") else {})
        )
        for each in record[part]:
            left, top, right, bottom = each["box"]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": categories.setdefault(each["phrase"], ids[each["phrase"]]),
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
        "categories": [{"id": id_, "name": name} for name, id_ in sorted(categories.items())],
    }
