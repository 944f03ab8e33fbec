import io
import os
import struct
import subprocess
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import av
import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile, ImageOps

from visionkern import load_image
from visionkern.data.decoding import base
from visionkern.data.decoding import pixels as conversions
from visionkern.data.images import IMAGE_SUFFIXES, ImageTooLarge, shown_size
from visionkern.data.pages import open_pages

from .pictures import COLOUR, chunk, encoded, pixels, widened

PHOTO = Image.fromarray(COLOUR)
ORDINARY = {
    "PNG": "1 L LA P RGB RGBA",
    "JPEG": "L RGB CMYK",
    "TIFF": "1 L LA P PA RGB RGBA CMYK",
    "WEBP": "RGB RGBA",
    "GIF": "L P",
    "BMP": "1 L P RGB RGBA",
    "PPM": "1 L RGB",
    "TGA": "L LA P RGB RGBA",
    "JPEG2000": "L RGB RGBA",
    "PCX": "L P RGB",
}


@pytest.mark.parametrize("kind", ORDINARY)
@settings(max_examples=20)
@given(data=st.data(), seed=st.integers(0, 999), orientation=st.integers(1, 8), keyed=st.booleans())
def test_an_ordinary_file_has_exactly_pillows_pixels(kind, data, seed, orientation, keyed):
    random, mode = np.random.default_rng(seed), data.draw(st.sampled_from(ORDINARY[kind].split()))
    noise = Image.fromarray(random.integers(0, 256, (*random.integers(4, 30, 2), 4), np.uint8))
    image = noise.convert(mode) if "A" in mode else noise.convert("RGB").convert(mode)
    (exif := Image.Exif())[0x0112] = orientation
    options = {"transparency": image.getpixel((0, 0))} if keyed and "A" not in mode else {}
    options |= {"compression": "tiff_lzw"} if keyed and kind == "TIFF" else {}
    file = encoded(image, kind, exif=exif, **options)
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    wanted = Image.alpha_composite(Image.new("RGBA", shown.size, "white"), shown).convert("RGB")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversions, "_BAND_PIXELS", 100)
        assert np.array_equal(pixels(file), wanted)
        assert np.array_equal(pixels(Image.open(io.BytesIO(file))), wanted)


@pytest.mark.parametrize(
    ("kind", "mode", "orientation", "made"),
    [("JPEG", "RGB", 1, 1), ("JPEG", "RGB", 6, 2), ("PNG", "RGBA", 1, 2), ("TIFF", "RGB", 1, 1)],
)
def test_a_large_picture_is_not_copied(monkeypatch, kind, mode, orientation, made):
    (exif := Image.Exif())[0x0112] = orientation
    file, cores, new = encoded(Image.new(mode, (64, 64)), kind, exif=exif), [], Image.Image._new
    monkeypatch.setattr(conversions, "_BAND_PIXELS", 64)
    monkeypatch.setattr(Image.Image, "_new", lambda self, core: cores.append(core) or new(self, core))
    load_image(file)
    assert 1 <= len({id(core) for core in cores if core.size == (64, 64)}) <= made


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", ["png", "jpeg2k", "ppm"])
def test_deep_colour_keeps_its_tones(kind, bits):
    values = widened(COLOUR, bits)
    if kind == "ppm":
        file = b"P6 28 20 65535\n" + values.astype(">u2").tobytes()
    else:
        file = getattr(imagecodecs, f"{kind}_encode")(values)
    assert np.array_equal(pixels(file), COLOUR)


@pytest.mark.parametrize("channels", [1, 3])
def test_deep_transparency_is_white(channels):
    values = widened(np.dstack([COLOUR[..., :channels], np.full((20, 28), 255)]), 12)
    values[:5, :, -1] = 0
    shown = pixels(imagecodecs.png_encode(values))
    assert (shown[:5] == 255).all() and (shown[5:] == COLOUR[5:, :, :channels]).all()


