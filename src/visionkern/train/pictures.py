"""What a run draws of itself: its curves, a confusion matrix and some predictions."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..data import output
from ..data.dataset import Dataset, folded
from ..data.images import load_image
from ..data.plot import draw
from ..data.result import Result
from ..metrics import box_iou
from .loop import Record

CURVES, CONFUSION, PREDICTIONS = "training_curves.png", "training_confusion.png", "training_predictions.jpg"

_NO_CURVE = "step", "epoch", "seconds", "best"
_MOST_CURVES, _MOST_CLASSES, _SHOWN, _CELL = 16, 30, 4, 640


def curves(history: Sequence[Record]) -> bytes:
    names = [*dict.fromkeys(name for record in history for name in record if name not in _NO_CURVE)]
    names = names[:_MOST_CURVES]
    rows, columns = -(-len(names) // 4), min(4, len(names))

    def fill(figure: Any) -> None:
        for index, name in enumerate(names, 1):
            axes = figure.add_subplot(rows, columns, index, title=name, xlabel="epoch")
            axes.plot(*zip(*((x["epoch"], x[name]) for x in history if name in x), strict=True), marker=".")

    return _figure(fill, 3.2 * columns, 2.6 * rows)


def confusion(dataset: Dataset, results: Sequence[Result]) -> tuple[list[str], NDArray[np.int64]]:
    """[true, found] over the classes and then none. Boxes pair up by IoU, from 0.5, whatever their class."""
    names = [*dict.fromkeys(folded(x.phrase) for x in dataset.categories)]
    ids, none = {name: i for i, name in enumerate(names)}, len(names)
    counts = np.zeros((none + 1, none + 1), np.int64)
    for sample, result in zip(dataset.samples, results, strict=True):
        found = [ids.get(folded(label)) for label in result.labels or ()]
        boxes = torch.empty(0, 4) if result.boxes is None else result.boxes
        truths, pairs = sample.instances, dict[int, int]()
        overlaps = box_iou(boxes, [x.box for x in truths], [x.crowd for x in truths])
        for row, column in sorted(np.argwhere(overlaps >= 0.5).tolist(), key=lambda x: -overlaps[x[0], x[1]]):
            if not truths[column].crowd and row not in pairs and column not in pairs.values():
                pairs[row] = column
        true = [ids[folded(dataset.categories[x.class_id or 0].phrase)] for x in truths]
        for row, class_id in enumerate(found):
            if row in pairs:
                counts[true[pairs[row]], none if class_id is None else class_id] += 1
            elif class_id is not None and not any(x.crowd for x in np.array(truths)[overlaps[row] >= 0.5]):
                counts[none, class_id] += 1
        missed = Counter(true[i] for i, x in enumerate(truths) if not x.crowd and i not in pairs.values())
        counts[[*missed], none] += np.array([*missed.values()], np.int64)
    return names, counts


def confusion_matrix(dataset: Dataset, results: Sequence[Result]) -> bytes:
    """Of the commonest classes."""
    names, counts = confusion(dataset, results)
    shown = [*sorted(np.argsort(-counts[:-1].sum(1), kind="stable")[:_MOST_CLASSES]), len(names)]
    counts, labels = counts[np.ix_(shown, shown)], [[*names, "(nothing)"][i][:30] for i in shown]
    shares = counts / counts.sum(1, keepdims=True).clip(1)

    def fill(figure: Any) -> None:
        axes = figure.add_subplot(xlabel="found", ylabel="labelled")
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(shown)), labels, rotation=45, ha="right")
        axes.set_yticks(range(len(shown)), labels)
        for y, x in np.argwhere(counts):
            axes.text(
                x, y, counts[y, x], ha="center", va="center", c="white" if shares[y, x] > 0.6 else "black"
            )

    return _figure(fill, side := 3.5 + 0.4 * len(shown), side)


def predictions(dataset: Dataset, results: Sequence[Result]) -> bytes:
    """A row for each of a few images: its labels, and then what was found."""
    places = sorted(range(len(results)), key=lambda i: not dataset.samples[i].instances)
    rows = []
    for sample, result in ((dataset.samples[i], results[i]) for i in places[:_SHOWN]):
        names = [dataset.categories[x.class_id or 0].phrase for x in sample.instances]
        true = Result(boxes=torch.tensor([x.box for x in sample.instances]).view(-1, 4), labels=names)
        small = ImageOps.contain(load_image(sample.path), (_CELL, _CELL))
        rows.append([_drawn(small.copy(), small.width / sample.size[0], x, dataset) for x in (true, result)])
    sheet, top = Image.new("RGB", (2 * _CELL + 8, sum(row[0].height + 8 for row in rows) - 8), "white"), 0
    for left, right in rows:
        sheet.paste(left, (0, top))
        sheet.paste(right, (_CELL + 8, top))
        top += left.height + 8
    return output.encoded(sheet, ".jpg", quality=90)


def _drawn(picture: Image.Image, scale: float, result: Result, dataset: Dataset) -> Image.Image:
    ids = {folded(x.phrase): i for i, x in enumerate(dataset.categories)}
    numbers = [ids.get(folded(label), len(ids)) for label in result.labels or ()]
    boxes = None if result.boxes is None else result.boxes * scale
    return draw(picture, numbers, boxes=boxes, labels=result.labels, scores=result.scores)


def _figure(fill: Callable[[Any], None], *inches: float) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False}), warnings.catch_warnings():  # a name may hold a $
        warnings.filterwarnings("ignore", "Glyph")
        fill(figure := Figure((inches[0], inches[1]), layout="constrained"))
        figure.savefig(file := io.BytesIO(), format="png", dpi=90)
    return file.getvalue()
