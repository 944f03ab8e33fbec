"""A result in the Falcon server's fields."""

import base64
import json
import time
import uuid
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from ...data.output import encoded
from ...data.plot import colour_of
from ...data.result import Result
from ...models.predictor import Predictor
from .dispatcher import Job

if TYPE_CHECKING:
    from ...models.falcon.predictor import FalconPredictor

_MAX_BYTES = 256_000_000
_PICTURE_SIDE = 1600
_SPAN_BYTES = 200  # as a list in memory, and as text


def reply(
    model: Predictor, name: str, query: str, result: Result, job: Job, arrived: float
) -> dict[str, Any]:
    expect_size(result)
    whole, (width, height) = result.to_dict(), result.size or (0, 0)
    is_page = result.texts is not None and result.quads is None
    return {
        "id": f"pred_{uuid.uuid4().hex[:12]}",
        "model": name,
        "created": int(time.time()),
        "masks": [] if is_page else _instances(result, whole),
        "text": _text(model, result),
        "query": query,
        "prompt_type": "text",
        "image_width": width,
        "image_height": height,
        **_costs(result, job, arrived),
        "layout_regions": _regions(whole) if is_page else [],
        "combined_mask": None,
        "result": whole,
    }


def expect_size(result: Result) -> None:
    """Each object repeats its name and its spans, so a long prompt is multiplied. Most come twice."""
    names = sum(count * len(json.dumps(name)) for name, count in Counter(result.labels or ()).items())
    masks = sum(map(len, result.masks.counts)) if result.masks else 0
    if 2 * (names + masks) + _SPAN_BYTES * sum(map(len, result.spans or ())) > _MAX_BYTES:
        raise ValueError(
            f"the reply would take over {_MAX_BYTES:,} bytes; raise threshold, or send a shorter query"
        )


def _instances(result: Result, whole: dict[str, Any]) -> list[dict[str, Any]]:
    return [
        {
            "label": whole["labels"][i] if whole["labels"] else "object",
            "bbox": whole["boxes"][i],
            "score": whole["scores"][i] if whole["scores"] else None,
            "rle": whole["masks"][i] if whole["masks"] else {},
            "color": dict(zip("rgb", colour_of(number), strict=True)),
            "width": whole["size"][0],
            "height": whole["size"][1],
        }
        for i, number in enumerate(result.label_numbers())
    ]


def _regions(whole: dict[str, Any]) -> list[dict[str, Any]]:
    rows = zip(whole["labels"], whole["boxes"], whole["scores"], whole["texts"], strict=True)
    return [dict(zip(("category", "bbox", "score", "text"), row, strict=True)) for row in rows]


def _text(model: Predictor, result: Result) -> str:
    if result.text is None and model.family.startswith("Falcon"):
        words = cast("FalconPredictor", model).vocabulary
        return "\n".join(words.decode(each.token_ids) for each in result.generations or ())
    return result.text or ""


def _costs(result: Result, job: Job, arrived: float) -> dict[str, float]:
    """The names of one request run side by side, so of their seconds the longest counts."""
    usages = [x.usage for x in job.tickets]
    waited = min((x.joined - job.submitted for x in usages), default=0)
    seconds = {
        "inference_time": job.finished - job.started - waited,
        "queue": job.started - arrived + waited,
        "total_time": time.perf_counter() - arrived,
        "tokenize_time": job.planned - job.started,
        "prefill_time": max((x.prefill for x in usages), default=0),
        "decode_time": max((x.decode for x in usages), default=0),
        "finalize_time": job.finished - job.generated,
    }
    company = sum(x.company for x in usages) / max(1, sum(x.rounds for x in usages))
    tokens, generated = token_counts(result, job)
    return {f"{name}_ms": round(1e3 * value, 2) for name, value in seconds.items()} | {
        "num_decode_steps": max((x.search.steps for x in job.tickets), default=0),
        "avg_decode_batch_size": round(company, 2),
        "prefill_batch_size": max((x.prefill_batch for x in usages), default=0),
        "prefill_tokens": tokens,
        "num_preemptions": sum(x.preemptions for x in job.tickets),
        "input_tokens": tokens,
        "output_tokens": generated,
    }


def token_counts(result: Result, job: Job) -> tuple[int, int]:
    """Read, and generated."""
    requests = [x.request for x in job.tickets]
    read = sum(x.tokens for x in {request.context for request in requests}) + sum(
        len(x.lead) + 1 for x in requests
    )
    # Florence-2's token_ids begin with the token that was fed to it, which `read` has.
    fed = len(requests) if job.call.model.family == "Florence-2" else 0
    return read, sum(len(each.token_ids) for each in result.generations or ()) - fed


def picture(result: Result, image: bytes) -> str:
    """As a data URL."""
    (drawn := replace(result, text=None).plot(image)).thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    return f"data:image/jpeg;base64,{base64.b64encode(encoded(drawn, '.jpg', quality=92)).decode()}"
