"""A tokenizer for a model that is trained from scratch."""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def learned_tokenizer(texts: Iterable[str], specials: Sequence[str], most: int) -> Tokenizer:
    """Byte-level BPE, so that it also spells what the texts never had. `specials` get the first ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=most, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    # A word is one token at the start of a text, and another after a space.
    tokenizer.train_from_iterator(
        (form for text in sorted(set(texts)) for form in (text, f" {text}")), trainer
    )
    return tokenizer
