"""Train a model on labelled images. Repeating the command resumes the run."""

import argparse
import json
import math
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from ..checks import expect_number
from ..data.annotations import check_images, read_dataset
from ..data.dataset import Dataset
from ..data.output import locked
from ..extras import needs_extra
from ..models.load import build_any_family, read_device
from ..models.predictor import Predictor
from ..models.source import folder_or_id, identify
from ..train.settings import Settings
from .options import flag_of, refuse, source_options
from .report import report
from .train_options import FAMILY_FLAGS, NEW_MODEL, add_arguments

if TYPE_CHECKING:
    from accelerate import Accelerator

    from ..train.recipe import Recipe

__all__ = ["add_arguments", "main"]

_LORA_FACTOR = 10  # of the default learning rate


def main(args: argparse.Namespace) -> int:
    with needs_extra("train", "training"):
        import accelerate  # noqa: F401
        import scipy  # noqa: F401
    from ..train.loop import accelerator_for

    for name in "epochs", "validate_every", "batch_size", "log_every", "micro_batch_size":
        if (value := getattr(args, name)) is not None:
            expect_number(flag_of(name), value, 1e-6, 1e9)
    on_cpu = read_device(args.device).type == "cpu"
    if on_cpu and args.precision == "float16":
        raise ValueError("float16 needs a GPU; a CPU trains in float32 or bfloat16")
    if args.lora and (args.from_scratch or args.model == NEW_MODEL):
        raise ValueError("--lora adapts a trained model; give one as --model, or train in full")
    training, validation = _datasets(args)
    accelerator = accelerator_for(args.precision, on_cpu)
    with locked(args.out.expanduser()) if accelerator.is_main_process else nullcontext():
        _train(args, accelerator, training, validation)
    accelerator.end_training()
    return 0


def _train(
    args: argparse.Namespace, accelerator: "Accelerator", training: Dataset, validation: Dataset | None
) -> None:
    from ..train.families import recipe_for
    from ..train.loop import Routine, Trainer

    def steps_in(epochs: float) -> int:
        return math.ceil(epochs * len(training.samples) / args.batch_size)

    routine = Routine(
        args.micro_batch_size, args.log_every, steps_in(args.validate_every), args.save_every, args.overwrite
    )
    model, origin = _model(args, training)
    kind = recipe_for(model, args.model)
    settings = _settings(args, kind, model, steps_in(args.epochs) if args.steps is None else args.steps)
    recipe = kind(model, training, settings)
    for dataset in filter(None, (training, validation)):
        recipe.check(dataset)
    trainer = Trainer(recipe, accelerator, args.out.expanduser(), routine, origin)
    if accelerator.is_main_process:
        verb = f"resuming at step {trainer.step} of" if trainer.step else "training for"
        crowds = [each.crowd for sample in training.samples for each in sample.instances]
        counts = f"{len(crowds) - sum(crowds)} objects; {sum(crowds)} crowd regions are left out"
        report(f"{verb} {settings.steps} steps on {len(training.samples)} samples, with {counts}")
    trainer.run(validation, lambda record: report(_line(record, settings.steps)))
    if accelerator.is_main_process:
        report(f"saved to {args.out}")
        print(json.dumps(trainer.history[-1]))


def _datasets(args: argparse.Namespace) -> tuple[Dataset, Dataset | None]:
    from ..train.state import commits_in

    read = partial(read_dataset, literal=commits_in(args.out.expanduser()) is None)
    data, given = args.data.expanduser(), args.val and args.val.expanduser()
    training, validation = read(data, args.images, "train" if data.is_dir() else None), None
    if given or any((data / name).exists() for name in ("val.json", "val.txt")):
        source = given or data
        validation = read(source, args.val_images or args.images, "val" if source.is_dir() else None)
    for dataset in filter(None, (training, validation)):
        check_images(dataset)
    return training, validation


def _model(args: argparse.Namespace, dataset: Dataset) -> tuple[Predictor, str]:
    """Also says where its weights came from."""
    from ..train.families import untrained
    from ..train.state import commits_in

    torch.manual_seed(args.seed % (1 << 63))
    encoder, finding = args.text_encoder and folder_or_id(args.text_encoder), source_options(args)
    if args.from_scratch or args.model == NEW_MODEL:
        refuse(finding, "is for a trained --model")
    if args.from_scratch:
        return untrained(args.model, dataset, encoder), f"{args.model} from scratch"
    commits = commits_in(args.out.expanduser())
    if args.model == NEW_MODEL:
        from ..models.dq_detr.predictor import DqDetrPredictor

        text = args.text_encoder or "FacebookAI/roberta-base"
        return DqDetrPredictor.warm_started(
            args.detr, text, commits
        ), f"{NEW_MODEL} from {args.detr} and {text}"
    origin = " ".join([args.model, *(f"{flag_of(name)} {value}" for name, value in finding.items())])
    model = build_any_family(identify(args.model, **finding, commits=commits), encoder, device="cpu")
    if commits is None:
        model._continue_first_release()
    return model, origin


def _settings(args: argparse.Namespace, kind: "type[Recipe]", model: Predictor, steps: int) -> Settings:
    chosen: dict[str, Any] = kind.defaults | (kind.scratch_defaults if args.from_scratch else {})
    if args.lora:
        chosen["learning_rate"] = _LORA_FACTOR * chosen.get("learning_rate", Settings.learning_rate)
    for name in (field.name for field in fields(Settings)):
        if (value := getattr(args, name)) is None:
            continue
        if name in FAMILY_FLAGS and name not in kind.options:
            own = ", ".join(FAMILY_FLAGS[option] for option in kind.options)
            raise ValueError(f"{model.family} has no {FAMILY_FLAGS[name]}; its own options are {own}")
        chosen[name] = tuple(sorted(set(value))) if isinstance(value, list) else value
    chosen["steps"] = steps
    return Settings(**chosen)


def _line(record: dict[str, float], steps: int) -> str:
    rest = dict(record)
    step, epoch, seconds = map(rest.pop, ("step", "epoch", "seconds"))
    figures = ", ".join(f"{name} {x:.3f}" for name, x in rest.items())
    left = seconds / step * (steps - step)
    return f"[{step}/{steps}, epoch {epoch:.1f}, {seconds / 60:.1f} min, {left / 60:.0f} left] {figures}"
