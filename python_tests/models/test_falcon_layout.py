"""Falcon OCR, region by region."""

import math
import random
from unittest import mock

import pytest
import torch
import transformers
from falcon_perception import paged_ocr_inference as upstream
from hypothesis import given
from hypothesis import strategies as st

import visionkern as vk
from python_tests.peers import falcon as peer
from python_tests.peers import layout as layout_peer
from visionkern.models.falcon import layout

SMALL = {"min_image_size": 32, "max_new_tokens": 10}
PAGE = [
    ("doc_title", (20.4, 10.6, 480.5, 60.2), 0.9),
    ("text", (20, 80, 250, 400), 0.8),
    ("formula", (30, 100, 200, 130), 0.9),  # inside the text
    ("image", (260, 80, 500, 300), 0.95),
    ("figure_title", (260, 310, 600, 345), 0.6),  # past the edge
    ("table", (260, 350, 500, 480), 0.2),
    ("footer", (-5, 455, 240, 510), 0.5),
]


def detected(regions):
    labels, boxes, scores = zip(*regions, strict=True) if regions else ((), (), ())
    return vk.Result(boxes=torch.tensor(boxes).view(-1, 4), scores=torch.tensor(scores), labels=list(labels))


def as_upstream(regions):
    return [{"category": label, "bbox": list(box), "score": score} for label, box, score in regions]


@pytest.fixture(scope="module")
def model(falcon_peers):
    return vk.load(falcon_peers["ocr"][0])


@pytest.mark.parametrize("regions", [PAGE, [], PAGE[3:4]])
def test_a_page_gives_the_peers_regions_and_texts(falcon_peers, model, photos, regions):
    found = {
        "load_layout_model": mock.Mock(),
        "run_layout_detection": lambda *_, threshold: [as_upstream(r for r in regions if r[2] >= threshold)],
    }
    with peer.on_a_cpu(), mock.patch.multiple(upstream.OCRInferenceEngine, **found):
        engine = peer.engine(*falcon_peers["ocr"][1:], upstream.OCRInferenceEngine)
        (wanted,) = engine.generate_with_layout([photos[0]], max_image_size=192, use_tqdm=False, **SMALL)
    result = model.predict(photos[0], layout=lambda _: detected(regions), image_size=192, **SMALL)
    assert result.texts == [each["text"].removesuffix("<|end_of_text|>").strip() for each in wanted]
    assert result.labels == [each["category"].replace("plain", "text") for each in wanted]
    torch.testing.assert_close(result.boxes, torch.tensor([each["bbox"] for each in wanted]).float())
    assert result.text.startswith("# ") == (regions is PAGE) and len(result.generations) == len(wanted)
    assert vk.Result.from_dict(result.to_dict()) == result


def test_a_region_is_read_as_its_crop_even_of_an_encoded_page(model, photos):
    wanted = model.predict(photos[0].crop((20, 80, 250, 400)), kind="table", image_size=96, max_new_tokens=9)
    for page in photos[0], model.encode(photos[0], image_size=96):
        got = model.predict(page, kind="table", region=(20, 80, 250, 400), image_size=96, max_new_tokens=9)
        assert (got.text, got.size) == (wanted.text, photos[0].size)


def test_thin_regions_and_unknown_labels_are_still_read(model, photos):
    regions = [
        ("text", (0, 0, 500, 9), 0.9),
        ("vertical_text", (0, 20, 30, 400), 0.9),
        ("text", (600, 0, 700, 9), 1),
    ]
    result = model.predict(photos[0], layout=lambda _: detected(regions), image_size=96, **SMALL)
    assert result.labels == ["text", "vertical_text"] and len(result.texts) == 2


corners = st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(1, 12), st.integers(1, 12))
regions = st.tuples(
    st.sampled_from(["text", "table", "image"]),
    corners.map(lambda c: (c[0], c[1], c[0] + c[2], c[1] + c[3])),
    st.sampled_from([0.5, 0.75, 1.0]),
)


