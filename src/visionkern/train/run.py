"""A run of the training loop that logs, validates, saves and resumes, in one process or several."""

import hashlib
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.state import AcceleratorState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from ..data import output, saving
from ..data.dataset import Dataset
from ..models.training import lora
from ..models.training.recipe import Example, Recipe
from ..models.training.settings import PRECISIONS
from . import pictures
from .loop import Loop, Record
from .state import (
    ADAPTER_FOLDER,
    BEST_FOLDER,
    add_to_log,
    begin_log,
    expect_room,
    has_latest_model,
    read_state,
    write_origin,
    write_state,
)

# The first that a validation has decides the best model, and the next a tie. Each has an improvement's sign.
_MERITS = {"mAP": 1, "mask_F1": 1, "F1": 1, "CMAP50": 1, "CER": -1, "val_loss": -1}


@dataclass(frozen=True)
class Routine:
    """How a run goes about it. These may change when it resumes."""

    micro_batch_size: int | None = None  # examples of one pass in one process
    log_every: int = 50
    validate_every: int | None = None  # and always at the end
    save_minutes: float = 5
    overwrite: bool = False  # a model, or another file, that is in the way
    patience: int | None = None  # validations without a better model, after which it stops
    base: Mapping[str, Any] | None = None  # how an adapter that is saved alone names its model
    hold_out: float = 0  # the share of the data that was held out, for a resume to take again


def join_processes(on_cpu: bool) -> PartialState:
    """If `torchrun` started several. A second call gives the same."""
    return PartialState(on_cpu, timeout=timedelta(hours=12))  # all wait while the first validates


@contextmanager
def joined_processes(on_cpu: bool) -> Iterator[PartialState]:
    """Accelerate keeps its settings for the whole process, and the next run may have others."""
    try:
        yield (processes := join_processes(on_cpu))
        processes.destroy_process_group()
    finally:
        AcceleratorState._reset_state(True)


def accelerator_for(
    precision: str, on_cpu: bool, trackers: Sequence[str] = (), out: Path | None = None
) -> Accelerator:
    installed = [str(name) for name in get_available_trackers()]
    if missing := [name for name in trackers if name not in installed]:  # Accelerate would pass over them
        known = ", ".join(LOGGER_TYPE_TO_CLASS)
        raise ValueError(
            f"the tracker {missing[0]!r} is not installed; Accelerate has {known}, each by its package"
        )
    join_processes(on_cpu)
    sharing = DistributedDataParallelKwargs(find_unused_parameters=True)  # a batch may have no mask, say
    logging = {"log_with": [*trackers] or None, "project_dir": out and str(out)}
    return Accelerator(
        cpu=on_cpu, mixed_precision=PRECISIONS[precision], kwargs_handlers=[sharing], **logging
    )


