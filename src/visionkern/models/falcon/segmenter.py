"""From an image's patch states and some seg tokens to masks at the image's own size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops
from ...checks import expect_number
from ...data.rle import Masks
from ...engine.features import FeatureCache, Features
from ...engine.request import Context
from ...nn import fusion
from ...nn.upsampler import Upsampler
from ...ops.backend import on_gpu
from ...runtime.device import Download, bucket, upload
from ...runtime.graph import Graphs, clones
from ..frames import Framed, canvas
from ..steps import Options, Size
from .config import PATCH
from .modules import Falcon

MASK_OPTIONS = ("mask_threshold", "iou_threshold", "upsample_ratio", "canvas", "pool_image")
LONGEST_CANVAS = 256 * PATCH  # the upsampler's attention takes so many cells

_RATIOS = 1, 2, 4, 8, 16
_CANVAS_GRAIN = 256
_CHUNK_BYTES = 64 << 20  # of the packed masks that exist at once

# Packed masks at some size, of some of the instances.
Draw = Callable[[Tensor, Size], Tensor]


@dataclass(frozen=True)
class Masking:
    threshold: float
    iou_threshold: float | None
    ratio: int  # pixels of the mask to a patch, before it is resized
    longest: int  # the longest side that an image may have
    fitted: bool
    pooled: bool

    @classmethod
    def of(cls, options: Options, longest: int) -> "Masking":
        threshold, overlap = options.get("mask_threshold", 0.3), options.get("iou_threshold")
        ratio, canvas = options.get("upsample_ratio", 8), options.get("canvas", "full")
        expect_number("mask_threshold", threshold, 0, 1)
        expect_number("iou_threshold", 0 if overlap is None else overlap, 0, 1)
        if ratio not in _RATIOS:
            raise ValueError(f"upsample_ratio must be 1, 2, 4, 8 or 16, not {ratio!r}")
        if canvas not in ("full", "fitted"):
            raise ValueError(f"canvas must be 'full' or 'fitted', not {canvas!r}")
        if (pooled := options.get("pool_image", False)) not in (True, False):
            raise TypeError(f"pool_image must be True or False, not {pooled!r}")
        return cls(float(threshold), overlap, int(ratio), longest, canvas == "fitted", bool(pooled))

    def cells(self, patches: int) -> int:
        """The side of the square canvas, in patches, for an image whose longer side has so many."""
        full, grain = -(-self.longest // PATCH), _CANVAS_GRAIN // PATCH
        return max(patches, min(full, -(-patches // grain) * grain) if self.fitted else full)


class Segmenter:
    def __init__(
        self,
        module: Falcon,
        graphs: Graphs,
        cache: FeatureCache,
        context: Context[Framed],
        features: Features,
        masking: Masking,
    ) -> None:
        self._module, self._cache, self._context, self._masking = module, cache, context, masking
        self._graphs, (self._states,) = graphs, features
        if not isinstance(module.itok_upsampler, Upsampler):
            raise TypeError("to segment, itok_upsampler can be hooked or subclassed, not wrapped")
        rows, columns, _ = self._states.shape
        self._cells = masking.cells(max(rows, columns))
        self._side, self._crop = self._cells * masking.ratio, (columns * masking.ratio, rows * masking.ratio)

    def masks(
        self, tokens: Sequence[Tensor | None], scores: Tensor, queries: Tensor, size: Size
    ) -> tuple[list[int], Masks]:
        """The instances that stay, and a mask for each, which is empty where there is no seg token."""
        given = [i for i, token in enumerate(tokens) if token is not None]
        empty = Masks.from_polygons([[]], size).counts[0] if tokens else ""
        counts = dict.fromkeys(range(len(tokens)), empty)
        if given:  # or else nothing is upsampled
            stacked = torch.stack([x for x in tokens if x is not None]).to(self._states.dtype)
            draw = self._drawer(upload(stacked, self._states.device))
            chosen = self._suppress(draw, scores[given], queries[given])
            for i in set(range(len(given))).difference(chosen.tolist()):
                del counts[given[i]]
            for part in chosen.split(max(1, 8 * _CHUNK_BYTES // (size[0] * size[1]))):
                found = Masks.from_packed(Download([draw(part, size)]).wait()[0], size).counts
                counts.update(zip((given[i] for i in part.tolist()), found, strict=True))
        return list(counts), Masks(size, tuple(counts.values()))

    def _suppress(self, draw: Draw, scores: Tensor, queries: Tensor) -> Tensor:
        """Within each query, and at the model's resolution, where 600 masks take 20 MB."""
        if (overlap := self._masking.iou_threshold) is None:
            return torch.arange(len(scores))
        groups = queries.argsort(stable=True).split(queries.unique(return_counts=True)[1].tolist())
        kept = (
            ops.mask_nms(draw(g, self._crop), upload(scores[g], self._states.device), overlap) for g in groups
        )
        return torch.cat([g[own.cpu()] for g, own in zip(groups, kept, strict=True)])

    def _drawer(self, tokens: Tensor) -> Draw:
        masking, upsampler = self._masking, self._module.itok_upsampler
        key = self._context.key, self._cells, masking.ratio, masking.pooled
        features, *guide = self._cache.fetch(key, self._features)
        rule = {"threshold": masking.threshold, "packed": True}
        if not guide:
            features = features[: self._crop[1], : self._crop[0]]
        elif upsampler.prefers_logits(features, len(tokens)):
            logits = upsampler.logits((guide[0], guide[1]), features, self._side, tokens)
            return lambda some, size: ops.binarize_masks(_chosen(logits, some), size, **rule)  # type: ignore[arg-type]
        else:
            features = upsampler((guide[0], guide[1]), features, self._side)
        return lambda some, size: ops.decode_masks(_chosen(tokens, some), features, size, **rule)  # type: ignore[arg-type]

    def _features(self) -> Features:
        """The canvas's features and, unless they are used as they are, the upsampler's queries and keys."""
        states, device = on_canvas(self._states, self._cells), self._states.device
        if self._masking.ratio == 1:
            return (canvas_features(self._module, states),)
        image = canvas([self._context.inputs], (1, *(self._cells * PATCH,) * 2), torch.float32, device)[0]
        width, height = (min(bucket(length, device), self._side) for length in self._crop)

        def keep(outputs: Sequence[Tensor]) -> Features:
            features, queries, keys = outputs
            kept = features, queries[: self._crop[1], : self._crop[0]], keys
            return clones(kept) if on_gpu(device) else kept

        key = "guide", self._side, self._masking.pooled, width, height
        return self._graphs.run(key, partial(self._guide, (width, height)), [states, image], keep)

    def _guide(self, crop: Size, states: Tensor, image: Tensor) -> Features:
        features = canvas_features(self._module, states)
        if self._masking.pooled:
            image = image.view(self._side, -1, self._side, PATCH // self._masking.ratio, 3).mean((1, 3))
        return features, *self._module.itok_upsampler.guide(image, features, self._side, crop)


def _chosen(x: Tensor, some: Tensor) -> Tensor:
    return x if some.tolist() == list(range(len(x))) else x[upload(some, x.device)]


def canvas_features(module: Falcon, states: Tensor) -> Tensor:
    """From patch states [rows, columns, dim] to what seg tokens are multiplied with."""
    return fusion.conv(module.conv_segm, states[None])[0].contiguous()


def on_canvas(x: Tensor, side: int) -> Tensor:
    return F.pad(x, (0, 0, 0, side - x.shape[1], 0, side - x.shape[0]))
