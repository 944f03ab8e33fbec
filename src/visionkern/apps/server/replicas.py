"""A copy of the model on each device, with its own dispatcher, and which of them takes a request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ...models.generative import Generative
from ...models.predictor import Predictor
from .dispatcher import Dispatcher
from .requests import Question, interpret

_FEWEST_READERS = 2


class Replica:
    def __init__(self, model: Predictor, defaults: dict[str, Any]) -> None:
        try:  # a bad default would fail every request
            (call := interpret(Question(), model, defaults).call).plan(None, None)
        except ValueError:
            call, prompt = interpret(Question(query="object"), model, defaults)
            call.plan(None, prompt)
        self.model, self.batch_size, self.dispatcher = model, call.batch_size, Dispatcher(model)
        spare_cores = 0 if model.device.type == "cpu" else torch.get_num_threads()
        self.readers = max(_FEWEST_READERS, min(spare_cores, self.batch_size))  # the threads that feed it
        self.requests: list[int] = []  # the rows of a batch that each of its requests takes

    @property
    def load(self) -> float:
        return sum(self.requests) / self.batch_size


@contextmanager
def least_loaded(replicas: Sequence[Replica], prompt: list[str] | None) -> Iterator[Replica]:
    """Of equals the first, whose prefix cache has the image of a client that asks one thing after another."""
    replica = min(replicas, key=lambda each: each.load)
    queries = len(prompt) if prompt and isinstance(replica.model, Generative) else 1
    replica.requests.append(rows := min(queries, replica.batch_size))  # the rest take turns with others
    try:
        yield replica
    finally:
        replica.requests.remove(rows)
