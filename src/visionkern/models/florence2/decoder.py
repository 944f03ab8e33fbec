"""The engine's view of a `Florence2`. A context is the encoder's output."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...engine.features import Features
from ...engine.pages import CacheLayout
from ...engine.step import Prefill, PrefillCache, Step
from ...nn.attention import CrossAttention
from ...ops.backend import on_gpu
from ...runtime import gate
from ...runtime.device import bucket
from ...runtime.graph import Graphs, clones
from ...runtime.modes import in_inference_mode
from ..frames import Framed, canvas
from .bart import Bart
from .modules import Florence2

_LENGTH_STEPS = 16  # of a padded prompt, to each power of two


class Query(NamedTuple):
    image: Framed | Tensor  # or its tokens [tokens, dim]
    token_ids: list[int]  # which follow them


class Florence2Decoder:
    """It never chooses a token from `vocabulary` on."""

    def __init__(self, module: Florence2, vocabulary: int) -> None:
        self.module, self._bart, self._vocabulary = module, module.language_model, vocabulary
        if not (isinstance(self._bart, Bart) and hasattr(self._bart.decoder, "layers")):
            raise TypeError(
                "to generate, language_model and its decoder can be hooked or subclassed, not wrapped"
            )
        weight = next(self._bart.parameters())
        self._dtype, self._device = weight.dtype, weight.device
        self._cross = [
            x
            for _, x in self._bart.decoder.named_modules(remove_duplicate=False)
            if isinstance(x, CrossAttention)
        ]
        if len(self._cross) != len(self._bart.decoder.layers):
            raise TypeError("to generate, each decoder layer must keep its encoder_attn; wrap or subclass it")
        self._plain = gate.is_plain(module)

    def cache_layout(self) -> CacheLayout:
        heads, dim = self._cross[0].parts
        return CacheLayout(len(self._cross), heads, heads, dim, self._dtype, self._device)

    def image_tokens(self, frames: Sequence[Framed], graphs: Graphs) -> list[Tensor]:
        """Of frames of one size and look."""
        weight = next(self.module.parameters())
        shape = bucket(len(frames), weight.device), *frames[0].size[::-1]
        pixels = canvas(frames, shape, weight.dtype, weight.device).movedim(3, 1)

        def keep(outputs: Sequence[Tensor]) -> list[Tensor]:
            return list(clones(outputs[0].unbind()[: len(frames)]))

        return graphs.run("tower", lambda x: (self.module.image_tokens(x),), [pixels], keep)

    def _images(self, inputs: Sequence[Query], prefill: Prefill) -> list[Tensor]:
        found, missing = dict[Hashable, Features](), defaultdict[Hashable, list[Framed]](list)
        for framed in {x.key: x for x, _ in inputs if isinstance(x, Framed)}.values():
            if kept := prefill.features.get(framed.key):
                found[framed.key] = kept
            else:  # one image fills a CPU
                missing[(framed.size, framed.look) if on_gpu(self._device) else framed.key].append(framed)
        for frames in missing.values():
            # What a hook takes from the tower can be trained on.
            tokens = in_inference_mode(partial(self.image_tokens, frames, prefill.graphs), False)
            for framed, own in zip(frames, tokens, strict=True):
                found[framed.key] = prefill.features.keep(framed.key, (own,))
        return [
            (found[x.key][0] if isinstance(x, Framed) else x).to(self._device, self._dtype) for x, _ in inputs
        ]

    def prefill(self, inputs: Sequence[Query], prefill: Prefill) -> list[Features]:
        images, prompts = self._images(inputs, prefill), [ids for _, ids in inputs]
        if on_gpu(self._device) and self._plain:
            for size in dict.fromkeys(map(len, images)):
                alike = [i for i, image in enumerate(images) if len(image) == size]
                own = replace(prefill, contexts=[prefill.contexts[i] for i in alike])
                self._prefill_padded([images[i] for i in alike], [prompts[i] for i in alike], own)
        else:
            ids = [torch.tensor(each, device=self._device) for each in prompts]
            context = self._bart.encode(list(map(self._bart.prompt, images, ids)))
            starts = [0, *accumulate(tokens for _, tokens in prefill.contexts[:-1])]
            prefill.run("fill", self._fill, [context], clones, starts, len(context))
        return [()] * len(inputs)

    def _prefill_padded(self, images: list[Tensor], prompts: list[list[int]], prefill: Prefill) -> None:
        count, seen = bucket(len(images), self._device), len(images[0])
        length = bucket(seen + max(map(len, prompts)), self._device, _LENGTH_STEPS)
        length = min(length, self.module.config.text.max_position_embeddings)
        ids = np.full((count, length - seen), -1)
        for row, prompt in zip(ids, prompts, strict=False):
            row[: len(prompt)] = prompt
        stacked = images[0][None] if count == 1 else torch.stack(images + images[:1] * (count - len(images)))
        starts = range(0, len(images) * length, length)
        prefill.run("encoder", self._encode_padded, [stacked, ids], clones, starts, count * length)

    def _encode_padded(self, cache: PrefillCache, images: Tensor, ids: Tensor) -> tuple[()]:
        prompts = torch.cat([images, self._bart.embed(ids.clamp(min=0))], 1)
        visible = torch.nn.functional.pad(ids >= 0, (images.shape[1], 0), value=True)
        return self._fill(cache, self._bart.encode(prompts.unbind(), visible))

    def _fill(self, cache: PrefillCache, context: Tensor) -> tuple[()]:
        for index, attention in enumerate(self._cross):
            attention.fill(context, cache.layer(index))
        return ()

    def catch_up(self, step: Step) -> Tensor:
        return self._bart.decoder([self._bart.embed(step.tokens)], cache=step)

    def decode(self, step: Step) -> Tensor:
        logits = self.module(None, None, step.tokens[:, None], cache=step)[:, 0]
        logits = logits if self._plain else logits.clone()  # a hook may have kept them
        logits[:, self._vocabulary :].fill_(-torch.inf)  # cutting them off would change what a seed draws
        return logits
