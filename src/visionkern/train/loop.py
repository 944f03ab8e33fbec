"""The training loop of every family. It knows no folder and no log, and needs only torch."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Generic

import torch
from torch import Tensor, nn

from ..models.training.recipe import Example, Recipe
from .batches import batches

if TYPE_CHECKING:
    from accelerate import Accelerator

Record = dict[str, float]


class OneProcess:
    """What the loop asks of an `Accelerator`, for one process with no mixed precision."""

    process_index, num_processes, scaler = 0, 1, None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def prepare(
        self, module: nn.Module, optimizer: torch.optim.Optimizer
    ) -> tuple[nn.Module, torch.optim.Optimizer]:
        return module, optimizer

    def reduce(self, x: Tensor, reduction: str) -> Tensor:
        return x

    def no_sync(self, module: nn.Module) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def clip_grad_norm_(self, parameters: Iterable[Tensor], most: float) -> Tensor:
        return nn.utils.clip_grad_norm_(parameters, most)


class Loop(Generic[Example]):
    """Its owner puts the recipe in training mode. It seeds torch's generators at every step."""

    _wrapped: nn.Module
    _optimizer: torch.optim.Optimizer
    _advice = "; try a lower learning rate"

    def __init__(
        self,
        recipe: Recipe[Example],
        accelerator: "Accelerator | OneProcess",
        micro_batch_size: int | None = None,
    ) -> None:
        self.recipe, self.accelerator, self._micro_batch_size = recipe, accelerator, micro_batch_size
        self._wrapped, self._optimizer = accelerator.prepare(recipe, recipe.optimizer())
        self._optimizer.zero_grad()
        self.step = 0

    def steps(self) -> Iterator[Record]:
        """Takes the steps that are left, and gives the losses of each."""
        accelerator = self.accelerator
        ahead = 0 if accelerator.device.type == "cpu" else 2  # a CPU has no cores to spare
        for examples in batches(
            self.recipe, self.step, accelerator.process_index, accelerator.num_processes, ahead
        ):
            losses = self.gradients(examples)
            self._update(losses["loss"])
            yield losses

    def gradients(self, examples: Sequence[Example]) -> Record:
        """Leaves the gradients of the whole batch's losses, and returns those, however it is shared out."""
        accelerator = self.accelerator
        chance = random.Random(f"{self.recipe.settings.seed} dropout {self.step} {accelerator.process_index}")
        torch.manual_seed(chance.getrandbits(63))
        weights = [self.recipe.weights(example) for example in examples]
        names = list(weights[0])
        sums = [float(sum(x[name] for x in weights)) for name in names]
        divisor = accelerator.reduce(torch.tensor(sums, device=accelerator.device), "sum").clamp(min=1)
        passes = self.recipe.micro_batches(examples, self._micro_batch_size or len(examples))
        total = torch.zeros_like(divisor)
        for number, some in enumerate(passes, 1):
            with nullcontext() if number == len(passes) else accelerator.no_sync(self._wrapped):
                found = self._wrapped(some)
                losses = torch.stack([found[name] for name in names]).to(divisor.device) / divisor
                accelerator.backward(losses.sum() * accelerator.num_processes)  # the processes average
            total += losses.detach()
        values = accelerator.reduce(total, "sum").tolist()
        return {"loss": sum(values)} | dict(zip(names, values, strict=True))

    def _update(self, loss: float) -> None:
        recipe, settings = self.recipe, self.recipe.settings
        norm = self.accelerator.clip_grad_norm_(recipe.parameters(), recipe.max_gradient_norm)
        # In float16 the scaler skips a step whose gradients overflow.
        if not math.isfinite(loss + (0 if self.accelerator.scaler else float(norm))):
            raise FloatingPointError(
                f"step {self.step + 1} gave a loss or gradient that is not finite{self._advice}"
            )
        for group in self._optimizer.param_groups:
            share = recipe.schedule(group["part"], (self.step + 0.5) / settings.steps)
            group["lr"] = settings.learning_rate * recipe.rates[group["part"]] * share
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.step += 1
