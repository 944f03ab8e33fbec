"""What an image is asked at a visit, and how it is placed on a canvas."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import visionkern as vk
from visionkern.data.annotations import read_dataset
from visionkern.data.checkpoint import Checkpoint
from visionkern.data.dataset import Category, Dataset, Instance, Sample
from visionkern.models import sentences
from visionkern.models.tokens import learned_tokenizer
from visionkern.models.training.phrases import Phrases
from visionkern.models.yolo_world.mosaic import composed
from visionkern.models.yolo_world.recipe import YoloWorldRecipe

BOX = 1, 1, 9, 9
NAMES = "dog", "puppy", "spoon", "bridge", "piano", "cloud", "DOG "


def sample(*instances, **fields):
    return Sample(0, Path("0.png"), (10, 10), instances, **fields)


def phrases(*samples):
    return Phrases(Dataset("", samples, tuple(Category(i, x, x) for i, x in enumerate(NAMES))))


def test_a_class_is_absent_only_where_that_is_known():
    def absent(each):
        return set(phrases(each).absent([each], 9, random.Random(0)))

    crowded = sample(Instance(BOX, 6), Instance(BOX, 1, crowd=True))
    assert absent(crowded) == {"spoon", "bridge", "piano", "cloud"}
    assert absent(replace(crowded, absent=frozenset({2}))) == {"spoon"}


def test_a_caption_takes_negatives_from_the_others_but_not_for_a_noun_of_its_own():
    samples = [
        sample(Instance(BOX, spans=((0, len(x)),)), caption=x) for x in ("a tall man", "the man", "two kites")
    ]
    assert phrases(*samples).absent(samples[:1], 9, random.Random(0)) == []  # all are of one picture
    samples = [replace(each, path=Path(f"{i}.png")) for i, each in enumerate(samples)]
    assert phrases(*samples).absent(samples[:1], 9, random.Random(0)) == ["two kites"]


def test_a_phrase_that_is_not_fully_labelled_is_no_whole_answer():
    each = sample(Instance(BOX, 0), Instance(BOX, 2), incomplete=frozenset({2}))
    assert list(phrases(each).complete(each)) == ["dog"]
    assert not phrases(each).complete(replace(each, exhaustive=False))


@pytest.mark.hub
def test_hard_negatives_are_near_in_meaning():
    source, chance = phrases(each := sample(Instance(BOX, 0))), random.Random(0)
    source.learn_likeness(sentences.SentenceEncoder(Checkpoint(sentences.DEFAULT_SOURCE)))
    drawn = Counter(text for _ in range(500) for text in source.negatives(each, ["dog"], chance))
    assert sum(drawn.values()) == 500 and len(drawn) == 5 and drawn["puppy"] > 140


@pytest.mark.hub
def test_yolo_world_takes_a_sentence_encoder_and_remembers_it(train, data, tmp_path):
    train("yolo-world-n", "--from-scratch", "--text-encoder", sentences.DEFAULT_SOURCE, "--steps", 1)
    rows = vk.load(tmp_path / "out").embed(["a dog", "a puppy", "a spoon", "a spoon on a very long table"])
    assert rows.shape == (4, 384) and rows[0] @ rows[1] > 0.7 > rows[0] @ rows[2]
    torch.testing.assert_close(vk.load(tmp_path / "out").embed(["a dog"]), rows[:1])


def test_a_learned_tokenizer_is_the_same_every_time_and_spells_anything():
    first, second = (learned_tokenizer(texts, ["<s>"], 400) for texts in (NAMES, NAMES[::-1]))
    assert first.to_str() == second.to_str() and len(first.encode("puppy piano").ids) == 2
    assert first.decode(first.encode("Straße 猫").ids) == "Straße 猫"


@given(
    st.sampled_from([1, 4]), st.integers(20, 200), st.integers(20, 200), st.randoms(note_method_calls=False)
)
def test_boxes_stay_on_their_pixels(count, width, height, chance):
    box = [width // 4, height // 4, width * 3 // 4, height * 3 // 4]
    images = [Image.new("RGB", (width, height)) for _ in range(count)]
    for index, image in enumerate(images):
        image.paste((255, 60 * index, 0), box)
    boxes = torch.tensor([box] * count).float()
    canvas, placed, seen = composed(images, boxes, torch.arange(count), (128, 96), 0.5, chance)
    for index in seen.nonzero()[:, 0].tolist():
        own = (canvas - torch.tensor([1, 60 * index / 255, 0])).abs().amax(2) < 0.02
        rows, columns = own.nonzero().T
        blur = 1.5 + 0.75 * 128 / max(width, height)
        if len(rows):
            drawn = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
            assert (drawn - placed[index]).abs().max() <= blur
        else:
            assert (placed[index, 2:] - placed[index, :2]).min() <= 2 * blur


@pytest.mark.parametrize("weight", [0, 1, None])
def test_model_labels_teach_boxes_only_as_far_as_they_are_trusted(yolo_files, clip_folder, data, weight):
    dataset = read_dataset(data, split="train")
    dataset = replace(dataset, samples=tuple(replace(each, model_labelled=True) for each in dataset.samples))
    settings = YoloWorldRecipe.settings_type(1, image_size=(96, 64), queries=80, model_box_weight=weight)
    recipe = YoloWorldRecipe(vk.load(yolo_files[2], text_encoder=clip_folder), dataset, settings)
    examples = [recipe.example(each, random.Random(i)) for i, each in enumerate(dataset.samples)]
    assert all(len(each.texts) == len(set(each.texts)) == 3 for each in examples)
    losses = recipe.train()(examples)
    assert losses["region_text"] > 0 and (losses["ciou"] > 0) == (losses["dfl"] > 0) == (weight != 0)
