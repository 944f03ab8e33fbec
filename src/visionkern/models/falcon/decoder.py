"""The engine's view of a `Falcon`. A context is an image, and a request's own tokens are its text."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...engine.features import Features
from ...engine.pages import CacheLayout
from ...engine.step import Prefill, Step
from ...nn import glue
from ...ops import falcon as fused
from ...ops.tape import constant, repeat, repeatable
from .config import PATCH
from .modules import INNER_EPS, Falcon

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
        self._turns = module.text_turns(self.config.max_seq_len)

    def cache_layout(self) -> CacheLayout:
        config, weight = self.config, self.module.tok_embeddings.weight
        features = config.dim * config.do_segmentation
        notes = MASK.start * config.perception_heads + config.segm_out_dim * config.do_segmentation
        heads = config.n_heads, config.n_kv_heads, config.head_dim
        return CacheLayout(len(self.module.layers), *heads, weight.dtype, weight.device, features, notes)

    def prefill(self, inputs: Sequence[NDArray[np.uint8]], prefill: Prefill) -> list[Features]:
        """Keeps each image's patch states [rows, columns, dim], if there are masks to make of them."""
        parts = [self.module.image_inputs(normalised(pixels, self._turns.device)) for pixels in inputs]
        counts = [len(embeddings) for embeddings, _ in parts]
        x, turns = (torch.cat(each) if len(each) > 1 else each[0] for each in zip(*parts, strict=True))
        del parts

        def attend(layer: int, qkv: Tensor, sinks: Tensor) -> Tensor | None:
            q = fused.rotate_qkv(qkv, turns, *prefill.caches(layer), prefill.slots, INNER_EPS)
            wanted = self.config.do_segmentation or layer + 1 < len(self.module.layers)
            return prefill.attend(layer, q, sinks) if wanted else None

        states, opening = self.module.states(x, attend).split(counts), len(self.module.specials.opening)
        if not self.config.do_segmentation:
            return [()] * len(inputs)
        pairs = zip(states, inputs, strict=True)
        return [(each[opening:].unflatten(0, (len(pixels) // PATCH, -1)).clone(),) for each, pixels in pairs]

    def catch_up(self, step: Step) -> Tensor:
        turns = repeatable(torch.index_select, constant(self._turns), 0, step.positions)

        def attend(layer: int, qkv: Tensor, sinks: Tensor) -> Tensor:
            q = fused.rotate_qkv(qkv, turns, *step.caches(layer), step.slots, INNER_EPS)
            own = step.attend_own(layer, q, constant(sinks.float()))
            return fused.merge_attention(*step.attend_context(layer, q), *own)

        boxes = step.read_notes()[:, BOX] if self.config.perception_heads else None
        return self.module.states(self.module.embed(step.tokens, boxes), attend)

    def decode(self, step: Step) -> Tensor:
        module, hidden = self.module, self.catch_up(step)
        logits = glue.linear(module.output, hidden)
        if self.config.perception_heads:
            bins = module.coord_decoder(hidden), module.size_decoder(hidden)
            earlier, centre = step.notes[:, :-1, :2], module.specials.coord
            boxes = fused.choose_boxes(*bins, step.paths, earlier, step.positions, step.dials, centre)
            notes = constant(boxes.new_empty(len(boxes), step.notes.shape[2]))
            repeat(Tensor.copy_, notes[:, BOX], boxes)
            for column, token in enumerate(self._verdicts, VERDICT.start):
                repeat(Tensor.copy_, notes[:, column], logits[:, token])
            if self.config.do_segmentation:
                repeat(Tensor.copy_, notes[:, MASK], module.proj_segm(hidden))
            step.write_notes(notes)
        return logits
