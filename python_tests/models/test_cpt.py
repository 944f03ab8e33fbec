"""CPT's interface, with scorers whose answers are known."""

import math

import numpy as np
import pytest
import torch
from PIL import Image

import visionkern as vk
from visionkern.cpt import CPT, PALETTE, Cloze, search_colors

IMAGE = Image.new("RGB", (30, 10))
BOXES = [[0, 0, 10, 10], [10, 0, 20, 10], [20, 0, 30, 10]]
MASKS = np.arange(30)[None, None].repeat(10, 1) // 10 == np.arange(3)[:, None, None]
PLACES = {"left": 5, "middle": 15, "right": 25}


def pointer(images, text, words):
    """Looks at the pixel that the text names: 2 for the word of its tint, or for "none" without one."""
    x = PLACES.get(text.before.split()[0], 5)
    tints = {tuple(round(value * 127 / 255) for value in rgb): word for word, rgb in PALETTE.items()}
    return [[2 * (tints.get(image.getpixel((x, 5)), "none") == word) for word in words] for image in images]


@pytest.mark.parametrize("colors", ["red", ["blue", "red"], list(PALETTE)])
@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_scores_are_the_softmax_of_each_regions_colour(colors, batch_size):
    result = CPT(pointer, colors=colors).predict(IMAGE, " middle one ", regions=BOXES, batch_size=batch_size)
    assert result.boxes.tolist() == [BOXES[1], BOXES[0], BOXES[2]]
    torch.testing.assert_close(result.scores, torch.tensor([2.0, 0, 0]).softmax(0))
    assert (result.labels, result.spans) == ([" middle one "] * 3, [[(1, 11)]] * 3)
    assert result.masks is None and result.size == IMAGE.size
    assert vk.Result.from_dict(result.to_dict()) == result and result.plot().width == 30


def test_contrast_sets_a_colour_against_the_rest_of_its_copy():
    model, e = CPT(pointer, contrast=True), math.exp(2)
    scores = model.predict(IMAGE, "left", regions=BOXES).scores
    assert scores.tolist() == pytest.approx([e / (e + 1), 1 / (e + 1), 1 / (e + 1)])
    scores = model.predict(IMAGE, "left", regions=BOXES, colors=["red", "blue"]).scores
    assert scores.tolist() == pytest.approx([e / (e + 2), 1 / (e + 1), 1 / (e + 2)])
    assert len(model.predict(IMAGE, "left", regions=BOXES[1:], threshold=0.5).boxes) == 0


def test_a_negative_logit_for_none_keeps_the_order():
    model = CPT(lambda *question: torch.tensor(pointer(*question)) - 9, contrast=True)
    assert model.predict(IMAGE, "right", regions=BOXES).boxes[0].tolist() == BOXES[2]


def test_several_expressions():
    result = CPT(pointer).predict(IMAGE, ["right", "left"], regions=MASKS, threshold=0.5)
    assert result.boxes.tolist() == [BOXES[2], BOXES[0]]
    assert (result.labels, result.class_ids.tolist()) == (["right", "left"], [0, 1])
    assert np.array_equal(result.masks.dense(), MASKS[[2, 0]])


@pytest.mark.parametrize(
    "regions",
    [
        np.array(BOXES, np.uint8),
        torch.tensor(BOXES, dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(box) for box in BOXES],
        torch.tensor(MASKS),
        MASKS.astype(np.uint8) * 255,
        [Image.fromarray(mask) for mask in MASKS],
        vk.Masks.from_packed(torch.tensor(np.packbits(MASKS, 2)), IMAGE.size),
        vk.Result(boxes=torch.tensor([[5.0, 5, 5, 9], *BOXES, [40, 0, 50, 5]])),
    ],
)
def test_forms_of_regions(regions):
    assert CPT(pointer).predict(IMAGE, "right", regions=regions).boxes.tolist() == [BOXES[2], *BOXES[:2]]


@pytest.mark.parametrize("regions", [[], torch.empty(0, 4), MASKS[:0], vk.Result(boxes=torch.empty(0, 4))])
def test_no_regions_give_an_empty_result(regions):
    result = CPT(pointer).predict(IMAGE, "left", regions=regions)
    assert result.boxes.shape == (0, 4) and result.scores.shape == (0,) and result.labels == []


def test_masks_are_tinted_unless_boxes_are_asked_for_or_they_are_empty():
    masks = np.stack([np.eye(10, 30, dtype=bool), np.zeros((10, 30), bool)])
    packed = vk.Masks.from_packed(torch.tensor(np.packbits(masks, 2)), IMAGE.size)
    regions = vk.Result(boxes=torch.tensor(BOXES[:2]), masks=packed)
    for fill, areas in ("mask", [10, 100]), ("box", [100, 100]):
        assert [np.array(x).any(2).sum() for x in CPT(pointer).tint(IMAGE, regions, fill=fill)] == areas


def test_the_expression_is_only_words():
    asked = []
    model = CPT(lambda images, text, words: asked.append(text) or [[0]])
    model.predict(IMAGE, "a. {color} {} {query} [MASK].", regions=BOXES[:1])
    model.predict(IMAGE, "{color}", regions=BOXES[:1], template="the {color} {0} is {query}")
    assert asked == [Cloze("a {color} {} {query} [MASK] is in ", " color."), Cloze("the ", " {0} is {color}")]


