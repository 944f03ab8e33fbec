"""The ops of YOLO-World's neck and head."""

from .source import Source


class DetectionSamples(Source):
    pass
