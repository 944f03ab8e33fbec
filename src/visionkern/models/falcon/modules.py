"""The trainable Falcon, under upstream's parameter names."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ... import masks
from ...nn import FourierEncoder, MaskHead, fusion
from ...nn.attention import DecodeCache, KVCache, LayerCache, attend_rotated, cache_rotated
from ...nn.upsampler import Upsampler
from .config import PATCH, FalconConfig
from .vocabulary import Specials

INNER_EPS = 2**-23  # of the norms that have no weight, in every dtype


class Outputs(NamedTuple):
    logits: Tensor  # [tokens, vocabulary], of the token that follows each
    hidden: Tensor  # [tokens, dim], which the heads read
    patches: Tensor | None  # [rows, columns, dim]; None in a decode step


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, config: FalconConfig) -> None:
        super().__init__()
        self.wqkv = _linear(config.dim, (config.n_heads + 2 * config.n_kv_heads) * config.head_dim)
        self.wo = _linear(config.n_heads * config.head_dim, config.dim)
        self.sinks = nn.Parameter(torch.zeros(config.n_heads))
        self.heads, self.head_dim = config.n_heads, config.head_dim

    def project(self, x: Tensor) -> Tensor:
        return fusion.linear(self.wqkv, x).unflatten(1, (-1, self.head_dim))

    def forward(
        self, x: Tensor, turns: Tensor, key_ranges: Tensor | None, cache: LayerCache | None
    ) -> Tensor:
        seen = attend_rotated(self.project(x), turns, self.heads, INNER_EPS, self.sinks, key_ranges, cache)
        return fusion.linear(self.wo, seen.flatten(1))


class FeedForward(nn.Module):
    def __init__(self, config: FalconConfig) -> None:
        super().__init__()
        self.w13, self.w2 = _linear(config.dim, 2 * config.ffn_dim), _linear(config.ffn_dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        return fusion.linear(self.w2, fusion.squared_relu_gate(fusion.linear(self.w13, x)))


class Block(nn.Module):
    def __init__(self, config: FalconConfig) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(config), FeedForward(config)

    def forward(
        self,
        x: Tensor,
        update: Tensor | None,
        turns: Tensor,
        key_ranges: Tensor | None,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor]:
        """The residual stream is x + update, so that each addition is fused with the next norm."""
        x, normed = fusion.add_rms_norm(INNER_EPS, x, update)
        x, normed = fusion.add_rms_norm(INNER_EPS, x, self.attention(normed, turns, key_ranges, cache))
        return x, self.feed_forward(normed)


class BinHead(nn.Module):
    """From states [n, dim] to the logits [n, 2, bins] of two numbers."""

    def __init__(self, dim: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.w1, self.w2, self.bins = _linear(dim, hidden), _linear(hidden, outputs), outputs // 2

    def forward(self, x: Tensor) -> Tensor:
        return fusion.linear(self.w2, fusion.linear(self.w1, x, "relu").square()).unflatten(1, (2, self.bins))


class Falcon(nn.Module):
    freqs_cis_golden: Tensor  # [heads, head_dim / 4, 2]: each head's directions in the image

    def __init__(self, config: FalconConfig, specials: Specials) -> None:
        super().__init__()
        self.config, self.specials, dim = config, specials, config.dim
        self.img_projector = _linear(3 * PATCH**2, dim)
        self.tok_embeddings = nn.Embedding(config.vocab_size, dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.n_layers))
        self.norm, self.output = nn.RMSNorm(dim, config.norm_eps), _linear(dim, config.vocab_size)
        self.register_buffer("freqs_cis_golden", torch.zeros(config.n_heads, config.head_dim // 4, 2))
        if config.perception_heads:
            self.coord_encoder = FourierEncoder(2, config.coord_enc_dim, dim)
            self.coord_decoder = BinHead(dim, config.coord_dec_dim, config.coord_out_dim)
            self.size_encoder = FourierEncoder(2, config.size_enc_dim, dim)
            self.size_decoder = BinHead(dim, config.size_dec_dim, config.size_out_dim)
        if config.do_segmentation:
            self.proj_segm = MaskHead(dim, config.segm_out_dim, config.num_segm_layers)
            self.conv_segm = nn.Conv2d(dim, config.segm_out_dim, 3, padding=1)
            self.itok_upsampler = Upsampler()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Falcon":
        directions = self.freqs_cis_golden
        super()._apply(fn, recurse)
        if self.freqs_cis_golden.itemsize < 4:  # rounded, they would move every patch
            self.freqs_cis_golden = directions.to(self.freqs_cis_golden.device)
        return self

    def image_inputs(self, patches: Tensor, order: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings and turns of some images' tokens, from their flat patches and `image_layout`."""
        weight = next(self.tok_embeddings.parameters())
        first = self.tok_embeddings(torch.tensor(self.specials.opening, device=weight.device))
        embedded = torch.cat([first, fusion.linear(self.img_projector, patches.to(weight)).to(first)])
        return embedded.index_select(0, order.to(weight.device)), self._image_turns(places)

    def _image_turns(self, places: Tensor) -> Tensor:
        y, x = places.to(self.freqs_cis_golden.device)[:, None, None].unbind(3)
        angles = y * self.freqs_cis_golden[..., 0] + x * self.freqs_cis_golden[..., 1]
        return _turns(torch.zeros_like(angles), angles)

    def text_turns(self, positions: Tensor) -> Tensor:
        """Those of tokens at these positions after an image, [count, 1, head_dim]."""
        quarter, device = self.config.head_dim // 4, positions.device
        rates = 1 / self.config.rope_theta ** (torch.arange(quarter, device=device).float() / quarter)
        angles = positions[:, None, None] * rates
        return _turns(angles, torch.zeros_like(angles))

    def embed(self, token_ids: Tensor, boxes: Tensor | None) -> Tensor:
        """A centre or size token is its value, from the x, y, height and width in its row of `boxes`."""
        x = self.tok_embeddings(token_ids)
        if boxes is None:
            return x
        for token, encoder, values in (
            (self.specials.coord, self.coord_encoder, boxes[:, :2]),
            (self.specials.size, self.size_encoder, boxes[:, 2:4]),
        ):
            x = torch.where((token_ids == token)[:, None], encoder(values), x)
        return x

    def states(
        self,
        x: Tensor,
        turns: Tensor,
        key_ranges: Tensor | None = None,
        cache: KVCache | None = None,
        *,
        cache_only: bool = False,
    ) -> Tensor:
        """The final, normalised states of packed embeddings. With `cache_only`, they may be unfinished."""
        update = None
        for index, block in enumerate(self.layers):
            own = cache and cache.layer(index)
            if (
                own
                and cache_only
                and index + 1 == len(self.layers)
                and type(block) is Block
                and fusion.is_plain(block)
            ):
                x, normed = fusion.add_rms_norm(INNER_EPS, x, update)
                cache_rotated(block.attention.project(normed), turns, INNER_EPS, own)
                return x
            x, update = block(x, update, turns, key_ranges, own)
        return fusion.add_rms_norm(self.norm, x, update)[1]

    def forward(
        self,
        pixels: Tensor | None,
        token_ids: Tensor,
        boxes: Tensor | None = None,
        *,
        cache: DecodeCache | None = None,
    ) -> Outputs:
        """One image [height, width, 3] in -1..1 and whole patches, and its text from <|end_of_image|> on.

        `boxes` [tokens, 4] hold x, y, height and width as fractions, in the rows of centre and size tokens.
        In generation, a KV cache stands for the image and the earlier tokens.
        """
        text = self.embed(token_ids, boxes)
        if cache is not None:
            hidden = self.states(text, self.text_turns(cache.positions), cache=cache)
            return Outputs(fusion.linear(self.output, hidden), hidden, None)
        assert pixels is not None
        if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.shape[0] % PATCH or pixels.shape[1] % PATCH:
            raise ValueError(
                f"pixels must be [height, width, 3] in multiples of {PATCH}, not {list(pixels.shape)}"
            )
        opening, grid = len(self.specials.opening), (len(pixels) // PATCH, pixels.shape[1] // PATCH)
        order = torch.arange(opening + math.prod(grid), device=pixels.device)
        image, turns = self.image_inputs(_patches(pixels), order, _places(*grid, opening))
        x, positions = torch.cat([image, text.to(image)]), torch.arange(len(text), device=text.device)
        turns = torch.cat([turns, self.text_turns(positions).expand(-1, self.config.n_heads, -1)])
        states = self.states(x, turns, masks.hybrid(torch.arange(len(x), device=x.device) < len(image)))
        patches, hidden = states.tensor_split([opening, len(image)])[1:]
        return Outputs(fusion.linear(self.output, hidden), hidden, patches.unflatten(0, grid))

    def packed_states(
        self,
        images: Sequence[Tensor],
        lengths: Sequence[int],
        token_ids: Tensor,
        boxes: Tensor | None,
        times: Tensor,
        key_ranges: Tensor,
    ) -> Tensor:
        """Of documents of these lengths, each led by the opening tokens and any ids for its patches."""
        x, opening = self.embed(token_ids, boxes), len(self.specials.opening)
        turns = self.text_turns(times.to(x.device)).repeat(1, self.config.n_heads, 1)
        is_patch = torch.zeros(len(x), 1, dtype=torch.bool)
        image_turns = functools.cache(
            lambda rows, columns: self._image_turns(_places(rows, columns, opening))
        )
        documents = zip(images, turns.split(lengths), is_patch.split(lengths), strict=True)
        for pixels, its_turns, marks in documents:
            found = image_turns(len(pixels) // PATCH, pixels.shape[1] // PATCH)
            its_turns[: len(found)], marks[opening : len(found)] = found, True
        patches = torch.cat([_patches(pixels) for pixels in images]).to(self.tok_embeddings.weight)
        x = x.masked_scatter(is_patch.to(x.device), fusion.linear(self.img_projector, patches).to(x))
        return self.states(x, turns, key_ranges)


def cut_patches(pixels: Tensor) -> Tensor:
    """A view [rows, columns, PATCH, 3 * PATCH] of an image [height, width, 3]."""
    return pixels.reshape(len(pixels) // PATCH, PATCH, pixels.shape[1] // PATCH, -1).transpose(1, 2)


def _patches(pixels: Tensor) -> Tensor:
    return cut_patches(pixels).reshape(-1, 3 * PATCH**2)


def _places(rows: int, columns: int, opening: int) -> Tensor:
    """The y and x of an image's opening tokens and patches."""
    axes = (
        torch.linspace(-1, 1, n, dtype=torch.float64, device="cpu") * math.sqrt(n / other)
        for n, other in ((rows, columns), (columns, rows))
    )
    return nn.functional.pad(torch.cartesian_prod(*axes).float(), (0, 0, opening, 0))


def image_layout(
    grids: Sequence[tuple[int, int]], opening: int, count: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For `count` tokens, their rows among the opening tokens and then all the patches, and their places."""
    order, places, start, first = np.zeros(count, np.int32), np.zeros((count, 2), np.float32), 0, opening
    for rows, columns in grids:
        own = slice(start, start := start + opening + rows * columns)
        order[own] = np.r_[:opening, first : (first := first + rows * columns)]
        places[own] = _places(rows, columns, opening).numpy()
    return order, places


def _turns(by_time: Tensor, by_place: Tensor) -> Tensor:
    """The first half of a head turns with the token's time, and the second with its place in the image."""
    angles = torch.cat([by_time, by_place], 2)
    return torch.stack([angles.cos(), angles.sin()], 3).flatten(2)
