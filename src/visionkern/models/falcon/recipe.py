"""What the training of Falcon Perception and of Falcon OCR share."""

import copy
import random
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...checks import expect_number
from ...data.dataset import Dataset, Sample
from ...data.fields import Problems
from ...data.images import load_image
from ...nn import fusion
from ..training.flips import Flip
from ..training.muon import MuonAdamW
from ..training.recipe import Recipe
from ..training.settings import Settings
from .config import PATCH
from .decoder import normalised
from .losses import gram_loss
from .modules import Falcon
from .predictor import FalconPredictor
from .sequences import UNTAUGHT, Document, key_ranges
from .teachers import Teacher, distillation_loss

_HEADS = "coord_", "size_", "proj_segm.", "conv_segm."
_ROOM = 64  # tokens that an image must leave for text


@dataclass
class Example:
    pixels: Tensor  # [height, width, 3] in -1..1
    document: Document
    boxes: Tensor = field(default_factory=lambda: torch.empty(0, 4))  # of the document's instances
    masked: list[int] = field(default_factory=list)  # those of them that have masks
    masks: Tensor = field(default_factory=lambda: torch.empty(0))
    upsampled: bool = False

    @property
    def grid(self) -> tuple[int, int]:
        return len(self.pixels) // PATCH, self.pixels.shape[1] // PATCH


@dataclass(frozen=True)
class FalconSettings(Settings):
    stage: str = "2"
    teachers: tuple[str, ...] = ()
    gram: float = 0
    muon: tuple[str, ...] = ("heads",)  # the parts whose matrices it trains
    upsample_ratio: int = 4
    upsampled: float = 1  # the share of images whose masks pass through the upsampler

    def __post_init__(self) -> None:
        super().__post_init__()
        expect_number("the Gram loss's weight", self.gram, 0, 1e6)
        expect_number("upsampled", self.upsampled, 0, 1)


