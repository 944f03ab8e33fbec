"""A layer of dual queries, [pairs, 2, dim]: an image query and a text query with one anchor and one mask."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import ops
from ...nn import fusion
from ...nn.attention import CrossAttention
from ...nn.transformer import PostNormLayer
from .anchors import look_around_anchors
from .config import DqDetrConfig

_REACH = 0.07  # how far from its anchor a head first looks, as a share of the image


class Memory(NamedTuple):
    """The encoder's tokens: each sample's image, and then its caption."""

    tokens: Tensor
    waves: Tensor  # of each image token's centre; zeros for text
    key_ranges: Tensor  # of each query


class DecoderLayer(PostNormLayer):
    def __init__(self, config: DqDetrConfig, first: bool) -> None:
        dim = config.d_model
        super().__init__(dim, config.ffn_dim, "relu", config.dropout, 0)
        self.self_attn, self.encoder_attn = (CrossAttention(dim, config.num_heads) for _ in range(2))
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
        key_ranges: Tensor,
        memory: Memory,
        text_mask: Tensor | None,
    ) -> Tensor:
        """`position` is [pairs, dim]. `text_mask` [pairs, m] is for the last m keys of a pair's sample."""
        x = self.add_norm(self.self_attn_layer_norm, x, self._attend_self(x, position, key_ranges))
        seen = self._attend_memory(x, position, waves, memory, text_mask)
        return self.feed_forward(self.add_norm(self.encoder_attn_layer_norm, x, seen))

    def _heads(self, x: Tensor) -> Tensor:
        return x.reshape(-1, *self.self_attn.parts)

    def _attend_self(self, x: Tensor, position: Tensor, key_ranges: Tensor) -> Tensor:
        attn = self.self_attn
        q = fusion.linear(attn.q_proj, x) + fusion.linear(self.self_q_position, position)[:, None]
        k = fusion.linear(attn.k_proj, x) + fusion.linear(self.self_k_position, position)[:, None]
        q, k, v = map(self._heads, (q, k, fusion.linear(attn.v_proj, x)))
        out = ops.hybrid_attention(q, k, v, key_ranges)
        return fusion.linear(attn.out_proj, out.view(x.shape))

    def _attend_memory(
        self, x: Tensor, position: Tensor, waves: Tensor, memory: Memory, text_mask: Tensor | None
    ) -> Tensor:
        """Content and position lie side by side in a head, so keys are twice as wide as values."""
        attn = self.encoder_attn
        q, q_place = fusion.linear(attn.q_proj, x), fusion.linear(self.q_waves, waves)
        k, v = attn.keys_values(memory.tokens, memory.tokens)
        k_place = self._heads(fusion.linear(self.k_waves, memory.waves))
        if self.first_q_position is not None:
            q, k = q + fusion.linear(self.first_q_position, position)[:, None], k + k_place
        q, k = torch.cat([self._heads(q), self._heads(q_place)], 2), torch.cat([k, k_place], 2)
        key_mask = None if text_mask is None else text_mask.repeat_interleave(2, 0)
        out = ops.hybrid_attention(q, k, v, memory.key_ranges, key_mask=key_mask)
        return fusion.linear(attn.out_proj, out.view(x.shape))
