import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from pycocotools import mask as coco

from visionkern.data.rle import Masks


def pack(masks):
    return torch.from_numpy(np.packbits(masks.numpy(), axis=-1))


@given(st.integers(0, 3), st.integers(1, 20), st.integers(1, 40), st.sampled_from([0, 0.02, 0.5, 0.98, 1]))
@example(1, 700, 1001, 0.5)  # in several strips
@example(1, 70000, 9, 0.5)
def test_packed_masks_get_pycocotools_strings(count, height, width, density):
    dense = torch.rand(count, height, width) < density
    wanted = [coco.encode(np.asfortranarray(x.numpy().astype(np.uint8)))["counts"].decode() for x in dense]
    # Set padding bits are ignored, and any strides will do.
    for packed in pack(dense), ~pack(~dense).mT.contiguous().mT:
        assert Masks.from_packed(packed, (width, height)) == Masks((width, height), tuple(wanted))


@pytest.mark.parametrize("noise", [False, True])
def test_memory_follows_the_runs_and_not_the_pixels(noise):
    packed = torch.randint(256, (1, 2000, 125), dtype=torch.uint8)
    packed[:, 1:] = packed[:, 1:] if noise else packed[:, :1]
    tracemalloc.start()
    try:
        Masks.from_packed(packed, (1000, 2000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (12 * 10**6 + 16 * 2**20 if noise else 4 * packed.numel())


def test_a_list_of_indices_chooses_masks():
    dense = torch.rand(3, 4, 5) < 0.5
    masks = Masks.from_packed(pack(dense), (5, 4))
    assert torch.equal(masks[[2, 0, -1]].dense(), dense[[2, 0, -1]]) and not masks[[]]
    with pytest.raises(TypeError, match="not of bools"):
        masks[[True, False, True]]


def test_mistakes_are_named():
    packed = torch.zeros(1, 4, 2, dtype=torch.uint8)
    for error, message, *args in [
        (TypeError, "8 columns a byte", packed.bool(), (2, 4)),
        (ValueError, r"have shape \[n, 9, 1\]", packed, (4, 9)),
        (ValueError, "have shape", packed[0], (9, 4)),
        (ValueError, "positive width", packed, (0, 4)),
        (ValueError, "under 2.31 pixels", packed, (2**16, 2**15)),
    ]:
        with pytest.raises(error, match=message):
            Masks.from_packed(*args)
