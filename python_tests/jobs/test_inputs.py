import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from visionkern.data.pages import open_pages
from visionkern.jobs.inputs import Inputs, _stem

from .files import write_video

SOURCES = ["photos/a.JPG", "photos/a.png", "photos/images/é b.webp"]


def sources(*given):
    return [item.file.source for item in Inputs(given, [], 1, 200).items()]


def test_a_folder_gives_each_picture_once(folder):
    for name in ".DS_Store", "._a.jpg", "notes.txt", "Thumbs.db":
        (folder / "photos" / name).write_text("x")
    (folder / "photos/loop").symlink_to(folder / "photos")
    assert sources("photos", "photos/a.png", str(folder / "photos")) == SOURCES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_save_it(folder, encoding):
    text = '# mine\r\n"a.JPG"\r\n\r\n  photos/a.png \r\nimages\\e\u0301 b.webp\r\ngone.jpg'
    (folder / "photos/list.txt").write_bytes(text.encode(encoding))
    assert sources("photos/list.txt") == [*SOURCES, "photos/gone.jpg"]


@given(st.lists(st.text("aA._-2/é\udcff\n", min_size=1, max_size=4) | st.just("é" * 300)))
def test_stems_are_distinct_file_names(names):
    taken = set()
    stems = [_stem(name, taken) for name in names]
    assert len({stem.casefold() for stem in stems}) == len(names)
    assert all(0 < len(stem.encode()) < 200 and not set(stem) & set("./\n") for stem in stems)


@pytest.mark.parametrize("name", ["clip.mp4", "http:clip.mkv", "clip.avi"])
def test_a_videos_frames_in_any_order(folder, name):
    write_video(folder / name, 25)
    with closing(open_pages(Path(name), 200)) as video:
        assert video.count() == 25
        for index in 0, 1, 14, 24, 3:
            assert np.asarray(video.read(index)).mean() == pytest.approx(8 * index, abs=3)
    inputs = Inputs([name, "photos"], [], 10, 200)
    assert [item.part for item in inputs.items(1, 4)] == [10, 20, 0] and len(inputs) == 6


def test_a_phones_video_is_upright(folder):
    write_video("clip.mov", 2, rotation=-90)
    with closing(open_pages(Path("clip.mov"), 200)) as video:
        assert video.read(0).size == (48, 64)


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
    files = Inputs(["clip.mp4", "a.pdf", "b.tiff"], [], 1, 200).files
    assert all(file.error and file.parts == 1 for file in files)