class FalconRecipe(Recipe[Example]):
    settings_type = FalconSettings
    defaults: ClassVar = {"learning_rate": 2e-5, "queries": 8}
    scratch_defaults: ClassVar = {"learning_rate": 2e-3, "blur": 0.02, "muon": ("backbone", "heads")}
    rates: ClassVar = {"backbone": 1.0, "embeddings": 1.0, "heads": 1.0, "upsampler": 1.0}
    unadapted = "_encoder.embed", "itok_upsampler"
    weight_decay, max_gradient_norm = 0.01, 1

    model: FalconPredictor
    settings: FalconSettings

    def __init__(self, model: FalconPredictor, dataset: Dataset, settings: FalconSettings) -> None:
        module = model.module
        anchor = copy.deepcopy(module).requires_grad_(False) if settings.gram else None
        super().__init__(model, dataset, settings)
        if settings.stage == "distil" and not settings.teachers:
            raise ValueError("the stage distil needs a --teacher, such as facebook/dinov2-small")
        self.framing = model.framing({"image_size": settings.image_size} if settings.image_size else {})
        module.config = replace(
            module.config, max_image_size=self.framing.longest, max_pixels=self.framing.max_pixels
        )
        self.teachers = nn.ModuleList(teachers := [Teacher(source) for source in settings.teachers])
        self.aids["projections"] = nn.ModuleList(nn.Linear(module.config.dim, x.dim) for x in teachers)
        if anchor is not None:
            self.aids["anchor"] = anchor

    @abstractmethod
    def taught(
        self, sample: Sample, pixels: Tensor, flip: Flip, chance: random.Random, progress: float
    ) -> Example:
        """The example, of pixels that are already flipped."""

    def head_losses(self, examples: Sequence[Example], states: Sequence[Tensor]) -> dict[str, Tensor]:
        return {}

    def part_of(self, name: str) -> str | None:
        if name.endswith("_encoder.embed.weight"):
            return None  # the frequencies of the Fourier features
        if name.startswith(("tok_embeddings.", "output.")):
            return "embeddings"
        return "upsampler" if name.startswith("itok_") else "heads" if name.startswith(_HEADS) else "backbone"

    def optimizer(self) -> torch.optim.Optimizer:
        groups, parts = self.groups(), () if self.settings.lora else self.settings.muon
        for group in groups:
            group["muon"] = group["part"] in parts and group["params"][0].ndim > 1
        return MuonAdamW(groups, betas=(0.9, 0.98))

    def check(self, dataset: Dataset) -> None:
        positions, problems = self.model.module.config.max_seq_len, Problems(dataset.source)
        for sample in dataset.samples:
            width, height = self.framing.in_patches(self.framing.bounded(sample.size))
            with problems.of(f"image {sample.id}"):
                if (patches := width * height // PATCH**2) + _ROOM > positions:
                    raise ValueError(
                        f"its {patches} patches fill the {positions} positions; lower --image-size"
                    )
        problems.raise_any()

    def example(self, sample: Sample, chance: random.Random, progress: float = 0) -> Example:
        flip = Flip.drawn(self.settings.flips, sample, chance)
        framed = self.framing.frame(flip.image(load_image(sample.path)), torch.device("cpu"))
        pixels = normalised(framed, torch.float32, torch.device("cpu"))
        if self.settings.stage == "distil":
            return self.image_alone(pixels)
        return self.taught(sample, pixels, flip, chance, progress)

    def image_alone(self, pixels: Tensor) -> Example:
        return Example(pixels, Document.of_image(self.model.vocabulary, patches_in(pixels), ()))

    def weights(self, example: Example) -> dict[str, float]:
        weights = {"text": float(sum(label != UNTAUGHT for label in example.document.labels))}
        weights |= {"distillation": 1} if self.teachers else {}
        return weights | ({"gram": 1} if self.settings.gram else {})

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        module, device = self.model.module, self.model.device
        packed = _states(module, examples)
        labels = torch.tensor([label for each in examples for label in each.document.labels], device=device)
        logits = fusion.linear(module.output, packed[taught := labels != UNTAUGHT])
        losses = {"text": F.cross_entropy(logits.float(), labels[taught], reduction="sum")}
        states = packed.split([len(each.document.ids) for each in examples])
        pairs = [(each, self.patch_states(each, its)) for each, its in zip(examples, states, strict=True)]
        if self.teachers:
            losses["distillation"] = sum(
                distillation_loss(project(patches), teacher(each.pixels.to(device), each.grid))
                for teacher, project in zip(self.teachers, self.aids["projections"].children(), strict=True)
                for each, patches in pairs
            )  # type: ignore[assignment]
        if self.settings.gram:
            anchor = self.aids["anchor"]
            assert isinstance(anchor, Falcon)
            bare = [self.image_alone(each.pixels) for each in examples]
            with torch.no_grad():
                anchored = _states(anchor, bare).split([len(each.document.ids) for each in bare])
            with torch.autocast(device.type, enabled=False):
                held = zip(pairs, anchored, strict=True)
                changes = [gram_loss(patches, self.patch_states(each, its)) for (each, patches), its in held]
            losses["gram"] = self.settings.gram * torch.stack(changes).sum()
        return losses | self.head_losses(examples, states)

    def patch_states(self, example: Example, states: Tensor) -> Tensor:
        return states.narrow(0, len(self.model.module.specials.opening), patches_in(example.pixels))


def patches_in(pixels: Tensor) -> int:
    return pixels.numel() // (3 * PATCH**2)


def _states(module: Falcon, examples: Sequence[Example]) -> Tensor:
    device, documents = module.freqs_cis_golden.device, [each.document for each in examples]
    values = [torch.zeros(len(each.ids), 4) for each in documents]
    for each, rows in zip(examples, values, strict=True):
        centres = torch.tensor(each.document.centres, dtype=torch.int64)
        rows[centres] = rows[centres + 1] = each.boxes
    return module.packed_states(
        [each.pixels for each in examples],
        [len(each.ids) for each in documents],
        torch.tensor([token for each in documents for token in each.ids], device=device),
        torch.cat(values).to(device) if module.config.perception_heads else None,
        torch.tensor([time for each in documents for time in each.times]),
        key_ranges(documents).to(device),
    )
