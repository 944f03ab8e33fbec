from dataclasses import replace

import pytest
import torch

from visionkern import Result, metrics

from .scenes import dataset, result, sample, truth

PETS = dataset(sample(truth(0, 10), truth(50, 60, 1)), sample(truth(0, 10)))
CAPTIONED = dataset(sample(truth(0, 10, spans=((0, 3),)), truth(50, 60, 1), caption="cat"))
CAT = result((0, 10, 0.5, "cat"))


class CatFinder:
    """Finds a cat at the left of any image, if it is asked for one."""

    options = ("threshold",)

    def predict_many(self, images, **asked):
        self.asked = asked
        for prompt in asked.get("prompts") or [asked["prompt"]] * len(images):
            if "cat" not in prompt:
                yield result()
            else:
                start = prompt.index("cat")
                yield result((0, 10, 0.5, (start, start + 3))) if isinstance(prompt, str) else CAT


def test_detection_asks_for_the_phrases_with_no_threshold():
    model = CatFinder()
    figures = metrics.evaluate(model, PETS, "box", batch_size=2)
    assert [figures[key] for key in ("mAP", "AP50/cat", "AP50/dog")] == pytest.approx([0.5, 1, 0])
    assert model.asked == {"task": "detect", "prompt": ["cat", "dog"], "threshold": 0, "batch_size": 2}
    model.options = ()
    assert metrics.evaluate(model, PETS, "mask", classes=["k9"])["mAP"] == 0
    assert model.asked == {"task": "segment", "prompt": ["dog"]}


def test_cmap_makes_captions_of_the_classes():
    model = CatFinder()
    assert metrics.evaluate(model, PETS, "cmap", classes=["cat"], threshold=0.3) == {"CMAP50": 1}
    assert (model.asked["task"], model.asked["threshold"]) == ("ground", 0.3)


def test_lvis_can_ask_for_the_labelled_classes_alone():
    model, none = CatFinder(), frozenset()
    data = dataset(sample(truth(0, 10), absent=frozenset({1})), sample(truth(0, 9, 1), absent=none))
    assert metrics.evaluate(model, data, "lvis") == metrics.evaluate(model, data, "lvis", labelled_only=True)
    assert model.asked["prompts"] == [["cat", "dog"], ["dog"]]


@pytest.mark.parametrize(
    ("data", "metric", "options", "message"),
    [
        (PETS, "auc", {}, "there are box, mask"),
        (PETS, "box", {"classes": ["cow"]}, "no class 'cow'; it has cat, dog"),
        (PETS, "box", {"labelled_only": True}, "for the metrics lvis"),
        (PETS, "lvis", {}, "no neg_category_ids"),
        (PETS, "saco", {}, "image 0 has no caption"),
        (PETS, "ocr", {}, "no text"),
        (PETS, "cmap", {"classes": []}, "one or more"),
        (
            replace(PETS, categories=(PETS.categories[0], metrics.Category(1, "x", "Cat"))),
            "box",
            {},
            "'Cat' too",
        ),
        (CAPTIONED, "cmap", {"classes": ["cat"]}, "give no classes"),
        (CAPTIONED, "box", {}, "use the metric cmap"),
        (CAPTIONED, "referring", {}, "image 0 has 2 boxes"),
        (dataset(sample()), "box", {}, "needs categories"),
        (dataset(sample(truth(0, 1), caption="cat")), "recall", {}, "tokens_positive"),
        (dataset(sample(metrics.Instance((0, 0, 1, 1), 0))), "mask", {}, "has no segmentation"),
    ],
)
def test_a_mistake_is_named_before_the_model_runs(data, metric, options, message):
    with pytest.raises(ValueError, match=message):
        metrics.evaluate(None, data, metric, **options)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([CAT], "2 samples but 1 results"),
        ([CAT] * 3, "2 samples but 3 results"),
        ([CAT, Result(text="a cat")], "image 1 has no boxes"),
        ([CAT, replace(CAT, size=(10, 100))], r"an image of \(10, 100\)"),
        ([CAT, replace(CAT, labels=[])], "1 boxes, 0 labels, 1 scores"),
        ([CAT, replace(CAT, scores=torch.tensor([torch.nan]))], "finite"),
    ],
)
def test_a_bad_result_is_named(results, message):
    with pytest.raises(ValueError, match=message):
        metrics.score(PETS, results, "box")


def test_failed_and_truncated_results_are_counted():
    with pytest.warns(UserWarning, match="1 results were cut off"):
        figures = metrics.score(PETS, [Result(error="no"), replace(CAT, truncated=True)], "box")
    assert [figures[key] for key in ("AP/cat", "failed", "truncated")] == pytest.approx([51 / 101, 1, 1])
