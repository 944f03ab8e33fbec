"""The trainable DETR. Tokens of all images are packed along one axis."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...nn import fusion
from ...nn.attention import Blocks, CrossAttention, Mask, separate
from ...nn.resnet import Padding, ResNet
from ...nn.transformer import PostNormLayer
from .config import DetrConfig


class Prediction(NamedTuple):
    """Of one sample, after each decoder layer, in float32. DQ-DETR's noised queries come last."""

    boxes: Tensor  # [layers, queries, 4]: centre x, centre y, width and height, from 0 to 1
    logits: Tensor  # [layers, queries, classes or tokens + 1], the last for no object


def sine_positions(
    height: int, width: int, dim: int, device: torch.device, cells: Tensor | None = None
) -> Tensor:
    """[height * width, dim]: waves of the row, then of the column, each side spanning one turn.

    `cells` [..., 2] are the heights and widths of images that the grid pads, and add their axes.
    """
    periods = 10000 ** (torch.arange(0, dim // 2, 2, device=device) / (dim // 2))

    def waves(count: int, extent: Tensor | int) -> Tensor:
        angles = (torch.arange(1, count + 1, device=device) / (extent + 1e-6) * math.tau)[..., None] / periods
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)

    rows, columns = map(waves, (height, width), (height, width) if cells is None else cells.split(1, -1))
    return torch.cat(torch.broadcast_tensors(rows.unsqueeze(-2), columns.unsqueeze(-3)), -1).flatten(-3, -2)


class EncoderLayer(PostNormLayer):
    """Positions are added to the queries and keys of every attention, and never to its values."""

    def __init__(self, config: DetrConfig, heads: int, hidden: int) -> None:
        dim = config.d_model
        super().__init__(dim, hidden, config.activation_function, config.dropout, config.activation_dropout)
        self.self_attn, self.self_attn_layer_norm = CrossAttention(dim, heads), nn.LayerNorm(dim)

    def attend_self(self, x: Tensor, positions: Tensor, key_ranges: Mask) -> Tensor:
        placed = x + positions
        return self.add_norm(self.self_attn_layer_norm, x, self.self_attn(placed, placed, x, key_ranges))

    def forward(self, x: Tensor, positions: Tensor, key_ranges: Mask) -> Tensor:
        return self.feed_forward(self.attend_self(x, positions, key_ranges))


class DecoderLayer(EncoderLayer):
    def __init__(self, config: DetrConfig, heads: int, hidden: int) -> None:
        super().__init__(config, heads, hidden)
        self.encoder_attn = CrossAttention(config.d_model, heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.d_model)

    def forward(self, x: Tensor, positions: Tensor, key_ranges: Mask, *image: Mask) -> Tensor:
        """`image` is the encoder's output with and without positions, and the key ranges into it."""
        x = self.attend_self(x, positions, key_ranges)
        x = self.add_norm(self.encoder_attn_layer_norm, x, self.encoder_attn(x + positions, *image))
        return self.feed_forward(x)


class Detr(nn.Module):
    def __init__(self, config: DetrConfig) -> None:
        super().__init__()
        self.config, resnet, dim = config, config.resnet, config.d_model
        self.backbone = ResNet(resnet.depths, resnet.hidden_sizes, resnet.embedding_size)
        self.input_projection = nn.Conv2d(resnet.hidden_sizes[-1], dim, 1)
        self.query_position_embeddings = nn.Embedding(config.num_queries, dim)
        sizes = config, config.encoder_attention_heads, config.encoder_ffn_dim
        self.encoder = nn.ModuleList(EncoderLayer(*sizes) for _ in range(config.encoder_layers))
        sizes = config, config.decoder_attention_heads, config.decoder_ffn_dim
        self.decoder = nn.ModuleList(DecoderLayer(*sizes) for _ in range(config.decoder_layers))
        self.decoder_norm = nn.LayerNorm(dim)
        self.class_labels_classifier = nn.Linear(dim, len(config.labels) + 1)
        self.bbox_predictor = nn.Sequential(
            nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, 4)
        )

    def forward(
        self,
        pixel_values: Tensor,
        unpadded: tuple[int, int] | None = None,
        *,
        extents: Tensor | None = None,
        features: Tensor | None = None,
        every_layer: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Logits and boxes of normalised images [batch, 3, height, width].

        Logits are [batch, queries, labels + 1], the last for no object. Boxes are [batch, queries, 4]: centre
        x, centre y, width and height, as fractions of the image. `unpadded` is the width and height of
        images that are padded right and below, whose padding the backbone sees. With `extents`, those of
        `nn.resnet.Padding`, each image gives what it would alone. The backbone's `features` may stand for
        the images. `every_layer` puts an axis of the decoder's layers first.
        """
        padding = None if extents is None else Padding(extents, pixel_values.shape[2:])
        if features is None:
            features = self.backbone(pixel_values, padding) if padding else self.backbone(pixel_values)
        grid = fusion.conv(self.input_projection, features.movedim(1, 3))
        if unpadded is not None:  # to mask the padding's cells is to leave them out
            rows, columns = map(_unpadded_cells, unpadded[::-1], pixel_values.shape[2:], grid.shape[1:3])
            grid = grid[:, :rows, :columns]
        (batch, height, width, dim), device = grid.shape, grid.device
        image = grid.reshape(-1, dim)
        tokens, queries = [height * width] * batch, [self.config.num_queries] * batch

        positions = sine_positions(height, width, dim, device, padding.cells(height) if padding else None)
        positions = positions.to(grid.dtype).expand(batch, -1, -1).flatten(0, 1)
        visible = padding and Blocks(batch, ~padding.outside(height).flatten(1))
        key_ranges = visible or separate(tokens, tokens, device)
        for layer in self.encoder:
            image = layer(image, positions, key_ranges)

        context = image + positions, image, visible or separate(queries, tokens, device)
        positions = self.query_position_embeddings(torch.arange(self.config.num_queries, device=device))
        positions = positions.repeat(batch, 1)
        x, key_ranges = torch.zeros_like(positions), separate(queries, queries, device)
        states = [x := layer(x, positions, key_ranges, *context) for layer in self.decoder]
        x = fusion.norm(self.decoder_norm, torch.cat(states) if every_layer else x)
        x = x.view(*[len(states)] * every_layer, batch, -1, dim)
        return self.class_labels_classifier(x), self.bbox_predictor(x).float().sigmoid()


def _unpadded_cells(image: int, canvas: int, cells: int) -> int:
    """Along one side, by the nearest pixel as torch rounds it."""
    inside = (torch.arange(canvas, device="cpu") < image).float()
    return int(nn.functional.interpolate(inside[None, None], cells).sum())
