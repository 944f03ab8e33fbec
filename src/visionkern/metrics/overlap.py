"""Intersection over union, of boxes, masks and phrases."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Phrase = Sequence[tuple[int, int]]  # half-open characters of a caption


def as_boxes(boxes: ArrayLike) -> Floats:
    array = np.asarray(boxes, dtype=np.float64)
    if array.shape != (0,) and array.shape[1:] != (4,):
        raise ValueError(f"boxes must be [n, 4], as x1, y1, x2, y2, not {list(array.shape)}")
    return array.reshape(-1, 4)


def with_sizes(boxes: ArrayLike) -> Floats:
    """COCO's x, y, width, height. An inverted box is empty."""
    array = as_boxes(boxes)
    return np.hstack([array[:, :2], (array[:, 2:] - array[:, :2]).clip(0)])


def box_iou(found: ArrayLike, truths: ArrayLike, crowd: Sequence[bool] | None = None) -> Floats:
    """[n, m], of boxes given as x1, y1, x2, y2. Against a crowd, the union is the found box alone."""
    return _iou(with_sizes(found), with_sizes(truths), crowd)


def mask_iou(found: Sequence[dict[str, Any]], truths: Sequence[dict[str, Any]]) -> Floats:
    """[n, m], of masks as `Masks.rle` gives them."""
    if len(sizes := {tuple(mask["size"]) for mask in (*found, *truths)}) > 1:
        raise ValueError(f"masks must be of one size, not of {sorted(sizes)}")
    return _iou(list(found), list(truths), None)


def phrase_iou(caption: str, found: Sequence[Phrase], truths: Sequence[Phrase]) -> Floats:
    """[n, m], over the caption's words and punctuation marks. A phrase has each one that it touches."""
    ours, theirs = tokens_of(caption, found), tokens_of(caption, truths)
    shared = ours @ theirs.T
    return shared / (ours.sum(1)[:, None] + theirs.sum(1) - shared).clip(1)


def dual_iou(boxes: ArrayLike, phrases: ArrayLike) -> Floats:
    """DQ-DETR's sqrt(box IoU) x phrase IoU: the root puts an area on the scale of a length."""
    return np.sqrt(np.asarray(boxes, dtype=np.float64)) * np.asarray(phrases, dtype=np.float64)


def tokens_of(caption: str, phrases: Sequence[Phrase]) -> Floats:
    """[phrases, tokens], with 1 where a phrase touches a token."""
    starts, ends = _token_edges(caption)
    touched = np.zeros((len(phrases), len(starts)))
    for row, phrase in zip(touched, phrases, strict=True):
        for start, end in phrase:
            if not 0 <= start <= end <= len(caption):
                raise ValueError(f"the span [{start}, {end}] is not inside the caption {caption!r:.80}")
            row[np.maximum(starts, start) < np.minimum(ends, end)] = 1
    return touched


@functools.lru_cache(maxsize=16)
def _token_edges(caption: str) -> NDArray[np.int64]:
    from tokenizers import Regex, pre_tokenizers  # only phrases need it

    wide = pre_tokenizers.Split(Regex(r"[\p{Han}\p{Hiragana}\p{Katakana}]"), "isolated")
    words = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), wide]).pre_tokenize_str(caption)
    return np.array([span for _, span in words], dtype=np.int64).reshape(-1, 2).T


def _iou(found: Any, truths: Any, crowd: Sequence[bool] | None) -> Floats:
    from pycocotools import mask as coco

    if not len(found) or not len(truths):
        return np.zeros((len(found), len(truths)))
    return np.asarray(coco.iou(found, truths, [False] * len(truths) if crowd is None else list(crowd)))