def test_a_detector_supplies_its_best_regions(detr_peer, photos):
    detector = vk.load(detr_peer[0])
    options = {"threshold": 0, "image_size": 64}
    model = CPT(lambda images, *_: torch.zeros(len(images), 1), detector, detector_options=options)
    wanted = detector.predict(photos[1], **options).boxes[:3]
    assert torch.equal(model.predict(photos[1], "cat", max_regions=3).boxes, wanted) and len(wanted) == 3
    assert model.predict(photos[1], "cat", regions=BOXES).boxes.tolist() == BOXES
    with pytest.raises(ValueError, match="no class 'gnu'"):
        CPT(pointer, detector, detector_prompt="gnu")


def test_an_encoded_image_is_detected_once():
    calls = []
    model = CPT(pointer, lambda image: calls.append(image) or BOXES)
    encoded = model.encode(IMAGE)
    assert [model.predict(encoded, place).boxes[0].tolist() for place in PLACES] == BOXES
    assert len(calls) == 1


def test_many_images_with_their_own_regions(tmp_path):
    paths = [tmp_path / f"{name}.png" for name in "abcd"]
    for path in paths:
        IMAGE.save(path)
    regions = {paths[0]: BOXES, str(paths[1]): [[9, 9, 1, 1]], paths[3]: BOXES[:1]}
    results = CPT(pointer).predict_many(
        paths, prompts=["right", "left", "left", "left"], regions=regions, task="ground", on_error="record"
    )
    first, inverted, absent, last = results
    assert first.boxes[0].tolist() == BOXES[2] and last.boxes.tolist() == BOXES[:1]
    assert "x1 < x2" in inverted.error and "no entry" in absent.error and absent.source == str(paths[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regions": None}, "pass regions="),
        ({"regions": [[0, 0, math.nan, 5]]}, "box 0, .* finite"),
        ({"regions": [BOXES[0], [8, 0, 3, 5]]}, "box 1, .* x1 < x2"),
        ({"regions": [[30, 0, 40, 5]]}, "outside the image of 30 x 10"),
        ({"regions": [[0.1, 0.1, 0.5, 0.9]]}, "fractions"),
        ({"regions": BOXES[0]}, "single one in a list"),
        ({"regions": [[0, 0, 5, 5], [1, 2]]}, "differ in shape"),
        ({"regions": "boxes.json"}, "must be pixel boxes"),
        ({"regions": BOXES * 400}, "at most 1000"),
        ({"regions": MASKS[:, :5]}, "30 x 5 pixels, but the upright image is 30 x 10"),
        ({"regions": MASKS * 0.7}, "threshold them"),
        ({"regions": MASKS & False}, "mask 0 is empty"),
        ({"regions": vk.Result(text="a caption")}, "no boxes or masks"),
        ({"regions": vk.Result(size=(9, 9), boxes=torch.tensor(BOXES))}, "9 x 9 pixels"),
        ({"regions": {"boxes": BOXES}}, "no entry"),
        ({"prompt": None}, "needs a prompt"),
        ({"prompt": "..."}, "has no words"),
        ({"prompt": "a \ud800"}, "Unicode"),
        ({"colors": "teal"}, "among red, blue"),
        ({"colors": []}, "one or more"),
        ({"colors": ["red", "red"]}, "twice"),
        ({"colors": {"none": (1, 2, 3)}}, "word for none"),
        ({"colors": {"red": (1.0, 0, 0)}}, "three whole numbers"),
        ({"colors": {"red": (9, 0, 0), "blue": (9, 0, 0)}}, "RGB of its own"),
        ({"alpha": 0}, "tints nothing"),
        ({"alpha": 127}, "from 0 to 1"),
        ({"fill": "outline"}, "'mask' or 'box'"),
        ({"template": "{query} is in [MASK]"}, "once each"),
        ({"image_size": 64}, "to the scorer"),
        ({"task": "detect"}, "it has ground"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CPT(pointer).predict(IMAGE, **{"prompt": "left", "regions": BOXES} | options)


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        ([0, 0, 0], ValueError, r"here \[3, 1\], not \[3\]"),
        (None, TypeError, "not None"),
        ([[math.nan]] * 3, FloatingPointError, "not finite"),
    ],
)
def test_bad_scorers(answer, error, message):
    with pytest.raises(error, match=message):
        CPT(lambda *_: answer).predict(IMAGE, "left", regions=BOXES)


def test_bad_construction():
    for arguments, options, message in (
        (["vilt"], {}, "a scorer is"),
        ([pointer, BOXES], {}, "regions="),
        ([pointer], {"detector_prompt": "dog"}, "need a detector"),
        ([pointer], {"colours": "red"}, "no setting 'colours'"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            CPT(*arguments, **options)


def test_the_search_finds_each_words_shade_and_drops_words_that_never_win():
    ideal, shown = {"red": (222, 17, 40), "teal": (3, 130, 141), "mud": (-900, -900, -900)}, []

    def scorer(images, text, words):
        assert text.fill("_") == "a photo in _ color"
        shown.extend(shades := [image.getpixel((0, 0)) for image in images])
        return [[-math.dist(shade, ideal[word]) + (word == "teal") for word in words] for shade in shades]

    found = search_colors(scorer, list(ideal), finest=1)
    assert list(found.items()) == [("teal", ideal["teal"]), ("red", ideal["red"])]
    assert len(shown) == len(set(shown)) < 600
    assert CPT(scorer, colors=found).settings.colors == found
