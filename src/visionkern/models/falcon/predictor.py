"""What Falcon Perception and Falcon OCR share."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

from ...data import saving
from ...engine.contexts import prefill_apart
from ...engine.request import Context, Request
from ...engine.settings import SearchSettings
from .. import weights
from ..frames import Framed
from ..generative import SAMPLING_OPTIONS, Generative
from ..steps import Encoded, Frame, Options, Output, Plan, Size
from .config import OCR_V15, PATCH, FalconConfig
from .decoder import FalconDecoder
from .framing import FRAMING_OPTIONS, Framing
from .modules import Falcon
from .vocabulary import Vocabulary

SEARCH_OPTIONS = ("max_new_tokens", "min_new_tokens", *SAMPLING_OPTIONS)


@dataclass(frozen=True)
class Search:
    """What a call asks of every generation."""

    settings: SearchSettings
    batch_size: int
    duplicate_distance: float = 0


class FalconPredictor(Generative[Plan, Frame, Context[Framed], Output, Framed]):
    encode_options = FRAMING_OPTIONS
    shortest_side: ClassVar[int]  # the default of min_image_size
    most_new_tokens: ClassVar[int]  # and of max_new_tokens
    special_tokens: ClassVar[tuple[str, ...]]  # beside those that all variants need

    module: Falcon
    _framing_defaults: Options = MappingProxyType({})

    def __init__(self, module: Falcon, vocabulary: Vocabulary) -> None:
        self.module, self.vocabulary = module, vocabulary
        for name in "end_of_image", "end_of_query", "end_of_text", *self.special_tokens:
            vocabulary[name]
        if (last := max(vocabulary.tokenizer.get_vocab().values())) >= (rows := module.config.vocab_size):
            raise ValueError(f"the weights embed {rows} tokens, but tokenizer.json has the id {last}")

    def _save(self, folder: Path) -> None:
        config = self.module.config
        tensors = weights.savable(self.module, lambda: Falcon(config, self.module.specials))
        saving.write(folder, tensors, config.to_json(), self.vocabulary.files)

    def _continue_first_release(self) -> None:
        """It ran OCR v1.5 by v1's recipe, and capped every image size."""
        if not self.module.config.prompts_by_kind:
            first = {name: getattr(FalconConfig, name) for name in OCR_V15}
            self.module.config = replace(self.module.config, **first)
        self._framing_defaults = {"max_pixels": FalconConfig.max_pixels}

    def _decoder(self) -> FalconDecoder:
        names = ("presence", "absence") if self.module.config.perception_heads else ()
        return FalconDecoder(self.module, [self.vocabulary[name] for name in names])

    def framing(self, options: Options) -> Framing:
        return Framing.of({**self._framing_defaults, **options}, self.shortest_side, self.module.config)

    def _frame_options(self, size: Size, options: Options) -> Options:
        shortest, longest, max_pixels = astuple(self.framing(options))
        return {"image_size": (longest, longest), "min_image_size": shortest, "max_pixels": max_pixels}

    def _encode(self, framed: Frame) -> Context[Framed]:
        assert isinstance(framed, Framed)  # `encode` takes no option that keeps a page whole
        context = self._context(framed)
        self._room(context.tokens + 1)
        # Its own key, or it could stand in for the same image under later weights.
        return replace(context, key=object(), stored=prefill_apart(self.engine.decoder, context))

    def _context(self, source: Framed | Encoded[Context[Framed]]) -> Context[Framed]:
        if isinstance(source, Encoded):
            return source.features
        tokens = len(self.module.specials.opening) + source.size[0] * source.size[1] // PATCH**2
        return Context(source, tokens, source.key)

    def _search(self, options: Options) -> Search:
        given = {"max_new_tokens": self.module.config.max_new_tokens or self.most_new_tokens, "top_k": 0}
        given |= {name: options[name] for name in (*SEARCH_OPTIONS, "loop_tokens") if name in options}
        eos, other = self.vocabulary["end_of_query"], self.vocabulary["end_of_text"]
        settings = SearchSettings(0, eos, other_eos_token_id=other, **given)  # type: ignore[arg-type]
        return Search(settings, options["batch_size"])

    def _request(self, context: Context[Framed], prompt: Sequence[int], search: Search) -> Request[Framed]:
        """An answer also ends where the model's positions do."""
        *lead, last = self.vocabulary["end_of_image"], *prompt
        most = min(search.settings.max_new_tokens, self._room(context.tokens + len(lead) + 1))
        fewest = min(search.settings.min_new_tokens, most)
        settings = replace(
            search.settings, decoder_start_token_id=last, max_new_tokens=most, min_new_tokens=fewest
        )
        dial = search.duplicate_distance
        return Request(context, settings, tuple(lead), search.batch_size, dial, self._sequels())

    def _sequels(self) -> Mapping[int, int]:
        return {}

    def _room(self, tokens: int) -> int:
        if tokens >= (positions := self.module.config.max_seq_len):
            raise ValueError(
                f"the image and the prompt make {tokens} tokens, which leaves none of this model's "
                f"{positions} positions for an answer; lower image_size or shorten the prompt"
            )
        return positions - tokens
