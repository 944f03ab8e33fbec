"""Quantises a loaded model, and saves and restores its quantised layers.

Such a checkpoint is its family's own, with only the shape of each weight that was quantised. So a family's
loader builds those layers without storage, and they are filled from a second file.
"""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path

from torch import Tensor, nn

from ..data import saving
from ..data.checkpoint import QUANTIZED_FILE, Checkpoint
from ..nn import quantized
from ..ops.memory import empty


def quantize(module: nn.Module, kind: str, patterns: Sequence[str]) -> None:
    quantized.quantize(module, kind, lambda name, _: _is_among(name, patterns))


def fits_float16(module: nn.Module, patterns: Sequence[str]) -> bool:
    return all(quantized.fits_float16(x) for name, x in module.named_modules() if _is_among(name, patterns))


def _is_among(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def hollowed(module: nn.Module) -> nn.Module:
    """A copy with plain layers again, which shares the weights that remain."""
    known: dict[int, object] = {id(x): x for x in chain(module.parameters(), module.buffers())}
    known |= {id(x): x.hollow() for x in module.modules() if isinstance(x, quantized.Quantized)}
    return copy.deepcopy(module, known)


def save(module: nn.Module, kind: str, folder: Path) -> None:
    """Adds to what its family wrote of the `hollowed` module."""
    saving.add_quantized(folder, kind, _own_tensors(module))


def restore(module: nn.Module, checkpoint: Checkpoint) -> None:
    """The file names the layers, so it opens whichever a family would now choose."""
    layers = {
        name.rpartition(".")[0].removesuffix(".screen") for name, _ in checkpoint.tensors(QUANTIZED_FILE)
    }
    quantized.quantize(module, str(checkpoint.quantized), lambda name, _: name in layers)
    wanted, device = _own_tensors(module), next(x.device for x in module.parameters() if not x.is_meta)
    for name, stored in checkpoint.tensors(QUANTIZED_FILE):
        if (like := wanted.pop(name, None)) is None or (like.shape, like.dtype) != (
            stored.shape,
            stored.dtype,
        ):
            raise checkpoint.error(
                f"{name} in {QUANTIZED_FILE} does not fit config.json; save the model again"
            )
        layer, _, buffer = name.rpartition(".")
        placed = empty(stored.shape, stored.dtype, device, lasting=True).copy_(stored)
        setattr(module.get_submodule(layer), buffer, placed)
    if lacking := [*wanted, *(name for name, x in module.state_dict().items() if x.is_meta)]:
        raise checkpoint.error(f"{QUANTIZED_FILE} lacks {lacking[0]}; save the model again")


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{path}.{name}": x.float() if name == "scale" else x
        for path, layer in module.named_modules()
        if isinstance(layer, quantized.Quantized)
        for name, x in layer.named_buffers(recurse=False)
        if name != "bias"
    }
