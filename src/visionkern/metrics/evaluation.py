"""What each metric asks of a model, and the three steps from annotations to figures."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from ..data.captions import with_captions
from ..data.dataset import DETECTION, Dataset, Sample, expect_only, folded
from ..data.result import Result
from . import needs
from .counts import f1
from .detection import box_map, lvis_ap, mask_map
from .grounding import cmap, recall_at_k, referring_accuracy
from .segmentation import pbench, saco
from .text import ocr_error


class Model(Protocol):
    """It is called with keywords: `task`, `prompt` or `prompts`, and the caller's options.

    If it lists its `options`, it is also given those of them that the metric sets.
    """

    @property
    def predict_many(self) -> Callable[..., Iterable[Result]]: ...


@dataclass(frozen=True)
class _Metric:
    task: str
    checks: tuple[Callable[[Dataset], None], ...]
    figures: Callable[[Dataset, Iterable[Result]], dict[str, float]]
    options: Mapping[str, Any] = field(default_factory=dict)
    imports: Callable[[], object] = object  # of an extra, tried before a model runs


_RANKED = {"threshold": 0}  # a ranking wants the unsure boxes too
_LVIS = _RANKED | {"max_detections": 1000}
_USUAL_MOST, _VERY_MOST = 300, 30_000  # YOLO-World's default max_detections, and its limit
_METRICS = {
    "box": _Metric("detect", (needs.classes,), box_map, _RANKED),
    "mask": _Metric("segment", (needs.classes, needs.masks), mask_map, _RANKED),
    "f1": _Metric("detect", (needs.classes,), f1, imports=needs.assignment),
    "mask-f1": _Metric(
        "segment", (needs.classes, needs.masks), partial(f1, masks=True), imports=needs.assignment
    ),
    "lvis": _Metric("detect", (needs.classes, needs.federated), lvis_ap, _LVIS),
    "lvis-mask": _Metric(
        "segment", (needs.classes, needs.federated, needs.masks), partial(lvis_ap, masks=True), _LVIS
    ),
    "cmap": _Metric("ground", (needs.phrases,), cmap, _RANKED),
    "recall": _Metric("ground", (needs.phrases,), recall_at_k, _RANKED),
    "referring": _Metric("ground", (needs.one_target,), referring_accuracy, _RANKED),
    "pbench": _Metric("segment", (needs.captions, needs.masks), pbench, imports=needs.assignment),
    "saco": _Metric("segment", (needs.captions, needs.masks), saco, imports=needs.assignment),
    "ocr": _Metric("ocr", (needs.texts,), ocr_error, imports=needs.edit_distance),
}
METRICS = tuple(_METRICS)


def evaluate(
    model: Model, dataset: Dataset, metric: str, *, classes: Sequence[str] | None = None, **options: Any
) -> dict[str, float]:
    """Runs a model on a data set and scores it. `METRICS` lists the metrics; `options` are `predict`'s."""
    dataset = prepare(dataset, metric, classes)
    return score(dataset, predict(model, dataset, metric, **options), metric)


def prepare(dataset: Dataset, metric: str, classes: Sequence[str] | None = None) -> Dataset:
    """The data set as the metric sees it: of `classes` alone, with captions made if need be, and checked."""
    checks = _find(metric).checks
    _find(metric).imports()
    if classes is not None:
        dataset = _of_classes(dataset, classes)
    if needs.phrases in checks and dataset.categories:
        expect_only(DETECTION, dataset)
        dataset = with_captions(dataset)
    for check in checks:
        check(dataset)
    return dataset


