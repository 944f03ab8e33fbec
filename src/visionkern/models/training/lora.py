"""PEFT's low-rank adapters, put into a module and merged for whoever predicts with it or saves it."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ...extras import needs_extra


def adapt(module: nn.Module, rank: int, unadapted: Sequence[str]) -> None:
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
    # A list would also match every layer whose name ends as one of these does.
    pattern = "|".join(name.replace(".", r"\.") for name in targets)
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), module)


@contextmanager
def merged(module: nn.Module) -> Iterator[None]:
    """Stands merged copies in for the adapted layers. Unmerging in place would round the frozen weights."""
    adapted: dict[str, Any] = {name: x for name, x in module.named_modules() if hasattr(x, "base_layer")}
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
