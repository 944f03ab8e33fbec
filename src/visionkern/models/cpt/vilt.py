"""ViLT's masked language head as a scorer, through transformers, which is imported when one is made."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...checks import expect_number
from ...data.checkpoint import Checkpoint
from ...data.errors import first_line
from ...data.saving import saving
from ...extras import needs_extra
from ..load import read_device
from .scorer import TokenScorer
from .settings import Cloze

DEFAULT_SOURCE = "dandelin/vilt-b32-mlm"

# transformers 4 tied these two, and kept only the second in safetensors. Version 5 reads only the first.
_BIAS, _OLD_BIAS = "mlm_score.decoder.bias", "mlm_score.bias"


class ViltScorer(TokenScorer):
    """`source` is a folder or hub id of a `ViltForMaskedLM`. `image_size` is the shorter side it sees."""

    kind, reads_ahead = "vilt", True

    def __init__(
        self,
        source: str | os.PathLike[str] = DEFAULT_SOURCE,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
        image_size: int | None = None,
    ) -> None:
        super().__init__()
        if image_size is not None:
            expect_number("image_size, the shorter side,", image_size, 32, 2048, whole=True)
        place = read_device(device)
        model, *readers = _read(os.path.expanduser(source), dtype)
        # In a tuple, since the gate takes a callable attribute for a patched method.
        self.model, self._readers = model.to(place), tuple(readers)
        self.image_size = int(image_size or self.processor.size["shortest_edge"])
        self.eval()

    @property
    def tokenizer(self) -> Any:
        return self._readers[0]

    @property
    def processor(self) -> Any:
        return self._readers[1]

    def encode(self, images: Sequence[Image.Image]) -> dict[str, Tensor]:
        # The processor caps the longer side, and rounds the shorter down to whole patches.
        most = int(1333 / 800 * self.image_size) / self.processor.size_divisor
        for image in images:
            if max(image.size) / min(image.size) > most:
                raise ValueError(
                    f"an image of {image.width} x {image.height} is too narrow for ViLT, which takes sides "
                    f"of up to {most:.3g} to 1; crop it"
                )
        inputs = self.processor(list(images), size={"shortest_edge": self.image_size}, return_tensors="pt")
        return dict(inputs.to(self.model.device, self.model.dtype))

    def logits(self, encoded: dict[str, Tensor], text: Cloze) -> Tensor:
        ids = self.text_ids(text)
        batch = torch.tensor([ids] * len(encoded["pixel_values"]), device=self.model.device)
        # ViLT shuffles its patches, which would change a prediction's rounding and the caller's generator.
        with torch.random.fork_rng(devices=[], enabled=not self.training):
            if not self.training:
                torch.default_generator.manual_seed(0)
            states = self.model.vilt(batch, **encoded).last_hidden_state
        return self.model.mlm_score(states[:, ids.index(self.tokenizer.mask_token_id)])

    def text_ids(self, text: Cloze) -> list[int]:
        start, blank, end = (getattr(self.tokenizer, f"{name}_token_id") for name in ("cls", "mask", "sep"))
        ids = [start, *self._tokens(text.before), blank, *self._tokens(text.after), end]
        if len(ids) > (most := self.model.config.max_position_embeddings):
            raise ValueError(
                f"the expression is too long: with its template it makes {len(ids)} tokens, and ViLT "
                f"reads at most {most}; shorten it"
            )
        return ids

    def word_tokens(self, text: Cloze, word: str) -> list[int]:
        tokens = self._tokens(word)
        return [] if self.tokenizer.unk_token_id in tokens else tokens

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        with saving(Path(folder).expanduser(), overwrite) as scratch:
            for part in self.model, self.tokenizer, self.processor:
                part.save_pretrained(scratch)

    def _tokens(self, text: str) -> list[int]:
        encoded = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return encoded["input_ids"]


def _read(source: str, dtype: torch.dtype) -> tuple[Any, Any, Any]:
    checkpoint = Checkpoint(source)
    if (kind := checkpoint.config.get("model_type")) != "vilt":
        raise checkpoint.error(f"its model_type is {kind!r}, and ViltScorer takes one like {DEFAULT_SOURCE}")
    with needs_extra("cpt", "ViltScorer"):
        from transformers import BertTokenizer, ViltForMaskedLM, ViltImageProcessorPil, logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # its report would call the bias lost
    try:
        loaded: Any = ViltForMaskedLM.from_pretrained(source, dtype=dtype, output_loading_info=True)
        tokenizer = BertTokenizer.from_pretrained(source)
        processor = ViltImageProcessorPil.from_pretrained(source)
    except Exception as error:  # neither the hub's errors nor the tokenizers' share a base
        raise checkpoint.error(f"ViLT cannot be loaded: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
    model, report = loaded
    missing = {name for name in report["missing_keys"] if "pool" not in name}
    if _BIAS in missing and _OLD_BIAS in report["unexpected_keys"]:
        model.mlm_score.decoder.bias.data.copy_(
            next(x for name, x in checkpoint.tensors() if name == _OLD_BIAS)
        )
        missing.remove(_BIAS)
    # transformers would go on with random weights, or with an empty vocabulary.
    if missing:
        raise checkpoint.error(f"it lacks {min(missing)}; use a masked language model like {DEFAULT_SOURCE}")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise checkpoint.error("it has neither tokenizer.json nor vocab.txt")
    return model, tokenizer, processor
