"""YOLO-World's sizes. The defaults are those of size s, version 2."""

from dataclasses import dataclass, field

STRIDES = (8, 16, 32)  # of the three heads
TAPS = (4, 6, 9)  # the backbone's layers whose maps the neck reads
BINS = 16  # of the distance to each side of a box


@dataclass(frozen=True)
class YoloWorldConfig:
    widths: list[int] = field(default_factory=lambda: [32, 64, 128, 256, 512])  # at strides 2 to 32
    depth: int = 1  # blocks of a CSP layer; the backbone's middle two have twice as many
    version: int = 2  # 1 has image-pooling attention, and normalises embeddings by their length
    text_dim: int = 512
    box_width: int = 64
    class_width: int = 128
    image_size: int = 640

    def __post_init__(self) -> None:
        sizes = [*self.widths, self.text_dim, self.box_width, self.class_width]
        if len(self.widths) != 5 or not all(type(size) is int and 1 <= size <= 65536 for size in sizes):
            raise ValueError(f"there must be five widths, and every size from 1 to 65536, not {sizes}")
        if self.version not in (1, 2) or not 1 <= self.depth <= 64 or not 32 <= self.image_size <= 8192:
            raise ValueError("version must be 1 or 2, depth from 1 to 64, and image_size from 32 to 8192")
