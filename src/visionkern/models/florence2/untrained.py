"""A Florence-2 with random weights, and a tokenizer learned from the texts that it is to be trained on."""

import math
from collections.abc import Iterable
from dataclasses import replace

import torch
from PIL import Image
from torch import nn

from ...engine.settings import SearchSettings
from ..config import Preprocessing
from ..tokens import learned_tokenizer
from .config import Florence2Config, TextConfig, VisionConfig
from .modules import Florence2
from .predictor import Florence2Predictor
from .tasks import TASKS
from .vocabulary import BINS, Vocabulary

_TINY = Florence2Config(
    VisionConfig([16, 32, 64, 128], [1, 1, 1, 1], [1, 1, 2, 4], [1, 1, 2, 4], 4, 2.0, True, 0.0, 128),
    TextConfig(0, 128, 2, 2, 4, 4, 256, 256),
)
_SIZES = {"florence-2-tiny": (_TINY, 96), "florence-2-base": (Florence2Config(), 768)}


@torch.no_grad()
def untrained(name: str, texts: Iterable[str]) -> Florence2Predictor:
    config, side = _SIZES[name]
    texts = [*texts, *(task.template.format("") for task in TASKS.values())]
    words = Vocabulary(learned_tokenizer(texts, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], 16384))
    module = Florence2(replace(config, text=replace(config.text, vocab_size=words.size)))
    bart, dim = module.language_model, config.text.d_model
    for table in bart.shared, bart.encoder.embed_positions, bart.decoder.embed_positions:
        nn.init.normal_(table.weight, std=dim**-0.5)
    # Near locations start with near embeddings, so that what is learned of one holds for its neighbours.
    turns = torch.linspace(0, 1, BINS)[:, None] * torch.logspace(-1.5, 3.5, dim // 2, base=2)
    waves = (2 * math.pi * (turns + torch.rand(dim // 2))).repeat(1, 2)
    waves[:, dim // 2 :] += math.pi / 2
    bart.shared.weight[words.locations.start : words.locations.stop] = waves.sin() * (2 / dim) ** 0.5
    module.to(memory_format=torch.channels_last)
    bos, eos = words.bos, words.eos
    search = SearchSettings(eos, eos, bos, forced_bos_token_id=bos, forced_eos_token_id=eos)
    preprocessing = Preprocessing(side, int(Image.Resampling.BICUBIC))
    return Florence2Predictor(module.eval(), words, preprocessing, search)