def is_inside(box, other):
    shared = math.prod(max(0, min(box[i + 2], other[i + 2]) - max(box[i], other[i])) for i in (0, 1))
    return shared > 0.8 * (box[2] - box[0]) * (box[3] - box[1])


@given(st.lists(regions, max_size=8))
def test_regions_are_the_peers_and_those_whose_text_it_would_lose(page):
    ours = layout.regions_to_read(detected(page), 0.3)
    page = [region for region in page if region[0] != "image"]
    assert all(any(is_inside(box, each.box) for each in ours) for _, box, _ in page)
    with mock.patch.object(random, "choice", wraps=random.choice) as coin:
        theirs = upstream.dedup_overlapping_detections(upstream.filter_nested_detections(as_upstream(page)))
    wanted = [(tuple(each["bbox"]), each["category"], each["score"]) for each in theirs]
    if coin.called:
        assert len(ours) >= len(wanted) - coin.call_count
    else:
        assert [x for x in ours if any(is_inside(x.box, box) for box, _, _ in wanted)] == wanted


def test_a_picture_hides_no_text():
    page = [("image", (0, 0, 90, 90), 1.0), ("text", (5, 5, 80, 20), 0.5), ("table", (5, 30, 80, 80), 0.5)]
    assert [each.label for each in layout.regions_to_read(detected(page), 0.3)] == ["text", "table"]


def test_between_equal_regions_the_readable_and_then_the_surer_stays():
    page = [("image", (0, 0, 9, 9), 1.0), ("text", (0, 0, 9, 9), 0.5), ("table", (0, 0, 9, 9), 0.75)]
    assert [each.label for each in layout.regions_to_read(detected(page), 0.3)] == ["table"]


def test_markdown_marks_each_kind_once():
    blocks = [
        ("doc_title", "A\ntitle", "# A title"),
        ("paragraph_title", "#1 in sales", "## #1 in sales"),
        ("paragraph_title", "### Deep", "### Deep"),
        ("formula", "x^2", "$$\nx^2\n$$"),
        ("formula", "$$y$$", "$$y$$"),
        ("list-item", "• one", "- one"),
        ("list-item", "2. two", "2. two"),
        ("table", "<table></table>", "<table></table>"),
    ]
    regions = [layout.Region((0, 0, 1, 1), label, 1) for label in ("text", *(block[0] for block in blocks))]
    assert layout.markdown(regions, ["", *(block[1] for block in blocks)]) == "\n\n".join(
        block[2] for block in blocks
    )


@pytest.mark.parametrize(
    "found", [[(0, 0, 9, 9)], vk.Result(), detected([("text", (0, 0, torch.nan, 9), 1.0)])]
)
def test_a_detectors_mistakes_are_named(model, photos, found):
    with pytest.raises((TypeError, ValueError), match="a layout detector must"):
        model.predict(photos[0], layout=lambda _: found)


def test_the_default_detector_gives_the_peers_regions(model, photos, tmp_path, monkeypatch):
    detector = layout_peer.make(tmp_path)
    engine = mock.Mock(
        device="cpu",
        _layout_id2label=detector.config.id2label,
        _layout_processor=transformers.PPDocLayoutV3ImageProcessor(),
    )
    engine._layout_det_model = lambda pixel_values: detector(pixel_values.float())
    engine._tvF = pytest.importorskip("torchvision.transforms.functional")
    with mock.patch.object(torch, "float16", torch.float32):
        (wanted,) = upstream.OCRInferenceEngine.run_layout_detection(engine, [photos[1]], 0)
    with torch.no_grad():
        got = layout.PageDetector(str(tmp_path), torch.device("cpu"))(photos[1])
    assert got.labels == [each["category"] for each in wanted] and len(wanted) == 12
    torch.testing.assert_close(got.boxes, torch.tensor([each["bbox"] for each in wanted]), rtol=0, atol=0.02)
    monkeypatch.setattr("visionkern.models.falcon.ocr.DEFAULT_DETECTOR", str(tmp_path))
    result = model.predict(photos[1], layout=True, threshold=0, image_size=64, **SMALL)
    assert result.labels == [each.label for each in layout.regions_to_read(got, 0)]
