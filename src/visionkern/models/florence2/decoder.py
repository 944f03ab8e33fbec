"""The engine's view of a `Florence2`. A context is the encoder's output."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...engine.features import Features
from ...engine.pages import CacheLayout
from ...engine.step import Prefill, Step
from ...nn.attention import CrossAttention
from .modules import Florence2


class Query(NamedTuple):
    # Its tokens [tokens, dim]. They are asked for at the prefill, so they come from the weights of that time.
    image: Callable[[], Tensor]
    token_ids: Tensor  # which follow them


class Florence2Decoder:
    """It never chooses a token from `vocabulary` on."""

    def __init__(self, module: Florence2, vocabulary: int) -> None:
        self.module, self._bart, self._vocabulary = module, module.language_model, vocabulary
        self._weight = next(self._bart.parameters())
        self._cross = [
            x
            for _, x in self._bart.decoder.named_modules(remove_duplicate=False)
            if isinstance(x, CrossAttention)
        ]
        if len(self._cross) != len(self._bart.decoder.layers):
            raise TypeError("to generate, each decoder layer must keep its encoder_attn; wrap or subclass it")

    def cache_layout(self) -> CacheLayout:
        heads, dim = self._cross[0].parts
        return CacheLayout(len(self._cross), heads, heads, dim, self._weight.dtype, self._weight.device)

    def prefill(self, inputs: Sequence[Query], prefill: Prefill) -> list[Features]:
        bart, weight = self._bart, self._weight
        context = bart.encode(
            [bart.prompt(image().to(weight), ids.to(weight.device)) for image, ids in inputs]
        )
        for index, attention in enumerate(self._cross):
            attention.fill(context, prefill.layer(index))
        return [()] * len(inputs)

    def catch_up(self, step: Step) -> Tensor:
        return self._bart.decoder([self._bart.embed(step.tokens)], cache=step)

    def decode(self, step: Step) -> Tensor:
        logits = self.module(None, None, step.tokens[:, None], cache=step)[:, 0]
        logits[:, self._vocabulary :].fill_(-torch.inf)  # cutting them off would change what a seed draws
        return logits
