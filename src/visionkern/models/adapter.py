"""Merges a LoRA adapter that PEFT saved into its base model's tensors."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..data.checkpoint import ADAPTER_CONFIG, ADAPTER_FILES, Checkpoint

# The settings that are applied, or that the stored tensors already show. Any other must be off.
_UNDERSTOOD = {
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "init_lora_weights"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("bias", "modules_to_save", "ensure_weight_tying", "lora_dropout", "fan_in_fan_out", "eva_config"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "inference_mode", "peft_version"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
# The others, such as PiSSA, change the base model's weights as they start.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(\.weight|\.bias)?"
)


class Adapter:
    """`our_name` is the family's renaming, so the adapter's layout need not be the base model's."""

    def __init__(self, files: Checkpoint, our_name: Callable[[str], str | None]) -> None:
        self.error, self._settings = files.error, files.json(ADAPTER_CONFIG)
        self._check()
        self.whole: dict[str, Tensor] = {}  # what it stores in full, such as a new head
        self.factors: dict[str, dict[str, Tensor]] = {}  # by the weight that they change
        # The last names of the modules that were trained as copies, and so came untied.
        self.copied = {name.rpartition(".")[2] for name in self._settings.get("modules_to_save") or ()}
        self._alphas: dict[str, float] = {}
        for stored, tensor in files.tensors(*ADAPTER_FILES):
            name = re.sub(
                r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save(\.default)?)\.", "", stored
            )
            factor = _FACTOR.fullmatch(name)
            ours = our_name(f"{factor[1]}.weight" if factor else name)
            if ours is None or ".original_module." in name:
                continue
            if factor:
                place, key = self.factors.setdefault(ours, {}), "bias" if factor[3] == ".bias" else factor[2]
                self._alphas[ours] = self._alpha(factor[1])
            else:
                place, key = self.whole, ours
            place[key] = tensor.to(torch.float32, copy=True)
        if not self.factors:
            raise self.error("its weights hold no lora_A and lora_B")

    def merged(self, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Each tensor that it changes, in float32."""
        if unknown := (self.whole.keys() | self.factors.keys()) - tensors.keys():
            raise self.error(
                f"its base model has no {min(unknown)}; give the one that it was made for as base"
            )

        def start(name: str) -> Tensor:
            return self.whole[name] if name in self.whole else tensors[name].to("cpu", torch.float32)

        yield from self.whole.items()
        for name, factors in self.factors.items():
            try:
                rank = len(factors["embedding_A" if "embedding_A" in factors else "A"])
                scale = self._alphas[name] / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)
                yield name, _with_update(start(name), factors, scale)
                if "bias" in factors:
                    bias = f"{name.removesuffix('weight')}bias"
                    yield bias, start(bias) + scale * factors["bias"]
            except (KeyError, RuntimeError):
                shapes = {key: list(x.shape) for key, x in factors.items()}
                raise self.error(
                    f"its {shapes} do not fit {name} of {list(tensors[name].shape)}; "
                    "give the model that it was made for as base; grouped convolutions cannot be merged"
                ) from None

    def _check(self) -> None:
        odd: dict[str, Any] = {name: x for name, x in self._settings.items() if x and name not in _UNDERSTOOD}
        for name, allowed in ("init_lora_weights", _PLAIN_STARTS), ("peft_type", ("LORA",)):
            if self._settings.get(name, allowed[0]) not in allowed:
                odd = {name: self._settings[name]}
        for name, value in odd.items():
            raise self.error(
                f"its {name} is {value!r:.60}, and only LoRA, rsLoRA and DoRA are merged here; "
                "merge it with PEFT's merge_and_unload, and save that"
            )

    def _alpha(self, layer: str) -> float:
        patterns = self._settings.get("alpha_pattern") or {}
        try:
            found = [alpha for end, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", layer)]
        except re.error as error:
            raise self.error(f"its alpha_pattern is no regular expression: {error}") from None
        return float(found[0] if found else self._settings.get("lora_alpha", 8))


def _with_update(weight: Tensor, factors: dict[str, Tensor], scale: float) -> Tensor:
    if "embedding_A" in factors:  # a table is a linear layer's weight, transposed
        renamed = {key.removeprefix("embedding_"): x for key, x in factors.items()}
        return _with_update(weight.T, renamed, scale).T
    down, up = factors["A"], factors["B"]
    if (len(up), *down.shape[1:]) != weight.shape:
        raise RuntimeError("the shapes differ")
    rows = torch.addmm(weight.flatten(1), up.flatten(1), down.flatten(1), alpha=scale)
    if "magnitude_vector" in factors:  # DoRA
        rows *= factors["magnitude_vector"].view(len(rows), 1) / rows.norm(dim=1, keepdim=True)
    return rows.view(weight.shape)
