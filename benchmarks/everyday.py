"""Tiles beside supervision's slicer, and `run` on a video beside `predict_many`.

    python -m benchmarks.everyday tiles instances_val.json
    python -m benchmarks.everyday video

`tiles` runs DETR-R50 on a mosaic of the labelled photos, each at its own size. `video` runs detectors on
a clip of 1280x720 that pans over a photo.
"""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np
import torch
from PIL import Image

import visionkern as vk
from benchmarks import checkpoints
from benchmarks.timing import Turns, emit, parser_for
from visionkern.apps.cli import main as command
from visionkern.data.dataset import Sample

WIDTH, TILE = 4000, 640


def mosaic(labels):
    """The picture, and a dataset of it alone. The tallest photos come first, in rows."""
    dataset, places, left, top, tallest = vk.metrics.read_dataset(labels), [], 0, 0, 0
    for sample in sorted(dataset.samples, key=lambda x: -x.size[1]):
        if left + sample.size[0] > WIDTH:
            left, top, tallest = 0, top + tallest, 0
        places.append((sample, (left, top)))
        left, tallest = left + sample.size[0], max(tallest, sample.size[1])
    picture, instances = Image.new("RGB", (WIDTH, top + tallest), "grey"), []
    for sample, corner in places:
        picture.paste(vk.load_image(sample.path), corner)
        instances += (replace(x, box=tuple(np.add(x.box, corner * 2))) for x in sample.instances)
    return picture, replace(dataset, samples=(Sample(0, Path("mosaic"), picture.size, tuple(instances)),))


def tiles(args):
    import supervision

    (picture, dataset), model = mosaic(args.labels), vk.load(checkpoints.DETR, device="cpu")
    model.predict(picture)

    def sliced():
        slicer = supervision.InferenceSlicer(lambda x: model.predict(x).to_supervision(), slice_wh=TILE)
        found = slicer(np.asarray(picture))
        boxes, scores = (torch.from_numpy(x).float() for x in (found.xyxy, found.confidence))
        return vk.Result(boxes=boxes, scores=scores, labels=found["class_name"].tolist())

    calls = {"the whole image": lambda: model.predict(picture), "`InferenceSlicer`": sliced}
    turns = Turns(calls | {f"`tile={TILE}`": lambda: model.predict(picture, tile=TILE)}, 0)
    for name, result in turns.answers.items():
        figures = vk.metrics.score(dataset, [result], "box")
        emit(
            {"by": name, "seconds": turns.ms(name) / 1e3, "boxes": len(result)}
            | {x: figures[x] for x in ("mAP", "mAP50")}
        )


def video(_):
    _clip("YOLO-World-s", checkpoints.yolo_world(), 240, 3, {"threshold": 0, "max_detections": 20})
    _clip("DETR-R50", checkpoints.DETR, 8, 1, {"threshold": 0.5})


def _clip(name, source, count, rounds, options):
    from visionkern.data.video_writer import VideoWriter

    photo = Image.open(checkpoints.photo(1280 + 4 * count, 720))
    frames = [photo.crop((4 * n, 0, 4 * n + 1280, 720)) for n in range(count)]
    model = vk.load(source, device="cpu")
    model._frozen = True  # as the command's own is
    with TemporaryDirectory() as folder, mock.patch("visionkern.apps.run.load_model", return_value=model):
        writer = VideoWriter(clip := Path(folder, "clip.mp4"))
        for number, frame in enumerate(frames):
            writer.add(frame.copy, number / 30)
        writer.close()

        def run(*flags):
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                usual = [f"--{name.replace('_', '-')}={x}" for name, x in options.items()]
                usual += f"--out={folder}/seen.mp4", "--overwrite"
                assert command(["run", str(clip), *usual, *flags]) == 0

        calls = {"bare": lambda: len([*model.predict_many(frames, **options)]), "`run --out seen.mp4`": run}
        turns = Turns(calls := calls | {"with `--track`": lambda: run("--track")}, rounds)
    shares = {f"{work} %": turns.ratio("bare", work) for work in [*calls][1:]}
    emit({"model": name, "`predict_many`, frames a second": 1e3 * count / turns.ms("bare")} | shares)


def main():
    parser = parser_for(__doc__)
    parts = parser.add_subparsers(required=True)
    for part in tiles, video:
        parts.add_parser(part.__name__).set_defaults(part=part)
    parts.choices["tiles"].add_argument("labels", help="a COCO file")
    args = parser.parse_args()
    args.part(args)


if __name__ == "__main__":
    main()
