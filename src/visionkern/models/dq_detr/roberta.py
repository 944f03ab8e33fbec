"""RoBERTa on packed captions, and its tokens."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn

from ...checks import expect_unicode
from ...data.checkpoint import Checkpoint
from ...data.dataset import Spans
from ...nn import fusion
from ...nn.attention import CrossAttention, Mask, separate
from ...nn.transformer import PostNormLayer
from ..tokens import keep_literal
from .config import TextConfig


class _Layer(PostNormLayer):
    def __init__(self, config: TextConfig) -> None:
        dim = config.hidden_size
        super().__init__(dim, config.intermediate_size, config.hidden_act, config.hidden_dropout_prob, 0)
        self.self_attn = CrossAttention(dim, config.num_attention_heads)
        self.self_attn_layer_norm = nn.LayerNorm(dim, config.layer_norm_eps)
        self.final_layer_norm.eps = config.layer_norm_eps

    def forward(self, x: Tensor, key_ranges: Mask) -> Tensor:
        x = self.add_norm(self.self_attn_layer_norm, x, self.self_attn(x, x, x, key_ranges))
        return self.feed_forward(x)


class Roberta(nn.Module):
    def __init__(self, config: TextConfig) -> None:
        super().__init__()
        self.config, dim = config, config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, dim)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, dim)
        self.token_type_embeddings = nn.Embedding(1, dim)
        self.embedding_norm = nn.LayerNorm(dim, config.layer_norm_eps)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, token_ids: Sequence[Tensor]) -> Tensor:
        """The states [tokens, dim] of all the captions, end to end."""
        device, first = next(self.parameters()).device, self.config.pad_token_id + 1
        places = torch.cat([torch.arange(first, first + len(ids)) for ids in token_ids]).to(device)
        x = self.word_embeddings(torch.cat(list(token_ids)).to(device)) + self.position_embeddings(places)
        x = fusion.norm(self.embedding_norm, x + self.token_type_embeddings(places.new_zeros(1)))
        x = F.dropout(x, self.config.hidden_dropout_prob, self.training)
        lengths = list(map(len, token_ids))
        key_ranges = separate(lengths, lengths, device)
        for layer in self.layers:
            x = layer(x, key_ranges)
        return x


class Caption(NamedTuple):
    text: str
    ids: Tensor
    offsets: Tensor  # [tokens, 2]: each token's characters, which are none for spaces, <s> and </s>
    words: Tensor  # [tokens, 2]: those of its whole word

    def covering(self, spans: Spans) -> Tensor:
        """Which tokens share a character with the spans."""
        starts, ends = torch.tensor(spans).view(-1, 2, 1).unbind(1)
        return (starts.maximum(self.offsets[:, 0]) < ends.minimum(self.offsets[:, 1])).any(0)

    def spans_of(self, tokens: Tensor) -> list[tuple[int, int]]:
        """The words of some tokens. Neighbouring words make one span."""
        spans: list[tuple[int, int]] = []
        for start, end in self.words[tokens].tolist():
            if spans and not self.text[spans[-1][1] : start].strip():
                start = spans.pop()[0]
            spans.append((start, end))
        return spans


class Captions:
    """Splits captions into tokens."""

    def __init__(self, tokenizer: Tokenizer, config: TextConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        keep_literal(tokenizer)
        if tokenizer.get_vocab_size() > config.vocab_size:
            raise ValueError(f"tokenizer.json has more tokens than the {config.vocab_size} that are embedded")

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, config: TextConfig) -> "Captions":
        try:
            tokenizer = Tokenizer.from_str(checkpoint.text("tokenizer.json") or "")
        except Exception as error:  # the library raises nothing narrower
            raise checkpoint.error(f"tokenizer.json is missing or damaged: {error}") from None
        return cls(tokenizer, config)

    def __reduce__(self) -> tuple[Any, ...]:
        return Captions, (self.tokenizer, self.config)  # see `keep_literal`

    def __call__(self, text: str) -> Caption:
        expect_unicode("caption", text)
        found = self.tokenizer.encode(text)
        if len(found) > self.config.max_tokens:
            raise ValueError(
                f"the caption {text!r:.60} makes {len(found)} tokens, and this model takes "
                f"{self.config.max_tokens}; shorten it"
            )
        offsets = [_trimmed(text, *span) for span in found.offsets]
        wholes = ((i is not None and found.word_to_chars(i)) or (0, 0) for i in found.word_ids)
        pairs = zip(offsets, (_trimmed(text, *span) for span in wholes), strict=True)
        # Scripts of wide characters put no spaces between words.
        words = [own if _is_wide(text[slice(*word)]) else word for own, word in pairs]
        return Caption(text, torch.tensor(found.ids), torch.tensor(offsets), torch.tensor(words))


def _is_wide(word: str) -> bool:
    return any(unicodedata.east_asian_width(character) == "W" for character in word)


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    start = end - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())
