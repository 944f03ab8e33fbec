import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ...data.checkpoint import Checkpoint
from ...data.images import ImageLike, load_image, source_of
from ...data.result import Result
from ..predictor import Predictor
from ..steps import Encoded, Options, Prompt, Size, read_prompt
from . import files
from .painting import groups_of, tinted_copy
from .ranking import evidence, rank
from .regions import Detector, Regions, by_path, read_regions
from .scorer import Scorer, TokenScorer, module_of
from .settings import Cloze, Settings

_SETTINGS = tuple(each.name for each in fields(Settings))


@dataclass(frozen=True)
class _Plan:
    expressions: list[str]
    texts: list[Cloze]
    regions: object  # as the caller gave them
    settings: Settings
    threshold: float
    batch_size: int


class _Seen(NamedTuple):
    image: Image.Image
    detected: object = None  # what the detector gave, if it has run


class CPT(Predictor[_Plan, _Seen, _Seen, tuple[Regions, Tensor]]):
    """Finds which region an expression refers to, by tinting each and asking `scorer` for its colour.

    `detector` supplies regions where a call gives none: one of our models, which is given
    `detector_prompt` and `detector_options`, or a function of the image. `settings` are those of `Settings`.
    """

    family = "CPT"
    tasks = ("ground",)
    options = ("regions", "threshold", *_SETTINGS)

    def __init__(
        self,
        scorer: Scorer,
        detector: Detector | None = None,
        *,
        detector_prompt: Prompt = None,
        detector_options: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        if isinstance(scorer, Predictor):
            raise TypeError(
                "a scorer is a ViltScorer, a Florence2Scorer or a function; wrap a Florence-2 in one"
            )
        self.scorer, self.module, self.detector = scorer, module_of(scorer), detector
        self.detector_prompt = read_prompt(detector_prompt) or None
        self.detector_options = dict(detector_options or {})
        if isinstance(detector, Predictor):
            detector.predict_many([], self.detector_prompt, **self.detector_options)  # only checks them
        elif detector is not None and not callable(detector):
            raise TypeError(
                f"a detector is a model from vk.load or a function of the image, not {detector!r:.60}; "
                "give boxes and masks to predict, as regions="
            )
        elif self.detector_prompt or self.detector_options:
            raise TypeError("detector_prompt and detector_options need a detector from vk.load")
        self.settings = Settings()
        self.settings = self._settings(settings)
        self._texts(["it"], self.settings)

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        scorer: Scorer | None = None,
        detector: Detector | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "CPT":
        """Reads what `save` wrote. Code is not saved, so a scorer or detector of your own is given again."""
        return cls(**files.read(Checkpoint(os.fspath(folder)), device, dtype, scorer, detector))

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Predictor:
        return cls(**files.read(checkpoint, device, dtype))

    def _save(self, folder: Path) -> None:
        asked = {"prompt": self.detector_prompt, "options": self.detector_options}
        files.write(folder, self.settings, self.scorer, self.detector, asked)

    @property
    def device(self) -> torch.device:
        return self._weight().device

    @property
    def dtype(self) -> torch.dtype:
        return self._weight().dtype

    def _weight(self) -> Tensor:
        return next(self.module.parameters(), torch.empty(0, device="cpu"))  # a function has none

    def predict(
        self,
        image: ImageLike | Encoded[_Seen],
        prompt: Prompt = None,
        *,
        task: str | None = None,
        **options: Any,
    ) -> Result:
        """As for every model. `regions` may map each image's path to its own."""
        if isinstance(options.get("regions"), Mapping):
            options["regions"] = _own_regions(by_path(options["regions"]), image)
        return super().predict(image, prompt, task=task, **options)

    def predict_many(
        self,
        images: Iterable[ImageLike | Encoded[_Seen]] | str | os.PathLike[str],
        prompt: Prompt = None,
        *,
        prompts: Iterable[Prompt] | None = None,
        task: str | None = None,
        on_error: Literal["raise", "record"] = "raise",
        track: bool = False,
        **options: Any,
    ) -> Iterator[Result]:
        """As for every model. `regions` serves all the images, unless it maps each one's path to its own."""
        run, options = super().predict_many, options | {"task": task, "on_error": on_error}
        results = run(images, prompt, prompts=prompts, track=track, **options)  # checks the call
        if track or isinstance(images, str | os.PathLike) or not isinstance(options.get("regions"), Mapping):
            return results
        table = by_path(options["regions"])

        def one_by_one() -> Iterator[Result]:
            texts = repeat(prompt) if prompts is None else prompts
            for image, text in zip(images, texts, strict=prompts is not None):
                options["regions"] = _own_regions(table, image)
                yield from run([image], prompts=[text], **options)

        return one_by_one()

    def tint(self, image: ImageLike, regions: Any = None, **settings: Any) -> list[Image.Image]:
        """The copies that the scorer would be shown."""
        chosen, picture = self._settings(settings), load_image(image)
        found = self.candidates(picture, regions, chosen)
        return [tinted_copy(picture, found[members], chosen) for members in groups_of(found, chosen)]

    def candidates(self, image: Image.Image, regions: Any, settings: Settings) -> Regions:
        """The caller's regions, or else the detector's."""
        if isinstance(regions, Mapping):
            raise ValueError("regions has no entry for this image; a mapping finds images by their paths")
        if regions is not None:
            return read_regions(regions, image.size)
        return read_regions(self._detect(image), image.size, settings.max_regions)

    def clear_cache(self) -> None:
        super().clear_cache()
        if isinstance(self.detector, Predictor):
            self.detector.clear_cache()

    def _detect(self, image: Image.Image) -> Any:
        if isinstance(self.detector, Predictor):
            return self.detector.predict(image, self.detector_prompt, **self.detector_options)
        return self._expect_detector()(image)

    def _expect_detector(self) -> Any:
        if self.detector is None:
            raise ValueError(
                "CPT chooses among regions: pass regions= (boxes, masks or a Result), or give CPT a detector"
            )
        return self.detector

    def _settings(self, changes: Options) -> Settings:
        if unknown := changes.keys() - _SETTINGS:
            raise ValueError(f"CPT has no setting {min(unknown)!r}; it has {', '.join(_SETTINGS)}")
        return replace(self.settings, **changes)

    def _texts(self, expressions: list[str], settings: Settings) -> list[Cloze]:
        """The expressions' sentences, once the scorer is known to take them."""
        texts = [settings.cloze(expression) for expression in expressions]
        if isinstance(scorer := self.scorer, TokenScorer):
            if not (scorer.reads_ahead or settings.query_comes_first):
                raise ValueError(
                    f"{type(scorer).__name__} reads only up to the blank; put {{query}} before {{color}}"
                )
            for text in texts:
                scorer.text_ids(text)
                scorer.word_ids(text, settings.words)
        return texts

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        _expect_own_size(options)
        if not texts:
            raise ValueError("CPT needs a prompt: an expression such as 'the dog on the left'")
        if "regions" not in options:
            self._expect_detector()
        settings = self._settings({name: options[name] for name in _SETTINGS if name in options})
        given = options.get("regions"), settings, options.get("threshold", 0.0), options["batch_size"]
        return _Plan(texts, self._texts(texts, settings), *given)

    def _frame(self, image: Image.Image, options: Options) -> _Seen:
        _expect_own_size(options)
        return _Seen(image)

    def _encode(self, framed: _Seen) -> _Seen:
        return framed if self.detector is None else _Seen(framed.image, self._detect(framed.image))

    def _start(self, source: _Seen | Encoded[_Seen], size: Size, plan: _Plan) -> tuple[Regions, Tensor]:
        image, detected = source.features if isinstance(source, Encoded) else source
        if plan.regions is None and detected is not None:
            regions = read_regions(detected, size, plan.settings.max_regions)
        else:
            regions = self.candidates(image, plan.regions, plan.settings)
        return regions, evidence(self.scorer, image, regions, plan.texts, plan.settings, plan.batch_size)

    def _finish(self, output: tuple[Regions, Tensor], size: Size, plan: _Plan) -> Result:
        return rank(*output, plan.expressions, plan.settings.contrast, plan.threshold)


def _own_regions(table: Mapping[str, object], image: ImageLike | Encoded[_Seen]) -> object:
    path = source_of(image.image if isinstance(image, Encoded) else image)
    own = None if path is None else table.get(os.path.abspath(path))
    return {} if own is None else own  # `candidates` refuses a mapping


def _expect_own_size(options: Options) -> None:
    if "image_size" in options:
        raise ValueError("CPT tints an image at its own size; give image_size to the scorer or the detector")
