"""What CPT asks of a scorer, and what the supplied ones share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeGuard, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from ...checks import not_finite
from ...data.images import ImageLike, load_image
from ...guard import finishing
from ...runtime import gate
from ...runtime.modes import with_modes
from .settings import Cloze, expect_words

# Gives logits [images, words] for each word in the text's blank.
Scorer = Callable[[Sequence[Image.Image], Cloze, Sequence[str]], Any]
T = TypeVar("T")


class TokenScorer(nn.Module, ABC):
    """A scorer with a vocabulary. It reads images apart from text, so many texts share that work."""

    kind: ClassVar[str]  # in a saved folder
    reads_ahead: ClassVar[bool]  # whether it sees the text after the blank

    image_size: Any

    @abstractmethod
    def encode(self, images: Sequence[Image.Image]) -> Any:
        """The work on RGB images that no text changes."""

    @abstractmethod
    def logits(self, encoded: Any, text: Cloze) -> Tensor:
        """[images, vocabulary] for the blank."""

    @abstractmethod
    def text_ids(self, text: Cloze) -> list[int]:
        """Refuses a text that is too long."""

    @abstractmethod
    def word_tokens(self, text: Cloze, word: str) -> list[int]:
        """The tokens of a word that fills the blank; none if the vocabulary cannot spell it."""

    @abstractmethod
    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that the constructor takes."""

    def word_ids(self, text: Cloze, words: Sequence[str]) -> list[int]:
        expect_words(words)
        ids = []
        for word in words:
            if len(tokens := self.word_tokens(text, word)) != 1:
                found = f"makes {len(tokens)} tokens" if tokens else "is not in the vocabulary"
                raise ValueError(
                    f"the word {word!r} {found} of {type(self).__name__}, but the blank holds one token; "
                    "use a common word such as 'red'"
                )
            ids += tokens
        if len(set(ids)) < len(ids):
            raise ValueError(f"two of {list(words)} are the same token; give each colour its own word")
        return ids

    def forward(self, images: Sequence[ImageLike], text: Cloze, words: Sequence[str]) -> Tensor:
        if not isinstance(text, Cloze):
            raise TypeError(f"text must be a Cloze, as in Cloze('a photo in ', ' color'), not {text!r:.60}")
        if not isinstance(images, list | tuple) or not images:
            raise TypeError("images must be a list of one or more images")
        ids = self.word_ids(text, words)
        return self.logits(self.encode([load_image(image) for image in images]), text)[:, ids].float()


def in_halves(scorer: Scorer) -> TypeGuard[TokenScorer]:
    """Whether `encode` and `logits` may stand in for its call. They skip its hooks and `forward`."""
    return isinstance(scorer, TokenScorer) and gate.is_builtin(scorer)


def ask(scorer: Scorer, images: list[Image.Image], texts: Sequence[Cloze], words: list[str]) -> Tensor:
    """Checked logits, float32 [texts, images, words], where the scorer left them."""
    if in_halves(scorer):
        encoded = scorer.encode(images)
        answers = [scorer.logits(encoded, text)[:, scorer.word_ids(text, words)] for text in texts]
    else:
        answers = [scorer(list(images), text, list(words)) for text in texts]
    return torch.stack([_checked(answer, (len(images), len(words))) for answer in answers])


def module_of(scorer: Scorer) -> nn.Module:
    if not callable(scorer):
        raise TypeError(
            "a scorer is a ViltScorer, a Florence2Scorer or a callable (images, text, words) -> logits, "
            f"not {scorer!r:.60}"
        )
    return scorer if isinstance(scorer, nn.Module) else nn.Module()


def in_mode(module: nn.Module, work: Callable[[], T], *, training: bool) -> T:
    """Gradients and dropout on or off, and each part as it was afterwards."""
    modes = [(part, part.training) for part in module.modules()]

    def switched() -> T:
        module.train(training)
        return with_modes(work, grad=training)

    def restore() -> None:
        for part, mode in modes:
            part.training = mode

    return finishing(switched, restore)


def _checked(answer: Any, shape: tuple[int, int]) -> Tensor:
    wanted = f"the scorer must return logits [images, words], here {list(shape)}"
    try:
        logits = torch.as_tensor(answer).float()
    except (RuntimeError, TypeError, ValueError):
        raise TypeError(f"{wanted}, not {answer!r:.60}") from None
    if logits.shape != shape:
        raise ValueError(f"{wanted}, not {list(logits.shape)}")
    if not logits.isfinite().all():
        raise not_finite("the scorer's logits")
    return logits
