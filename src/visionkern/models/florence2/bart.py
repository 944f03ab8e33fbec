"""The language half: BART on packed tokens."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import masks
from ...nn import HybridAttention, fusion
from ...nn.attention import Blocks, CrossAttention, DecodeCache, LayerCache, Mask, separate
from ...nn.transformer import PostNormLayer
from .config import TextConfig

_POSITION_OFFSET = 2


class EncoderLayer(PostNormLayer):
    def __init__(self, config: TextConfig, heads: int, hidden: int) -> None:
        dim = config.d_model
        super().__init__(dim, hidden, config.activation_function, config.dropout, config.activation_dropout)
        self.self_attn, self.self_attn_layer_norm = HybridAttention(dim, heads), nn.LayerNorm(dim)

    def forward(self, x: Tensor, key_ranges: Mask) -> Tensor:
        return self.feed_forward(self.add_norm(self.self_attn_layer_norm, x, self.self_attn(x, key_ranges)))


class DecoderLayer(PostNormLayer):
    def __init__(self, config: TextConfig, heads: int, hidden: int) -> None:
        dim = config.d_model
        super().__init__(dim, hidden, config.activation_function, config.dropout, config.activation_dropout)
        self.self_attn, self.self_attn_layer_norm = HybridAttention(dim, heads), nn.LayerNorm(dim)
        self.encoder_attn, self.encoder_attn_layer_norm = CrossAttention(dim, heads), nn.LayerNorm(dim)

    def forward(
        self,
        x: Tensor,
        key_ranges: Tensor | None = None,
        context: Tensor | None = None,
        context_ranges: Tensor | None = None,
        cache: LayerCache | None = None,
    ) -> Tensor:
        """A cache stands for the other three."""
        x = self.add_norm(self.self_attn_layer_norm, x, self.self_attn(x, key_ranges, cache))
        seen = self.encoder_attn(x, context, context, context_ranges, cache)
        return self.feed_forward(self.add_norm(self.encoder_attn_layer_norm, x, seen))


class Stack(nn.Module):
    def __init__(self, config: TextConfig, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.embed_positions = nn.Embedding(config.max_position_embeddings + _POSITION_OFFSET, config.d_model)
        self.layernorm_embedding = nn.LayerNorm(config.d_model)
        self.layers = nn.ModuleList(layers)

    def forward(
        self, sequences: Sequence[Tensor], *attending: Mask, cache: DecodeCache | None = None
    ) -> Tensor:
        """Packs sequences of [tokens, dim] and runs the layers, which take `attending` or the cache."""
        x = sequences[0] if len(sequences) == 1 else torch.cat(list(sequences))
        positions = self._positions(sequences) if cache is None else cache.positions
        x = fusion.norm(self.layernorm_embedding, x, self.embed_positions(positions + _POSITION_OFFSET))
        x = F.dropout(x, self.dropout, self.training)
        for index, layer in enumerate(self.layers):
            x = layer(x, *attending) if cache is None else layer(x, cache=cache.layer(index))
        return x

    def _positions(self, sequences: Sequence[Tensor]) -> Tensor:
        most = getattr(self.embed_positions, "num_embeddings", math.inf) - _POSITION_OFFSET
        if (longest := max(x.shape[0] for x in sequences)) > most:
            raise ValueError(f"a sequence has {longest} tokens, but this model has {most} positions")
        return torch.cat([torch.arange(x.shape[0], device=x.device) for x in sequences])


class Bart(nn.Module):
    """Sequences are lists of embeddings [tokens, dim], which need no padding."""

    final_logits_bias: Tensor

    def __init__(self, config: TextConfig, tied_head: bool = True) -> None:
        super().__init__()
        self.config = config
        self.shared = nn.Embedding(config.vocab_size, config.d_model, config.pad_token_id)
        sizes = config, config.encoder_attention_heads, config.encoder_ffn_dim
        self.encoder = Stack(config, [EncoderLayer(*sizes) for _ in range(config.encoder_layers)])
        sizes = config, config.decoder_attention_heads, config.decoder_ffn_dim
        self.decoder = Stack(config, [DecoderLayer(*sizes) for _ in range(config.decoder_layers)])
        self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        if tied_head:
            self.lm_head.weight = self.shared.weight
        self.register_buffer("final_logits_bias", torch.zeros(1, config.vocab_size))

    def embed(self, token_ids: Tensor) -> Tensor:
        x = self.shared(token_ids)
        return x * self.config.d_model**0.5 if self.config.scale_embedding else x

    def prompt(self, image_tokens: Tensor, token_ids: Tensor) -> Tensor:
        return torch.cat([image_tokens, self.embed(token_ids)])

    def encode(self, prompts: Sequence[Tensor], visible: Tensor | None = None) -> Tensor:
        """`visible` [prompts, tokens] is for prompts that are padded to one length."""
        lengths = [x.shape[0] for x in prompts]
        mask = (
            separate(lengths, lengths, prompts[0].device)
            if visible is None
            else Blocks(len(prompts), visible)
        )
        return self.encoder(prompts, mask)

    def logits(self, x: Tensor) -> Tensor:
        return fusion.linear(self.lm_head, x) + self.final_logits_bias

    def states(self, answers: Sequence[Tensor], context: Tensor, context_starts: list[int]) -> Tensor:
        """The decoder's, packed. Each answer sees its own part of the encoder's output."""
        device, starts = answers[0].device, _starts(answers)
        causal = masks.hybrid(torch.zeros(starts[-1], dtype=torch.bool, device=device), starts)
        return self.decoder(answers, causal, context, masks.full(starts, context_starts).to(device))

    def forward(
        self, prompts: Sequence[Tensor], answers: Sequence[Tensor], cache: DecodeCache | None = None
    ) -> Tensor:
        """The packed logits [tokens, vocabulary] that follow each token of the answers.

        A cache holds the encoded prompts and the answers' earlier tokens.
        """
        if cache is not None:
            return self.logits(self.decoder(answers, cache=cache))
        return self.logits(self.states(answers, self.encode(prompts), _starts(prompts)))


def _starts(sequences: Sequence[Tensor]) -> list[int]:
    return [0, *accumulate(x.shape[0] for x in sequences)]
