"""The checksum of some bytes."""

import torch

from ...reference import checksum as reference
from .. import checksum as ops
from . import Draw, Samples, Timed, Work, register


def _weight(dtype: torch.dtype, rows: int, columns: int) -> Work:
    """Memory-bound: the one thing to do is to read each byte once."""
    data = torch.rand(rows * columns).to(dtype).view(torch.uint8)
    return Work(lambda: ops.checksum(data), {"torch ops": lambda: reference.checksum(data)}, 0, data.nbytes)


# The timed weight is Florence-2's token embedding.
@register(Timed(_weight, "51289x768"), dtypes=[torch.uint8])
def checksum(draw: Draw) -> Samples:
    data = (draw.float32(70_003).sigmoid() * 256).byte()
    yield (data,)  # several blocks, whose sums a second kernel adds, and a last word that is cut short
    yield (data[1:30],)  # one block, which reads byte by byte
