"""Moves weights between a checkpoint and a module."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..data.checkpoint import Checkpoint
from ..ops.memory import on_huge_pages
from .adapter import Adapter

Rules = Sequence[tuple[str, str]]  # regular expressions and their replacements, applied in order


class _SkipInitialisation(TorchFunctionMode):
    """Filling meta tensors does nothing, but takes seconds to import the compiler."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def without_storage() -> Iterator[None]:
    """Modules built in here have shapes alone, until `assign`."""
    with torch.device("meta"), _SkipInitialisation():
        yield


def rename(name: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def read(
    checkpoint: Checkpoint,
    our_name: Callable[[str], str | None],
    device: torch.device,
    dtype: torch.dtype,
    wide: Container[str] = (),
) -> dict[str, Tensor]:
    """What `read_unadapted` gives, with the checkpoint's adapter merged in."""
    tensors = read_unadapted(checkpoint, our_name, device, dtype, wide)
    if checkpoint.adapter:
        merge(Adapter(checkpoint.adapter, our_name), tensors)
    return tensors


def merge(adapter: Adapter, tensors: dict[str, Tensor]) -> None:
    """Replaces tensors, and writes into none, so that a tied one does not change with its twin."""
    for name, tensor in adapter.merged(tensors):
        tensors[name] = placed(tensor, tensors[name].device, tensors[name].dtype)


def read_unadapted(
    checkpoint: Checkpoint,
    our_name: Callable[[str], str | None],
    device: torch.device,
    dtype: torch.dtype,
    wide: Container[str] = (),
) -> dict[str, Tensor]:
    """Copies of the stored tensors under our names, less those for which `our_name` gives None.

    Those named in `wide` are float32, whatever `dtype` is.
    """
    tensors = {}
    for name, tensor in checkpoint.tensors():
        if (ours := our_name(name)) is not None:
            if not tensor.is_floating_point():
                raise checkpoint.error(f"{name} is {tensor.dtype}; load the weights from before quantisation")
            kind = torch.float32 if ours in wide else dtype
            tensors[ours] = placed(tensor, device, kind)
    return tensors


def placed(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A copy. Convolutions read their weights as their activations lie, channels last."""
    if tensor.is_meta:  # it was quantised
        return tensor.to(dtype)
    layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    fresh = torch.empty(tensor.shape, dtype=dtype, device=device, memory_format=layout)
    return on_huge_pages(fresh).copy_(tensor)  # which are filled and streamed sooner


def assign(module: nn.Module, tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    """Makes the tensors the weights of a module that was built `without_storage`."""
    if problem := mismatch(tensors, module):
        advice = "; if the adapter changed a size, such as the classes, put its own config.json beside it"
        raise (checkpoint.adapter or checkpoint).error(
            f"the weights do not fit config.json: {problem}{advice if checkpoint.adapter else ''}"
        )
    module.load_state_dict(tensors, assign=True)
    module.eval()


def savable(module: nn.Module, build: Callable[[], nn.Module]) -> dict[str, Tensor]:
    """A module's weights, if they would load into the one that `build` makes from its config."""
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in module.state_dict().items()}
    with without_storage():
        problem = mismatch(tensors, build())
    if problem:
        raise ValueError(
            f"nothing was saved, as the module no longer fits module.config: {problem}; "
            "merge any adapters, or give it a config that fits"
        )
    return tensors


def mismatch(tensors: dict[str, Tensor], module: nn.Module) -> str | None:
    wanted = module.state_dict()
    odd = {"missing": wanted.keys() - tensors.keys(), "unknown": tensors.keys() - wanted.keys()}
    for kind, names in odd.items():
        if names:
            return f"{kind} tensors: {len(names)}, such as {min(names)}"
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name].shape:
            return f"the shape of {name} is {list(tensor.shape)}, not {list(wanted[name].shape)}"
    return None
