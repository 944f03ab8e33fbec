import io
from contextlib import closing

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from visionkern import load_image
from visionkern.data.images import ImageTooLarge, shown_size
from visionkern.data.pages import open_pages

from .pictures import COLOUR, STORED, encoded, pixels, widened

GREY = COLOUR[..., :1]


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, metadata=None, **options)
    return file.getvalue()


@settings(max_examples=100)
@given(
    photometric=st.sampled_from(["minisblack", "miniswhite", "rgb", "separated"]),
    dtype=st.sampled_from(["u1", "u2", "i2", "u4", "f2", "f4", "f8"]),
    alpha=st.sampled_from([None, "unassalpha", "assocalpha", "unspecified"]),
    planar=st.booleans(),
    orientation=st.integers(1, 8),
    storage=st.fixed_dictionaries(
        {
            "compression": st.sampled_from([None, "lzw", "zlib", "packbits"]),
            "byteorder": st.sampled_from("<>"),
            "tile": st.sampled_from([None, (16, 16)]),
            "bigtiff": st.booleans(),
        }
    ),
)
def test_every_layout_gives_the_same_picture(
    tmp_path_factory, photometric, dtype, alpha, planar, orientation, storage
):
    wanted = (GREY if "minis" in photometric else COLOUR).copy()
    values = 255 - wanted if photometric in ("miniswhite", "separated") else wanted.copy()
    if photometric == "separated":
        values, dtype = np.dstack([values, 0 * GREY]), dtype.replace("i2", "u2").replace("u4", "u2")
    if alpha:
        values = np.dstack([values, np.full_like(GREY, 255)])
        values[:3, :, -1] = 0
        if alpha != "unspecified":
            values[:3], wanted[:3] = 0, 255
    white = {"u1": 255, "u2": 65535, "i2": 4095, "u4": 65535}.get(dtype, 1)
    values = STORED[orientation - 1]((values * (white / 255) + 0.5 * (white > 1)).astype(dtype))
    if values.shape[2] == 1:
        values = values[..., 0]
    else:
        storage |= {"planarconfig": "separate" if planar else "contig", "extrasamples": alpha and [alpha]}
        values = np.moveaxis(values, 2, 0) if planar else values
    file = tiff(values, photometric=photometric, extratags=[(274, "H", 1, orientation)], **storage)
    (path := tmp_path_factory.getbasetemp() / "layout.tif").write_bytes(file)
    assert np.abs(pixels(path) - wanted).max() <= 1 and shown_size(path) == (28, 20)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_sensors_colour_in_16_bits(bits):
    assert np.array_equal(pixels(tiff(widened(COLOUR, bits), compression="lzw")), COLOUR)


def test_a_jpeg_of_12_bits():
    file = tiff(widened(GREY[..., 0], 12), compression="jpeg", compressionargs={"level": 99})
    assert np.abs(pixels(file) - GREY).max() <= 2


@pytest.mark.parametrize(
    ("dtype", "white", "no_data"), [("u2", 4095, 65535), ("i2", 4095, 32767), ("f4", 1, 3.4e38)]
)
def test_stated_no_data_is_black(dtype, white, no_data):
    values = (GREY[..., 0] * (white / 255) + 0.5 * (white > 1)).astype(dtype)
    values[:5] = no_data
    shown = pixels(tiff(values, extratags=[(42113, "s", 0, str(no_data))]))
    assert not shown[:5].any() and (shown[5:] == GREY[5:]).all()


def test_bands_and_tiles_are_held_to_the_pictures_own_size(monkeypatch):
    monkeypatch.setattr("visionkern.data.decoding.tiff._SPARE_BYTES", 0)
    bands = widened(np.tile(COLOUR, 6), 12)
    assert np.array_equal(pixels(tiff(bands[..., :13], planarconfig="contig")), COLOUR)
    for file in tiff(bands, planarconfig="contig"), tiff(GREY[..., 0] / 255, tile=(64, 64)):
        with pytest.raises(ImageTooLarge, match="bands or tiles"):
            load_image(file)


def test_other_kinds_of_colour():
    photo = Image.fromarray(COLOUR)
    colours = widened(np.resize(COLOUR.reshape(-1, 3), (65536, 3)), 16).T
    for file in [
        encoded(photo.convert("YCbCr"), "TIFF"),
        tiff(np.arange(560, dtype="u2").reshape(20, 28), colormap=colours),
        tiff(np.dstack([COLOUR, GREY, GREY]), photometric="minisblack", planarconfig="contig"),
        tiff(widened(COLOUR, 12), photometric="minisblack", planarconfig="contig"),
    ]:
        assert np.abs(pixels(file) - COLOUR).max() <= 3


