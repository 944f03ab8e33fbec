import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from visionkern.ops import resize as ops
from visionkern.reference import resize as reference

SAME = torch.arange(256.0).repeat(3, 1)
sizes = st.tuples(st.integers(1, 70), st.integers(1, 70))
# How a source's bytes lie: each takes an image, and gives a view of it in a storage of its own.
STORED = {
    "RGB": lambda x: x,
    "RGBX": lambda x: torch.cat([x, ~x[..., :1]], 2)[..., :3],
    "planar": lambda x: x.movedim(2, 0).contiguous().movedim(0, 2),
    "cropped": lambda x: torch.cat([x, ~x], 1)[:, : x.shape[1]],
    "turned": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "grey": lambda x: x[..., :1].contiguous().expand_as(x),
}


def noise(width, height):
    """Half of it is black or white, on which a cubic overshoots."""
    return torch.randint(-128, 384, (height, width, 3)).clamp(0, 255).byte()


def by_peer(image, size, filter):
    pixels = image.contiguous().numpy()
    if filter == "opencv":
        cv2 = pytest.importorskip("cv2")  # too large for the GPU check's wheels
        return torch.from_numpy(cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR))
    return torch.from_numpy(np.array(Image.fromarray(pixels).resize(size, Image.Resampling[filter.upper()])))


def packed(images, places):
    """The last source ends with the last byte."""
    parts, rows = [], []
    for image, place in zip(images, places, strict=True):
        span = 1 + sum((side - 1) * step for side, step in zip(image.shape, image.stride(), strict=True))
        rows.append([sum(map(len, parts)), *image.stride(), *image.shape[1::-1], *place])
        parts.append(image.as_strided((span,), (1,)))
    return torch.cat(parts), torch.tensor(rows)


def check(images, places, filter, dtype=torch.uint8, levels=SAME):
    width, height = (max(place[i] + place[i + 2] for place in places) + 1 for i in (0, 1))
    out, wanted = torch.full((2, len(images), height, width, 3), 114.0)
    ops.resize(out := out.zero_().to(dtype), *packed(images, places), filter, levels, 114)
    for canvas, image, (left, top, *size) in zip(wanted, images, places, strict=True):
        resized = by_peer(image, tuple(size), filter).long()
        canvas[top : top + size[1], left : left + size[0]] = levels[torch.arange(3), resized]
    assert torch.equal(out, wanted.to(dtype))


@pytest.mark.parametrize("filter", ops.FILTERS)
@settings(max_examples=25)
@given(st.lists(st.tuples(sizes, sizes, sizes, st.sampled_from(list(STORED))), min_size=1, max_size=2))
def test_a_batch_is_its_peers_to_the_bit(backend, filter, batch):
    images = [STORED[stored](noise(*size)) for size, _, _, stored in batch]
    check(images, [(left // 2, top // 2, *size) for _, size, (left, top), _ in batch], filter)


@pytest.mark.parametrize("filter", ops.FILTERS)
@pytest.mark.parametrize(
    ("size", "scaled"),
    [
        ((128, 96), (64, 48)),
        ((64, 48), (64, 20)),
        ((64, 48), (90, 48)),
        ((4032, 30), (640, 5)),
        ((700, 300), (5, 3)),  # hundreds of taps, in both orders
        ((300, 700), (3, 5)),
        ((3, 400), (9, 50)),
        ((40_000, 1), (1, 40)),
    ],
)
def test_special_ratios(backend, filter, size, scaled):
    check([noise(*size)], [(2, 1, *scaled)], filter)


@pytest.mark.parametrize("stored", STORED)
def test_a_source_of_the_places_size_is_looked_up(backend, dtype, stored):
    check([STORED[stored](noise(37, 9))], [(3, 2, 37, 9)], "bicubic", dtype, torch.randn(3, 256))


@pytest.mark.parametrize(
    ("release", "down_first"), [("10.3.0", "---"), ("12.1.1", "---"), ("12.2.0", "--x"), ("13.0.0", "-xx")]
)
def test_the_passes_go_in_the_order_of_the_installed_pillow(backend, monkeypatch, release, down_first):
    monkeypatch.setattr("PIL.__version__", release)
    monkeypatch.setattr(ops, "pillows_order", ops.pillows_order.__wrapped__)
    for size, mark in zip([(20, 31), (20, 32), (3, 301)], down_first, strict=True):
        image, out = noise(*size), torch.empty(1, 9, 9, 3, dtype=torch.uint8)
        layout = torch.tensor([[0, 3 * size[0], 3, 1, *size, 0, 0, 9, 9]])
        ops.resize(out, image.flatten(), layout, "bicubic", SAME, 0)
        between = by_peer(image, (size[0], 9) if mark == "x" else (9, size[1]), "bicubic")
        assert torch.equal(out[0], by_peer(between, (9, 9), "bicubic"))


def test_bytes_are_rounded_and_clamped_and_an_empty_place_reads_nothing(backend):
    levels, out = torch.zeros(3, 256), torch.ones(2, 1, 2, 3, dtype=torch.uint8)
    levels[:, :2] = torch.tensor([[-3, 2.5], [300, 3.5], [torch.nan, 254.6]])
    layout = torch.tensor([[0, 0, 1, 0, 2, 1, 0, 0, 2, 1], [-1] * 6 + [1, 0, 0, 1]])
    ops.resize(out, torch.arange(2).byte(), layout, "bilinear", levels, 8.7)
    assert out.flatten(1).tolist() == [[0, 255, 0, 2, 4, 255], [9] * 6]


GOOD = [0, 15, 3, 1, 5, 4, 1, 1, 6, 7]


@pytest.mark.parametrize("filter", ["bicubic", "opencv"])
def test_a_bad_row_raises_on_a_cpu_and_spoils_its_own_canvas_on_a_gpu(backend, filter):
    pixels, wanted = noise(5, 4).flatten(), torch.empty(1, 8, 7, 3)
    reference.resize(wanted, pixels, torch.tensor([GOOD]), filter, SAME, 0, ops.pillows_order())
    for column, good in enumerate(GOOD):
        for value in good + 1, -1, 2**31, 2**32 + good, 2**62, 2**63 - 1, -(2**63):
            out, layout = torch.zeros(2, 8, 7, 3), torch.tensor([GOOD, GOOD])
            layout[1, column] = value
            if backend == "cuda" or backend.startswith("emulated"):
                ops.resize(out, pixels, layout, filter, SAME, 0)
                assert torch.equal(out[:1], wanted) and out[1].isnan().all()
            else:
                said = "place must lie inside the canvas" if column > 5 else "source must have"
                with pytest.raises(ValueError, match=rf"layout\[1\]'s {said}"):
                    ops.resize(out, pixels, layout, filter, SAME, 0)
                assert not out.any()


def test_bad_arguments_are_named():
    out, pixels, layout = torch.empty(1, 8, 7, 3), noise(5, 4).flatten(), torch.tensor([GOOD])
    with pytest.raises(ValueError, match="contiguous"):
        ops.resize(out[:, ::2], pixels, layout, "opencv", SAME, 0)
    with pytest.raises(ValueError, match="filter must be one of"):
        ops.resize(out, pixels, layout, "lanczos", SAME, 0)
    with pytest.raises(ValueError, match=r"layout must have shape \[1, 10\]"):
        ops.resize(out, pixels, layout.repeat(2, 1), "opencv", SAME, 0)
