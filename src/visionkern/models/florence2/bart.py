"""The language half: BART on packed tokens, and the decoder that the engine steps."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import masks, ops
from ...engine.features import Features
from ...engine.pages import CacheLayout
from ...engine.step import Prefill, Step
from ...nn import HybridAttention, glue
from ...nn.attention import CrossAttention
from ...nn.transformer import PostNormLayer
from ...ops.tape import constant, repeat, repeatable
from .config import TextConfig

_POSITION_OFFSET = 2


class EncoderLayer(PostNormLayer):
    def __init__(self, config: TextConfig, heads: int, hidden: int) -> None:
        dim = config.d_model
        super().__init__(dim, hidden, config.activation_function, config.dropout, config.activation_dropout)
        self.self_attn, self.self_attn_layer_norm = HybridAttention(dim, heads), nn.LayerNorm(dim)

    def forward(self, x: Tensor, key_ranges: Tensor) -> Tensor:
        return self.feed_forward(self.add_norm(self.self_attn_layer_norm, x, self.self_attn(x, key_ranges)))


class DecoderLayer(PostNormLayer):
    def __init__(self, config: TextConfig, heads: int, hidden: int) -> None:
        dim = config.d_model
        super().__init__(dim, hidden, config.activation_function, config.dropout, config.activation_dropout)
        self.self_attn, self.self_attn_layer_norm = HybridAttention(dim, heads), nn.LayerNorm(dim)
        self.encoder_attn, self.encoder_attn_layer_norm = CrossAttention(dim, heads), nn.LayerNorm(dim)

    def forward(self, x: Tensor, key_ranges: Tensor, context: Tensor, context_ranges: Tensor) -> Tensor:
        x = self.add_norm(self.self_attn_layer_norm, x, self.self_attn(x, key_ranges))
        seen = self.encoder_attn(x, context, context, context_ranges)
        return self.feed_forward(self.add_norm(self.encoder_attn_layer_norm, x, seen))

    def decode(self, x: Tensor, step: Step, layer: int) -> Tensor:
        """As `forward`, with keys and values from the cache."""
        own, cross = self.self_attn, self.encoder_attn
        q, k, v = own.split(x)
        ops.append_kv(k, v, *step.caches(layer), step.slots)
        seen, _ = step.attend_own(layer, q)
        x = self.add_norm(self.self_attn_layer_norm, x, glue.linear(own.proj, seen.flatten(1)))
        seen, _ = step.attend_context(layer, cross.queries(x))
        x = self.add_norm(self.encoder_attn_layer_norm, x, glue.linear(cross.out_proj, seen.flatten(1)))
        return self.feed_forward(x)


class Stack(nn.Module):
    def __init__(self, config: TextConfig, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.embed_positions = nn.Embedding(config.max_position_embeddings + _POSITION_OFFSET, config.d_model)
        self.layernorm_embedding = nn.LayerNorm(config.d_model)
        self.layers = nn.ModuleList(layers)

    def start(self, x: Tensor, positions: Tensor) -> Tensor:
        placed = glue.embed(self.embed_positions, positions, _POSITION_OFFSET)
        return F.dropout(glue.norm(self.layernorm_embedding, x, placed), self.dropout, self.training)

    def forward(self, sequences: Sequence[Tensor], *attending: Tensor) -> Tensor:
        """Packs sequences of [tokens, dim] and runs the layers, which take `attending` too."""
        longest = max(x.shape[0] for x in sequences)
        most = self.embed_positions.num_embeddings - _POSITION_OFFSET
        if longest > most:
            raise ValueError(f"a sequence has {longest} tokens, but this model has {most} positions")
        positions = torch.cat([torch.arange(x.shape[0], device=x.device) for x in sequences])
        x = self.start(torch.cat(list(sequences)), positions)
        for layer in self.layers:
            x = layer(x, *attending)
        return x


class Bart(nn.Module):
    """Sequences are lists of embeddings [tokens, dim], so nothing is ever padded."""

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
        x = glue.embed(self.shared, token_ids)
        return repeatable(torch.mul, x, self.config.d_model**0.5) if self.config.scale_embedding else x

    def prompt(self, image_tokens: Tensor, token_ids: Tensor) -> Tensor:
        return torch.cat([image_tokens, self.embed(token_ids)])

    def encode(self, prompts: Sequence[Tensor]) -> Tensor:
        starts = _starts(prompts)
        return self.encoder(prompts, masks.full(starts, starts).to(prompts[0].device))

    def logits(self, x: Tensor) -> Tensor:
        return repeatable(torch.add, glue.linear(self.lm_head, x), constant(self.final_logits_bias))

    def states(self, answers: Sequence[Tensor], context: Tensor, context_starts: list[int]) -> Tensor:
        """The decoder's, packed. Each answer sees its own part of the encoder's output."""
        device, starts = answers[0].device, _starts(answers)
        causal = masks.hybrid(torch.zeros(starts[-1], dtype=torch.bool, device=device), starts)
        return self.decoder(answers, causal, context, masks.full(starts, context_starts).to(device))

    def forward(self, prompts: Sequence[Tensor], answers: Sequence[Tensor]) -> Tensor:
        """The packed logits [tokens, vocabulary] that follow each token of the answers."""
        return self.logits(self.states(answers, self.encode(prompts), _starts(prompts)))


class BartDecoder:
    """The engine's view of a `Bart`, which never chooses a token from `vocabulary` on.

    A context's inputs are a call that gives the image's tokens [tokens, dim], and the ids that follow them.
    """

    def __init__(self, bart: Bart, vocabulary: int) -> None:
        self.bart, self.vocabulary = bart, vocabulary
        self.layers = [layer for layer in bart.decoder.layers if isinstance(layer, DecoderLayer)]

    def cache_layout(self) -> CacheLayout:
        weight, (heads, dim) = self.bart.shared.weight, self.layers[0].encoder_attn.parts
        return CacheLayout(len(self.layers), heads, heads, dim, weight.dtype, weight.device)

    def prefill(
        self, inputs: Sequence[tuple[Callable[[], Tensor], Tensor]], prefill: Prefill
    ) -> list[Features]:
        weight = self.bart.shared.weight
        prompts = [self.bart.prompt(image().to(weight), ids.to(weight.device)) for image, ids in inputs]
        context = self.bart.encode(prompts)
        for index, layer in enumerate(self.layers):
            k, v = layer.encoder_attn.keys_values(context, context)
            ops.append_kv(k, v, *prefill.caches(index), prefill.slots)
        return [()] * len(inputs)

    def catch_up(self, step: Step) -> Tensor:
        x = self.bart.decoder.start(self.bart.embed(step.tokens), step.positions)
        for index, layer in enumerate(self.layers):
            x = layer.decode(x, step, index)
        return x

    def decode(self, step: Step) -> Tensor:
        logits = self.bart.logits(self.catch_up(step))
        # Cutting them off would change what a seed draws.
        repeat(Tensor.fill_, logits[:, self.vocabulary :], -torch.inf)
        return logits


def _starts(sequences: Sequence[Tensor]) -> list[int]:
    return [0, *accumulate(x.shape[0] for x in sequences)]