def test_lab_in_16_bits():
    lab = tifffile.imread(io.BytesIO(file := encoded(Image.fromarray(COLOUR).convert("LAB"), "TIFF")))
    assert np.array_equal(pixels(tiff(lab.astype("u2") << 8, photometric="cielab")), pixels(file))


def test_a_missing_photometric_tag_makes_no_negative():
    file = tiff(GREY[..., 0]).replace(b"\x06\x01\x03\0", b"\x07\x01\x03\0", 1)
    assert (pixels(file) == GREY).all()


def test_what_cannot_be_shown_is_an_error():
    with pytest.raises(ValueError, match="CFA"):
        load_image(tiff(widened(GREY[..., 0], 12), photometric="cfa"))
    with pytest.raises(ValueError, match="PNG compression"):
        load_image(tiff(COLOUR, compression="png"))
    with pytest.raises(ImageTooLarge, match="bands"):
        load_image(tiff(np.zeros((20, 28, 9), "u1"), planarconfig="contig"), max_pixels=560)
    for values in COLOUR, widened(COLOUR, 16):
        for compression in None, "lzw":
            with pytest.raises(ValueError):
                load_image(tiff(values, compression=compression)[:-300])


@pytest.mark.parametrize(
    ("mode", "dpi", "orientation", "size"),
    [
        ("1", (204, 98), 1, (100, 104)),
        ("1", (204, 98), 6, (104, 100)),
        ("1", (204, 391), 1, (192, 50)),
        ("L", (200, 100), 1, (100, 50)),
        ("1", (72, 96), 1, (100, 50)),
        ("1", (204, 196), 1, (100, 50)),
        ("RGB", (200, 300), 1, (100, 50)),
    ],
)
def test_a_fax_has_square_pixels(tmp_path, mode, dpi, orientation, size):
    options = {"compression": "group3"} if mode == "1" else {}
    Image.new(mode, (100, 50)).save(
        path := tmp_path / "a.tif", dpi=dpi, tiffinfo={274: orientation}, **options
    )
    assert load_image(path).size == shown_size(path) == size


def write_pages(path, kinds, **options):
    """Page n is a grey of 10n."""
    with tifffile.TiffWriter(path) as file:
        for number, kind in enumerate(kinds):
            side = 8 if kind == 1 else 32
            file.write(np.full((side, side), 10 * number, "u1"), subfiletype=kind, metadata=None, **options)


@pytest.mark.parametrize("compression", [None, "lzw"])
@pytest.mark.parametrize(
    ("kinds", "shown"), [([1, 0], [1]), ([2, 1, 2, 1], [0, 2]), ([1, 1], [0, 1]), ([3, 2, 1, 3], [0, 1, 3])]
)
def test_thumbnails_are_no_pages(tmp_path, kinds, shown, compression):
    write_pages(path := tmp_path / "scan.tif", kinds, compression=compression)
    with closing(open_pages(path, 200)) as pages:
        assert pages.count() == len(shown)
        for index in *reversed(range(len(shown))), 0:
            assert pages.read(index).getpixel((0, 0))[0] == 10 * shown[index]
    assert pixels(path)[0, 0, 0] == 10 * shown[0]


def test_a_slides_levels_are_no_pages(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "slide.tif") as file:
        for step in 1, 4, 2:
            file.write(COLOUR[::step, ::step], description="Aperio Image Library v10", metadata=None)
    with closing(open_pages(path, 200)) as pages:
        assert pages.count() == 1


@pytest.mark.parametrize("kept", [0, 1, 40, 700])
def test_a_damaged_last_page_costs_only_itself(tmp_path, kept):
    write_pages(path := tmp_path / "scan.tif", [0, 0, 0])
    with tifffile.TiffFile(path) as file:
        end = file.pages[2].offset + kept
    path.write_bytes(path.read_bytes()[:end])
    with closing(open_pages(path, 200)) as pages:
        assert pages.count() == 3
        with pytest.raises((ValueError, OSError), match="truncated"):
            pages.read(2)
        assert [pages.read(index).getpixel((0, 0))[0] for index in (0, 1)] == [0, 10]


def test_another_format_under_a_tiffs_name(tmp_path):
    Image.fromarray(COLOUR).save(path := tmp_path / "photo.tif", "PNG")
    with closing(open_pages(path, 200)) as pages:
        assert pages.count() == 1 and np.array_equal(pages.read(0), COLOUR)
