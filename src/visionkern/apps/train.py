"""Train a model on labelled images. Repeating the command resumes the run."""

import argparse
import copy
import hashlib
import json
import math
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..checks import expect_number
from ..data import yolo
from ..data.annotations import check_images, read_dataset
from ..data.checkpoint import Checkpoint
from ..data.dataset import Dataset
from ..data.output import locked
from ..data.splits import SplitError, held_out
from ..extras import needs_extra
from ..models.families import option_names, own_options
from ..models.load import build, taken_by
from ..models.predictor import Predictor
from ..models.record import Family, flag_of
from ..models.source import identify
from ..models.training.settings import Settings
from .options import given, refuse, source_options
from .report import report
from .train_options import HOLD_OUT, add_arguments

if TYPE_CHECKING:
    from ..models.training.recipe import Recipe

__all__ = ["add_arguments", "main"]

_LORA_FACTOR = 10  # of the default learning rate


def main(args: argparse.Namespace) -> int:
    if history := run(args):
        print(json.dumps(history[-1]))
    return 0


def run(args: argparse.Namespace, loaded: Predictor | None = None) -> list[dict[str, float]]:
    """Gives the first process the log. A `loaded` model stands for `args.model`."""
    with needs_extra("train", "training"):
        import accelerate  # noqa: F401
        import matplotlib  # noqa: F401
        import scipy  # noqa: F401
    from ..train.devices import own_device
    from ..train.families import warm_starts
    from ..train.run import joined_processes
    from ..train.state import identity_in

    for name in "epochs", "validate_every", "batch_size", "log_every", "micro_batch_size", "patience":
        if (value := getattr(args, name)) is not None:
            expect_number(flag_of(name), value, 1e-6, 1e9)
    earlier = identity_in(args.out.expanduser())
    if args.hold_out is None:
        args.hold_out = HOLD_OUT if earlier is None else earlier.get("hold_out", 0)
    expect_number("--hold-out", args.hold_out, 0, 0.5)
    device, precision = own_device(args.device), args.precision or (earlier or {}).get("precision")
    if device.type == "cpu" and precision == "float16":
        begun = "" if args.precision else f"{args.out} holds a run in float16, and "
        raise ValueError(f"{begun}float16 needs a GPU; a CPU trains in float32 or bfloat16")
    if args.lora and (args.from_scratch or args.model in warm_starts()):
        raise ValueError("--lora adapts a trained model; give one as --model, or train in full")
    with joined_processes(device.type == "cpu") as processes:
        training, validation = _datasets(args, report if processes.is_main_process else lambda _: None)
        if args.patience and not validation:
            raise ValueError("--patience needs data to validate on; give --val")
        with locked(args.out.expanduser()) if processes.is_main_process else nullcontext():
            return _train(args, _model(args, training, loaded), device, precision, training, validation)


def _train(
    args: argparse.Namespace,
    start: "_Start",
    device: torch.device,
    precision: str | None,
    training: Dataset,
    validation: Dataset | None,
) -> list[dict[str, float]]:
    from ..train.devices import default_precision
    from ..train.families import family_of
    from ..train.run import Routine, Trainer, accelerator_for
    from ..train.state import BEST_FOLDER

    def steps_in(epochs: float) -> int:
        return math.ceil(epochs * len(training.samples) / args.batch_size)

    often = args.log_every, steps_in(args.validate_every), args.save_every
    routine = Routine(args.micro_batch_size, *often, args.overwrite, args.patience, start.base, args.hold_out)
    steps = steps_in(args.epochs) if args.steps is None else args.steps
    precision = precision or default_precision(family_of(start.model, args.model), device)
    recipe = _recipe(args, start.model, training, steps=steps, precision=precision)
    for dataset in filter(None, (training, validation)):
        recipe.check(dataset)
    accelerator = accelerator_for(precision, device.type == "cpu", args.log_with, args.out.expanduser())
    trainer = Trainer(recipe, accelerator, args.out.expanduser(), routine, start.origin)
    if accelerator.is_main_process:
        verb = f"resuming at step {trainer.step} of" if trainer.step else "training for"
        crowds = [each.crowd for sample in training.samples for each in sample.instances]
        counts = f"{len(crowds) - sum(crowds)} objects; {sum(crowds)} crowd regions are left out"
        report(f"{verb} {steps} steps on {len(training.samples)} samples in {precision}, with {counts}")
    trainer.run(validation, lambda record: report(_line(record, steps)))
    if not accelerator.is_main_process:
        return []
    if trainer.step < steps:
        report(f"stopped early, after {args.patience} validations without a better model; see --patience")
    best = trainer.best()
    report(
        f"saved to {args.out}"
        + (f", and the best, of step {best['step']}, to {args.out / BEST_FOLDER}" if best else "")
    )
    return trainer.history


