"""CPT end to end, with a small scorer that learns here to name the colours of shapes."""

import copy
import importlib.util
import random
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import visionkern as vk
from visionkern.cpt import CPT, PALETTE, Settings, search_alpha, search_colors, tune
from visionkern.data.dataset import Dataset, Instance, Sample
from visionkern.metrics import evaluate
from visionkern.models.cpt.examples import read_examples
from visionkern.models.cpt.recipe import _rate, lessons

_Y, _X = abs(np.mgrid[-4:5, -4:5])
SHAPES = {"square": _X < 9, "ring": np.maximum(_X, _Y) > 2, "cross": np.minimum(_X, _Y) < 2}
WORDS = ["red", "blue", "green", "none"]
CELL = 14


class Namer(nn.Module):
    """Attends to the cell with the shape that the text names, or to all if it names none."""

    def __init__(self):
        super().__init__()
        self.shape = nn.Sequential(
            nn.Conv2d(1, 12, 7), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(12, 3)
        )
        self.colour = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, len(WORDS)))

    def logits(self, pixels):
        """[images, shapes, words] of uint8 [images, height, width, 3]."""
        cells = (pixels / 255).unflatten(2, (3, CELL)).permute(0, 2, 4, 1, 3)
        attention = self.shape(cells.flatten(0, 1).amax(1, keepdim=True)).view(-1, 3, 3).softmax(1)
        return attention.mT @ self.colour(cells.amax((3, 4)))

    def forward(self, images, text, words):
        named = [i for i, name in enumerate(SHAPES) if name in text.before] or [0, 1, 2]
        pixels = np.stack([image.resize((3 * CELL, CELL)) for image in images])
        logits = self.logits(torch.tensor(pixels))[:, named].mean(1)
        return logits[:, [WORDS.index(word) for word in words]]


def scene(chance, shades=((200, 200, 200),) * 3):
    """Pixels with each shape in a cell of its own, and the shapes' masks and boxes."""
    pixels, masks, boxes = np.zeros((CELL, 3 * CELL, 3), np.uint8), np.zeros((3, CELL, 3 * CELL), bool), []
    for mask, shape, cell, shade in zip(masks, SHAPES.values(), chance.permutation(3), shades, strict=True):
        x, y = (chance.integers(1, 5, 2) + np.array([cell * CELL, 0])).tolist()
        mask[y : y + 9, x : x + 9] = shape
        pixels[mask] = shade
        boxes.append((x, y, x + 9, y + 9))
    return pixels, masks, boxes


@pytest.fixture(scope="module")
def namer():
    """It sees shapes of one colour each, and never a tint or a region."""
    torch.manual_seed(0)
    scorer, chance = Namer(), np.random.default_rng(0)
    answers = chance.integers(0, 4, (400, 3))
    pure = np.array([PALETTE.get(word, (200, 200, 200)) for word in WORDS])[answers]
    shades = 200 + (pure - 200) * chance.uniform(0.4, 1, (400, 3, 1))
    pixels = torch.tensor(np.stack([scene(chance, three)[0] for three in shades]))
    optimizer = torch.optim.Adam(scorer.parameters(), 0.02)
    for batch in torch.randint(400, (200, 16)):
        optimizer.zero_grad()
        F.cross_entropy(scorer.logits(pixels[batch]).mT, torch.tensor(answers)[batch]).backward()
        optimizer.step()
    return scorer


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """One for each shape of eight images."""
    folder, chance, listed = tmp_path_factory.mktemp("shapes"), np.random.default_rng(1), []
    for index in range(8):
        pixels, _, boxes = scene(chance)
        Image.fromarray(pixels).save(path := folder / f"{index}.png")
        for name, box in zip(SHAPES, boxes, strict=True):
            listed.append(Sample(len(listed), path, (3 * CELL, CELL), (Instance(box),), f"the {name}"))
    return listed


def accuracy(model, use_masks=False):
    chance, right = np.random.default_rng(2), []
    for _ in range(15):
        pixels, masks, boxes = scene(chance)
        order = chance.permutation(3)
        regions = (masks if use_masks else np.array(boxes))[order]
        result = model.predict(pixels, [f"the {name}" for name in SHAPES], regions=regions)
        right += (result.boxes[::3] == torch.tensor(boxes)).all(1).tolist()
    return np.mean(right)


@pytest.mark.parametrize("colors", ["red", ["red", "blue"], ["red", "blue", "green"]])
@pytest.mark.parametrize("use_masks", [False, True])
def test_naming_colours_is_enough_to_ground(namer, colors, use_masks):
    assert accuracy(CPT(namer, colors=colors), use_masks) >= 0.9


def test_an_untrained_scorer_guesses():
    assert accuracy(CPT(Namer())) < 0.6


def test_evaluation(namer, samples):
    regions = {}
    for sample in samples:
        regions.setdefault(sample.path, []).append(sample.instances[0].box)
    figures = evaluate(CPT(namer), Dataset("shapes", tuple(samples), ()), "referring", regions=regions)
    assert figures == {"accuracy": 1}


def test_the_search_mends_shades_that_the_scorer_names_otherwise(namer):
    assert accuracy(CPT(namer, colors={"red": PALETTE["blue"], "blue": PALETTE["red"]})) < 0.4
    found = search_colors(namer, WORDS[:3], step=128, finest=32)
    assert [np.argmax(found[word]) for word in ("red", "green", "blue")] == [0, 1, 2]
    assert accuracy(CPT(namer, colors=found), use_masks=True) >= 0.9


