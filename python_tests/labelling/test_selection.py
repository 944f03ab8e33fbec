"""Phrases, rescoring and agreement."""

import math
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from visionkern.labelling.proposals import Proposal, phrases_of
from visionkern.labelling.rescoring import Clip
from visionkern.labelling.selection import Rules, select


def strip(left, right, score=0.9, model=0, phrase="cat", likeness=1):
    return Proposal(phrase, (left, 0, right, 10), score, (model,), likeness)


def test_a_phrase_is_listed_once_with_all_its_places():
    caption = "A photo of a black cat on the left of The Black Cat and two dogs"
    found = {text: [caption[slice(*x)] for x in spans] for text, spans in phrases_of(caption).items()}
    assert found == {"black cat": ["black cat", "Black Cat"], "dogs": ["dogs"]}


@given(st.text(max_size=60))
def test_spans_lie_in_any_caption(caption):
    assert all(
        text and caption[start:end].strip()
        for text, spans in phrases_of(caption).items()
        for start, end in spans
    )


def test_suppression_is_within_a_phrase_and_low_scores_go():
    found = [strip(0, 10, 0.5), strip(1, 10), strip(0, 10, 0.4, phrase="dog"), strip(50, 60, 0.29)]
    accepted, review = select(found, 1, Rules())
    assert [(x.phrase, x.score) for x in accepted] == [("cat", 0.9), ("dog", 0.4)] and not review


@pytest.mark.parametrize(("image", "kept"), [(0.29, 0), (0.31, 2)])
def test_an_image_is_kept_by_its_own_likeness_and_its_crops(image, kept):
    found = [strip(0, 10, likeness=0.2), strip(20, 30, likeness=0.4), strip(40, 50, 0.1)]
    assert len(select(found, image, Rules())[0]) == kept


def test_models_agree_above_an_iou_of_four_fifths():
    first = [strip(0, 100, 0.75), strip(200, 300), strip(400, 500)]
    second = [strip(0, 84, 0.25 + 0.125, 1), strip(200, 280, model=1), strip(400, 500, model=1, phrase="dog")]
    (accepted,), review = select(first + second, 1, Rules(agree=2))
    assert accepted.models == (0, 1) and accepted.box == pytest.approx((0, 0, 100 - 16 / 3, 10))
    assert len(review) == 4 and all(len(x.models) == 1 for x in review)


@given(
    st.lists(st.tuples(st.integers(0, 6), st.floats(0.3, 1), st.integers(0, 2)), max_size=12),
    st.integers(1, 3),
)
def test_no_model_agrees_with_itself_and_no_box_is_lost(rows, agree):
    found = [strip(left, left + 20, score, model) for left, score, model in rows]
    accepted, review = select(found, 1, Rules(iou_threshold=1, agree=agree))
    assert all(len(set(x.models)) == len(x.models) >= agree for x in accepted)
    assert sum(len(x.models) for x in accepted + review) == len(found)


def test_likeness_is_clips_cosine(clip_folder, photos):
    texts, clip = (
        ["a cat", "a dog on a long sofa", "er", "on", "x y"],
        Clip(str(clip_folder), torch.device("cpu")),
    )
    inputs = transformers.CLIPProcessor.from_pretrained(clip_folder)(
        photos, texts, padding=True, return_tensors="pt"
    )
    out = transformers.CLIPModel.from_pretrained(clip_folder)(**inputs)
    wanted = (2.5 * out.image_embeds @ out.text_embeds.T).clamp(0, 1)
    torch.testing.assert_close(clip.likeness(photos, texts), wanted)
    assert wanted.any() and clip.likeness([photos[0].resize((4000, 1))], ["cat " * 500]).shape == (1, 1)


@pytest.mark.parametrize(("relabel", "phrase", "likeness"), [(False, "cat", 0.25), (True, "dog", 0.5)])
def test_a_score_is_the_geometric_mean(clip_folder, photos, relabel, phrase, likeness):
    with mock.patch.object(
        Clip, "likeness", return_value=torch.tensor([[0.75, 0, 0], [0, 0.25, 0.5]])
    ) as asked:
        clip = Clip(str(clip_folder), torch.device("cpu"))
        whole, (found,) = clip.rescored(photos[0], "a cat, a dog", ["cat", "dog"], [strip(3, 9.5)], relabel)
    assert (whole, found.phrase, found.score) == (0.75, phrase, pytest.approx(math.sqrt(0.9 * likeness)))
    assert [image.size for image in asked.call_args.args[0]] == [photos[0].size, (7, 10)]
