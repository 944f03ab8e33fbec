"""Every task's target, read back by the parser that prediction uses."""

import random
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import visionkern as vk
from python_tests.peers import florence2 as peer
from visionkern.data.dataset import Category, Dataset, Instance, Sample
from visionkern.models.florence2.parse import Answer
from visionkern.models.florence2.targets import TAGS, Targets
from visionkern.models.florence2.tasks import TASKS
from visionkern.models.training.flips import Flip

SIZE = 200, 100
CATEGORIES = Category(1, "cat", "cat"), Category(2, "sign", "a <loc_5> sign"), Category(3, "dog", "dog")
TRIANGLE, QUAD = [10, 10, 90, 10, 50, 80], [120, 22, 180, 20, 178, 40, 122, 42]
CAT = Instance((10, 10, 90, 80), 0, ((2, 5),), segmentation=[TRIANGLE])
SIGN = Instance((120, 20, 180, 42), 1, ((11, 15),), segmentation=[QUAD], text="Straße 5 </s>")
CROWD = Instance((0, 0, 50, 50), 0, ((2, 5),), crowd=True)
CAPTION = "A cat by a sign."


def taught(florence, tag, *instances, caption=None, axes=()):
    """Each prompt as text, with its answer."""
    sample, words = Sample(0, Path("0.png"), SIZE, instances, caption), florence.vocabulary
    source = Targets(words, Dataset("", (sample,), CATEGORIES))
    return {
        words.decode(query.prompt[1:-1]): Answer(words, query.answer, [0] * len(query.answer), SIZE)
        for query in source.queries(tag, sample, Flip(SIZE, axes), random.Random(0))
    }


def shapes(answer, tag):
    return [
        (x.label, pytest.approx(x.points.flatten().tolist(), abs=0.11))
        for x in answer.instances(TASKS[tag].form)
    ]


def test_every_released_task_has_targets():
    assert set(TAGS) == TASKS.keys() - {"generate"} and len(TAGS) == 15


@pytest.mark.parametrize(
    ("tag", "caption", "wanted"),
    [
        ("<OD>", None, [("a <loc_5> sign", SIGN.box), ("cat", CAT.box)]),
        ("<DENSE_REGION_CAPTION>", CAPTION, [("cat", CAT.box), ("sign", SIGN.box)]),
        ("<REGION_PROPOSAL>", None, [("", CAT.box), ("", SIGN.box)]),
        ("<CAPTION_TO_PHRASE_GROUNDING>", CAPTION, [("cat", CAT.box), ("sign", SIGN.box)]),
        ("<OCR_WITH_REGION>", None, [(SIGN.text, QUAD)]),
    ],
)
def test_tasks_of_the_whole_image(florence, tag, caption, wanted):
    ((prompt, answer),) = taught(florence, tag, SIGN, CROWD, CAT, caption=caption).items()
    assert prompt == TASKS[tag].template.format(caption)
    assert shapes(answer, tag) == [(label, list(points)) for label, points in wanted]


@pytest.mark.parametrize(
    ("tag", "caption", "wanted"),
    [
        *((tag, CAPTION, {CAPTION}) for tag in TAGS[:3]),
        ("<OCR>", None, {SIGN.text}),
        ("<REGION_TO_OCR>", None, {SIGN.text}),
        ("<REGION_TO_CATEGORY>", None, {"cat", "a <loc_5> sign"}),
        ("<REGION_TO_DESCRIPTION>", CAPTION, {"cat", "sign"}),
    ],
)
def test_tasks_of_text(florence, tag, caption, wanted):
    answers = taught(florence, tag, CAT, SIGN, caption=caption).values()
    assert {answer.text(TASKS[tag].form) for answer in answers} == wanted


@pytest.mark.parametrize(
    ("tag", "wanted"),
    [
        ("<OPEN_VOCABULARY_DETECTION>", ("cat", list(CAT.box))),
        ("<REFERRING_EXPRESSION_SEGMENTATION>", ("", TRIANGLE)),
    ],
)
def test_a_name_is_asked_beside_an_absent_one(florence, tag, wanted):
    answers = taught(florence, tag, CAT)
    assert shapes(answers.pop(TASKS[tag].template.format("cat")), tag) == [wanted]
    assert [answer.tokens for answer in answers.values()] == [[]]


def test_a_region_is_asked_as_prediction_asks_and_its_outline_starts_at_the_top_left(florence):
    backwards = Instance(CAT.box, 0, segmentation=[[50, 80, 90, 10, 10, 10]])
    ((prompt, answer),) = taught(florence, tag := "<REGION_TO_SEGMENTATION>", backwards).items()
    assert prompt == "What is the polygon mask of region <loc_50><loc_100><loc_450><loc_800>"
    assert shapes(answer, tag) == [("", TRIANGLE)]


@given(
    st.lists(st.tuples(*[st.floats(-20, 90)] * 2, *[st.floats(21, 150)] * 2), max_size=5),
    st.sets(st.integers(0, 1)),
)
def test_any_boxes_come_back_within_a_bin(florence, rows, axes):
    instances = [Instance((x, y, x + w, y + h), 0) for x, y, w, h in rows]
    (answer,) = taught(florence, "<OD>", *instances, axes=tuple(axes)).values()
    found = [each.points.flatten() for each in answer.instances("boxes")]
    assert len(found) == len(rows)
    for each in instances:
        corners = torch.tensor(each.box).view(2, 2).clamp(min=0).minimum(torch.tensor(SIZE))
        for axis in axes:
            corners[:, axis] = SIZE[axis] - corners[:, axis].flip(0)
        assert min((box - corners.flatten()).abs().max() for box in found) < 0.11


@pytest.mark.parametrize("layout", ["native", "microsoft"])
def test_transformers_opens_a_saved_folder(florence_peer, photos, tmp_path, layout):
    source = florence_peer[0]
    if layout == "microsoft":
        source = peer.write_microsoft(source, tmp_path / "microsoft", peer.small_tokenizer())
    (ours := vk.load(source)).save(tmp_path / "out")
    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "out", backend="pil")
    assert not any(loading.values())
    options = {"max_new_tokens": 12, "num_beams": 1}
    unused = list(range(ours.vocabulary.size, model.config.text_config.vocab_size)) or None
    wanted = ours.predict(photos[1], task="<OD>", **options).generations[0].token_ids
    assert peer.generate(model, processor, photos[1], "<OD>", suppress_tokens=unused, **options) == wanted
