"""The trainable Falcon, under upstream's parameter names."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import masks, ops
from ...nn import FourierEncoder, MaskHead, glue
from ...nn.upsampler import Upsampler
from ...ops.tape import repeatable
from ...reference.falcon import rotated
from .config import PATCH, FalconConfig
from .vocabulary import Specials

INNER_EPS = 2**-23  # of the norms that have no weight, in every dtype

# From a layer's number, its qkv [tokens, heads, dim] and its sinks, to what they see. None ends the pass.
Attend = Callable[[int, Tensor, Tensor], Tensor | None]


class Outputs(NamedTuple):
    logits: Tensor  # [tokens, vocabulary], of the token that follows each
    hidden: Tensor  # [tokens, dim], which the heads read
    patches: Tensor  # [rows, columns, dim]


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self, config: FalconConfig) -> None:
        super().__init__()
        self.wqkv = _linear(config.dim, (config.n_heads + 2 * config.n_kv_heads) * config.head_dim)
        self.wo = _linear(config.n_heads * config.head_dim, config.dim)
        self.sinks = nn.Parameter(torch.zeros(config.n_heads))


class FeedForward(nn.Module):
    def __init__(self, config: FalconConfig) -> None:
        super().__init__()
        self.w13, self.w2 = _linear(config.dim, 2 * config.ffn_dim), _linear(config.ffn_dim, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        return glue.linear(self.w2, glue.squared_relu_gate(glue.linear(self.w13, x)))


class Block(nn.Module):
    def __init__(self, config: FalconConfig, index: int) -> None:
        super().__init__()
        self.index, self.head_dim = index, config.head_dim
        self.attention, self.feed_forward = Attention(config), FeedForward(config)

    def forward(self, x: Tensor, update: Tensor | None, attend: Attend) -> tuple[Tensor, Tensor | None]:
        """The stream is x + update, so that each addition can ride on the next norm."""
        x, normed = glue.add_rms_norm(None, x, update, INNER_EPS)
        qkv = glue.linear(self.attention.wqkv, normed).unflatten(1, (-1, self.head_dim))
        if (seen := attend(self.index, qkv, self.attention.sinks)) is None:
            return x, None
        x, normed = glue.add_rms_norm(None, x, glue.linear(self.attention.wo, seen.flatten(1)), INNER_EPS)
        return x, self.feed_forward(normed)


class BinHead(nn.Module):
    """From states [n, dim] to the logits [n, 2, bins] of two numbers."""

    def __init__(self, dim: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.w1, self.w2, self.bins = _linear(dim, hidden), _linear(hidden, outputs), outputs // 2

    def forward(self, x: Tensor) -> Tensor:
        x = glue.linear(self.w1, x, "relu")
        return glue.linear(self.w2, repeatable(torch.mul, x, x)).unflatten(1, (2, self.bins))


class Falcon(nn.Module):
    freqs_cis_golden: Tensor  # [heads, head_dim / 4, 2]: each head's directions in the image

    def __init__(self, config: FalconConfig, specials: Specials) -> None:
        super().__init__()
        self.config, self.specials, dim = config, specials, config.dim
        self.img_projector = _linear(3 * PATCH**2, dim)
        self.tok_embeddings = nn.Embedding(config.vocab_size, dim)
        self.layers = nn.ModuleList(Block(config, index) for index in range(config.n_layers))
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

    def image_inputs(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings and turns of the opening tokens and the patches, of [height, width, 3] in -1..1."""
        weight, opening = self.tok_embeddings.weight, self.specials.opening
        rows, columns = (side // PATCH for side in pixels.shape[:2])
        first = self.tok_embeddings(torch.tensor(opening, device=weight.device))
        patches = glue.linear(self.img_projector, _patches(pixels.to(weight)))
        return torch.cat([first, patches.to(first)]), self._image_turns(rows, columns)

    def _image_turns(self, rows: int, columns: int) -> Tensor:
        axes = (
            torch.linspace(-1, 1, n, dtype=torch.float64, device="cpu") * math.sqrt(n / other)
            for n, other in ((rows, columns), (columns, rows))
        )
        places = nn.functional.pad(torch.cartesian_prod(*axes).float(), (0, 0, len(self.specials.opening), 0))
        y, x = places.to(self.freqs_cis_golden.device)[:, None, None].unbind(3)
        angles = y * self.freqs_cis_golden[..., 0] + x * self.freqs_cis_golden[..., 1]
        return _turns(torch.zeros_like(angles), angles)

    def text_turns(self, count: int) -> Tensor:
        """Those of the first tokens after an image, [count, 1, head_dim]."""
        quarter, device = self.config.head_dim // 4, self.freqs_cis_golden.device
        rates = 1 / self.config.rope_theta ** (torch.arange(quarter, device=device).float() / quarter)
        angles = torch.arange(count, device=device)[:, None, None] * rates
        return _turns(angles, torch.zeros_like(angles))

    def embed(self, token_ids: Tensor, boxes: Tensor | None) -> Tensor:
        """A centre or size token is its value, from the x, y, height and width in its row of `boxes`."""
        x = glue.embed(self.tok_embeddings, token_ids)
        if boxes is None:
            return x
        for token, encoder, values in (
            (self.specials.coord, self.coord_encoder, boxes[:, :2]),
            (self.specials.size, self.size_encoder, boxes[:, 2:4]),
        ):
            x = repeatable(torch.where, repeatable(torch.eq, token_ids, token)[:, None], encoder(values), x)
        return x

    def states(self, x: Tensor, attend: Attend) -> Tensor:
        """The final, normalised states of packed embeddings."""
        update = None
        for block in self.layers:
            x, update = block(x, update, attend)
        return glue.add_rms_norm(self.norm, x, update, self.config.norm_eps)[1]

    def forward(self, pixels: Tensor, token_ids: Tensor, boxes: Tensor | None = None) -> Outputs:
        """One image [height, width, 3] in -1..1 and whole patches, and its text from <|end_of_image|> on.

        `boxes` [tokens, 4] hold x, y, height and width as fractions, in the rows of centre and size tokens.
        """
        if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.shape[0] % PATCH or pixels.shape[1] % PATCH:
            raise ValueError(
                f"pixels must be [height, width, 3] in multiples of {PATCH}, not {list(pixels.shape)}"
            )
        image, turns = self.image_inputs(pixels)
        x, heads = torch.cat([image, self.embed(token_ids, boxes).to(image)]), self.config.n_heads
        turns = torch.cat([turns, self.text_turns(len(token_ids)).expand(-1, heads, -1)])
        states = self._attended(x, turns, masks.hybrid(torch.arange(len(x), device=x.device) < len(image)))
        patches, hidden = states.tensor_split([len(self.specials.opening), len(image)])[1:]
        grid = patches.unflatten(0, (len(pixels) // PATCH, -1))
        return Outputs(glue.linear(self.output, hidden), hidden, grid)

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
        turns = self.text_turns(int(times.max()) + 1)[times].repeat(1, self.config.n_heads, 1)
        is_patch, image_turns = torch.zeros(len(x), 1, dtype=torch.bool), functools.cache(self._image_turns)
        documents = zip(images, turns.split(lengths), is_patch.split(lengths), strict=True)
        for pixels, its_turns, marks in documents:
            found = image_turns(len(pixels) // PATCH, pixels.shape[1] // PATCH)
            its_turns[: len(found)], marks[opening : len(found)] = found, True
        patches = torch.cat([_patches(pixels) for pixels in images]).to(self.tok_embeddings.weight)
        x = x.masked_scatter(is_patch.to(x.device), glue.linear(self.img_projector, patches).to(x))
        return self._attended(x, turns, key_ranges)

    def _attended(self, x: Tensor, turns: Tensor, key_ranges: Tensor) -> Tensor:
        def attend(_: int, qkv: Tensor, sinks: Tensor) -> Tensor:
            q, k, v = rotated(qkv, turns, self.config.n_heads, INNER_EPS)
            return ops.hybrid_attention(q, k, v, key_ranges, sinks=sinks)

        return self.states(x, attend)


def _patches(pixels: Tensor) -> Tensor:
    rows, columns = (side // PATCH for side in pixels.shape[:2])
    return pixels.reshape(rows, PATCH, columns, -1).transpose(1, 2).reshape(rows * columns, -1)


def _turns(by_time: Tensor, by_place: Tensor) -> Tensor:
    """The first half of a head turns with the token's time, and the second with its place in the image."""
    angles = torch.cat([by_time, by_place], 2)
    return torch.stack([angles.cos(), angles.sin()], 3).flatten(2)
