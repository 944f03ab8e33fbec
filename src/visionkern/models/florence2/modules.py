"""The trainable Florence-2."""

import math

import torch
from torch import Tensor, nn

from ...nn import DaViT, fusion
from ...nn.attention import DecodeCache
from .bart import Bart
from .config import Florence2Config, VisionConfig


class Projector(nn.Module):
    """From the tower's grid [batch, height, width, channels] to tokens, led by their mean."""

    temporal: Tensor

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        dim = config.embed_dim[-1]
        self.row_embeddings = nn.Embedding(config.max_position_embeddings, dim // 2)
        self.column_embeddings = nn.Embedding(config.max_position_embeddings, dim - dim // 2)
        # A sinusoid table for video, of which images use row 0.
        first_row = [float(channel % 2) for channel in range(dim)]
        self.register_buffer("temporal", torch.tensor([first_row] * config.max_temporal_embeddings))
        self.image_projection = nn.Linear(dim, config.projection_dim, bias=False)
        self.image_proj_norm = nn.LayerNorm(config.projection_dim)

    def forward(self, grid: Tensor) -> Tensor:
        _, height, width, _ = grid.shape
        if max(height, width) > (most := getattr(self.row_embeddings, "num_embeddings", math.inf)):
            raise ValueError(f"the sides of an image can be at most {32 * most} pixels for this model")
        columns = self.column_embeddings(torch.arange(width, device=grid.device)).expand(height, -1, -1)
        rows = self.row_embeddings(torch.arange(height, device=grid.device))[:, None].expand(-1, width, -1)
        tokens = (grid + torch.cat([columns, rows], 2) + self.temporal[0]).flatten(1, 2)
        tokens = torch.cat([tokens.mean(1, keepdim=True), tokens], 1)
        return fusion.norm(self.image_proj_norm, fusion.linear(self.image_projection, tokens))


class Florence2(nn.Module):
    def __init__(self, config: Florence2Config) -> None:
        super().__init__()
        self.config, vision = config, config.vision
        self.vision_tower = DaViT(
            vision.embed_dim,
            vision.depths,
            num_heads=vision.num_heads,
            num_groups=vision.num_groups,
            window_size=vision.window_size,
            mlp_ratio=vision.mlp_ratio,
            qkv_bias=vision.qkv_bias,
            drop_path=vision.drop_path_rate,
        )
        self.multi_modal_projector = Projector(vision)
        self.language_model = Bart(config.text, config.tied_head)

    def image_tokens(self, pixel_values: Tensor) -> Tensor:
        """[batch, 1 + rows * columns, dim] of normalised images [batch, 3, height, width]."""
        return self.multi_modal_projector(self.vision_tower(pixel_values))

    def forward(
        self,
        pixel_values: Tensor | None,
        input_ids: Tensor | None,
        decoder_input_ids: Tensor,
        *,
        cache: DecodeCache | None = None,
    ) -> Tensor:
        """The logits [batch, tokens, vocabulary] that follow each of `decoder_input_ids` [batch, tokens].

        `input_ids` [batch, tokens] are `<s>`, the prompt and `</s>`, without image slots. `<pad>` is ignored.
        In generation, a KV cache stands for the image, the prompt and the earlier tokens.
        """
        bart, pad = self.language_model, self.config.text.pad_token_id
        if cache is not None:
            return bart((), [bart.embed(decoder_input_ids.flatten())], cache).view(
                *decoder_input_ids.shape, -1
            )
        assert pixel_values is not None and input_ids is not None
        images = self.image_tokens(pixel_values)
        prompts = [bart.prompt(image, ids[ids != pad]) for image, ids in zip(images, input_ids, strict=True)]
        return bart(prompts, bart.embed(decoder_input_ids).unbind()).view(*decoder_input_ids.shape, -1)
