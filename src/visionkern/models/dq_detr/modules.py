"""The trainable DQ-DETR. Tokens and queries of all samples are packed."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import masks
from ...nn import fusion
from ...nn.attention import Blocks, Mask, separate
from ...nn.resnet import Padding, ResNet
from ...reference.precision import einsum, widen
from ..detr.config import DetrConfig
from ..detr.modules import EncoderLayer, Prediction, sine_positions
from .anchors import cell_centres, pass_centres, spread_anchors, waves
from .config import DqDetrConfig
from .decoder import DecoderLayer, Memory
from .roberta import Roberta

_EPS = 1e-4  # keeps an anchor's logits finite


def mlp(*widths: int) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def phrase_tokens(logits: Tensor) -> Tensor:
    """The tokens that are at least half as likely as the likeliest. Each of a phrase's n gets about 1 / n."""
    return logits >= logits.amax(-1, keepdim=True) - 0.6931472


class PhraseHead(nn.Module):
    def __init__(self, config: DqDetrConfig) -> None:
        super().__init__()
        self.temperature = config.temperature
        self.query, self.token = (nn.Linear(config.d_model, config.phrase_dim) for _ in range(2))
        self.no_phrase = nn.Parameter(torch.randn(1, config.phrase_dim))

    def keys(self, tokens: Tensor) -> Tensor:
        return F.normalize(widen(torch.cat([self.token(tokens), self.no_phrase])), dim=1) / self.temperature

    def forward(self, queries: Tensor, keys: Sequence[Tensor], pairs: list[int]) -> list[Tensor]:
        parts = F.normalize(widen(self.query(queries)), dim=1).split(pairs)
        return [einsum("id,jd->ij", part, own) for part, own in zip(parts, keys, strict=True)]