def _datasets(args: argparse.Namespace, say: Callable[[str], None]) -> tuple[Dataset, Dataset | None]:
    from ..train.state import commits_in

    def read(source: Path, images: Path | None, splits: list[str], or_whole: bool) -> Dataset | None:
        """A COCO file is read whole, whatever its images' `split` fields say."""
        reading = partial(read_dataset, source, images, literal=commits_in(args.out.expanduser()) is None)
        for split in splits if source.is_dir() or source.suffix.lower() in yolo.SETTINGS else ():
            with suppress(SplitError):
                return reading(split)
        return reading() if or_whole else None

    training = read(data := args.data.expanduser(), args.images, ["train", "trainval"], True)
    validation = read(
        args.val.expanduser() if args.val else data, args.val_images or args.images, ["val"], bool(args.val)
    )
    assert training is not None
    for dataset in filter(None, (training, validation)):
        check_images(dataset)
    if validation is None:
        refuse(given(args, "val_images"), "needs --val, or data that has the split val")
        training, validation = held_out(training, args.hold_out, args.seed)
        count = len(validation.samples) if validation else "no"
        why = "" if validation or not args.hold_out else ", as there are too few"
        say(f"there is no validation data, and {count} samples are held out{why}; see --val and --hold-out")
    elif shared := {x.path.resolve() for x in training.samples} & {
        x.path.resolve() for x in validation.samples
    }:
        say(f"warning: {len(shared)} validation images are trained on too, which inflates every score")
    return training, validation


class _Start(NamedTuple):
    model: Predictor
    origin: str  # where its weights came from
    base: dict[str, Any] | None = None  # as an adapter would name it, if one can


def _model(args: argparse.Namespace, dataset: Dataset, loaded: Predictor | None) -> _Start:
    from ..train.families import family_of, untrained, warm_started, warm_starts
    from ..train.state import commits_in

    torch.manual_seed(args.seed % (1 << 63))
    own, finding = given(args, *option_names("train_options")), source_options(args)
    if loaded is not None:
        family = family_of(loaded, args.model)
        naming = [*finding, *taken_by(family, own), *["from_scratch"] * args.from_scratch]
        refuse(naming, "is for a model's name, not a loaded one")
        _expect_no_parts(args, family)
        return _copied(loaded)
    if args.from_scratch or args.model in warm_starts():
        refuse(finding, "is for a trained --model")
    if args.from_scratch:
        return _Start(untrained(args.model, dataset, own), f"{args.model} from scratch")
    commits = commits_in(args.out.expanduser())
    if args.model in warm_starts():
        model, parts = warm_started(args.model, commits, own)
        return _Start(model, f"{args.model} from {parts}")
    origin = " ".join([args.model, *(f"{flag_of(name)} {value}" for name, value in finding.items())])
    source = identify(args.model, **finding, commits=commits)
    if commits is not None:  # 0.1.0 passed over them, and its runs resume by the same command
        _expect_no_parts(args, source.family)
    model = build(source, device="cpu", **taken_by(source.family, own))
    if commits is None:
        model._continue_first_release()
    files = source.files
    if not (source.family.adaptable and isinstance(files, Checkpoint)) or files.adapter:
        return _Start(model, origin)
    name = files.source if files.commits else os.path.abspath(files.folder)
    return _Start(model, origin, {"base_model_name_or_path": name, "revision": files.commits.get(name)})


def _expect_no_parts(args: argparse.Namespace, family: Family) -> None:
    from ..train.families import starting_options

    new = " or ".join(family.warm_starts)
    refuse(given(args, *starting_options(family)), f"is for a new --model {new}; a trained one keeps its own")


def _copied(loaded: Predictor) -> _Start:
    """It is known by its weights, so that only the same model resumes the run."""
    model, digest = copy.deepcopy(loaded), hashlib.sha256()
    for x in model.module.to("cpu", torch.float32).state_dict().values():
        digest.update(x.contiguous().numpy().data)
    return _Start(model, f"a loaded {model.family} with the weights {digest.hexdigest()[:12]}")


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
    best = rest.pop("best", 0)
    figures = ", ".join(f"{name} {x:.3f}" for name, x in rest.items()) + (", the best so far" if best else "")
    left = seconds / step * (steps - step)
    return f"[{step}/{steps}, epoch {epoch:.1f}, {seconds / 60:.1f} min, {left / 60:.0f} left] {figures}"
