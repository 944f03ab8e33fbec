"""A run of the training loop that logs, validates, saves and resumes, in one process or several."""

import hashlib
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState

from ..data.dataset import Dataset
from ..models.training import lora
from ..models.training.recipe import Example, Recipe
from ..models.training.settings import PRECISIONS
from .loop import Loop, Record
from .state import add_to_log, begin_log, expect_room, has_latest_model, read_state, write_origin, write_state


@dataclass(frozen=True)
class Routine:
    """How a run goes about it. These may change when it resumes."""

    micro_batch_size: int | None = None  # examples of one pass in one process
    log_every: int = 50
    validate_every: int | None = None  # and always at the end
    save_minutes: float = 5
    overwrite: bool = False  # a model, or another file, that is in the way


def join_processes(on_cpu: bool) -> PartialState:
    """If `torchrun` started several. A second call gives the same."""
    return PartialState(on_cpu, timeout=timedelta(hours=12))  # all wait while the first validates


def accelerator_for(precision: str, on_cpu: bool) -> Accelerator:
    join_processes(on_cpu)
    sharing = DistributedDataParallelKwargs(find_unused_parameters=True)  # a batch may have no mask, say
    return Accelerator(cpu=on_cpu, mixed_precision=PRECISIONS[precision], kwargs_handlers=[sharing])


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
        if state is not None:
            self._restore(state)

    def run(self, validation: Dataset | None, report: Callable[[Record], None]) -> None:
        """Only the first process reports, validates and saves."""
        accelerator, routine, steps = self.accelerator, self.routine, self.recipe.settings.steps
        accelerator.wait_for_everyone()  # all have read the folder before one writes it
        if accelerator.is_main_process:
            if not self.step:
                write_origin(self.out, self._identity["model"], self.recipe.model.commits)
            begin_log(self.out, self.history)
        was_over = self.step == steps and has_latest_model(self.out)
        self.recipe.train()
        saved = start = time.monotonic()
        start -= self.history[-1]["seconds"] if self.history else 0
        for losses in self.steps():
            self._sums.update(losses | {"steps": 1})
            if not accelerator.is_main_process:
                continue
            validating = self.step == steps or self.step % (routine.validate_every or steps) == 0
            if validating and validation:
                self._save()  # a failure in validation must not lose the training
            if validating or self.step % routine.log_every == 0:
                scores = self._validate(validation) if validating and validation else {}
                report(self._record(scores, time.monotonic() - start))
            if self.step < steps and (validating or time.monotonic() - saved >= 60 * routine.save_minutes):
                self._save()
                saved = time.monotonic()
        if accelerator.is_main_process:
            # A run may have been killed in its last validation.
            if validation and not (self.history and self.history[-1]["step"] == steps):
                report(self._record(self._validate(validation), time.monotonic() - start))
                was_over = False
            if not was_over:
                self._save()
        accelerator.wait_for_everyone()

    def _record(self, scores: Record, seconds: float) -> Record:
        count = self._sums.pop("steps", 1)
        epoch = self.step * self.recipe.settings.batch_size / len(self.recipe.dataset.samples)
        record = {"step": self.step, "epoch": round(epoch, 2), "seconds": round(seconds, 1)}
        self.history.append(record | {name: value / count for name, value in self._sums.items()} | scores)
        self._sums.clear()
        add_to_log(self.out, self.history[-1])
        return self.history[-1]

    def _save(self) -> None:
        self._save_state()
        with lora.merged(self.recipe.module):
            self.recipe.model.save(self.out, overwrite=self.routine.overwrite)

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
            "identity": self._identity,
            "step": self.step,
            "history": self.history,
            "sums": dict(self._sums),
            "weights": module.state_dict(),  # the frozen ones too, since their source may change
            "aids": self.recipe.aids.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": scaler and scaler.state_dict(),
        }
        write_state(self.out, state, self._has_state)
        self._has_state = True

    def _restore(self, state: dict[str, Any]) -> None:
        self.step, self.history, self._sums = state["step"], state["history"], Counter(state["sums"])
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
        rest.update(repr((sample.model_labelled, others)).encode())
    return {
        "data": f"{len(dataset.samples)} samples, {digest.hexdigest()[:12]}",
        "digest of masks and texts": rest.hexdigest()[:12],
    }
