"""Florence-2's two checkpoint layouts, Microsoft's and transformers', to our names and back."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.checkpoint import Checkpoint
from .. import weights
from ..adapter import Adapter
from .config import Florence2Config
from .modules import Florence2

_PROJECTOR = "multi_modal_projector"
_SHARED, _HEAD, _BIAS = (
    f"language_model.{name}" for name in ("shared.weight", "lm_head.weight", "final_logits_bias")
)
# The prompt is embedded by `shared`, so the encoder's own table is never used.
_ENCODERS, _DECODERS = (f"language_model.{half}.embed_tokens.weight" for half in ("encoder", "decoder"))

_TO_OURS = (
    (r"^(module\.|_orig_mod\.)+", ""),  # left by DataParallel and torch.compile
    (r"^model\.", ""),
    # Microsoft's
    (r"(convs\.\d+)\.proj", r"\1.conv"),
    (r"\.fn\.dw\.", "."),
    (r"\.\w+_attn\.norm\.", ".norm1."),
    (r"\.ffn\.norm\.", ".norm2."),
    (r"\.fn\.(net\.)?", "."),
    (r"^image_pos_embed\.", f"{_PROJECTOR}."),
    (r"^image_proj_norm\.", f"{_PROJECTOR}.image_proj_norm."),
    (r"^language_model\.model\.", "language_model."),
    # Both
    (r".*\.pos_idx_to_embed$", f"{_PROJECTOR}.temporal"),
    (r"\.image_position_embed\.", "."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"\.self_attn\.out_proj\.", ".self_attn.proj."),
)
_TO_NATIVE = (
    (r"\.(row|column)_embeddings\.", r".image_position_embed.\1_embeddings."),
    (r"\.temporal$", ".visual_temporal_embed.pos_idx_to_embed"),
    (r"\.self_attn\.proj\.", ".self_attn.out_proj."),
    (r"^", "model."),
    (r"^model\.language_model\.lm_head\.", "lm_head."),
)


def our_name(name: str) -> str:
    return weights.rename(name, _TO_OURS)


def native_layers(layer: str) -> list[str]:
    """transformers' names for the layers that one of ours holds, in the order of its outputs."""
    fused = layer.endswith(".self_attn.qkv")
    parts = [f"{layer.removesuffix('qkv')}{x}_proj" for x in "qkv"] if fused else [layer]
    return [weights.rename(f"{part}.", _TO_NATIVE)[:-1] for part in parts]


def load_module(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Florence2:
    config = Florence2Config.from_json(checkpoint.config)
    tensors, tied = read_tensors(checkpoint, our_name, device, dtype)
    # A fine-tune that added tokens may have left the old count in its config.
    text = replace(config.text, vocab_size=len(tensors[_SHARED]))
    with weights.without_storage():
        module = Florence2(replace(config, text=text, tied_head=tied))
    weights.assign(module, tensors, checkpoint)
    if tied:
        module.language_model.lm_head.weight = module.language_model.shared.weight
    return module


def read_tensors(
    checkpoint: Checkpoint, our_name: Callable[[str], str], device: torch.device, dtype: torch.dtype
) -> tuple[dict[str, Tensor], bool]:
    """With self-attention fused, and whether the head is tied."""
    tensors = weights.read_unadapted(checkpoint, our_name, device, dtype)
    if "image_projection" in tensors:
        tensors[f"{_PROJECTOR}.image_projection.weight"] = tensors.pop("image_projection").T.contiguous()
    _settle_tables(tensors, checkpoint)
    if checkpoint.adapter:
        _merge(
            Adapter(checkpoint.adapter, lambda name: None if (x := our_name(name)) == _ENCODERS else x),
            tensors,
        )
    if not _same(tensors.pop(_DECODERS), tensors[_SHARED]):
        raise (checkpoint.adapter or checkpoint).error(
            "it gives the prompt and the decoder different token embeddings, which is not supported; "
            "train them tied, or leave them frozen"
        )
    for name in [name for name in tensors if ".self_attn.q_proj." in name]:
        parts = [name.replace("q_proj", f"{part}_proj") for part in "qkv"]
        if all(part in tensors and tensors[part].shape == tensors[name].shape for part in parts):
            joined = torch.cat([tensors.pop(part) for part in parts])
            tensors[name.replace("q_proj", "qkv")] = weights.placed(joined, joined.device, joined.dtype)
    if tied := _same(tensors[_HEAD], tensors[_SHARED]):
        tensors[_HEAD] = tensors[_SHARED]
    return tensors, tied


def _settle_tables(tensors: dict[str, Tensor], checkpoint: Checkpoint) -> None:
    """Savers keep any one name of a tied table, or all of them."""
    stored = [tensors[name] for name in (_SHARED, _DECODERS, _ENCODERS, _HEAD) if name in tensors]
    if not stored:
        raise checkpoint.error("the weights have no token embeddings, so they are not Florence-2's")
    tensors.pop(_ENCODERS, None)
    for name in _SHARED, _DECODERS, _HEAD:
        tensors.setdefault(name, stored[0])
    tensors.setdefault(_BIAS, stored[0].new_zeros(1, len(stored[0])))


def _merge(adapter: Adapter, tensors: dict[str, Tensor]) -> None:
    # A table that was not trained as a copy is still tied, and is stored under one of its names.
    if not {"shared", "embed_tokens"} & adapter.copied:
        for name, twin in (_SHARED, _DECODERS), (_DECODERS, _SHARED):
            if name in adapter.whole:
                adapter.whole.setdefault(twin, adapter.whole[name])
    # transformers' layout ends in rows that Microsoft's lacks, and a fine-tune may have added more.
    places = [(owner, name, 0) for owner in (tensors, adapter.whole) for name in (_SHARED, _DECODERS, _HEAD)]
    places += [(tensors, _BIAS, 1), (adapter.factors.get(_HEAD, {}), "B", 0)]
    places += [(adapter.factors.get(name, {}), "embedding_A", 1) for name in (_SHARED, _DECODERS)]
    places = [(owner, name, axis) for owner, name, axis in places if name in owner]
    rows = max(owner[name].shape[axis] for owner, name, axis in places)
    for owner, name, axis in places:
        if missing := rows - owner[name].shape[axis]:
            owner[name] = F.pad(owner[name], (0, missing) if axis else (0, 0, 0, missing))
    weights.merge(adapter, tensors)


def _same(a: Tensor, b: Tensor) -> bool:
    """By their bytes, so that NaN equals itself."""
    return a is b or (a.device == b.device and torch.equal(a.view(torch.uint8), b.view(torch.uint8)))


def native_layout(module: Florence2) -> tuple[Florence2Config, dict[str, Tensor]]:
    """The config of the module as it is now, and its weights as transformers stores them."""
    table, head = module.language_model.shared.weight, module.language_model.lm_head.weight
    text = replace(module.config.text, vocab_size=len(table))
    config = replace(module.config, text=text, tied_head=_same(head.detach(), table.detach()))
    ours = weights.savable(module, lambda: Florence2(config))
    if config.tied_head:
        del ours[_HEAD]
    else:
        for half in "encoder", "decoder":
            ours[f"language_model.{half}.embed_tokens.weight"] = ours[_SHARED].clone()
    if not ours[_BIAS].any():
        del ours[_BIAS]
    for name in [name for name in ours if ".self_attn.qkv." in name]:
        for part, tensor in zip("qkv", ours.pop(name).chunk(3), strict=True):
            ours[name.replace("qkv", f"{part}_proj")] = tensor.clone()
    return config, {weights.rename(name, _TO_NATIVE): tensor for name, tensor in ours.items()}