def predict(
    model: Model, dataset: Dataset, metric: str, *, labelled_only: bool = False, **options: Any
) -> Iterator[Result]:
    """A result for each sample, lazily. `options` go to the model, and override the metric's own.

    `labelled_only` asks an LVIS image only for the classes that are scored on it.
    """
    dataset, chosen = prepare(dataset, metric), _find(metric)
    asked: dict[str, Any] = {"task": chosen.task}
    asked |= {name: value for name, value in chosen.options.items() if name in getattr(model, "options", ())}
    most = max(len(sample.instances) for sample in dataset.samples)
    if "max_detections" in getattr(model, "options", ()) and most > asked.get("max_detections", _USUAL_MOST):
        asked["max_detections"] = min(2 * most, _VERY_MOST)
    if labelled_only:
        if needs.federated not in chosen.checks:
            raise ValueError(f"labelled_only is for the metrics lvis and lvis-mask, not {metric}")
        asked["prompts"] = [_labelled(dataset, sample) for sample in dataset.samples]
    elif needs.classes in chosen.checks:
        asked["prompt"] = list(dict.fromkeys(category.phrase for category in dataset.categories))
    elif chosen.task != "ocr":
        asked["prompts"] = [sample.caption for sample in dataset.samples]
    asked |= {name: value for name, value in options.items() if value is not None}
    return _named(dataset, model.predict_many([sample.path for sample in dataset.samples], **asked))


def score(dataset: Dataset, results: Iterable[Result], metric: str) -> dict[str, float]:
    """The figures of one result for each sample. Those with an `error` found nothing, and are `failed`."""
    dataset, counts = prepare(dataset, metric), {"failed": 0, "truncated": 0}

    def counted() -> Iterator[Result]:
        for result in results:
            counts["failed"] += result.error is not None
            counts["truncated"] += bool(result.truncated)
            yield result

    figures = _find(metric).figures(dataset, counted())
    if counts["truncated"]:
        warnings.warn(
            f"{counts['truncated']} results were cut off at max_new_tokens or in a loop", stacklevel=2
        )
    return figures | {name: count for name, count in counts.items() if count}


def _find(metric: str) -> _Metric:
    if metric not in _METRICS:
        raise ValueError(f"there is no metric {metric!r}; there are {', '.join(METRICS)}")
    return _METRICS[metric]


def _named(dataset: Dataset, results: Iterable[Result]) -> Iterator[Result]:
    """Says which sample a model stopped at, since an image may have several."""
    done = 0
    try:
        for result in results:
            yield result
            done += 1
    except ValueError as error:
        if done >= len(dataset.samples):
            raise
        raise ValueError(f"image {dataset.samples[done].id}: {error}") from error


def _labelled(dataset: Dataset, sample: Sample) -> list[str]:
    known = {x.class_id for x in sample.instances if x.class_id is not None} | set(sample.absent or ())
    # A model must be asked for something. What it finds of an unlabelled class is not scored.
    return [dataset.categories[i].phrase for i in sorted(known) or [0]]


def _of_classes(dataset: Dataset, names: Sequence[str]) -> Dataset:
    if isinstance(names, str) or not names:
        raise ValueError(f"classes must be a list of one or more names, not {names!r}")
    if any(sample.caption is not None for sample in dataset.samples):
        raise ValueError(f"{dataset.source} has captions, which say what is scored; give no classes")
    spellings = [{folded(c.name), folded(c.phrase)} for c in dataset.categories]
    wanted, known = {folded(name) for name in names}, set().union(*spellings)
    if unknown := [name for name in names if folded(name) not in known]:
        listed = ", ".join(category.phrase for category in dataset.categories) or "none"
        raise ValueError(f"{dataset.source} has no class {unknown[0]!r}; it has {listed:.1000}")
    kept = [i for i, its in enumerate(spellings) if its & wanted]
    new = {old: index for index, old in enumerate(kept)}

    def narrowed(sample: Sample) -> Sample:
        instances = tuple(replace(x, class_id=new[x.class_id]) for x in sample.instances if x.class_id in new)
        absent = None if sample.absent is None else frozenset(new[i] for i in sample.absent if i in new)
        incomplete = frozenset(new[i] for i in sample.incomplete if i in new)
        return replace(sample, instances=instances, absent=absent, incomplete=incomplete)

    samples = tuple(map(narrowed, dataset.samples))
    return replace(dataset, samples=samples, categories=tuple(dataset.categories[i] for i in kept))
