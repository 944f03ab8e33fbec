import contextlib
import io
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from visionkern import load_image

from .pictures import STORED, chunk, encoded, pixels, widened

GREY = np.arange(256, dtype=np.uint8).reshape(8, 32)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_come_upright_once(photos, kind, orientation):
    upright, exif = np.array(photos[1])[:48, :80], Image.Exif()
    exif[0x0112] = orientation
    file = encoded(Image.fromarray(STORED[orientation - 1](upright)), kind, exif=exif)
    for form in file, Image.open(io.BytesIO(file)), load_image(file):
        assert np.abs(pixels(form) - upright).mean() < 4


def test_a_damaged_exif_block_does_not_cost_the_photo(photos):
    for kind in "JPEG", "PNG":
        assert load_image(encoded(photos[1], kind, exif=b"Exif\0\0not a TIFF header")).size == photos[1].size


def test_a_tag_of_the_wrong_type_does_not_cost_the_turn(photos):
    orientation, resolution = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution + bytes(4)
    assert load_image(encoded(photos[1], "JPEG", exif=exif)).size == photos[1].size[::-1]


@pytest.mark.parametrize(
    "values",
    [GREY, GREY.astype(np.uint16), widened(GREY, 16), widened(GREY, 12), GREY / np.float32(255)],
)
def test_deep_grey_keeps_its_tones(values):
    assert np.abs(pixels(encoded(Image.fromarray(values), "TIFF")) - GREY[..., None]).max() <= 1


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("P", "GIF"), ("RGBA", "PNG"), ("YCbCr", "JPEG")]
)
def test_other_colour_spaces(photos, mode, kind):
    assert np.abs(pixels(encoded(photos[1].convert(mode), kind)) - np.array(photos[1])).mean() < 20


def test_transparency_is_white():
    for image, options in (Image.new("RGBA", (2, 2)), {}), (Image.new("LA", (2, 2)), {}):
        assert (pixels(encoded(image, **options)) == 255).all()
    for mode in "P", "RGB", "L", "I;16":
        assert (
            pixels(encoded(Image.new(mode, (2, 2)), transparency=(0, 0, 0) if mode == "RGB" else 0)) == 255
        ).all()
    assert pixels(Image.new("RGBA", (1, 1), (0, 0, 255, 128))).tolist() == [[[127, 127, 255]]]


def test_arrays_and_tensors(photos):
    array = np.array(photos[1])
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    for form in (
        array,
        array / 255,
        np.asfortranarray(array),
        tensor,
        (tensor / 255).half(),
        (tensor / 255).requires_grad_(),
    ):
        assert (pixels(form) == array).all()


def test_the_callers_image_is_never_the_one_returned(photos):
    assert load_image(photos[0]) is not photos[0]


def png_header(width, height):
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT")
    )


def test_bad_files_are_named(photos, tmp_path):
    for message, content in [
        ("the file is empty", b""),
        ("not an image", b"<html>404</html>"),
        ("truncated", encoded(photos[0], "JPEG")[:9000]),
        ("truncated", encoded(photos[0])[:9000]),
        ("178,000,000 pixels", png_header(100_000, 100_000)),
        ("178,000,000 pixels", png_header(178_500, 1000)),
    ]:
        (path := tmp_path / "photo.jpg").write_bytes(content)
        with pytest.raises(ValueError, match=f"photo.jpg: .*{message}"):
            load_image(path)
    with pytest.raises(FileNotFoundError, match=r"gone\.png: No such file"):
        load_image(tmp_path / "gone.png")
    with pytest.raises(IsADirectoryError):
        load_image(tmp_path)


def test_bad_arrays_are_named():
    for error, message, image in [
        (ValueError, r"array must be \[height, width, 3\]", np.zeros((3, 8, 8), np.uint8)),
        (ValueError, r"tensor must be \[3, height, width\]", torch.zeros(8, 8, 3)),
        (ValueError, "holds 255 to 255", np.full((2, 2, 3), 255.0)),
        (ValueError, "holds nan", np.full((2, 2, 3), np.nan)),
        (ValueError, "size is 4 x 0", np.zeros((0, 4, 3), np.uint8)),
        (TypeError, "not int64", np.zeros((2, 2, 3), np.int64)),
        (TypeError, "not NoneType", None),
    ]:
        with pytest.raises(error, match=message):
            load_image(image)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP"])
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_corrupted_file_loads_or_raises_a_value_error(kind, changes):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 72.0, 0x010F: "maker"})
    file = bytearray(encoded(Image.fromarray(GREY), kind, exif=exif))
    for place, value in changes:
        file[place % len(file)] = value
    with contextlib.suppress(ValueError):
        assert load_image(bytes(file)).mode == "RGB"
