"""Draws and encodes a video's frames on a thread, beside the model."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageOps

from .output import WriteError

_TICK, _WAITING = Fraction(1, 90_000), 4
_USUAL_GAP = 3600  # ticks, where a source gives no time
_X264 = {"preset": "ultrafast", "threads": "1"}  # it has no B-frames, so packets come in order
_BT601 = 6  # FFmpeg converts by this matrix, and players guess by the size unless they are told


class VideoWriter:
    """H.264. An MP4 is written in fragments until it is closed, so one that was killed still plays."""

    def __init__(self, path: Path) -> None:
        options = {} if path.suffix.lower() == ".mkv" else {"movflags": "frag_keyframe+hybrid_fragmented"}
        self.path, self._file = path, av.open(f"file:{path}", "w", container_options=options)
        self._encoder, self._pending = ThreadPoolExecutor(1, "visionkern-encoder"), deque[Future[None]]()
        self._stream: Any = None
        self._held: tuple[Image.Image, int] | None = None  # until the next frame says how long it lasts
        self._gap, self._start = _USUAL_GAP, 0.0
        self._lengths = deque[int]()

    def add(self, draw: Callable[[], Image.Image], time: float | None) -> None:
        self._pending.append(self._encoder.submit(self._take, draw, time))
        self._wait(_WAITING)

    def close(self) -> None:
        self._pending.append(self._encoder.submit(self._finish))
        self._encoder.shutdown()
        self._wait(0)

    def _wait(self, left: int) -> None:
        try:
            while len(self._pending) > left:
                self._pending.popleft().result()
        except av.FFmpegError as error:
            raise WriteError(f"{self.path} cannot be written: {error.strerror}") from None

    def _take(self, draw: Callable[[], Image.Image], time: float | None) -> None:
        tick = 0
        if self._held is None:
            self._start = time or 0
        else:
            tick = -1 if time is None else round((time - self._start) / _TICK)
            if tick <= self._held[1]:  # the source's clock is missing, or was reset
                tick = self._held[1] + self._gap
                self._start = (time or 0) - float(tick * _TICK)
            self._gap = tick - self._held[1]
            self._encode(*self._held)
        self._held = draw(), tick

    def _encode(self, picture: Image.Image, tick: int) -> None:
        if self._stream is None:
            width, height = (side + side % 2 for side in picture.size)
            rate = (1 / (self._gap * _TICK)).limit_denominator(1001) or 1
            self._stream = self._file.add_stream(
                "libx264", rate, _X264, width=width, height=height, pix_fmt="yuv420p"
            )
            self._stream.time_base = self._stream.codec_context.time_base = _TICK
            self._stream.codec_context.colorspace = _BT601
        size = self._stream.width, self._stream.height
        if size == tuple(side + side % 2 for side in picture.size):
            picture = picture if picture.size == size else picture.crop((0, 0, *size))
        else:
            picture = ImageOps.pad(picture, size)
        frame = av.VideoFrame.from_image(picture)
        frame.pts, frame.time_base = tick, _TICK
        self._lengths.append(self._gap)
        self._mux(frame)

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._lengths.popleft()
            self._file.mux(packet)

    def _finish(self) -> None:
        with self._file:
            if self._held:
                self._encode(*self._held)
                self._mux(None)
