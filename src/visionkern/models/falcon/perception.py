"""Falcon Perception: from names or a sentence to boxes and masks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from ...checks import expect_number
from ...data.result import Generation, Result
from ...engine.request import Answer, Context
from ..detr.framing import corners
from ..frames import Framed, Picture
from ..steps import Decoding, Encoded, Options, Size
from .decoder import BOX, MASK, VERDICT
from .framing import FRAMING_OPTIONS
from .predictor import SEARCH_OPTIONS, FalconPredictor, Search
from .segmenter import LONGEST_CANVAS, MASK_OPTIONS, Masking, Segmenter

INSTRUCTION = "Segment these expressions in the image:"


@dataclass(frozen=True)
class _Plan:
    task: str
    texts: list[str]
    prompts: list[list[int]]
    search: Search
    threshold: float
    masking: Masking


@dataclass
class _Instance:
    query: int
    score: float
    box: list[float]  # x, y, height and width, as fractions of the image
    seg_token: Tensor | None = None  # an answer that is cut off may end before it


class DetectionPredictor(FalconPredictor[_Plan, Framed, Decoding[Context[Framed]]]):
    family = "Falcon Perception 300M"
    tasks: ClassVar[tuple[str, ...]] = ("detect", "ground")
    options: ClassVar[tuple[str, ...]] = "threshold", "duplicate_distance", *FRAMING_OPTIONS, *SEARCH_OPTIONS
    shortest_side, most_new_tokens = 256, 2048
    special_tokens: ClassVar[tuple[str, ...]] = ("start_of_query", "REF_SEG", "presence", "absence")

    def _plan(self, task: str, texts: list[str], options: Options) -> _Plan:
        if not texts:
            raise ValueError(f"{self.family} needs a prompt that says what to find, such as 'dog'")
        if task == "ground" and len(texts) > 1:
            raise ValueError(f"ground takes one sentence, not {len(texts)}; detect takes several")
        expect_number("duplicate_distance", distance := options.get("duplicate_distance", 0), 0, 1)
        masking = Masking.of(options, self.framing(options).longest)
        if task != "segment" and masking.iou_threshold is not None:
            raise ValueError("iou_threshold compares masks, so it needs task='segment'")
        if task == "segment" and masking.longest > LONGEST_CANVAS:
            raise ValueError(f"masks need an image_size of at most {LONGEST_CANVAS}, not {masking.longest}")
        words = self.vocabulary
        opening = [*words.encode(INSTRUCTION), words["start_of_query"]]
        prompts = [[*opening, *words.encode(text.strip()), words["REF_SEG"]] for text in texts]
        search = replace(self._search(options), duplicate_distance=float(distance))
        return _Plan(task, texts, prompts, search, options.get("threshold", 0.0), masking)

    def _frame(self, image: Picture, options: Options) -> Framed:
        return self.framing(options).frame(image, self.device)

    _frame_on_device = _frame

    def _start(
        self, source: Framed | Encoded[Context[Framed]], size: Size, plan: _Plan
    ) -> Decoding[Context[Framed]]:
        context = self._context(source)
        requests = [self._request(context, prompt, plan.search) for prompt in plan.prompts]
        return self._submit(requests, context)

    def _finish(self, output: Decoding[Context[Framed]], size: Size, plan: _Plan) -> Result:
        answers, generations, found = output.answers(), [], []
        for query, (text, answer) in enumerate(zip(plan.texts, answers, strict=True)):
            present, absent = answer.notes[1, VERDICT]
            presence = float((present - absent).sigmoid())
            best, instances = answer.best, self._instances(query, answer, presence)
            generations.append(Generation(text, list(best.tokens[1:]), presence, best.truncated))
            found += [each for each in instances if each.score >= plan.threshold]
        result = Result(truncated=any(each.truncated for each in generations), generations=generations)
        result.scores = torch.tensor([each.score for each in found], dtype=torch.float32)
        result.class_ids = torch.tensor([each.query for each in found], dtype=torch.int64)
        if plan.task == "segment":
            cache, features = self.engine.features, answers[0].features
            segmenter = Segmenter(self.module, self._graphs(), cache, output.kept, features, plan.masking)
            tokens = [each.seg_token for each in found]
            kept, result.masks = segmenter.masks(tokens, result.scores, result.class_ids, size)
            found = [found[i] for i in kept]
            result.scores, result.class_ids = result.scores[kept], result.class_ids[kept]
        fractions = torch.tensor([each.box for each in found], dtype=torch.float32).view(-1, 4)
        result.boxes = corners(fractions[:, [0, 1, 3, 2]]) * torch.tensor(size * 2)
        result.labels = [plan.texts[each.query] for each in found]
        if plan.task == "ground":
            result.spans = [[(0, len(plan.texts[0]))] for _ in found]
        return result

    def _instances(self, query: int, answer: Answer, presence: float) -> list[_Instance]:
        """No grammar binds the model. A box is a centre and the next size, and takes the next seg token."""
        specials, found = self.module.specials, []
        seg = self.vocabulary["seg"] if self.module.config.do_segmentation else None
        centre: list[float] = []
        score, open_box = 0.0, None
        for token, chance, box, notes in _steps(answer):
            if token == specials.coord:
                centre, score, open_box = box[:2], presence * chance, None
            elif token == specials.size and centre:
                found.append(open_box := _Instance(query, score, centre + box[2:]))
                centre = []
            elif token == seg and open_box:
                open_box.seg_token, open_box = notes[MASK], None
        return found


class SegmentationPredictor(DetectionPredictor):
    family = "Falcon Perception"
    tasks = (*DetectionPredictor.tasks, "segment")
    options = (*DetectionPredictor.options, *MASK_OPTIONS)
    special_tokens = (*DetectionPredictor.special_tokens, "seg")

    def _sequels(self) -> Mapping[int, int]:
        """A centre or a size cannot be drafted: it is fed as the value that the step before it gives."""
        return {self.module.specials.size: self.vocabulary["seg"]}


def _steps(answer: Answer) -> Iterator[tuple[int, float, list[float], Tensor]]:
    """Each generated token with its probability, its box and its notes."""
    chances, notes = torch.tensor(answer.best.log_probs[1:]).exp().tolist(), answer.notes[1:]
    return zip(answer.best.tokens[1:], chances, notes[:, BOX].tolist(), notes, strict=True)