class DqDetr(nn.Module):
    def __init__(self, config: DqDetrConfig) -> None:
        super().__init__()
        self.config, resnet, dim = config, config.resnet, config.d_model
        self.backbone = ResNet(resnet.depths, resnet.hidden_sizes, resnet.embedding_size)
        self.text_encoder = Roberta(config.text)
        self.input_projection = nn.Conv2d(resnet.hidden_sizes[-1], dim, 1)
        self.text_projection = nn.Linear(config.text.hidden_size, dim)
        self.text_norm = nn.LayerNorm(dim, 1e-12)
        self.modalities = nn.Parameter(0.1 * torch.randn(2, dim))  # image, text
        self.noised_content = nn.Parameter(torch.zeros(2, dim))
        sizes = DetrConfig([], d_model=dim, dropout=config.dropout), config.num_heads, config.ffn_dim
        self.encoder = nn.ModuleList(EncoderLayer(*sizes) for _ in range(config.encoder_layers))
        self.anchors = nn.Parameter(spread_anchors(config.num_queries).logit())
        self.anchor_position, self.wave_scale = mlp(2 * dim, dim, dim), mlp(dim, dim, dim)
        self.reference_size, self.bbox_predictor = mlp(dim, dim, 2), mlp(dim, dim, dim, 4)
        self.decoder = nn.ModuleList(
            DecoderLayer(config, config.detr_decoder or not i) for i in range(config.decoder_layers)
        )
        self.query_positions = (
            nn.Parameter(torch.zeros(config.num_queries, dim)) if config.detr_decoder else None
        )
        self.decoder_norm, self.phrase_head = nn.LayerNorm(dim), PhraseHead(config)
        pass_centres(*self.anchor_position[::2])
        # At first no box moves, and no wave is scaled.
        for head, value in (self.bbox_predictor, 0), (self.reference_size, 0), (self.wave_scale, 1):
            nn.init.zeros_(head[-1].weight)  # type: ignore[arg-type]
            nn.init.constant_(head[-1].bias, value)  # type: ignore[arg-type]

    def forward(
        self,
        images: Sequence[Tensor] | Tensor | None,
        token_ids: Sequence[Tensor] | Tensor,
        *,
        features: Sequence[Tensor] | None = None,
        noised: Sequence[Tensor] | None = None,
        padding: Padding | None = None,
    ) -> list[Prediction]:
        """Takes normalised images [3, height, width] of any sizes, and each one's caption, unpadded.

        The backbone's `features` of the images may stand for them. `noised` has each sample's extra anchors
        for denoising, [groups, targets, 4]. With `padding`, the features have one shape, and the captions
        one length.
        """
        if features is None:
            features = [self.backbone(image[None])[0] for image in (() if images is None else images)]
        if len(features) != len(token_ids) or not features:
            raise ValueError(
                f"each image needs one caption, but there are {len(features)} and {len(token_ids)}"
            )
        if self.config.detr_decoder and any(map(len, noised or ())):
            raise ValueError("denoising needs a decoder whose boxes are changes to their anchors")
        token_ids = list(token_ids)
        noised = [self.anchors.new_empty(0, 0, 4)] * len(features) if noised is None else noised
        count, lengths = self.config.num_queries, [len(ids) for ids in token_ids]
        pairs = [count + boxes.shape[0] * boxes.shape[1] for boxes in noised]
        cells: Sequence[Tensor | None] = [None] * len(features)
        visible = None
        if padding:
            cells, outside = padding.cells(rows := features[0].shape[1]).unbind(), padding.outside(rows)
            visible = F.pad(~outside.flatten(1), (0, lengths[0]), value=True)
        memory, texts = self._encode(features, token_ids, pairs, cells, visible)
        inside = None if visible is None else visible.repeat_interleave(count, 0, output_size=sum(pairs))
        keys, key_ranges = [self.phrase_head.keys(text) for text in texts], self._query_ranges(noised)

        learned = widen(self.anchors).sigmoid()
        anchors = torch.cat([part for groups in noised for part in (learned, *groups)])
        is_noised = torch.cat([torch.arange(n, device=anchors.device) >= count for n in pairs])
        x, text_mask = self.modalities + is_noised[:, None, None] * self.noised_content, inside
        boxes, logits = [], []
        for index, layer in enumerate(self.decoder):
            x = layer(x, *self._positions(x, anchors, scaled=index > 0), key_ranges, memory, text_mask)
            image_queries, text_queries = fusion.norm(self.decoder_norm, x).unbind(1)
            start = torch.zeros_like(anchors) if self.config.detr_decoder else anchors.logit(_EPS)
            boxes.append((start + self.bbox_predictor(image_queries)).sigmoid())
            logits.append(self.phrase_head(text_queries, keys, pairs))
            anchors = boxes[-1].detach()
            chosen = torch.cat([_text_mask(each, max(lengths)) for each in logits[-1]])
            text_mask = chosen | is_noised[:, None]
            text_mask = text_mask if inside is None else torch.cat([inside[:, : -lengths[0]], text_mask], 1)
        own_logits = map(torch.stack, zip(*logits, strict=True))
        return [Prediction(*own) for own in zip(torch.stack(boxes).split(pairs, 1), own_logits, strict=True)]

    def _encode(
        self,
        features: Sequence[Tensor],
        token_ids: Sequence[Tensor],
        pairs: list[int],
        cells: Sequence[Tensor | None],
        visible: Tensor | None,
    ) -> tuple[Memory, Sequence[Tensor]]:
        """Also returns each sample's text tokens."""
        words = fusion.norm(self.text_norm, fusion.linear(self.text_projection, self.text_encoder(token_ids)))
        words = F.dropout(words, self.config.dropout, self.training) + self.modalities[1]
        dim, device = self.config.d_model, words.device
        tokens, positions, centres = [], [], []
        for grid, text, own in zip(
            features, words.split([len(ids) for ids in token_ids]), cells, strict=True
        ):
            image = fusion.conv(self.input_projection, grid.movedim(0, 2)[None]).flatten(0, 2)
            tokens += [image + self.modalities[0], text]
            positions += [
                sine_positions(grid.shape[1], grid.shape[2], dim, device, own),
                torch.zeros_like(text),
            ]
            centres += [
                waves(cell_centres(grid.shape[1], grid.shape[2], device, own), dim // 2),
                positions[-1],
            ]
        lengths, x = [len(part) for part in tokens], torch.cat(tokens)
        starts, placed = [0, *accumulate(lengths)][::2], torch.cat(positions).to(x.dtype)
        sizes = [end - start for start, end in pairwise(starts)]
        mask = separate(sizes, sizes, device) if visible is None else Blocks(len(sizes), visible)
        for layer in self.encoder:
            x = layer(x, placed, mask)
        key_ranges = masks.full([0, *accumulate(2 * n for n in pairs)], starts).to(device)
        places = placed if self.config.detr_decoder else torch.cat(centres).to(x.dtype)
        return Memory(x, places, key_ranges), x.split(lengths)[1::2]

    def _query_ranges(self, noised: Sequence[Tensor]) -> Mask:
        """A query sees its sample's learned pairs, and its own noised group if it is in one."""
        if not any(map(len, noised)):
            queries = [2 * self.config.num_queries] * len(noised)
            return separate(queries, queries, self.anchors.device)
        rows, sizes, end = [], [], 0
        for boxes in noised:
            learned = [end, end := end + 2 * self.config.num_queries]
            rows.append([learned, [end, end]])
            rows += [[learned, [end, end := end + 2 * boxes.shape[1]]] for _ in boxes]
            sizes += [2 * self.config.num_queries] + [2 * boxes.shape[1]] * len(boxes)
        ranges = torch.tensor(rows, dtype=torch.int32, device="cpu")
        return ranges.repeat_interleave(torch.tensor(sizes, device="cpu"), 0).to(self.anchors.device)

    def _positions(self, x: Tensor, anchors: Tensor, scaled: bool) -> tuple[Tensor, Tensor]:
        """Each pair's position for self-attention, and each query's waves, which a small box sharpens."""
        dim = self.config.d_model
        every = waves(torch.cat([anchors[:, :2].flip(1), anchors[:, 2:]], 1), dim // 2)
        sharpness = (self.reference_size(x).sigmoid() / anchors[:, None, 2:].clamp(min=0.01)).flip(2)
        centre = every[:, None, :dim] * sharpness.repeat_interleave(dim // 2, 2)
        centre = centre * self.wave_scale(x) if scaled else centre
        position = self.anchor_position(every.to(x.dtype))
        if self.query_positions is not None:
            position = (position.view(-1, *self.query_positions.shape) + self.query_positions).flatten(0, 1)
        return position, centre.to(x.dtype)


def _text_mask(logits: Tensor, length: int) -> Tensor:
    """For the last `length` keys of a sample. A pair that has no phrase sees all its caption."""
    chosen = phrase_tokens(logits[:, :-1]) | (logits.argmax(1, keepdim=True) == logits.shape[1] - 1)
    return F.pad(chosen, (length - chosen.shape[1], 0), value=True)
