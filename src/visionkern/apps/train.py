"""Train a model on labelled images. Repeating the command resumes the run."""

import argparse
import json
import math
from importlib.util import find_spec
from pathlib import Path

import torch

from ..data.annotations import check_images, read_dataset
from ..data.dataset import Dataset
from ..engine.settings import expect_number
from ..models.dq_detr.predictor import DqDetrPredictor
from ..models.load import load, read_device
from ..train.settings import FLIPS, PRECISIONS, Settings
from .options import image_size
from .report import report

NEW_MODEL = "dq-detr"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        type=Path,
        metavar="DATA",
        help="a folder with train.json and val.json, a COCO or MDETR file, or Flickr30k Entities",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="gets the model, the log and the state")
    add("--val", type=Path, metavar="DATA", help="what to validate on (default: the folder's val split)")
    add("--images", type=Path, metavar="DIR", help="default: images/ beside the annotations")
    add("--val-images", type=Path, metavar="DIR", help="default: as --images")
    add("--model", default=NEW_MODEL, help="a saved model, or dq-detr for a new one (the default)")
    add("--detr", default="facebook/detr-resnet-50", metavar="M", help="starts a new model (%(default)s)")
    add("--text-encoder", default="FacebookAI/roberta-base", metavar="M", help="likewise (%(default)s)")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float, default=24, metavar="N", help="default: %(default)s")
    length.add_argument("--steps", type=int, metavar="N")
    add(
        "--batch-size",
        type=int,
        default=Settings.batch_size,
        metavar="N",
        help="of all processes together (%(default)s)",
    )
    add("--micro-batch-size", type=int, metavar="N", help="images of one pass, to save memory")
    add(
        "--learning-rate",
        type=float,
        default=Settings.learning_rate,
        metavar="N",
        help="default: %(default)s",
    )
    add(
        "--freeze",
        action="append",
        default=[],
        metavar="PART",
        help="backbone, text, encoder, decoder or heads; repeat it for several",
    )
    add(
        "--image-size",
        type=image_size,
        metavar="WxH",
        help="default: the model's, or a short side of 480 to 800",
    )
    add("--flips", choices=FLIPS, default=Settings.flips, help="mirror images at random (%(default)s)")
    add("--dropout", type=float, default=Settings.dropout, metavar="N", help="default: %(default)s")
    add("--precision", choices=PRECISIONS, default=Settings.precision, help="weights stay in float32")
    add("--seed", type=int, default=Settings.seed, metavar="N")
    add("--device", choices=["cpu", "cuda"], help="default: cuda where there is one, else cpu")
    add("--validate-every", type=float, default=1, metavar="EPOCHS", help="default: %(default)s")
    add("--log-every", type=int, default=50, metavar="STEPS", help="default: %(default)s")
    add("--save-every", type=float, default=5, metavar="MINUTES", help="default: %(default)s")


def main(args: argparse.Namespace) -> int:
    if not (find_spec("accelerate") and find_spec("scipy")):
        raise ImportError("training needs more packages: pip install 'visionkern[train]'")
    from ..train.dq_detr import DqDetrRecipe
    from ..train.loop import Routine, Trainer, accelerator_for

    for name in "epochs", "validate_every", "batch_size", "log_every", "micro_batch_size":
        if (value := getattr(args, name)) is not None:
            expect_number(f"--{name.replace('_', '-')}", value, 1e-6, 1e9)
    on_cpu = read_device(args.device).type == "cpu"
    if on_cpu and args.precision == "float16":
        raise ValueError("float16 needs a GPU; a CPU trains in float32 or bfloat16")
    training, validation = _datasets(args)

    def steps_in(epochs: float) -> int:
        return math.ceil(epochs * len(training.samples) / args.batch_size)

    settings = Settings(
        steps_in(args.epochs) if args.steps is None else args.steps,
        args.batch_size,
        args.learning_rate,
        tuple(sorted(set(args.freeze))),
        args.image_size,
        args.flips,
        args.dropout,
        args.precision,
        args.seed,
    )
    routine = Routine(args.micro_batch_size, args.log_every, steps_in(args.validate_every), args.save_every)
    accelerator = accelerator_for(settings.precision, on_cpu)
    model, origin = _model(args)
    recipe = DqDetrRecipe(model, training, settings)
    recipe.check(training, validation)
    trainer = Trainer(recipe, accelerator, args.out.expanduser(), routine, origin)
    if accelerator.is_main_process:
        verb = f"resuming at step {trainer.step} of" if trainer.step else "training for"
        report(f"{verb} {settings.steps} steps on {len(training.samples)} samples")
    trainer.run(validation, lambda record: report(_line(record, settings.steps)))
    if accelerator.is_main_process:
        report(f"saved to {args.out}")
        print(json.dumps(trainer.history[-1]))
    accelerator.end_training()
    return 0


def _datasets(args: argparse.Namespace) -> tuple[Dataset, Dataset | None]:
    data, given = args.data.expanduser(), args.val and args.val.expanduser()
    training, validation = read_dataset(data, args.images, "train" if data.is_dir() else None), None
    if given or any((data / name).exists() for name in ("val.json", "val.txt")):
        source = given or data
        validation = read_dataset(source, args.val_images or args.images, "val" if source.is_dir() else None)
    for dataset in filter(None, (training, validation)):
        if not any(sample.instances for sample in dataset.samples):
            raise ValueError(f"{dataset.source} has no boxes")
        check_images(dataset)
    return training, validation


def _model(args: argparse.Namespace) -> tuple[DqDetrPredictor, str]:
    """Also says where its weights came from."""
    torch.manual_seed(args.seed % (1 << 63))
    if args.model == NEW_MODEL:
        origin = f"{NEW_MODEL} from {args.detr} and {args.text_encoder}"
        return DqDetrPredictor.warm_started(args.detr, args.text_encoder), origin
    if not isinstance(model := load(args.model, device="cpu"), DqDetrPredictor):
        raise ValueError(f"{args.model} is a {model.family}, and train takes DQ-DETR")
    return model, args.model


def _line(record: dict[str, float], steps: int) -> str:
    step, epoch, seconds = (record[name] for name in ("step", "epoch", "seconds"))
    figures = ", ".join(
        f"{name} {x:.3f}" for name, x in record.items() if name not in ("step", "epoch", "seconds")
    )
    left = seconds / step * (steps - step)
    return f"[{step}/{steps}, epoch {epoch:.1f}, {seconds / 60:.1f} min, {left / 60:.0f} left] {figures}"
