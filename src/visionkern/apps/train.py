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
from ..models.families import option_names, own_options
from ..models.load import build, taken_by
from ..models.predictor import Predictor
from ..models.record import flag_of
from ..models.source import identify
from ..models.training.settings import Settings
from .options import given, refuse, source_options
from .report import report
from .train_options import add_arguments

if TYPE_CHECKING:
    from ..models.training.recipe import Recipe

__all__ = ["add_arguments", "main"]

_LORA_FACTOR = 10  # of the default learning rate


def main(args: argparse.Namespace) -> int:
    with needs_extra("train", "training"):
        import accelerate  # noqa: F401
        import scipy  # noqa: F401
    from ..train.devices import own_device
    from ..train.families import warm_starts
    from ..train.run import join_processes
    from ..train.state import precision_in

    for name in "epochs", "validate_every", "batch_size", "log_every", "micro_batch_size":
        if (value := getattr(args, name)) is not None:
            expect_number(flag_of(name), value, 1e-6, 1e9)
    device, precision = own_device(args.device), args.precision or precision_in(args.out.expanduser())
    if device.type == "cpu" and precision == "float16":
        begun = "" if args.precision else f"{args.out} holds a run in float16, and "
        raise ValueError(f"{begun}float16 needs a GPU; a CPU trains in float32 or bfloat16")
    if args.lora and (args.from_scratch or args.model in warm_starts()):
        raise ValueError("--lora adapts a trained model; give one as --model, or train in full")
    training, validation = _datasets(args)
    processes = join_processes(device.type == "cpu")
    with locked(args.out.expanduser()) if processes.is_main_process else nullcontext():
        _train(args, device, precision, training, validation)
    processes.destroy_process_group()
    return 0


def _train(
    args: argparse.Namespace,
    device: torch.device,
    precision: str | None,
    training: Dataset,
    validation: Dataset | None,
) -> None:
    from ..train.devices import default_precision
    from ..train.families import family_of
    from ..train.run import Routine, Trainer, accelerator_for

    def steps_in(epochs: float) -> int:
        return math.ceil(epochs * len(training.samples) / args.batch_size)

    routine = Routine(
        args.micro_batch_size, args.log_every, steps_in(args.validate_every), args.save_every, args.overwrite
    )
    model, origin = _model(args, training)
    steps = steps_in(args.epochs) if args.steps is None else args.steps
    precision = precision or default_precision(family_of(model, args.model), device)
    recipe = _recipe(args, model, training, steps=steps, precision=precision)
    for dataset in filter(None, (training, validation)):
        recipe.check(dataset)
    accelerator = accelerator_for(precision, device.type == "cpu")
    trainer = Trainer(recipe, accelerator, args.out.expanduser(), routine, origin)
    if accelerator.is_main_process:
        verb = f"resuming at step {trainer.step} of" if trainer.step else "training for"
        crowds = [each.crowd for sample in training.samples for each in sample.instances]
        counts = f"{len(crowds) - sum(crowds)} objects; {sum(crowds)} crowd regions are left out"
        report(f"{verb} {steps} steps on {len(training.samples)} samples in {precision}, with {counts}")
    trainer.run(validation, lambda record: report(_line(record, steps)))
    if accelerator.is_main_process:
        report(f"saved to {args.out}")
        print(json.dumps(trainer.history[-1]))


def _datasets(args: argparse.Namespace) -> tuple[Dataset, Dataset | None]:
    from ..train.state import commits_in

    read = partial(read_dataset, literal=commits_in(args.out.expanduser()) is None)
    data, named = args.data.expanduser(), args.val and args.val.expanduser()
    training, validation = read(data, args.images, "train" if data.is_dir() else None), None
    if named or any((data / name).exists() for name in ("val.json", "val.txt")):
        source = named or data
        validation = read(source, args.val_images or args.images, "val" if source.is_dir() else None)
    for dataset in filter(None, (training, validation)):
        check_images(dataset)
    return training, validation


def _model(args: argparse.Namespace, dataset: Dataset) -> tuple[Predictor, str]:
    """Also says where its weights came from."""
    from ..train.families import untrained, warm_started, warm_starts
    from ..train.state import commits_in

    torch.manual_seed(args.seed % (1 << 63))
    own, finding = given(args, *option_names("train_options")), source_options(args)
    if args.from_scratch or args.model in warm_starts():
        refuse(finding, "is for a trained --model")
    if args.from_scratch:
        return untrained(args.model, dataset, own), f"{args.model} from scratch"
    commits = commits_in(args.out.expanduser())
    if args.model in warm_starts():
        model, parts = warm_started(args.model, commits, own)
        return model, f"{args.model} from {parts}"
    origin = " ".join([args.model, *(f"{flag_of(name)} {value}" for name, value in finding.items())])
    source = identify(args.model, **finding, commits=commits)
    model = build(source, device="cpu", **taken_by(source.family, own))
    if commits is None:
        model._continue_first_release()
    return model, origin


def _recipe(args: argparse.Namespace, model: Predictor, dataset: Dataset, **settled: Any) -> "Recipe[Any]":
    from ..train.families import family_of, recipe_for

    kind = recipe_for(model, args.model)
    flags = {x.name: x.flag for x in family_of(model, args.model).train_options if x.name not in kind.lacks}
    for _, option in own_options("train_options"):
        if getattr(args, option.name) is not None and option.name not in flags:
            own = ", ".join(flags.values()) or "none"
            raise ValueError(f"{model.family} has no {option.flag}; its own options are {own}")
    chosen: dict[str, Any] = kind.defaults | (kind.scratch_defaults if args.from_scratch else {})
    if args.lora:
        chosen["learning_rate"] = _LORA_FACTOR * chosen.get("learning_rate", Settings.learning_rate)
    for name, value in given(args, *(x.name for x in fields(kind.settings_type) if x.name in args)).items():
        chosen[name] = tuple(sorted(set(value))) if isinstance(value, list) else value
    return kind(model, dataset, kind.settings_type(**chosen | settled))


def _line(record: dict[str, float], steps: int) -> str:
    rest = dict(record)
    step, epoch, seconds = map(rest.pop, ("step", "epoch", "seconds"))
    figures = ", ".join(f"{name} {x:.3f}" for name, x in rest.items())
    left = seconds / step * (steps - step)
    return f"[{step}/{steps}, epoch {epoch:.1f}, {seconds / 60:.1f} min, {left / 60:.0f} left] {figures}"
