"""Scores of detection, grounding, segmentation and OCR. Nothing here knows a model."""

from ..data.annotations import check_images, read_dataset
from ..data.dataset import Category, Dataset, Instance, Sample
from ..data.predictions import read_predictions
from .counts import f1
from .detection import box_map, lvis_ap, mask_map
from .evaluation import METRICS, Model, evaluate, predict, prepare, score
from .grounding import average_precision, cmap, recall_at_k, referring_accuracy
from .overlap import box_iou, dual_iou, mask_iou, phrase_iou
from .segmentation import matthews_correlation, pbench, saco
from .text import character_error_rate, ocr_error, word_error_rate

__all__ = [
    "METRICS",
    "Category",
    "Dataset",
    "Instance",
    "Model",
    "Sample",
    "average_precision",
    "box_iou",
    "box_map",
    "character_error_rate",
    "check_images",
    "cmap",
    "dual_iou",
    "evaluate",
    "f1",
    "lvis_ap",
    "mask_iou",
    "mask_map",
    "matthews_correlation",
    "ocr_error",
    "pbench",
    "phrase_iou",
    "predict",
    "prepare",
    "read_dataset",
    "read_predictions",
    "recall_at_k",
    "referring_accuracy",
    "saco",
    "score",
    "word_error_rate",
]
