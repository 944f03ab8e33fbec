"""A video's frames, as a player shows them."""

import math
import struct
import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

import av
import av.filter
from PIL import Image

from .base import MAX_PIXELS, Pages

# FFmpeg goes by content. These open no other file, as a playlist or a concat script would.
_CONTAINERS = (
    "asf,av1,avi,dhav,dv,flv,gif,h264,hevc,ivf,jpeg_pipe,m4v,matroska,mjpeg,mov,mpeg,mpegts,mpegvideo,"
    "mxf,nut,obu,ogg,rm,yuv4mpegpipe"
)
# In these containers, a packet of these codecs is one frame.
_FRAMED_CONTAINERS = "mov", "matroska"
_FRAMED_CODECS = "av1", "dnxhd", "ffv1", "h264", "hevc", "mjpeg", "prores", "vp9"
_HDR_TRANSFERS = 16, 18  # PQ and HLG, by their numbers in H.273
_WIDE_PRIMARIES = 9  # BT.2020


class Video(Pages):
    """Frames are found by decoding from the start, which is exact where seeking is not."""

    unit = "frame"

    def __init__(self, path: Path) -> None:
        self._path = path
        self._frames, self._next = self._decoded(), 0
        self._stretch, self._length = 1.0, 0.0  # a pixel's width over its height, and the stated seconds
        self._framed = False
        self._to_sdr: tuple[object, Any] = None, None

    def _open(self) -> Any:
        # A name could be taken for a URL.
        options = {"protocol_whitelist": "file", "format_whitelist": _CONTAINERS}
        try:
            return av.open(f"file:{self._path}", container_options=options, metadata_errors="replace")
        except av.ArgumentError:
            raise ValueError("it is not a video file; playlists are not followed") from None

    def _packets(self) -> Iterator[Any]:
        with self._open() as file:
            stream: Any = file.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise ValueError("it has no video stream, or none that can be decoded")
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            self._stretch = float(stream.sample_aspect_ratio or 1)
            self._length = (file.duration or 0) / av.time_base
            codec = stream.codec_context.codec.canonical_name
            self._framed = file.format.name.startswith(_FRAMED_CONTAINERS) and codec in _FRAMED_CODECS
            # A stream that was cut starts with frames that cannot be decoded.
            yield from dropwhile(lambda packet: not packet.is_keyframe, file.demux(stream))

    def _decoded(self) -> Generator[Any, None, None]:
        for packet in self._packets():
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                yield ValueError("the frame is damaged")

    def count(self) -> int:
        packets, earliest, first, last = 0, math.inf, math.inf, -math.inf
        for packet in (packet for packet in self._packets() if packet.size and not packet.is_discard):
            packets += 1
            if packet.pts is not None:
                earliest = min(earliest, packet.pts)
                first = min(first, start := float(packet.pts * packet.time_base))
                last = max(last, start + float((packet.duration or 0) * packet.time_base))
        if 0 < last - first < min(0.9 * self._length, self._length - 0.5):
            held = f"its frames cover {last - first:.1f} of its {self._length:.1f} s"
            warnings.warn(f"{self._path} may be cut short: {held}", stacklevel=2)
        with closing(self._decoded()) as frames:
            if (frame := next(frames, None)) is None:
                return 0
            # A field may be a packet of its own, and an open GOP's first pictures are never shown.
            if self._framed and getattr(frame, "pts", None) == earliest and not frame.interlaced_frame:
                return packets
            return 1 + sum(1 for _ in frames)

    def read(self, index: int) -> Image.Image:
        if index < self._next:
            self._frames, self._next = self._decoded(), 0
        while self._next <= index:
            frame = next(self._frames, ValueError("the video ends before this frame"))
            self._next += 1
        if isinstance(frame, Exception):
            raise frame
        self.time = None if frame.time is None else round(frame.time, 6)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if frame.color_trc in _HDR_TRANSFERS or frame.color_primaries == _WIDE_PRIMARIES:
            with suppress(OSError):  # FFmpeg maps no log curve, and players show those as they are
                frame = self._in_sdr(frame)
        pixels = frame.to_ndarray(format="rgb24", threads=1)  # `to_image` copies each row under the GIL
        return _as_shown(Image.fromarray(pixels), self._stretch, matrix)

    def _in_sdr(self, frame: Any) -> Any:
        """FFmpeg takes seconds to make its table of colours, so the filter is kept."""
        kind = frame.width, frame.height, frame.format.name
        if self._to_sdr[0] != kind:
            graph = av.filter.Graph()
            source = graph.add_buffer(
                width=kind[0], height=kind[1], format=kind[2], time_base=frame.time_base
            )
            colours = graph.add(
                "scale", "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
            )
            graph.link_nodes(
                source, colours, graph.add("format", "rgb24"), graph.add("buffersink")
            ).configure()
            self._to_sdr = kind, graph
        self._to_sdr[1].push(frame)
        return self._to_sdr[1].pull()

    def close(self) -> None:
        self._frames.close()


class Camera(Video):
    """The path's name is its number. Its clock starts at the first frame."""

    _start: float | None = None

    def _open(self) -> Any:
        if sys.platform == "darwin":
            return av.open(self._path.name, format="avfoundation", options={"framerate": "30"})
        return av.open(f"/dev/video{self._path.name}", format="v4l2")

    def read(self, index: int) -> Image.Image:
        image = super().read(index)
        if self.time is not None:
            self._start = self.time if self._start is None else self._start
            self.time = round(self.time - self._start, 6)
        return image


def _as_shown(image: Image.Image, stretch: float, matrix: Any) -> Image.Image:
    """Phones store a portrait on its side, and DVDs have pixels that are not square."""
    if stretch != 1 and 0.25 <= stretch <= 4:
        image = image.resize((round(image.width * stretch), image.height))
    if matrix is None:
        return image
    x_by_x, y_by_x, _, x_by_y, y_by_y = struct.unpack_from("5i", bytes(matrix))
    if abs(y_by_x) > abs(x_by_x):
        image, x_by_x, y_by_y = image.transpose(Image.Transpose.TRANSPOSE), x_by_y, y_by_x
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if x_by_x < 0 else image
    return image.transpose(Image.Transpose.FLIP_TOP_BOTTOM) if y_by_y < 0 else image
