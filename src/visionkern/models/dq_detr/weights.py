"""Starts a DQ-DETR from DETR's and RoBERTa's weights."""

import re
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ...data.checkpoint import Checkpoint
from .. import weights
from ..config import from_keys
from ..detr import weights as detr
from ..detr.config import DetrConfig
from .config import DqDetrConfig, TextConfig
from .modules import DqDetr

_FROM_ROBERTA = (
    (r"^roberta\.", ""),
    (r"^embeddings\.LayerNorm\.", "embedding_norm."),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "layers."),
    *((rf"\.attention\.self\.{name}\.", f".self_attn.{name[0]}_proj.") for name in ("query", "key", "value")),
    (r"\.attention\.output\.dense\.", ".self_attn.out_proj."),
    (r"\.attention\.output\.LayerNorm\.", ".self_attn_layer_norm."),
    (r"\.intermediate\.dense\.", ".fc1."),
    (r"\.output\.dense\.", ".fc2."),
    (r"\.output\.LayerNorm\.", ".final_layer_norm."),
)
# Its last box layer gave whole boxes, and ours gives changes.
_DETR_ONLY = ("class_labels_classifier.", "query_position_embeddings.", "bbox_predictor.4.")
# At full strength the content would drown each head's view around its anchor, and the biases what it sees.
_GAINS = (r"^decoder\..*_attn\.[qk]_proj", 0.3), (r"^decoder\..*encoder_attn\.out_proj\.weight", 2.0)
_ODDS_GAIN, _ODDS_SHIFT, _TOKEN_LEAN = 0.1, 1.0, 2.0


def warm_started(vision: Checkpoint, text: Checkpoint, detr_decoder: bool) -> DqDetr:
    """On the CPU in float32. What neither checkpoint has is drawn from torch's generator."""
    for checkpoint, kinds in (vision, ("detr",)), (text, ("roberta", "xlm-roberta")):
        if (kind := checkpoint.config.get("model_type")) not in kinds:
            raise checkpoint.error(f"its model_type is {kind!r}, and DQ-DETR starts from a {kinds[0]} here")
    sizes = DetrConfig.from_json(vision.config)
    config = DqDetrConfig(
        sizes.resnet,
        from_keys(TextConfig, text.config),
        sizes.d_model,
        sizes.encoder_attention_heads,
        sizes.encoder_ffn_dim,
        sizes.encoder_layers,
        sizes.decoder_layers,
        sizes.num_queries,
        detr_decoder=detr_decoder,
    )
    module, where = DqDetr(config), (torch.device("cpu"), torch.float32)
    weights.assign(module.text_encoder, weights.read(text, _roberta_name, *where), text)
    given = detr.load_module(vision, *where).state_dict()
    tensors: dict[str, Tensor] = {name: x for name, x in given.items() if not name.startswith(_DETR_ONLY)}
    for name, (pattern, gain) in () if detr_decoder else product(tensors, _GAINS):
        if re.search(pattern, name):
            tensors[name] *= gain
    weights.assign(module, module.state_dict() | tensors, vision)
    if detr_decoder:
        _follow_detr(module, given)
    _centre_text(module)
    return module


@torch.no_grad()
def _follow_detr(module: Any, given: dict[str, Tensor]) -> None:
    """Makes its boxes DETR's, but for what the caption adds. The anchors start with no say."""
    module.query_positions.copy_(given["query_position_embeddings.weight"])
    module.bbox_predictor[-1].load_state_dict({x: given[f"bbox_predictor.4.{x}"] for x in ("weight", "bias")})
    module.modalities.mul_(0.1)
    for x in module.anchor_position[-1].parameters():
        x.zero_()
    for layer in module.decoder:
        for x in layer.encoder_attn.q_proj.parameters():
            x.mul_(2**0.5)  # its heads are twice as wide
        layer.self_q_position.weight.copy_(layer.self_attn.q_proj.weight)
        layer.self_k_position.weight.copy_(layer.self_attn.k_proj.weight)
        layer.first_q_position.weight.copy_(layer.encoder_attn.q_proj.weight)
        layer.k_waves.weight.copy_(layer.encoder_attn.k_proj.weight)
        layer.q_waves.weight.zero_()
    # One axis of the phrase head starts as DETR's odds of an object.
    head, classes = module.phrase_head, given["class_labels_classifier.weight"]
    head.query.weight[0], head.query.bias[0] = _ODDS_GAIN * (classes[:-1].mean(0) - classes[-1]), _ODDS_SHIFT
    head.token.weight[0], head.token.bias[0] = 0, _TOKEN_LEAN
    head.no_phrase.mul_(0.1)[0, 0] = -8


@torch.no_grad()
def _centre_text(module: DqDetr) -> None:
    """Most of a RoBERTa state is the same for every token. The projection starts by taking that away."""
    config = module.config.text
    captions = torch.randint(config.vocab_size, (32, min(12, config.max_tokens)))
    mean = module.text_encoder(list(captions)).mean(0)
    module.text_projection.bias.copy_(-module.text_projection.weight @ mean)


def _roberta_name(name: str) -> str | None:
    ours = weights.rename(name, _FROM_ROBERTA)
    return ours if ours.startswith(("layers.", "embedding_norm.")) or "_embeddings.weight" in ours else None
