from contextlib import closing

import av
import numpy as np
import pytest

from visionkern.data.decoding.video import Video
from visionkern.data.pages import open_pages

FRAMES = 24


def write(path, codec="libx264", options=None, dropped=0):
    """Frame n is a grey of 8n. The packets before keyframe number `dropped` are left out."""
    with av.open(str(path), "w") as file:
        stream, packets = file.add_stream(codec, 10, options or {}, width=64, height=48), []
        for number in range(FRAMES):
            packets += stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 8 * number, np.uint8)))
        packets += stream.encode()
        file.mux(packets[[n for n, x in enumerate(packets) if x.is_keyframe][dropped] :])


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize(
    ("settings", "dropped"), [("", 0), ("interlaced=1", 0), ("open-gop=1:keyint=10:b-adapt=0:scenecut=0", 1)]
)
def test_the_count_is_of_the_frames_that_can_be_read(tmp_path, name, settings, dropped):
    write(tmp_path / name, options={"x264-params": settings}, dropped=dropped)
    with closing(open_pages(tmp_path / name, 200)) as video:
        assert (count := video.count()) == FRAMES - 10 * dropped
        assert np.mean(video.read(count - 1)) == pytest.approx(8 * (FRAMES - 1), abs=3)


@pytest.mark.parametrize(("name", "decodes"), [("a.mp4", 1), ("a.mkv", 1), ("a.ts", FRAMES)])
def test_counting_decodes_only_where_packets_may_not_be_frames(tmp_path, monkeypatch, name, decodes):
    write(tmp_path / name)
    frames, decoded = [], Video._decoded
    monkeypatch.setattr(Video, "_decoded", lambda self: (frames.append(x) or x for x in decoded(self)))
    with closing(open_pages(tmp_path / name, 200)) as video:
        assert video.count() == FRAMES and len(frames) == decodes


def write_colour(path, rgb, luma, **tags):
    """One frame of 10 bits, from R'G'B' and the matrix's weights of red and blue."""
    y = np.dot(rgb, [luma[0], 1 - sum(luma), luma[1]])
    levels = 64 + 876 * y, 512 + 448 * (rgb[2] - y) / (1 - luma[1]), 512 + 448 * (rgb[0] - y) / (1 - luma[0])
    frame = av.VideoFrame(64, 48, "yuv444p10le")
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(level), "<u2"))
    with av.open(str(path), "w") as file:
        stream = file.add_stream(
            "ffv1", 10, width=64, height=48, pix_fmt="yuv444p10le", color_range=1, **tags
        )
        file.mux([*stream.encode(frame), *stream.encode()])


def test_hd_and_hdr_video_keep_their_colour(tmp_path):
    colour = np.array([200, 90, 40])
    write_colour(tmp_path / "hd.mkv", colour / 255, (0.2126, 0.0722), colorspace=1)
    # BT.2087's primaries, with white at BT.2408's 203 nits, through the PQ curve.
    to_wide = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = (to_wide @ (colour / 255) ** 2.4 * 0.0203) ** 0.1593
    pq = ((0.8359 + 18.8516 * light) / (1 + 18.6875 * light)) ** 78.8438
    write_colour(tmp_path / "hdr.mkv", pq, (0.2627, 0.0593), colorspace=9, color_primaries=9, color_trc=16)
    for name, error in ("hd.mkv", 2), ("hdr.mkv", 12):
        with closing(open_pages(tmp_path / name, 200)) as video:
            assert video.read(0).getpixel((9, 9)) == pytest.approx(colour, abs=error)


def test_log_video_is_shown_as_it_is_stored(tmp_path):
    colour, path = np.array([200, 90, 40]), tmp_path / "log.mkv"
    write_colour(path, colour / 255, (0.2627, 0.0593), colorspace=9, color_primaries=9, color_trc=9)
    with closing(open_pages(path, 200)) as video:
        for _ in range(2):
            assert video.read(0).getpixel((9, 9)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "playlist"],
)
def test_a_video_names_no_other_file(tmp_path, text):
    write(tmp_path / "other.ts")
    (tmp_path / "clip.mp4").write_text(text)
    with closing(open_pages(tmp_path / "clip.mp4", 200)) as video, pytest.raises(ValueError):
        video.count()


def test_a_title_in_another_encoding(tmp_path):
    with av.open(str(path := tmp_path / "a.avi"), "w") as file:
        file.metadata["title"] = "cafe"
        stream = file.add_stream("mpeg4", 10, width=64, height=48)
        file.mux([*stream.encode(av.VideoFrame(64, 48)), *stream.encode()])
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    with closing(open_pages(path, 200)) as video:
        assert video.count() == 1