class Trainer(Loop[Example]):
    accelerator: Accelerator
    _advice = ", and was not saved; try a lower learning rate or another precision, in a new folder"

    def __init__(
        self, recipe: Recipe[Example], accelerator: Accelerator, out: Path, routine: Routine, origin: str
    ) -> None:
        """`origin` says where the first weights came from. A run that `out` holds is resumed.

        The first process holds the lock of `out` from before this until the run ends.
        """
        self.out, self.routine = out, routine
        if recipe.settings.batch_size < accelerator.num_processes:
            raise ValueError(f"{accelerator.num_processes} processes need a batch size of at least that")
        self._identity = {"model": origin} | asdict(recipe.settings) | _digests(recipe.dataset)
        state = read_state(out, self._identity)
        if state is None and not routine.overwrite:
            expect_room(out)
        self._has_state = state is not None
        super().__init__(recipe.to(accelerator.device), accelerator, routine.micro_batch_size)
        self.history: list[Record] = []
        self._sums: Counter[str] = Counter()  # of the losses since the last record
        self._validated_on: dict[str, str] | None = None
        if state is not None:
            self._restore(state)

    def run(self, validation: Dataset | None, report: Callable[[Record], None]) -> None:
        """Only the first process reports, validates and saves."""
        accelerator, routine, steps = self.accelerator, self.routine, self.recipe.settings.steps
        if validation and self.step < steps:
            before, self._validated_on = self._validated_on, _digests(validation)
            for record in self.history if before not in (None, self._validated_on) else ():
                record.pop("best", None)  # scores on other data do not compare
        accelerator.wait_for_everyone()  # all have read the folder before one writes it
        if accelerator.is_main_process:
            if not self.step:
                write_origin(self.out, self._identity["model"], self.recipe.model.commits)
            begin_log(self.out, self.history)
            settings = {
                name: x if isinstance(x, int | float) else str(x) for name, x in self._identity.items()
            }
            accelerator.init_trackers("visionkern", settings)
        was_over = (self.step == steps or self.has_stalled()) and has_latest_model(self.out)
        self.recipe.train()
        saved = start = time.monotonic()
        start -= self.history[-1]["seconds"] if self.history else 0
        for losses in () if self.has_stalled() else self.steps():
            self._sums.update(losses | {"steps": 1})
            validating = self.step == steps or self.step % (routine.validate_every or steps) == 0
            if accelerator.is_main_process:
                if validating and validation:
                    self._save()  # a failure in validation must not lose the training
                if validating or self.step % routine.log_every == 0:
                    report(self._record(validation if validating else None, start))
                if self.has_stalled():
                    accelerator.set_trigger()
                elif self.step < steps and (
                    validating or time.monotonic() - saved >= 60 * routine.save_minutes
                ):
                    self._save()
                    saved = time.monotonic()
            if validating and routine.patience and accelerator.check_trigger():
                break
        if accelerator.is_main_process:
            # A run may have been killed in its last validation.
            if validation and not (self.history and self.history[-1]["step"] == self.step):
                report(self._record(validation, start))
                was_over = False
            if not was_over:
                self._save()
            for tracker in accelerator.trackers:
                tracker.finish()
        accelerator.wait_for_everyone()

    def best(self) -> Record | None:
        return next((record for record in reversed(self.history) if record.get("best")), None)

    def has_stalled(self) -> bool:
        since = self.best() or {"step": 0}
        waited = sum("best" in record and record["step"] > since["step"] for record in self.history)
        return self.routine.patience is not None and waited >= self.routine.patience

    def _record(self, validation: Dataset | None, start: float) -> Record:
        scores = self._validate(validation) if validation else {}
        if merits := [name for name in _MERITS if name in scores]:
            best = self.best() or {}
            gains = (_MERITS[x] * (scores[x] - best[x]) if x in best else 1 for x in merits)
            scores["best"] = int(next(filter(None, gains), 0) > 0)
        if scores.get("best"):
            self._save_model(self.out / BEST_FOLDER)
            for name, drawn in (
                (pictures.CONFUSION, pictures.confusion_matrix),
                (pictures.PREDICTIONS, pictures.predictions),
            ):
                if self.recipe.found:
                    self._show(name, drawn(*self.recipe.found))
        count = self._sums.pop("steps", 1)
        epoch = self.step * self.recipe.settings.batch_size / len(self.recipe.dataset.samples)
        record = {"step": self.step, "epoch": round(epoch, 2), "seconds": round(time.monotonic() - start, 1)}
        self.history.append(record | {name: value / count for name, value in self._sums.items()} | scores)
        self._sums.clear()
        add_to_log(self.out, self.history[-1])
        self.accelerator.log(self.history[-1], self.step)
        return self.history[-1]

    def _show(self, name: str, picture: bytes) -> None:
        output.write_file(picture, iter([self.out / name]), overwrite=True)

    def _save(self) -> None:
        self._save_state()
        self._save_model(self.out)
        if len(self.history) > 1:
            self._show(pictures.CURVES, pictures.curves(self.history))

    def _save_model(self, folder: Path) -> None:
        recipe = self.recipe
        with lora.merged(recipe.module):
            recipe.model.save(folder, overwrite=self.routine.overwrite)
        if recipe.settings.lora and self.routine.base is not None:
            settings, tensors = lora.as_peft_saves(recipe.module, recipe.peer_names, recipe.trained_whole)
            saving.write_adapter(folder / ADAPTER_FOLDER, folder, settings | {**self.routine.base}, tensors)

    def _validate(self, dataset: Dataset) -> Record:
        with lora.merged(self.recipe.module), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* were cut off")  # the scores count them
            scores = self.recipe.validate(dataset)
        self.recipe.model.clear_cache()
        self.recipe.train()
        return scores

    def _save_state(self) -> None:
        module, scaler = self.recipe.module, self.accelerator.scaler
        state = {
            "identity": self._identity | {"hold_out": self.routine.hold_out},
            "stopped": self.has_stalled(),
            "step": self.step,
            "history": self.history,
            "sums": dict(self._sums),
            "validated_on": self._validated_on,
            "weights": module.state_dict(),  # the frozen ones too, since their source may change
            "aids": self.recipe.aids.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": scaler and scaler.state_dict(),
        }
        write_state(self.out, state, self._has_state)
        self._has_state = True

    def _restore(self, state: dict[str, Any]) -> None:
        self.step, self.history, self._sums = state["step"], state["history"], Counter(state["sums"])
        self._validated_on = state.get("validated_on")
        self.recipe.module.load_state_dict(state["weights"])
        self.recipe.aids.load_state_dict(state["aids"])
        self._optimizer.load_state_dict(state["optimizer"])
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])


def _digests(dataset: Dataset) -> dict[str, str]:
    """Of the labels, wherever the folder lies."""
    rest = hashlib.sha256()
    digest = hashlib.sha256(repr([category.phrase for category in dataset.categories]).encode())
    for sample in dataset.samples:
        labels = [(x.box, x.class_id, x.spans, x.crowd) for x in sample.instances]
        digest.update(repr((sample.path.name, sample.size, sample.caption, labels)).encode())
        others = [(x.text, x.segmentation) for x in sample.instances]
        rest.update(repr((sample.model_labelled, others, *(sample.exchange or ()))).encode())
    return {
        "data": f"{len(dataset.samples)} samples, {digest.hexdigest()[:12]}",
        "digest of masks and texts": rest.hexdigest()[:12],
    }