def test_a_dark_picture_that_uses_all_16_bits_stays_dark():
    assert np.array_equal(pixels(imagecodecs.png_encode(widened(COLOUR // 8, 16))), COLOUR // 8)
    file = imagecodecs.png_encode(widened(COLOUR, 12))
    for profile in (
        b"iCCPeditor\0\0" + zlib.compress(b"x"),
        b"sRGB\0",
        b"gAMA\0\0\xb1\x8f",
        b"cHRM" + bytes(32),
    ):
        assert pixels(file[:33] + chunk(profile) + file[33:]).max() == 15


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("height", "width", "sky"), [(3, 3, 3), (2, 2, 172), (1, 40, 172)])
def test_a_small_subject_is_no_hot_pixel(channels, height, width, sky):
    values = np.random.default_rng(0).integers(689, 692, (120, 120, channels), np.uint16)
    values[50 : 50 + height, 60 : 60 + width] = 40000
    shown = pixels(imagecodecs.png_encode(values))
    assert (shown[:50] == sky).all() and (shown[50, 60] == (156 if sky == 3 else 255)).all()


def test_lines_between_the_sampled_rows(monkeypatch):
    monkeypatch.setattr(conversions, "_SAMPLED_PIXELS", 100)
    (values := np.zeros((20, 20), np.uint16))[1::2] = 4095
    assert (pixels(Image.fromarray(values))[1::2] == 255).all()


@settings(max_examples=40)
@given(
    st.sampled_from([(np.uint16, 255), (np.uint16, 4095), (np.int32, 16383), (np.float32, 1)]),
    st.tuples(st.integers(0, 19), st.integers(0, 27)),
    st.floats(1, 65535) | st.sampled_from([np.inf, np.nan, -9999, -3e38]),
)
def test_one_bad_pixel_changes_no_other(scale, place, value):
    dtype, white = scale
    values = (COLOUR[..., 0] * (white / 255) + 0.5 * (white > 1)).astype(dtype)
    values[place] = value if dtype == np.float32 or 0 <= value <= 65535 else 0
    wrong = pixels(encoded(Image.fromarray(values), "TIFF"))[..., 0] != COLOUR[..., 0]
    assert set(zip(*wrong.nonzero(), strict=True)) <= {place}


@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-30, -5), (-1000, 2000), (0, 3.9), (0, 60)])
def test_measurements_are_neither_black_nor_clipped(low, high):
    values = (low + COLOUR[..., 0] * ((high - low) / 255)).astype(np.float32)
    assert np.abs(pixels(Image.fromarray(values))[..., 0] - COLOUR[..., 0]).max() < 20


def test_no_data_is_black():
    values = COLOUR[..., 0] / np.float32(255)
    values[:12] = -9999
    shown = pixels(Image.fromarray(values))[..., 0]
    assert not shown[:12].any() and (shown[12:] == COLOUR[12:, :, 0]).all()


@pytest.mark.parametrize("place", [33, -12])
@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"iCCPbig\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"zTXtbig\0\0" + zlib.compress(bytes(2 << 20))),
        chunk(b"tEXtkey\0value")[:-1] + b"?",
        chunk(b"pHYs\0"),
    ],
    ids=["profile", "text", "checksum", "short"],
)
def test_a_pngs_other_chunks_do_not_cost_its_pixels(extra, place):
    (exif := Image.Exif())[0x0112] = 3
    file = encoded(PHOTO, exif=exif)
    assert np.array_equal(pixels(file[:place] + extra + file[place:]), COLOUR[::-1, ::-1])


@pytest.mark.parametrize(
    "segment", [b"\xff\xe2\0\x0eICC_PROFILE\0", b"\xff\xed\0\x16Photoshop 3.0\08BIM\4\4"]
)
def test_a_jpegs_other_segments_do_not_cost_its_pixels(segment):
    file = encoded(PHOTO, "JPEG")
    assert np.array_equal(pixels(file[:2] + segment + file[2:]), pixels(file))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}, None])
def test_a_cut_file_is_an_error_unless_every_pixel_is_there(options):
    small = PHOTO.resize((24, 8))
    file = encoded(small) if options is None else encoded(small, "JPEG", quality=30, **options)
    whole = pixels(file)
    assert np.array_equal(pixels(file[:-1]), whole) and np.array_equal(pixels(file[:-2]), whole)
    for length in range(len(file) - 130, len(file) - 2):
        try:
            shown = pixels(file[:length])
        except ValueError:
            continue
        assert np.array_equal(shown, whole), length


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}])
def test_zeros_do_not_complete_a_cut_jpeg(options):
    file = encoded(PHOTO, "JPEG", **options)
    assert np.array_equal(pixels(file + bytes(9999)), pixels(file))
    with pytest.raises(ValueError, match="truncated"):
        load_image(file[:-100] + bytes(9999))


def test_a_jpegs_scans_are_limited():
    file = encoded(PHOTO, "JPEG", progressive=True, comment=b"\xff\xda\0\2" * 200)
    assert np.array_equal(pixels(file * 20), pixels(file))
    scans = file[file.rindex(b"\xff\xda") : -2] * 100
    for padding in b"", b"\xff\xfe\0\2" * 2000:
        with pytest.raises(ValueError, match="baseline JPEG"):
            load_image(file[:-2] + padding + scans + file[-2:])


