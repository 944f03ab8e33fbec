"""The PTX wrappers: the emulator's model of them against a second source, and a GPU against that model.

A layout is the (shape, stride) of a thread and then of its values, as in CUTLASS 4.2's
cute/atom/mma_traits_sm80.hpp, mma_traits_sm75.hpp and copy_traits_sm75.hpp.
"""

import itertools

import pytest
import torch
from torch.utils.dlpack import to_dlpack

from python_tests.backends import GPUS, STAND_IN
from visionkern.ops import backend

WRAPPERS = ["shuffles", "conversions", "exp2", "matrices", "copies", "float16", "bfloat16"]
# Offsets into column-major matrices of m x k, n x k and m x n.
MMA_A = ((4, 8), (32, 1)), ((2, 2, 2), (16, 8, 128))
MMA_B = ((4, 8), (16, 1)), ((2, 2), (8, 64))
MMA_C = ((4, 8), (32, 1)), ((2, 2), (16, 8))
MMA_A_OF_8, MMA_B_OF_8 = MMA_C, (((4, 8), (16, 1)), ((2,), (8,)))
# Offsets into the 32 rows of 8 values that the lanes name. CuTe counts these in bits.
LDMATRIX = ((32,), (2,)), ((2, 4), (1, 64))
LDMATRIX_TRANSPOSED = ((4, 8), (16, 1)), ((2, 4), (8, 64))


def offsets(layout):
    """[lanes, values]. The first index of a shape runs fastest."""
    lanes, values = (
        torch.tensor(
            [
                sum(i * step for i, step in zip(index, reversed(stride), strict=True))
                for index in itertools.product(*map(range, reversed(shape)))
            ]
        )
        for shape, stride in layout
    )
    return lanes[:, None] + values


def probe(wrapper, words, device, card="emulated_sm86"):
    given = torch.zeros(32, 12, dtype=torch.int32)
    given[:, : words.shape[1]] = words
    given, out = given.to(device), torch.empty_like(given, device=device)
    with backend.use(card):
        backend.processor_for(given.device).bind(
            "probe", [out], [to_dlpack(given), WRAPPERS.index(wrapper)]
        )()
    return out.cpu()


def words(x):
    return x.contiguous().view(torch.int32)


def random_words():
    return torch.randint(-(2**31), 2**31, (32, 12)).int()


def awkward_floats():
    """Of every size, with ties, overflows and subnormals of both narrow types."""
    x = torch.randn(64) * 2.0 ** torch.randint(-28, 18, (64,))
    x[:10] = torch.tensor(
        [0, -0.0, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 65519, 65520, 2**-25, 3e38, -torch.inf]
    )
    return x.view(32, 2)


def operands(dtype):
    """Whole numbers, whose products sum exactly in any order."""
    a, b, c = (torch.randint(-9, 10, shape).float() for shape in ((16, 16), (8, 16), (16, 8)))
    held = [x.T.flatten()[offsets(layout)] for x, layout in ((a, MMA_A), (b, MMA_B), (c, MMA_C))]
    return torch.cat([words(held[0].to(dtype)), words(held[1].to(dtype)), words(held[2])], 1), a @ b.T + c


@pytest.fixture(params=["cpu", *GPUS], ids=["emulated", *GPUS])
def device(request):
    return "cpu" if STAND_IN else request.param


@pytest.mark.parametrize("wrapper", ["float16", "bfloat16"])
def test_mma_has_cutes_layouts(device, wrapper):
    given, wanted = operands(getattr(torch, wrapper))
    assert torch.equal(probe(wrapper, given, device)[:, :4], words(wanted.T.flatten()[offsets(MMA_C)]))


def test_a_t4s_two_steps_of_8_terms_have_cutes_layouts_and_it_has_no_bfloat16():
    """Its m16n8k8 takes the first two words of a with the first of b, and then the others."""
    for whole, step, apart in (MMA_A, MMA_A_OF_8, 128), (MMA_B, MMA_B_OF_8, 64):
        assert torch.equal(offsets(whole), torch.cat([offsets(step), offsets(step) + apart], 1))
    given, wanted = operands(torch.float16)
    got = probe("float16", given, "cpu", "emulated_sm75")
    assert torch.equal(got[:, :4], words(wanted.T.flatten()[offsets(MMA_C)]))
    with pytest.raises(RuntimeError, match="needs sm_80"):
        probe("bfloat16", given, "cpu", "emulated_sm75")


def test_ldmatrix_has_cutes_layouts(device):
    rows = torch.randperm(256).short().view(32, 8)
    wanted = [words(rows.flatten()[offsets(layout)]) for layout in (LDMATRIX, LDMATRIX_TRANSPOSED)]
    assert torch.equal(probe("matrices", words(rows), device)[:, :8], torch.cat(wanted, 1))


def test_conversions_round_as_torch_does(device):
    for _ in range(20):
        x = awkward_floats()
        wanted = [words(x.half()), words(x.bfloat16()), words(x[:, :1].half().float())]
        assert torch.equal(probe("conversions", words(x), device)[:, :3], torch.cat(wanted, 1))


def test_exp2(device):
    x = torch.rand(32, 12) * -120
    x[0, :4] = torch.tensor([0, -130, -torch.inf, -3.4e38])
    got = probe("exp2", words(x), device).view(torch.float32)
    assert got[0, :4].tolist() == [1, 0, 0, 0]
    torch.testing.assert_close(got[1:].double(), x[1:].double().exp2(), rtol=2**-21, atol=0)


def test_an_unwanted_copy_gives_zeros(device):
    given = random_words()
    wanted = given[:, :4] * (torch.arange(32) % 3 > 0)[:, None]
    assert torch.equal(probe("copies", given, device)[:, :4], wanted.flip(0))


def test_shuffles_and_votes(device):
    given, lanes = random_words(), torch.arange(32)
    got, first = probe("shuffles", given, device).long() % 2**32, given[:, 0].long() % 2**32
    assert torch.equal(got[:, 0], first[given[:, 1].long() % 32]) and torch.equal(got[:, 1], first[lanes ^ 5])
    assert (got[:, 2] == (first % 2 << lanes).sum()).all()
    assert got[:, 3:5].tolist() == [
        [x.bit_count(), 64 - (x >> i).bit_length()] for i, x in enumerate(first.tolist())
    ]


@pytest.mark.parametrize("wrapper", [name for name in WRAPPERS if name != "exp2"])
def test_a_gpu_gives_the_emulators_bits(wrapper, real_gpu):
    for _ in range(20):
        given = words(awkward_floats()) if wrapper == "conversions" else random_words()
        if "float" in wrapper:
            given = operands(getattr(torch, wrapper))[0]
        assert torch.equal(probe(wrapper, given, real_gpu), probe(wrapper, given, "cpu"))
