"""Label a folder, a list, PDFs, videos or captioned images. Repeating the command resumes the job."""

import argparse
from pathlib import Path

from ..models.load import DEFAULT_MODEL
from . import label_captions, label_files
from .options import MODEL_HELP, add_options, given, load_options, predict_options, refuse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="a folder, a .txt list, an image, a PDF or a video")
    add(
        "--out", type=Path, required=True, help="a .jsonl file, a COCO .json file, or a folder for YOLO files"
    )
    add("--model", action="append", help=f"{MODEL_HELP} (default: {DEFAULT_MODEL})")
    add_options(parser)
    files = label_files.add_arguments(parser.add_argument_group("without --captions"))
    about = "INPUT is the images' folder, and --out a COCO file. Repeat --model for agreement."
    captions = label_captions.add_arguments(parser.add_argument_group("from captions", about))
    parser.set_defaults(for_files=[x.dest for x in files], for_captions=[x.dest for x in captions])


def main(args: argparse.Namespace) -> int:
    if args.captions is None:
        refuse(given(args, *args.for_captions), "needs --captions")
        return label_files.main(args)
    others = (predict_options(args) | load_options(args)).keys() - label_captions.SHARED_OPTIONS
    refuse([*given(args, *args.for_files), *sorted(others)], "does not go with --captions")
    return label_captions.main(args)
