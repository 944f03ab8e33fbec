"""How Florence-2 is trained."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import metrics
from ...data.dataset import DETECTION, Dataset, Sample, expect_only
from ...data.fields import Problems
from ...data.images import load_image
from ...nn.transformer import PostNormLayer
from ..training.bins import bin_loss
from ..training.flips import Flip
from ..training.recipe import Recipe
from ..training.settings import Settings
from ..training.validation import finding, has_masks, mean_losses
from .bart import Stack
from .predictor import Florence2Predictor
from .targets import AS_WRITTEN, TAGS, Query, Targets
from .tasks import COMMON_NAMES
from .weights import native_layers

_PARTS = {"vision_tower": "backbone", "multi_modal_projector": "encoder"}
_PARTS |= {"language_model.encoder": "encoder", "language_model.decoder": "decoder"}
_NEEDS = {
    "detect": "boxes with categories or phrases",
    "ground": "boxes with categories or phrases",
    "segment": "polygons",
    "caption": "captions",
    "ocr": "annotations with a 'text'",
}


class Example(NamedTuple):
    pixels: Tensor
    queries: list[Query]


@dataclass(frozen=True)
class Florence2Settings(Settings):
    tasks: tuple[str, ...] = ()


class Florence2Recipe(Recipe[Example]):
    settings_type = Florence2Settings
    defaults: ClassVar = {"learning_rate": 1e-5}
    scratch_defaults: ClassVar = {"learning_rate": 1e-3, "dropout": 0, "blur": 0.01, "queries": 4}
    rates: ClassVar = {"backbone": 1.0, "encoder": 1.0, "decoder": 1.0, "embeddings": 1.0}
    unadapted = ("lm_head",)  # it is tied to the embeddings
    weight_decay, max_gradient_norm = 0.01, 1

    model: Florence2Predictor

    def __init__(self, model: Florence2Predictor, dataset: Dataset, settings: Florence2Settings) -> None:
        super().__init__(model, dataset, settings)
        for layer in model.module.modules():
            if isinstance(layer, Stack | PostNormLayer):
                layer.dropout = settings.dropout
            if isinstance(layer, PostNormLayer):
                layer.activation_dropout = settings.dropout
        model.image_size = settings.image_size or model.image_size
        self._positions = model.module.config.text.max_position_embeddings
        self._room = self._positions - model.image_tokens(None)
        self._targets = Targets(model.vocabulary, dataset)
        self.tags = self._tags(settings.tasks)
        if self.tags == [AS_WRITTEN] and settings.flips != "none":
            raise ValueError("a flip would falsify answers as they are written; give a --task, or no flips")

    def part_of(self, name: str) -> str:
        return next((part for start, part in _PARTS.items() if name.startswith(start)), "embeddings")

    def peer_names(self, layer: str) -> list[str]:
        return native_layers(layer)

    def check(self, dataset: Dataset) -> None:
        problems, source = Problems(dataset.source), Targets(self.model.vocabulary, dataset)
        if self.tags != [AS_WRITTEN]:
            expect_only("<OCR>" if "<OCR>" in self.tags else DETECTION, dataset)
        if not any(self._teaches(source, tag) for tag in self.tags):
            raise ValueError(f"{dataset.source} has nothing for the tasks {', '.join(self.tags)}")
        for sample in dataset.samples:
            # A token is at least a byte.
            grounded = sample.caption if "<CAPTION_TO_PHRASE_GROUNDING>" in self.tags else None
            if len((sample.exchange[0] if sample.exchange else grounded or "").encode()) > 64:
                with problems.of(f"image {sample.id}"):
                    self._queries(source, sample, Flip(sample.size), random.Random(0), len(TAGS))
        problems.raise_any()

    def example(self, sample: Sample, chance: random.Random, progress: float = 0) -> Example:
        return self._example(self._targets, sample, Flip.drawn(self.settings.flips, sample, chance), chance)

    def weights(self, example: Example) -> dict[str, float]:
        return {"tokens": sum(len(self._labels(query)) for query in example.queries)}

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        module, device, words = self.model.module, self.model.device, self.model.vocabulary
        bart, queries = module.language_model, [query for example in examples for query in example.queries]
        images = module.image_tokens(torch.cat([example.pixels for example in examples]).to(device))
        if not queries:
            return {"tokens": images.sum() * 0}

        def embedded(rows: list[list[int]]) -> Sequence[Tensor]:
            ids = torch.tensor([i for row in rows for i in row], device=device)
            return bart.embed(ids).split([len(row) for row in rows])

        owners = (image for image, each in zip(images.unbind(), examples, strict=True) for _ in each.queries)
        prompts = [torch.cat(x) for x in zip(owners, embedded([x.prompt for x in queries]), strict=True)]
        labels, start = [self._labels(query) for query in queries], bart.config.decoder_start_token_id
        log_probs = bart(prompts, embedded([[start, *row[:-1]] for row in labels])).float().log_softmax(1)
        wanted = torch.tensor([i for row in labels for i in row], device=device)
        first, last = words.locations.start, words.locations.stop
        is_place = (wanted >= first) & (wanted < last)
        text = -log_probs.gather(1, wanted[:, None])[~is_place].sum()
        places = bin_loss(log_probs[:, first:last][is_place], wanted[is_place] - first, self.settings.blur)
        return {"tokens": text + places}

    def validate(self, dataset: Dataset) -> dict[str, float]:
        model, source = self.model, Targets(self.model.vocabulary, dataset)
        lengths = [0]

        def example(sample: Sample, chance: random.Random) -> Example:
            made = self._example(source, sample, Flip(sample.size), chance)
            lengths.extend(len(query.answer) for query in made.queries)
            return made

        figures = mean_losses(self, dataset, example)
        # A model that has yet to learn to stop would go on for a thousand tokens.
        limit: dict[str, Any] = {"max_new_tokens": min(2 * max(lengths) + 16, self._positions)}
        has = {tag for tag in self.tags if self._teaches(source, tag)}
        if AS_WRITTEN in has and len(asked := {x.exchange[0] for x in dataset.samples if x.exchange}) == 1:
            has = asked & {"<OD>", "<OCR>"}
        if "<OPEN_VOCABULARY_DETECTION>" in has:
            figures |= finding(self, dataset, **limit)
        elif "<OD>" in has:
            results = model.predict_many([sample.path for sample in dataset.samples], task="<OD>", **limit)
            figures |= self.scored(dataset, results, "f1")
        if "<REFERRING_EXPRESSION_SEGMENTATION>" in has and has_masks(dataset):
            figures["mask_F1"] = finding(self, dataset, masks=True, **limit)["mask_F1"]
        if "<OCR>" in has:
            figures |= metrics.evaluate(model, dataset, "ocr", **limit)
        return figures

    def _tags(self, tasks: Sequence[str]) -> list[str]:
        if not tasks and any(sample.exchange for sample in self.dataset.samples):
            return [AS_WRITTEN]
        teaching = [tag for tag in TAGS if self._teaches(self._targets, tag)]
        if not tasks:
            spans = any(each.spans for sample in self.dataset.samples for each in sample.instances)
            likely = "ocr", "ground" if spans else "detect", "caption"
            tasks = [next((name for name in likely if {*COMMON_NAMES[name]} & {*teaching}), "detect")]
        chosen, known = set[str](), ("all", *COMMON_NAMES, *TAGS)
        for task in tasks:
            if task not in known:
                raise ValueError(f"there is no task {task!r}; there are {', '.join(known)}")
            if not (tags := set(TAGS if task == "all" else COMMON_NAMES.get(task, [task])) & {*teaching}):
                needs = f", which needs {_NEEDS[task]}" if task in _NEEDS else ""
                others = ", ".join(teaching) or "none"
                raise ValueError(f"{self.dataset.source} cannot teach {task}{needs}; it can teach {others}")
            chosen |= tags
        return [tag for tag in TAGS if tag in chosen]

    @staticmethod
    def _teaches(source: Targets, tag: str) -> bool:
        chance = random.Random(0)
        return any(
            query.answer
            for sample in source.dataset.samples
            for query in source.queries(tag, sample, Flip(sample.size), chance)
        )

    def _example(self, source: Targets, sample: Sample, flip: Flip, chance: random.Random) -> Example:
        pixels = self.model.preprocessing.apply(flip.image(load_image(sample.path)), self.model.image_size)
        return Example(pixels, self._queries(source, sample, flip, chance, self.settings.queries))

    def _queries(
        self, source: Targets, sample: Sample, flip: Flip, chance: random.Random, count: int
    ) -> list[Query]:
        """Each is of a task drawn at random, so that one with many regions does not crowd out the rest."""
        streams, queries = [source.queries(tag, sample, flip, chance) for tag in self.tags], list[Query]()
        while streams and len(queries) < count:
            if (query := next(stream := chance.choice(streams), None)) is None:
                streams.remove(stream)
            elif len(query.prompt) > self._room:
                raise ValueError(
                    f"its prompt makes {len(query.prompt)} tokens, and the image leaves {self._room}; "
                    "shorten the caption, or lower --image-size"
                )
            else:
                queries.append(query)
        return queries

    def _labels(self, query: Query) -> list[int]:
        """An answer that is cut off does not teach the model to stop there."""
        return [self.model.vocabulary.bos, *query.answer, self.model.vocabulary.eos][: self._positions]
