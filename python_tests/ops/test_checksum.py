import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from visionkern.ops.checksum import checksum
from visionkern.reference import checksum as reference


@given(st.integers(0, 3000), st.integers(0, 9))
def test_it_is_the_references_at_any_length_and_alignment(kernels, count, skipped):
    data = torch.randint(256, (count + skipped,), dtype=torch.uint8)[skipped:]
    assert torch.equal(checksum(data), reference.checksum(data))


@pytest.mark.parametrize("skipped", [0, 4])
def test_many_threads_and_blocks(kernels, skipped):
    data = torch.randint(256, (600_011,), dtype=torch.uint8)[skipped:]
    assert torch.equal(checksum(data), reference.checksum(data))


@pytest.mark.parametrize("start", [torch.randn, torch.zeros, torch.ones])
def test_it_sees_every_bit_and_every_order(start):
    weight = start(32, 32).add_(torch.eye(32).roll(1, 0))
    variants = [weight, -weight, weight.flip(0), weight.flip(1).roll(4, 1), weight.T, weight.roll(2, 0)]
    for place in range(0, 1024, 37):
        for bit in range(31):
            variants.append(changed := weight.clone())
            changed.view(torch.int32).view(-1)[place] ^= 1 << bit
    sums = {int(checksum(x.contiguous().view(torch.uint8).flatten())) for x in variants}
    assert len(sums) == len(variants)
