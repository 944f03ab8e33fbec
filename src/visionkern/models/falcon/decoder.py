"""The engine's view of a `Falcon`. A context is an image, and a request's own tokens are its text."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...engine.features import Features
from ...engine.pages import CacheLayout
from ...engine.step import Prefill, Step
from ...ops.falcon import choose_boxes
from .config import PATCH
from .modules import Falcon

# The columns of a token's notes. Every head runs at every step, so that the step never branches.
BOX = slice(0, 4)  # x, y, height and width, as fractions of the image
VERDICT = slice(4, 6)  # the logits of <|presence|> and <|absence|>
MASK = slice(6, None)  # the seg token, if the model has masks


def normalised(pixels: NDArray[np.uint8], device: torch.device) -> Tensor:
    return torch.from_numpy(pixels).to(device).float().mul_(1 / 255).sub_(0.5).mul_(2)


class FalconDecoder:
    """`verdicts` are the ids of <|presence|> and <|absence|>. A request's dial is its duplicate distance."""

    def __init__(self, module: Falcon, verdicts: Sequence[int]) -> None:
        self.module, self.config, self._verdicts = module, module.config, verdicts
        self._weight = next(module.tok_embeddings.parameters())

    def cache_layout(self) -> CacheLayout:
        config, weight = self.config, self._weight
        features = config.dim * config.do_segmentation
        notes = MASK.start * config.perception_heads + config.segm_out_dim * config.do_segmentation
        heads = config.n_heads, config.n_kv_heads, config.head_dim
        return CacheLayout(len(self.module.layers), *heads, weight.dtype, weight.device, features, notes)

    def prefill(self, inputs: Sequence[NDArray[np.uint8]], prefill: Prefill) -> list[Features]:
        """Keeps each image's patch states [rows, columns, dim], if there are masks to make of them."""
        parts = [self.module.image_inputs(normalised(pixels, self._weight.device)) for pixels in inputs]
        counts = [len(embeddings) for embeddings, _ in parts]
        x, turns = (torch.cat(each) if len(each) > 1 else each[0] for each in zip(*parts, strict=True))
        del parts
        states = self.module.states(x, turns, cache=prefill, cache_only=not self.config.do_segmentation)
        if not self.config.do_segmentation:
            return [()] * len(inputs)
        opening, pairs = len(self.module.specials.opening), zip(states.split(counts), inputs, strict=True)
        return [(each[opening:].unflatten(0, (len(pixels) // PATCH, -1)).clone(),) for each, pixels in pairs]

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
