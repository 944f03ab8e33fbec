"""DQ-DETR's sizes. The defaults are the paper's, with ResNet-50 and RoBERTa-base."""

from dataclasses import dataclass, field
from typing import Any

from ..config import from_keys
from ..detr.config import BackboneConfig


@dataclass(frozen=True)
class TextConfig:
    """With the names of transformers' RoBERTa."""

    vocab_size: int = 50265
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 514
    pad_token_id: int = 1
    layer_norm_eps: float = 1e-5
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1

    @property
    def max_tokens(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1


@dataclass(frozen=True)
class DqDetrConfig:
    resnet: BackboneConfig = field(default_factory=BackboneConfig)
    text: TextConfig = field(default_factory=TextConfig)
    d_model: int = 256
    num_heads: int = 8
    ffn_dim: int = 2048
    encoder_layers: int = 6
    decoder_layers: int = 6
    num_queries: int = 100  # pairs of them
    phrase_dim: int = 64
    temperature: float = 0.07
    dropout: float = 0.1
    # The decoder extends DETR's: each pair also has a learned position, which every layer's content sees, and
    # a box is given whole. Or else it is the paper's, whose boxes are changes to their anchors.
    detr_decoder: bool = False

    def __post_init__(self) -> None:
        if min(self.decoder_layers, self.num_queries, self.num_heads) < 1 or not self.temperature > 0:
            raise ValueError("decoder_layers, num_queries, num_heads and temperature must be above 0")
        if not (0 <= self.dropout <= 1 and 0 <= self.text.hidden_dropout_prob <= 1):
            raise ValueError("dropout and hidden_dropout_prob must be from 0 to 1")
        if self.d_model % (8 * self.num_heads):
            raise ValueError(
                f"d_model {self.d_model} must give each of {self.num_heads} heads a multiple of 8"
            )

    @classmethod
    def from_json(cls, config: dict[str, Any]) -> "DqDetrConfig":
        resnet, text = from_keys(BackboneConfig, config["resnet"]), from_keys(TextConfig, config["text"])
        return from_keys(cls, config | {"resnet": resnet, "text": text})
