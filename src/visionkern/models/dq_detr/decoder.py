"""A layer of dual queries, [pairs, 2, dim]: an image query and a text query with one anchor and one mask."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import ops
from ...nn import fusion
from ...nn.attention import CrossAttention, Mask, attend
from ...nn.transformer import PostNormLayer
from .anchors import look_around_anchors
from .config import DqDetrConfig

_REACH = 0.07  # how far from its anchor a head first looks, as a share of the image


class Memory(NamedTuple):
    """The encoder's tokens: each sample's image, and then its caption."""

    tokens: Tensor
    waves: Tensor  # of each image token's centre; zeros for text
    key_ranges: Tensor  # of each query


class SelfAttention(CrossAttention):
    def forward(self, x: Tensor, q_place: Tensor, k_place: Tensor, key_ranges: Mask) -> Tensor:  # type: ignore[override]
        """The places, [pairs, dim], are added to the projected queries and keys."""
        q = fusion.linear(self.q_proj, x) + q_place[:, None]
        k = fusion.linear(self.k_proj, x) + k_place[:, None]
        q, k, v = (each.reshape(-1, *self.parts) for each in (q, k, fusion.linear(self.v_proj, x)))
        return fusion.linear(self.out_proj, attend(q, k, v, key_ranges).reshape(x.shape))


class MemoryAttention(CrossAttention):
    """Content and position lie side by side in a head, so keys are twice as wide as values."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        memory: Memory,
        q_place: Tensor,
        k_place: Tensor,
        first_place: Tensor | None,
        key_mask: Tensor | None,
    ) -> Tensor:
        """In a layer that has a `first_place` for each pair, the contents get positions too."""
        q, (k, v) = fusion.linear(self.q_proj, x), self.keys_values(memory.tokens, memory.tokens)
        if first_place is not None:
            q, k = q + first_place[:, None], k + k_place.view(k.shape)
        q, k = (
            torch.cat([part.reshape(-1, *self.parts) for part in pair], 2)
            for pair in ((q, q_place), (k, k_place))
        )
        out = ops.hybrid_attention(q, k, v, memory.key_ranges, key_mask=key_mask)
        return fusion.linear(self.out_proj, out.view(x.shape))


class DecoderLayer(PostNormLayer):
    def __init__(self, config: DqDetrConfig, first: bool) -> None:
        dim = config.d_model
        super().__init__(dim, config.ffn_dim, "relu", config.dropout, 0)
        self.self_attn = SelfAttention(dim, config.num_heads)
        self.encoder_attn = MemoryAttention(dim, config.num_heads)
        self.self_attn_layer_norm, self.encoder_attn_layer_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.self_q_position, self.self_k_position, self.q_waves, self.k_waves = (
            nn.Linear(dim, dim, bias=False) for _ in range(4)
        )
        self.first_q_position = nn.Linear(dim, dim, bias=False) if first else None
        look_around_anchors(self.q_waves, self.k_waves, config.num_heads, _REACH)
        look_around_anchors(self.self_q_position, self.self_k_position, config.num_heads, 0)
        if self.first_q_position is not None:
            nn.init.zeros_(self.first_q_position.weight)

    def forward(
        self,
        x: Tensor,
        position: Tensor,
        waves: Tensor,
        key_ranges: Mask,
        memory: Memory,
        text_mask: Tensor | None,
    ) -> Tensor:
        """`position` is [pairs, dim]. `text_mask` [pairs, m] is for the last m keys of a pair's sample."""
        places = (fusion.linear(layer, position) for layer in (self.self_q_position, self.self_k_position))
        x = self.add_norm(self.self_attn_layer_norm, x, self.self_attn(x, *places, key_ranges))
        q_place, k_place = fusion.linear(self.q_waves, waves), fusion.linear(self.k_waves, memory.waves)
        first = None if self.first_q_position is None else fusion.linear(self.first_q_position, position)
        key_mask = None if text_mask is None else text_mask.repeat_interleave(2, 0)
        seen = self.encoder_attn(x, memory, q_place, k_place, first, key_mask)
        return self.feed_forward(self.add_norm(self.encoder_attn_layer_norm, x, seen))
