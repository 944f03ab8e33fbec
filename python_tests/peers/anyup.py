"""falcon-perception's AnyUp, on a CPU and without torch.compile."""

import math
from unittest import mock

import torch
import torch.nn.functional as F
from falcon_perception import anyup

from .random_weights import randomise


@torch.no_grad()
def fill(module):
    """Fills every parameter of an AnyUp, with filters and logits strong enough that mistakes show."""
    randomise(module, lambda name: 40 if "basis" in name else 1.5 if "in_proj" in name else 1)
    module.rope.freqs.normal_(0, 6)
    return module


def make():
    return fill(anyup.AnyUp())


def banded_attention(q, k, v, block_mask):
    """SDPA of each row of cells' pixels against the rows of keys that they see, under upstream's own mask."""
    side, cells = math.isqrt(q.shape[2]), math.isqrt(k.shape[2])
    # The mask is a product of two axes' masks, which are alike.
    sees = block_mask.mask_mod(0, 0, torch.arange(side)[:, None], torch.arange(cells))
    # The fused kernel takes only values as wide as the keys, so these go through it in slices.
    dim, width = q.shape[3], v.shape[3]
    slices = F.pad(v, (0, -width % dim)).split(dim, 3)
    bands = []
    for band, down in zip(q.chunk(cells, 2), sees.chunk(cells), strict=True):
        rows = down.any(0).nonzero()[:, 0]
        keys = slice(rows[0] * cells, (rows[-1] + 1) * cells)
        mask = (down[:, None, rows, None] & sees[:, None]).reshape(band.shape[2], -1)
        parts = [F.scaled_dot_product_attention(band, k[:, :, keys], x[:, :, keys], mask) for x in slices]
        bands.append(torch.cat(parts, 3)[..., :width])
    return torch.cat(bands, 2)


def eager_attention(attention=banded_attention):
    """A context in which AnyUp needs no compiler."""
    return mock.patch.object(anyup, "compiled_flex_attn_prefill", attention)


def upsample(module, image, features, side, attention=banded_attention):
    """Takes and gives [height, width, channels], as our module does."""
    mask = anyup.build_upsampler_block_mask(side, side, *features.shape[:2], device="cpu")
    with eager_attention(attention):
        out = module(image[None].movedim(3, 1), features[None].movedim(3, 1), mask, (side, side))
    return out[0].movedim(0, 2)
