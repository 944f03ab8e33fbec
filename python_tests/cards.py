"""A pretend `torch.cuda`, as far as choosing a device needs it."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from visionkern.models import load


@contextmanager
def pretend_cards(count, capability=(9, 0)):
    """Gives the set of the cards that have a context. The current card is 0 until one is selected."""
    opened, current, zeros = set(), [0], torch.zeros

    def select(index):
        opened.add(index)
        current[0] = index

    def probe(*shape, device=None, **options):
        if not str(device).startswith("cuda"):
            return zeros(*shape, device=device, **options)
        index = torch.device(device).index
        if (index := current[0] if index is None else index) >= count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        opened.add(index)
        return SimpleNamespace(device=torch.device("cuda", index), cpu=lambda: None)

    with (
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: count > 0,
            device_count=lambda: count,
            set_device=select,
            get_device_capability=lambda device: capability,
        ),
        mock.patch.object(torch, "zeros", probe),
        mock.patch.object(load, "default_device", lambda: "cuda" if count else "cpu"),
    ):
        yield opened
