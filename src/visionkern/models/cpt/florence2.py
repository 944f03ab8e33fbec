"""Florence-2 as a scorer. It fills no blanks, so it is made to begin a caption with the text before one."""

import os
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor

from ..florence2.predictor import Florence2Predictor
from ..florence2.tasks import TASKS
from ..load import load
from ..predictor import Predictor
from ..steps import Size, read_options
from .scorer import TokenScorer
from .settings import Cloze


class Florence2Scorer(TokenScorer):
    """`model` is a loaded Florence-2, whose weights are shared, or what `visionkern.load` takes."""

    kind, reads_ahead = "florence2", False

    def __init__(
        self,
        model: Predictor | str | os.PathLike[str] = "florence-2-base",
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        image_size: int | Size | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, Predictor):
            model = load(model, device=device, dtype=dtype)
        elif device is not None or dtype is not None:
            raise TypeError("this model is already loaded; give device and dtype to vk.load")
        if not isinstance(model, Florence2Predictor):
            raise TypeError(f"Florence2Scorer takes a Florence-2, not a {model.family}")
        self._held, self.model, self.training = (model,), model.module, model.module.training
        self.image_size = read_options(model, {"image_size": image_size}, ()).get("image_size")
        self.image_size = self.image_size or model.image_size
        vocabulary = model.vocabulary
        self._question = [vocabulary.bos, *vocabulary.encode(TASKS["<CAPTION>"].template), vocabulary.eos]
        model.image_tokens(self.image_size)  # refuses a size that does not fit

    @property
    def predictor(self) -> Florence2Predictor:
        """The gate would take a callable attribute for a patched method."""
        return self._held[0]

    def encode(self, images: Sequence[Image.Image]) -> Tensor:
        """The encoder never sees the text, so all but the decoder runs once an image."""
        predictor, bart = self.predictor, self.model.language_model
        pixels = torch.cat([predictor.preprocessing.apply(image, self.image_size) for image in images])
        tokens = self.model.image_tokens(pixels.to(predictor.device, predictor.dtype))
        question = torch.tensor(self._question, device=tokens.device)
        context = bart.encode([bart.prompt(image, question) for image in tokens])
        return context.unflatten(0, (len(images), -1))

    def logits(self, encoded: Tensor, text: Cloze) -> Tensor:
        bart, (count, length, _) = self.model.language_model, encoded.shape
        begun = bart.embed(torch.tensor(self.text_ids(text), device=encoded.device))
        states = bart.states([begun] * count, encoded.flatten(0, 1), [i * length for i in range(count + 1)])
        last = states.unflatten(0, (count, -1))[:, -1].contiguous()
        return bart.logits(last)[:, : self.predictor.vocabulary.size]  # later rows were never trained

    def text_ids(self, text: Cloze) -> list[int]:
        config, vocabulary = self.model.config.text, self.predictor.vocabulary
        # The space before the blank belongs to the word's token.
        ids = [config.decoder_start_token_id, vocabulary.bos, *self._tokens(text.before.rstrip())]
        if len(ids) > config.max_position_embeddings:
            raise ValueError(
                f"the expression is too long: with its template it makes {len(ids)} tokens, and Florence-2 "
                f"reads at most {config.max_position_embeddings}; shorten it"
            )
        return ids

    def word_tokens(self, text: Cloze, word: str) -> list[int]:
        return self._tokens(" " * text.before[-1:].isspace() + word)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        self.predictor.save(folder, overwrite=overwrite)

    def _tokens(self, text: str) -> list[int]:
        ids = self.predictor.vocabulary.encode(text)
        if max(ids, default=0) >= self.model.config.text.vocab_size:
            raise ValueError("the text holds a token that was added to the tokenizer but not to the weights")
        return ids