def test_the_search_for_an_opacity(namer, samples):
    def coarse(images, text, words):
        return namer([image.point(lambda value: round(value / 10) * 10) for image in images], text, words)

    found = search_alpha(CPT(coarse), samples, [0.004, 0.5])
    assert list(found.items()) == [(0.5, 1), (0.004, 1 / 3)]  # a tint that is not seen leaves a tie


def test_tuning_teaches_a_new_shade_and_is_saved(namer, samples, tmp_path):
    model = CPT(copy.deepcopy(namer).eval(), colors={"red": PALETTE["blue"]})
    model.scorer.shape.requires_grad_(False)
    assert accuracy(model) < 0.4
    losses = tune(model, samples, shots=4, steps=60, learning_rate=0.05)
    assert len(losses) == 60 and losses[-1] < losses[0] / 4 and accuracy(model) >= 0.9
    assert model.settings.contrast and not model.scorer.training
    assert torch.equal(model.scorer.shape[0].weight, namer.shape[0].weight)
    model.save(tmp_path)
    again = CPT.load(tmp_path, scorer=Namer())
    question = {
        "image": samples[0].path,
        "prompt": "the ring",
        "regions": [x.instances[0].box for x in samples],
    }
    assert again.settings == model.settings and again.predict(**question) == model.predict(**question)
    for scorer, message in (None, "your own module"), (nn.Linear(1, 1), "does not load into"):
        with pytest.raises(vk.CheckpointError, match=message):
            CPT.load(tmp_path, scorer=scorer)


def test_tuning_follows_its_seed_alone(namer, samples):
    def run(seed):
        scorer = copy.deepcopy(namer)
        scorer.colour.insert(1, nn.Dropout())
        before, steps = torch.get_rng_state(), []
        losses = tune(CPT(scorer), samples, shots=2, steps=3, seed=seed, on_step=lambda *x: steps.append(x))
        assert torch.equal(before, torch.get_rng_state()) and steps == list(enumerate(losses, 1))
        torch.rand(1)
        return losses

    assert run(0) == run(0) != run(1)


def test_tuning_needs_no_extra_and_bounds_the_copies_of_a_pass(namer, samples, monkeypatch):
    for name in "accelerate", "peft", "scipy", "transformers":
        monkeypatch.setitem(sys.modules, name, None)
    for name in "visionkern.cpt", "visionkern.train.loop", "visionkern.models.cpt.recipe":
        spec = importlib.util.find_spec(name)  # as at a first import
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    scorer, copies = copy.deepcopy(namer), []
    scorer.register_forward_pre_hook(lambda _, inputs: copies.append(len(inputs[0])))
    right, wrong = (sample.instances[0].box for sample in samples[:2])
    tune(CPT(scorer), samples[:1], regions={samples[0].path: [right, wrong] * 5}, steps=1)
    assert copies == [4, 4, 2]


def test_the_rate_warms_up_and_decays():
    assert [_rate(step, 500) for step in (0, 49, 50, 275, 499)] == [1 / 50, 1, 1, 0.5, 1 / 450]


@pytest.mark.parametrize("colors", ["red", ["red", "blue"]])
def test_lessons_pair_the_right_regions_colour_with_one_none(namer, samples, colors):
    settings = Settings(colors, contrast=True)
    example = read_examples(CPT(namer), samples, None, settings)[1]
    assert example.ious.tolist() == [0, 1, 0] and example.text.before == "the ring is in "
    answers = set()
    for seed in range(10):
        (members, answer), (others, none) = lessons(example, settings, random.Random(seed))
        assert members[answer] == 1 and 1 not in others and settings.words[none] == "none"
        answers.add(answer)
    assert len(answers) == len(settings.colors)


def test_a_caption_of_several_phrases_gives_each_apart(namer, samples):
    square, ring, cross = (sample.instances[0] for sample in samples[:3])
    instances = replace(square, spans=((0, 8),)), replace(ring, spans=((12, 18),)), cross
    sample = replace(samples[0], caption="a square by a ring", instances=instances)
    examples = read_examples(CPT(namer), [sample], None, Settings())
    assert [x.text.before for x in examples] == ["a square is in ", "a ring is in "]
    assert [x.ious.tolist() for x in examples] == [[1, 0, 0], [0, 1, 0]]


def test_bad_tuning(namer, samples):
    model, first = CPT(copy.deepcopy(namer)), samples[0]
    for given, options, message in (
        ([], {}, "one or more"),
        (samples, {"shots": 99}, "from 1 to 24"),
        (samples, {"steps": 0}, "steps must be"),
        ([first], {}, "teaches nothing"),
        ([replace(first, caption=None)], {}, "sample 0: it has no caption"),
        ([replace(first, size=(99, 99))], {}, "upright image"),
        ([first], {"regions": {}}, "no entry"),
        ([first], {"regions": {first.path: [[0, 0, 2, 2]]}}, "no region has an IoU"),
    ):
        with pytest.raises(ValueError, match=message):
            tune(model, given, **options)
    assert not model.settings.contrast
    with pytest.raises(TypeError, match="trainable parameters"):
        tune(CPT(namer.forward), samples)
    with pytest.raises(ValueError, match="float32"):
        tune(CPT(Namer().half()), samples)
