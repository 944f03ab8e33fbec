"""A tiny ViLT with random weights, in the folder that transformers writes."""

import torch
import transformers

from .random_weights import randomise

_TEXT = (
    "[PAD] [UNK] [CLS] [SEP] [MASK] . [ ] mask a photo the is in color none red blue yellow purple green "
    "orange pink brown ##ish cat dog left square ring cross"
)
WORDS = _TEXT.split()


def make(folder, kind=transformers.ViltForMaskedLM):
    """Returns the model and processor."""
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    images = transformers.ViltImageProcessorPil(size={"shortest_edge": 64})
    processor = transformers.ViltProcessor(images, tokenizer)
    config = transformers.ViltConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        image_size=64,
    )
    torch.manual_seed(0)
    model = randomise(kind(config))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def mask_logits(model, processor, image, sentence):
    inputs = processor(images=image, text=sentence, return_tensors="pt")
    return model(**inputs).logits[inputs["input_ids"] == processor.tokenizer.mask_token_id][0]
