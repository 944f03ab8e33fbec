import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkern import metrics

from .scenes import dataset, result, sample, strip, truth

approx = pytest.approx
CAPTION = "a black cat, and two dogs"
A_BLACK_CAT, BLACK_CAT, CAT, DOGS = (0, 11), (2, 11), (8, 11), (21, 25)


def scene(*rows, **fields):
    return sample(
        *(truth(left, right, spans=(span,)) for left, right, span in rows), caption=CAPTION, **fields
    )


def test_box_iou():
    boxes = [strip(0, 10), strip(5, 20), strip(9, 3)]
    assert metrics.box_iou(boxes, [strip(0, 10)]).tolist() == [[1], [0.25], [0]]
    assert metrics.box_iou([], boxes).shape == (0, 3)
    with pytest.raises(ValueError, match=r"\[n, 4\].*not \[4\]"):
        metrics.box_iou(strip(0, 10), boxes)


@pytest.mark.parametrize(
    ("caption", "found", "wanted", "iou"),
    [
        (CAPTION, [BLACK_CAT], [A_BLACK_CAT], 2 / 3),
        (CAPTION, [(7, 9)], [CAT], 1),  # a space is nothing, and part of a word is the word
        (CAPTION, [(8, 12)], [CAT], 1 / 2),
        (CAPTION, [CAT, DOGS], [BLACK_CAT], 1 / 3),
        (CAPTION, [], [], 0),
        ("cre\u0300me cafe\u0301", [(0, 1)], [(0, 12)], 1 / 2),
        ("一只黑猫", [(3, 4)], [(2, 4)], 1 / 2),
    ],
)
def test_phrase_iou(caption, found, wanted, iou):
    assert metrics.phrase_iou(caption, [found], [wanted]).item() == approx(iou)


def test_dual_iou():
    assert metrics.dual_iou(0.64, 2 / 3) == approx(0.8 * 2 / 3)


@pytest.mark.parametrize(
    ("right", "span", "hit"),
    [(25, A_BLACK_CAT, 1), (24, A_BLACK_CAT, 0), (64, BLACK_CAT, 1), (56, BLACK_CAT, 0), (100, CAT, 0)],
)
def test_a_hit_needs_a_dual_iou_of_a_half(right, span, hit):
    data = dataset(scene((0, 100, A_BLACK_CAT)))
    assert metrics.cmap(data, [result((0, right, 0.5, span))]) == {"CMAP50": hit}


def test_cmap_pools_the_pairs_and_takes_each_target_once():
    data = dataset(scene((0, 10, CAT), (50, 60, DOGS)), scene((0, 10, CAT)), scene())
    found = [
        result((0, 10, 0.8, CAT), (0, 9, 0.9, CAT), (50, 60, 0.1, CAT)),
        result((0, 10, 0.6, CAT)),
        result((0, 10, 0.7, CAT)),
    ]
    # Hit, double, false, hit, wrong phrase: precision 1 to a recall of 1/3, then 2/4 to 2/3.
    assert metrics.cmap(data, found)["CMAP50"] == approx((34 + 33 / 2) / 101)


def test_a_pair_takes_the_best_free_target():
    data = dataset(scene((0, 30, CAT), (20, 50, CAT)))
    assert metrics.cmap(data, [result((15, 50, 0.9, CAT), (0, 10, 0.8, CAT))]) == {"CMAP50": 1}


def test_cmap_ignores_part_of_a_crowd():
    data = dataset(
        sample(truth(0, 9, spans=(CAT,)), truth(50, 99, spans=(DOGS,), crowd=True), caption=CAPTION)
    )
    assert metrics.cmap(data, [result((60, 61, 0.9, DOGS), (0, 9, 0.5, CAT))]) == {"CMAP50": 1}
    assert metrics.cmap(data, [result((60, 61, 0.9, CAT), (0, 9, 0.5, CAT))]) == {"CMAP50": 0.5}


@given(st.lists(st.booleans(), max_size=20), st.integers(0, 3), st.randoms())
def test_average_precision_is_its_definition_in_any_order(hits, missed, chance):
    targets = max(1, sum(hits) + missed)
    points = [(sum(hits[:n]), sum(hits[:n]) / n) for n in range(1, len(hits) + 1)]
    best = [max((p for found, p in points if found * 100 >= r * targets), default=0) for r in range(101)]
    order = chance.sample(range(len(hits)), len(hits))
    ours = metrics.average_precision([-i for i in order], [hits[i] for i in order], targets)
    assert ours == approx(sum(best) / 101)


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(41, 99), st.sampled_from([CAT, DOGS])), min_size=1))
def test_the_truth_scores_one(rows):
    data, found = dataset(scene(*rows)), [result(*((left, right, 0.5, span) for left, right, span in rows))]
    assert metrics.cmap(data, found)["CMAP50"] == metrics.recall_at_k(data, found)["R@1/any"] == 1


def test_recall_on_paper():
    data = dataset(scene((0, 10, BLACK_CAT), (40, 50, DOGS), (90, 100, DOGS)))
    found = result((0, 10, 0.9, DOGS), (90, 100, 0.8, DOGS), (40, 100, 0.7, DOGS), (0, 20, 0.1, CAT))
    wanted = {
        "R@1/any": 0.5,
        "R@2/any": 1,
        "R@3/any": 1,
        "R@1/merged": 0.5,
        "R@2/merged": 0.5,
        "R@3/merged": 1,
    }
    assert metrics.recall_at_k(data, [found], ks=(1, 2, 3)) == wanted


def test_recall_asks_for_the_listed_phrases_that_have_a_box():
    data = dataset(scene((0, 10, CAT), (40, 50, DOGS), phrases=((A_BLACK_CAT,), ((13, 16),))))
    assert metrics.recall_at_k(data, [result((0, 10, 0.5, (0, 1)))])["R@1/any"] == 1


def test_referring_accuracy_judges_the_surest_box():
    data = dataset(*(scene((0, 10, CAT), subset=subset) for subset in "aabb"))
    second_best = result((0, 10, 0.1, CAT), (0, 21, 0.9, CAT))
    found = [result((0, 20, 0.5, CAT)), second_best, result(), result((50, 60, 0.5, CAT))]
    assert metrics.referring_accuracy(data, found) == {"accuracy": 0.25, "accuracy/a": 0.5, "accuracy/b": 0}
