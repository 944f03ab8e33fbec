"""YOLO-World's sizes. The defaults are those of size s, version 2."""

from dataclasses import dataclass, field

MODEL_TYPE = "yolo_world"


@dataclass(frozen=True)
class YoloWorldConfig:
    widths: list[int] = field(default_factory=lambda: [32, 64, 128, 256, 512])  # at strides 2 to 32
    depth: int = 1  # blocks of a CSP layer; the backbone's middle two have twice as many
    version: int = 2  # 1 has image-pooling attention, and normalises embeddings by their length
    text_dim: int = 512
    box_width: int = 64
    class_width: int = 128
    image_size: int = 640
