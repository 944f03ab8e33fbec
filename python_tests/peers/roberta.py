"""transformers' RoBERTa."""

import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from .random_weights import randomise

WORDS = (
    "red green blue square a the every There is picture with Find or in this image we see next to near and"
)


def make(folder, tiny=True):
    """Writes a checkpoint with its language-model head, and returns the encoder and the tokenizer."""
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [WORDS, f" {WORDS}", *WORDS.split()], 500, 1, False, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    )
    stored = json.loads(trained.to_str())["model"]
    tokenizer = transformers.RobertaTokenizer(vocab=stored["vocab"], merges=[*map(tuple, stored["merges"])])
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
    config = transformers.RobertaConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=130,
        type_vocab_size=1,
        hidden_dropout_prob=0.0,
        **sizes if tiny else {},
    )
    torch.manual_seed(0)
    model = randomise(transformers.RobertaForMaskedLM(config))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.roberta, tokenizer
