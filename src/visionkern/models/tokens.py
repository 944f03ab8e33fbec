"""What the families' tokenizers share."""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def keep_literal(tokenizer: Tokenizer) -> None:
    """Nothing is padded or cut, and "</s>" in a user's text is only text. A copy forgets the last."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True


def learned_tokenizer(texts: Iterable[str], specials: Sequence[str], most: int) -> Tokenizer:
    """Byte-level BPE for a new model, which spells any other text too. `specials` get the first ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=most, special_tokens=list(specials), initial_alphabet=alphabet, show_progress=False
    )
    # A word is one token at the start of a text, and another after a space.
    forms = (form for text in sorted(set(texts)) for form in (text, f" {text}"))
    tokenizer.train_from_iterator(forms, trainer)
    return tokenizer
