"""Write YOLO-World, DETR or DQ-DETR as an ONNX file, checked in ONNX Runtime against `predict`."""

import argparse
import json
from pathlib import Path

from ..checks import expect_number
from ..data import output
from ..data.images import load_image
from ..extras import needs_extra
from ..models.families import families, in_words, option_names
from ..models.load import build
from ..models.source import identify
from ..models.steps import read_options, read_prompt
from .options import (
    add_family_options,
    add_overwrite,
    add_source,
    given,
    image_size,
    model_help,
    refuse,
    source_options,
    warn_of_commas,
)

_NMS = {"threshold": 0.25, "iou_threshold": 0.7, "max_detections": 300}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help=model_help())
    add_source(parser)
    add("--out", type=Path, required=True, metavar="FILE.onnx")
    add_overwrite(parser, "the file")
    add("--prompt", action="append", help="a name to detect; repeat it (default: the model's own classes)")
    add("--image-size", type=image_size, metavar="WxH", help="of the input (default: the model's)")
    add("--image", type=Path, metavar="FILE", help="to check it on (default: a pattern)")
    add("--nms", action="store_true", help="end YOLO-World's graph with NMS")
    for name, value in _NMS.items():
        add(f"--{name.replace('_', '-')}", type=type(value), metavar="N", help=f"of --nms ({value})")
    add_family_options(parser, "load_options")


def main(args: argparse.Namespace) -> int:
    with needs_extra("export", "exporting"):
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    from ..export import check, graph

    if (out := args.out.expanduser()).suffix.lower() != ".onnx":
        raise ValueError(f"--out must end in .onnx, which is the one format; not {out.name}")
    output.expect_free([out], args.overwrite)
    if not args.nms:
        refuse(given(args, *_NMS), "needs --nms")
    rule = _NMS | given(args, *_NMS)
    for name, limits in ("threshold", (0, 1)), ("iou_threshold", (0, 1)), ("max_detections", (1, 30_000)):
        expect_number(name, rule[name], *limits)
    nms = {"score_threshold": rule.pop("threshold"), **rule} if args.nms else None
    warn_of_commas(args)
    image = args.image and load_image(args.image.expanduser())
    family = (source := identify(args.model, **source_options(args))).family
    if not family.exporter:
        others = in_words(x.name for x in families() if x.exporter)
        already = family.stack and f"; a saved {family.name} folder already loads in {family.stack}"
        raise ValueError(f"export is for {others}{already}")
    model = build(source, device="cpu", **given(args, *option_names("load_options")))
    if model.quantize:
        raise ValueError(f"{args.model} was saved in {model.quantize}; export the model that it came from")
    size = read_options(model, given(args, "image_size"), ()).get("image_size")
    network = family.code(family.exporter)(model, read_prompt(args.prompt), size)
    if args.nms and not network.letterboxed:
        raise ValueError(f"{family.name} needs no NMS; leave out --nms")
    exported = graph.traced(network, nms)
    shapes, differences = check.checked(model, network, exported, nms, image)
    graph.state_shapes(exported, shapes)
    output.make_folder(out.parent)
    output.write_file(exported.SerializeToString(), iter([out]), args.overwrite)
    sizes = {
        name: ["batch", *shape[1:]]
        for name, shape in ({graph.INPUT: (0, 3, *network.size[::-1])} | shapes).items()
    }
    print(json.dumps({"out": str(out), "names": [*network.names], **sizes} | differences))
    return 0
