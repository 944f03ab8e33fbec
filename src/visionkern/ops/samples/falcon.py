"""Falcon's glue."""

from .source import Cases, Source, ints


class FalconSamples(Source):
    def add_rms_norm(self) -> Cases:
        for channels in 1040, 270:
            yield *self._x(2, 2, channels), self._x(channels), 1e-5

    def squared_relu_gate(self) -> Cases:
        for channels in 48, 30:
            yield (self._x(3, channels),)

    def rotate_qkv(self) -> Cases:
        for dim in 128, 132:
            caches = self._x(2, 3, 4, dim), self._x(2, 3, 2, dim)
            yield self._x(3, 8, dim), self._floats(3, 4, dim), *caches, ints(4, -1, 2), 1e-5

    def merge_attention(self) -> Cases:
        for dim in 64, 5:
            yield self._x(2, 3, dim), self._floats(2, 3), self._x(2, 3, dim), self._floats(2, 3)

    def choose_boxes(self) -> Cases:
        centres, sizes = self._x(2, 2, 2, 300)
        earlier = (centres.argmax(2).float() / 300)[:, None].repeat(1, 3, 1)
        yield centres, sizes, ints([5, 7, 5], [5, 5, 7]), earlier, ints(1, 1), ints(1, 1).float() / 64, 7
