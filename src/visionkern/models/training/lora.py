"""PEFT's low-rank adapters, put into a module and merged for whoever predicts with it or saves it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...extras import needs_extra


def adapt(module: nn.Module, rank: int, unadapted: Sequence[str], whole: Sequence[str]) -> None:
    """Freezes the module. Linear layers and ungrouped convolutions that were learning get adapters."""
    with needs_extra("train", "LoRA"):
        from peft import LoraConfig, inject_adapter_in_model
    targets = [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and layer.weight.requires_grad
        and getattr(layer, "groups", 1) == 1
        and not any(piece in name for piece in unadapted)
    ]
    if not targets:
        raise ValueError("the parts that are not frozen have no layer that takes an adapter; freeze fewer")
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=_only(targets)), module)
    for name in whole:
        module.get_submodule(name).requires_grad_()


def as_peft_saves(
    module: nn.Module, peer_names: Callable[[str], list[str]], whole: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The adapter's settings and tensors. The parts of a fused layer share its first factor."""
    tensors, targets, rank = dict[str, Tensor](), [], 0
    for name, layer in _adapted(module).items():
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        targets += (parts := peer_names(name))
        for part, rows in zip(parts, up.chunk(len(parts)), strict=True):
            tensors |= {f"{part}.lora_A.weight": down.clone(), f"{part}.lora_B.weight": rows.clone()}
        rank = len(down)
    for name in whole:
        tensors |= module.get_submodule(name).state_dict(prefix=f"{peer_names(name)[0]}.")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "inference_mode": True}
    settings |= {
        "target_modules": _only(targets),
        "modules_to_save": [peer_names(x)[0] for x in whole] or None,
    }
    return settings, {f"base_model.model.{name}": x for name, x in tensors.items()}


def _only(layers: Sequence[str]) -> str:
    """A list would also match every layer whose name ends as one of these does."""
    return "|".join(name.replace(".", r"\.") for name in layers)


def _adapted(module: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in module.named_modules() if hasattr(x, "base_layer")}


@contextmanager
def merged(module: nn.Module) -> Iterator[None]:
    """Stands merged copies in for the adapted layers. Unmerging in place would round the frozen weights."""
    adapted = _adapted(module)
    try:
        for name, layer in adapted.items():
            plain = copy.deepcopy(layer.base_layer)
            with torch.no_grad():
                plain.weight += layer.get_delta_weight("default")
            module.set_submodule(name, plain)
        yield
    finally:
        for name, layer in adapted.items():
            module.set_submodule(name, layer)
