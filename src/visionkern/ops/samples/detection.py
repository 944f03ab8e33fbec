"""The ops of YOLO-World's neck and head."""

from typing import Any, ClassVar

import torch

from .source import Cases, Source


class DetectionSamples(Source):
    dtypes: ClassVar = dict.fromkeys(("class_scores", "best_class", "decode_boxes"), (torch.float32,))

    def max_sigmoid_attention(self) -> Cases:
        for images, texts, dim in (1, 70, 32), (2, 3, 5):
            yield self._x(2, 3, 5, 2, dim), self._x(images, texts, 2, dim), self._x(2)

    def best_texts(self) -> Cases:
        for features, guide, _ in self.max_sigmoid_attention():
            yield features.round(), guide.round()  # whole products leave no near ties

    def class_scores(self) -> Cases:
        for head in self._heads():
            yield self._floats(2, 9, 70), *head

    def best_class(self) -> Cases:
        for head in self._heads():
            yield self._floats(2, 9), self._floats(2, 9).int(), *head, -1

    def decode_boxes(self) -> Cases:
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            for skipped in 0, 1:
                yield (
                    self._floats(2, 15, 4),
                    self._floats(2, 3, 5, 68).to(dtype)[..., skipped : 64 + skipped],
                    8,
                )

    def max_pool(self) -> Cases:
        yield self._x(1, 2, 3, 8), self._x(1, 4, 5, 8), 3, 2
        yield self._x(1, 2, 2, 3), self._x(1, 5, 7, 3), 0, 1

    def letterbox(self) -> Cases:
        yield self._x(8, 9, 3), (self._floats(11, 5, 3).sigmoid() * 255).byte(), 1, 2, 7, 4

    def _heads(self) -> list[tuple[Any, ...]]:
        return [
            (
                self._floats(2, 9, 40).round().to(dtype),
                self._floats(70, 40).round().to(dtype) / 8,
                self._floats(70).round(),
                *(
                    (self._floats(2, 9, 5).to(dtype), self._floats(1))
                    if dtype != torch.float16
                    else (None, None)
                ),
            )
            for dtype in (torch.float32, torch.bfloat16, torch.float16)
        ]
