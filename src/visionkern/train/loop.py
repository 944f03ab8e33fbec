"""The training loop of every family."""

import hashlib
import math
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from ..data.dataset import Dataset
from . import lora
from .batches import batches
from .recipe import Recipe
from .settings import PRECISIONS
from .state import add_to_log, begin_log, expect_room, has_latest_model, read_state, write_origin, write_state

Record = dict[str, float]


@dataclass(frozen=True)
class Routine:
    """How a run goes about it. These may change when it resumes."""

    micro_batch_size: int | None = None  # examples of one pass in one process
    log_every: int = 50
    validate_every: int | None = None  # and always at the end
    save_minutes: float = 5
    overwrite: bool = False  # a model, or another file, that is in the way


def accelerator_for(precision: str, on_cpu: bool) -> Accelerator:
    """Joins the other processes, if `torchrun` started several."""
    patience = InitProcessGroupKwargs(timeout=timedelta(hours=12))  # all wait while the first validates
    sharing = DistributedDataParallelKwargs(find_unused_parameters=True)  # a batch may have no mask, say
    return Accelerator(cpu=on_cpu, mixed_precision=PRECISIONS[precision], kwargs_handlers=[patience, sharing])


class Trainer:
    def __init__(
        self, recipe: Recipe, accelerator: Accelerator, out: Path, routine: Routine, origin: str
    ) -> None:
        """`origin` says where the first weights came from. A run that `out` holds is resumed.

        The first process holds the lock of `out` from before this until the run ends.
        """
        self.recipe, self.accelerator, self.out, self.routine = recipe, accelerator, out, routine
        if recipe.settings.batch_size < accelerator.num_processes:
            raise ValueError(f"{accelerator.num_processes} processes need a batch size of at least that")
        self._identity = asdict(recipe.settings) | {"model": origin} | _digests(recipe.dataset)
        state = read_state(out, self._identity)
        if state is None and not routine.overwrite:
            expect_room(out)
        self._has_state = state is not None
        recipe.to(accelerator.device)
        self._wrapped, self._optimizer = accelerator.prepare(recipe, recipe.optimizer())
        self.step, self.history = 0, list[Record]()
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
        ahead = 0 if accelerator.device.type == "cpu" else 2  # a CPU has no cores to spare
        rank, processes = accelerator.process_index, accelerator.num_processes
        for examples in batches(self.recipe, self.step, rank, processes, ahead):
            self._sums.update(self.gradients(examples) | {"steps": 1})
            self._update()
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

    def gradients(self, examples: Sequence[Any]) -> Record:
        """Leaves the gradients of the whole batch's losses, and returns those, however it is shared out."""
        accelerator = self.accelerator
        chance = random.Random(f"{self.recipe.settings.seed} dropout {self.step} {accelerator.process_index}")
        torch.manual_seed(chance.getrandbits(63))
        weights = [self.recipe.weights(example) for example in examples]
        names = list(weights[0])
        sums = [float(sum(x[name] for x in weights)) for name in names]
        divisor = accelerator.reduce(torch.tensor(sums, device=accelerator.device), "sum").clamp(min=1)
        size, total = self.routine.micro_batch_size or len(examples), 0
        for first in range(0, len(examples), size):
            with nullcontext() if first + size >= len(examples) else accelerator.no_sync(self._wrapped):
                found = self._wrapped(examples[first : first + size])
                losses = torch.stack([found[name] for name in names]) / divisor
                accelerator.backward(losses.sum() * accelerator.num_processes)  # the processes average
            total += losses.detach()
        values = accelerator.reduce(total, "sum").tolist()
        return {"loss": sum(values)} | dict(zip(names, values, strict=True))

    def _update(self) -> None:
        recipe, settings = self.recipe, self.recipe.settings
        norm = self.accelerator.clip_grad_norm_(recipe.parameters(), recipe.max_gradient_norm)
        # In float16 the scaler skips a step whose gradients overflow.
        if not math.isfinite(self._sums["loss"] + (0 if self.accelerator.scaler else float(norm))):
            raise FloatingPointError(
                f"step {self.step + 1} gave a loss or gradient that is not finite, and was not saved; "
                "try a lower learning rate or another precision, in a new folder"
            )
        for group in self._optimizer.param_groups:
            share = recipe.schedule(group["part"], (self.step + 0.5) / settings.steps)
            group["lr"] = settings.learning_rate * recipe.rates[group["part"]] * share
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step += 1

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
        self.recipe.aids.load_state_dict(state.get("aids", {}))
        self._optimizer.load_state_dict(state["optimizer"])
        if self.accelerator.scaler and state["scaler"]:
            self.accelerator.scaler.load_state_dict(state["scaler"])


def _digests(dataset: Dataset) -> dict[str, str]:
    """Of the labels, wherever the folder lies. A state that lacks a key is not checked for it."""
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
