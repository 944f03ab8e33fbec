"""The engine's view of a `Falcon`. A context is an image, and a request's own tokens are its text."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...engine.features import Features
from ...engine.pages import CacheLayout
from ...engine.step import Prefill, PrefillCache, Step
from ...nn.quantized import Int8Linear
from ...ops.falcon import choose_boxes
from ...runtime import gate
from ...runtime.device import bucket
from ..frames import Framed, canvas
from .config import PATCH
from .modules import Falcon, cut_patches, image_layout

# The columns of a token's notes. Every head runs at every step, so that the step never branches.
BOX = slice(0, 4)  # x, y, height and width, as fractions of the image
VERDICT = slice(4, 6)  # the logits of <|presence|> and <|absence|>
MASK = slice(6, None)  # the seg token, if the model has masks

_TOKEN_STEPS = 8  # of a GPU's prefill, to each power of two


def normalised(framed: Framed, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[height, width, 3], in -1..1."""
    return canvas([framed], (1, *framed.size[::-1]), dtype, device)[0]


class FalconDecoder:
    """`verdicts` are the ids of <|presence|> and <|absence|>. A request's dial is its duplicate distance."""

    def __init__(self, module: Falcon, verdicts: Sequence[int]) -> None:
        self.module, self.config, self._verdicts = module, module.config, verdicts
        weight = next(module.tok_embeddings.parameters())
        self._dtype, self._device, self._plain = weight.dtype, weight.device, gate.is_plain(module)

    def cache_layout(self) -> CacheLayout:
        config = self.config
        features = config.dim * config.do_segmentation
        notes = MASK.start * config.perception_heads + config.segm_out_dim * config.do_segmentation
        heads = config.n_heads, config.n_kv_heads, config.head_dim
        # A page's KV cache is as large as the weights, and 16 bits lose far less than int8 does.
        narrow = self._dtype == torch.float32 and any(
            isinstance(x, Int8Linear) for x in self.module.modules()
        )
        dtype, features = (torch.float16, 2 * features) if narrow else (self._dtype, features)
        return CacheLayout(len(self.module.layers), *heads, dtype, self._device, features, notes)

    def prefill(self, inputs: Sequence[Framed], prefill: Prefill) -> list[Features]:
        """Keeps each image's patch states [rows, columns, dim], if there are masks to make of them."""
        dtype, device, opening = self._dtype, self._device, len(self.module.specials.opening)
        grids = [(each.size[1] // PATCH, each.size[0] // PATCH) for each in inputs]
        counts = [rows * columns for rows, columns in grids]
        count = bucket(sum(counts), device, _TOKEN_STEPS) if self._plain else sum(counts)
        # The rest of a bucket has no slots, and nothing sees it.
        patches = torch.empty(count, 3 * PATCH**2, dtype=dtype, device=device)
        for framed, own in zip(inputs, patches[: sum(counts)].split(counts), strict=True):
            cut = cut_patches(normalised(framed, dtype, device))
            own.view(cut.shape).copy_(cut)
        rows = count + opening * (bucket(len(inputs), device, 1) if self._plain else len(inputs))
        starts = [0, *accumulate(opening + each for each in counts[:-1])]

        def keep(outputs: Sequence[Tensor]) -> list[Features]:
            parts = (
                x[start + opening :][: math.prod(grid)].unflatten(0, grid)
                for x in outputs
                for start, grid in zip(starts, grids, strict=True)
            )
            return [(each.clone(),) for each in parts] or [()] * len(inputs)

        return prefill.run(
            "prefill", self._states, [patches, *image_layout(grids, opening, rows)], keep, starts, rows
        )

    def _states(self, cache: PrefillCache, *images: Tensor) -> tuple[Tensor, ...]:
        masks = self.config.do_segmentation
        states = self.module.states(*self.module.image_inputs(*images), cache=cache, cache_only=not masks)
        return (states,) if masks else ()

    def catch_up(self, step: Step) -> Tensor:
        x, turns = self.module.embed(step.tokens, self._boxes(step)), self.module.text_turns(step.positions)
        return self.module.states(x, turns, cache=step, cache_only=True)

    def decode(self, step: Step) -> Tensor:
        module = self.module
        logits, hidden, _ = module(None, step.tokens, self._boxes(step), cache=step)
        if self.config.perception_heads:
            bins = module.coord_decoder(hidden), module.size_decoder(hidden)
            earlier, centre = step.notes[:, :-1, :2], module.specials.coord
            boxes = choose_boxes(*bins, step.paths, earlier, step.positions, step.dials, centre)
            notes = [boxes, *(logits[:, token, None] for token in self._verdicts)]
            notes += [module.proj_segm(hidden)] if self.config.do_segmentation else []
            step.write_notes(torch.cat(notes, 1))
        return logits

    def _boxes(self, step: Step) -> Tensor | None:
        return step.read_notes()[:, BOX] if self.config.perception_heads else None
