import json
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from visionkern import metrics
from visionkern.models.yolo_world.predictor import MAX_DETECTIONS

from .scenes import dataset, result, ring, sample, truth

approx = pytest.approx


@pytest.mark.parametrize("metric", [metrics.box_map, metrics.mask_map])
def test_map_on_paper(metric, capsys):
    data = dataset(sample(truth(0, 10), truth(20, 30), truth(50, 100, 1)))
    found = result((0, 10, 0.9, "cat"), (40, 45, 0.8, "cat"), (20, 30, 0.7, " Cat"), (50, 86, 0.1, "K9"))
    # Cats: precision 1 at 51 recalls, and 2/3 at 50. The dog's IoU of 0.72 passes five thresholds of ten.
    cat = (51 + 50 * 2 / 3) / 101
    means = {"mAP": (cat + 0.5) / 2, "mAP50": (cat + 1) / 2, "mAP75": cat / 2, "mAP_small": (cat + 0.5) / 2}
    classes = {"AP/cat": cat, "AP50/cat": cat, "AP/dog": 0.5, "AP50/dog": 1}
    assert metric(data, [found]) == approx(means | classes | {"AR1": 0.5, "AR10": 0.75, "AR100": 0.75})
    assert capsys.readouterr() == ("", "")


def test_nothing_found_scores_zero():
    assert set(metrics.box_map(dataset(sample(truth(0, 10))), [result()]).values()) == {0}


def test_a_crowd_is_neither_right_nor_wrong():
    data = dataset(sample(truth(0, 10), truth(50, 100, crowd=True)))
    assert metrics.box_map(data, [result((60, 65, 0.9, "cat"), (0, 10, 0.1, "cat"))])["mAP"] == approx(1)


@pytest.mark.parametrize("count", [100, 101])
def test_cocos_limit_of_100_holds_only_where_the_labels_fit_it(count):
    edges = [(i / 2, i / 2 + 0.5) for i in range(count)]
    data = dataset(sample(*(truth(*each) for each in edges)))
    found = result((90, 95, 0.9, "cat"), *((*each, 0.5, "cat") for each in edges))
    figures = metrics.box_map(data, [found])
    assert figures["AR100"] == approx(99 / count)
    if count == 100:
        assert figures["mAP"] == approx(0.99 * 100 / 101) and "AR" not in figures
    else:
        assert (figures["mAP"], figures["AR"]) == approx((101 / 102, 1))


@pytest.mark.parametrize(("count", "asked"), [(300, None), (301, 602), (20_000, MAX_DETECTIONS)])
def test_a_model_may_report_as_many_objects_as_an_image_has(count, asked):
    model = mock.Mock(options=["max_detections"])
    metrics.predict(model, dataset(sample(*[truth(0, 10)] * count)), "box")
    assert model.predict_many.call_args.kwargs.get("max_detections") == asked


def test_without_scores_the_order_ranks():
    found = replace(result((50, 60, 0.1, "cat"), (0, 10, 0.9, "cat")), scores=None)
    assert metrics.box_map(dataset(sample(truth(0, 10))), [found])["mAP"] == approx(0.5)


def test_labels_that_are_no_class():
    data = dataset(sample(truth(0, 10)))
    with pytest.warns(UserWarning, match="not scored: 'cow'"):
        assert metrics.box_map(data, [result((0, 9, 0.9, "cow"), (0, 10, 0.1, "cat"))])["mAP"] == approx(1)
    with pytest.raises(ValueError, match=r"\('cow'\) is a category, such as 'cat'"):
        metrics.box_map(data, [result((0, 10, 0.9, "cow"))])


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize(
    ("other", "wanted"),
    [
        (sample(absent=frozenset()), 1),  # nobody looked for cats
        (sample(absent=frozenset({0})), 0.5),
        (sample(truth(0, 10), absent=frozenset(), incomplete=frozenset({0})), 51 / 101),  # only a miss
        (sample(truth(0, 10), absent=frozenset()), 51 / 101 / 2),
    ],
)
def test_lvis_counts_a_mistake_only_where_it_is_known_to_be_one(other, wanted, masks):
    data = dataset(sample(truth(0, 10), truth(0, 10, 1), absent=frozenset()), other)
    figures = metrics.lvis_ap(data, [result((0, 10, 0.5, "cat")), result((50, 60, 0.9, "cat"))], masks=masks)
    assert [figures[key] for key in ("mAP_rare", "mAP_frequent", "mAP")] == approx([wanted, 0, wanted / 2])


def test_fixed_ap_caps_a_class_and_not_an_image():
    data = dataset(sample(truth(0, 10), absent=frozenset()), sample(absent=frozenset()))
    found = [result(*[(50, 60, 0.9, "cat")] * 319, (0, 10, 0.1, "cat")), result((0, 10, 0.5, "cat"))]
    assert metrics.lvis_ap(data, found)["mAP"] == approx(1 / 320)
    # The box on the unlabelled image is not scored, but takes a place.
    assert metrics.lvis_ap(data, found, per_class=320)["mAP"] == 0


BOX = st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from([8, 30, 36, 100, 110]))
ROWS = st.lists(
    st.tuples(st.integers(1, 3), st.integers(1, 2), BOX, st.integers(0, 4)), min_size=1, max_size=12
)


@settings(max_examples=20)
@given(truths=ROWS, found=ROWS, kind=st.sampled_from(["bbox", "segm"]))
def test_files_score_as_in_one_call_of_pycocotools(tmp_path_factory, truths, found, kind):
    def record(image, category, box):
        x, y, side = box
        polygon = ring((x, y, x + side, y + side))
        return {
            "image_id": image,
            "category_id": category,
            "bbox": [x, y, side, side],
            "segmentation": [polygon],
        }

    content = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i}.png", "width": 120, "height": 120} for i in (3, 1, 2)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            record(*row[:3]) | {"id": i + 1, "area": row[2][2] ** 2 / 2, "iscrowd": int(i > 0 and not row[3])}
            for i, row in enumerate(truths)
        ],
    }
    paths = [tmp_path_factory.getbasetemp() / name for name in ("truths.json", "found.json")]
    paths[0].write_text(json.dumps(content))
    paths[1].write_text(json.dumps([record(*row[:3]) | {"score": row[3] / 4} for row in found]))
    index = COCO(paths[0])
    peer = COCOeval(index, index.loadRes(str(paths[1])), kind)
    peer.evaluate(), peer.accumulate(), peer.summarize()

    data = metrics.read_dataset(paths[0])
    ours = metrics.score(data, metrics.read_predictions(paths[1], data), "box" if kind == "bbox" else "mask")
    keys = "mAP", "mAP50", "mAP75", "mAP_small", "mAP_medium", "mAP_large", "AR1", "AR10", "AR100"
    assert [ours.get(key, -1) for key in keys] == approx(peer.stats[:9].tolist())
