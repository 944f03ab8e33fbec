import os
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from visionkern.data.inputs import _stem, find_inputs
from visionkern.data.pages import open_pages

from .files import write_video

SOURCES = ["photos/a.JPG", "photos/a.png", "photos/images/é b.webp"]


def sources(*given):
    return [item.file.source for item in find_inputs(given, [], 1, 200)]


def test_a_folder_gives_each_picture_once(folder):
    for name in ".DS_Store", "._a.jpg", "notes.txt", "Thumbs.db", "script.ts":
        (folder / "photos" / name).write_text("x")
    (folder / "photos/loop").symlink_to(folder / "photos")
    assert sources("photos", "photos/a.png", str(folder / "photos")) == SOURCES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_save_it(folder, encoding):
    text = '# mine\r\n"a.JPG"\r\n\r\n  photos/a.png \r\nimages\\e\u0301 b.webp\r\ngone.jpg'
    (folder / "photos/list.txt").write_bytes(text.encode(encoding))
    assert sources("photos/list.txt") == [*SOURCES, "photos/gone.jpg"]


def test_a_parent_folder_is_that_of_a_links_target(folder):
    os.symlink("photos/images", "link")
    assert [x.path for x in find_inputs(["link/../a.png"], [], 1, 200).files] == [
        str(folder / "photos/a.png")
    ]


@given(st.lists(st.text("aA._-2/é\udcff\n", min_size=1, max_size=4) | st.just("é" * 300)))
def test_stems_are_distinct_file_names(names):
    taken = set()
    stems = [_stem(name, taken) for name in names]
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert all(0 < len(stem.encode()) < 200 and not set(stem) & set("./\n") for stem in stems)


@pytest.mark.parametrize("name", ["clip.mp4", "http:clip.mkv", "clip.avi", "clip.ts"])
def test_a_videos_frames_in_any_order(folder, name):
    write_video(folder / name, 25)
    with closing(open_pages(Path(name), 200)) as video:
        assert video.count() == 25
        for index in 0, 1, 14, 24, 3:
            assert np.asarray(video.read(index)).mean() == pytest.approx(8 * index, abs=3)
    inputs = find_inputs([name, "photos"], [], 10, 200)
    assert [item.part for item in inputs][1:4] == [10, 20, 0] and len(inputs) == 6


@pytest.mark.parametrize(
    ("degrees", "mirrored", "stretch"), [(-90, False, 1), (90, False, 2), (180, False, 1), (0, True, 1)]
)
def test_a_video_is_read_as_a_player_shows_it(folder, photos, degrees, mirrored, stretch):
    with av.open("clip.mov", "w") as file:
        stream = file.add_stream("mpeg4", 10, {"qmax": "2"}, width=64, height=48)
        stream.set_display_rotation(degrees, hflip=mirrored)
        stream.codec_context.sample_aspect_ratio = Fraction(stretch)
        file.mux([*stream.encode(av.VideoFrame.from_image(photos[0].resize((64, 48)))), *stream.encode()])
    shown = photos[0].resize((64 * stretch, 48)).rotate(degrees, expand=True)
    with closing(open_pages(Path("clip.mov"), 200)) as video:
        assert (
            np.abs(np.asarray(video.read(0), int) - (ImageOps.mirror(shown) if mirrored else shown)).mean()
            < 12
        )


def test_a_video_that_was_cut_is_named(folder):
    write_video("clip.mkv", 30)
    os.truncate("clip.mkv", os.path.getsize("clip.mkv") * 3 // 4)
    with pytest.warns(UserWarning, match="cut short"):
        assert 0 < len(sources("clip.mkv")) < 30


def test_pages_of_a_pdf_and_a_tiff(folder):
    pages = [Image.new("RGB", (72 + 72 * i, 72), colour) for i, colour in enumerate(("red", "blue"))]
    for name in "scan.PDF", "scan.tif":
        pages[0].copy().save(name, save_all=True, append_images=[pages[1].copy()])
        with closing(open_pages(Path(name), 72)) as file:
            assert file.count() == 2 and file.read(1).size == (144, 72)
            assert file.read(0).getpixel((30, 30)) == pytest.approx((255, 0, 0), abs=3)


def test_cut_files_are_one_error_each(folder):
    write_video("clip.mp4", 5)
    os.truncate("clip.mp4", 100)
    for name in "a.pdf", "b.tiff":
        Path(name).write_text("%PDF")
    files = find_inputs(["clip.mp4", "a.pdf", "b.tiff"], [], 1, 200).files
    assert all(file.error and file.parts == 1 for file in files)
