"""What a family hands to the ONNX exporter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .frames import Look
from .steps import Size


@dataclass(frozen=True)
class Network:
    module: nn.Module
    # From normalised images [batch, 3, height, width] to every candidate's box [batch, n, 4], as corners in
    # the input's pixels, and its scores [batch, n, names].
    candidates: Callable[[Tensor], tuple[Tensor, Tensor]]
    names: Sequence[str]
    size: Size
    look: Look
    # A network that packs its tokens is traced for one image, and the graph loops over the batch.
    batched: bool
    asked: Mapping[str, Any] = field(default_factory=dict)  # of `predict`, for the same answer
    letterboxed: bool = False  # and then laid out as ultralytics' files are, and in need of NMS
