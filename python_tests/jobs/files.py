import json
from pathlib import Path

import av
import numpy as np


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_video(path, count):
    """Frame n is a grey of 8n, and is stored 64 x 48. B-frames put the packets out of order."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("mpeg4", 10, {"bf": "2", "qmax": "2"}, width=64, height=48)
        for number in range(count):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 8 * number, np.uint8))))
        file.mux(stream.encode())