def heic(image, quarter_turns):
    """One HEVC picture, in the least of containers."""

    def box(kind, *parts):
        return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)

    with av.open(movie := io.BytesIO(), "w", "matroska") as file:
        options = {"x265-params": "log-level=none:qp=4:pools=none:bframes=0"}
        stream = file.add_stream("libx265", 1, options, width=image.width, height=image.height)
        file.mux([*stream.encode(av.VideoFrame.from_image(image)), *stream.encode()])
    with av.open(io.BytesIO(movie.getvalue())) as file:
        setup, data = file.streams.video[0].codec_context.extradata, bytes(next(file.demux()))
    full = bytes(4)
    properties = box(b"hvcC", setup), box(b"ispe", full, struct.pack(">2I", *image.size))
    return box(b"ftyp", b"heic", full, b"mif1heic") + box(
        b"meta",
        full,
        box(b"hdlr", full, full, b"pict", bytes(13)),
        box(b"pitm", full, b"\0\1"),
        box(b"iloc", b"\1\0\0\0\x44\0", struct.pack(">5H2I", 1, 1, 1, 0, 1, 0, len(data))),
        box(b"iinf", full, b"\0\1", box(b"infe", b"\2\0\0\0\0\1\0\0hvc1\0")),
        box(
            b"iprp",
            box(b"ipco", *properties, box(b"irot", bytes([quarter_turns]))),
            box(b"ipma", full, b"\0\0\0\1\0\1\3\x81\2\x83"),
        ),
        box(b"idat", data),
    )


def test_an_iphones_photo(photos, tmp_path):
    photo = photos[0].resize((96, 64))
    (path := tmp_path / "IMG_1.HEIC").write_bytes(heic(photo, 3))
    assert np.abs(pixels(path) - np.rot90(photo, -1)).mean() < 8 and shown_size(path) == (64, 96)
    assert ".heic" in IMAGE_SUFFIXES and "HEIF" not in Image.OPEN
    with pytest.raises(ValueError):
        load_image(path.read_bytes()[:-200])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "late PNG"])
def test_the_size_and_the_limit_need_no_decoding(tmp_path, monkeypatch, kind):
    (exif := Image.Exif())[0x0112] = 6
    file = encoded(PHOTO, kind.split()[-1], exif=b"" if "late" in kind else exif)
    if "late" in kind:
        file = file[:-12] + chunk(b"eXIf" + exif.tobytes()[6:]) + file[-12:]
    (path := tmp_path / "photo").write_bytes(file)
    size = load_image(path, max_pixels=560).size
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    assert shown_size(path) == size == (20, 28)
    with pytest.raises(ImageTooLarge, match=r"photo: .* 559 pixels"):
        load_image(path, max_pixels=559)


def test_an_icon_is_held_to_the_limit_before_it_is_decoded(monkeypatch):
    file = encoded(PHOTO, "ICO", sizes=[(28, 20)])
    assert np.array_equal(pixels(file), COLOUR)
    monkeypatch.delattr(ImageFile.ImageFile, "load_prepare")
    with pytest.raises(ImageTooLarge):
        load_image(file, max_pixels=559)


def test_no_file_starts_a_program(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **_: pytest.fail(f"started {args}"))
    with pytest.raises(ValueError, match="not an image"):
        load_image(encoded(PHOTO, "EPS"))


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_pillows_own_limit_neither_warns_nor_changes(monkeypatch, kind):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.array_equal(pixels(encoded(PHOTO, kind)), COLOUR)
    assert Image.MAX_IMAGE_PIXELS == 300 and not ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.parametrize("error", [MemoryError(), OSError("broken data stream when reading image file")])
@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_running_out_of_memory_is_no_bad_image(monkeypatch, kind, error):
    def fail(*_):
        raise error

    file = encoded(PHOTO, kind)
    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)
    monkeypatch.setattr(base, "_DECODER_BYTES", 1 << 50)
    for form in file, Image.open(io.BytesIO(file)):
        with pytest.raises(MemoryError):
            load_image(form)


def test_threads_share_a_pil_image_that_is_not_read_yet(photos):
    lazy = Image.open(io.BytesIO(encoded(photos[0], compress_level=1)))
    with ThreadPoolExecutor(4) as pool:
        assert {x.tobytes() for x in pool.map(load_image, [lazy] * 4)} == {photos[0].tobytes()}


def test_pipes_are_read_and_nothing_hangs(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe.tif")
    writer = threading.Thread(target=pipe.write_bytes, args=[encoded(PHOTO)])
    writer.start()
    assert np.array_equal(pixels(pipe), COLOUR)
    writer.join()
    monkeypatch.setattr(base, "_WRITER_SECONDS", 0)
    with pytest.raises(ValueError, match="empty"):
        load_image(pipe)
    with pytest.raises(ValueError, match="not a regular file"):
        open_pages(pipe, 200)
    with pytest.raises(ValueError, match="device"):
        load_image(os.devnull)
