import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from visionkern import metrics

from .scenes import dataset, result, sample, truth

approx = pytest.approx


def masks(*strips):
    return result(*((left, right, 1.0, "cat") for left, right in strips))


def cats(*strips, **fields):
    return sample(*(truth(*each) for each in strips), caption="cat", **fields)


# The first has F1 4/5 at the three thresholds to 0.6, and 2/5 at the other seven: 0.52.
DATA = dataset(
    cats((0, 10), (20, 30), subset="level_0"),
    cats((0, 10), subset="level_0"),
    cats((0, 10), subset="dense"),
    cats(),
    cats(),
    cats(),
    cats((0, 10), exhaustive=False),
)
FOUND = [masks((0, 10), (20, 26), (50, 60)), masks(), masks((0, 5)), masks((0, 9)), masks(), masks(), masks()]
MCC = (2 * 2 - 1 * 1) / 9


def test_pbench_on_paper():
    wanted = {"macro_F1": (0.52 + 0 + 1) / 3, "macro_F1/level_0": 0.26, "macro_F1/dense": 1, "MCC": MCC}
    assert metrics.pbench(DATA, FOUND) == approx(wanted)


def test_saco_on_paper():
    micro = 2 * (1.3 + 0.1) / (5 + 1 + 2)
    wanted = {"macro_F1": (0.52 + 0.1) / 2, "micro_F1": micro, "MCC": MCC, "cgF1": MCC * micro}
    assert metrics.saco(DATA, FOUND) == approx(wanted)


def test_the_match_is_the_best_of_all_and_not_greedy():
    # IoUs of 9/11 and 7/13, then of 7/10 and 3/14: taking the largest first would leave one pair under 0.5.
    data = dataset(cats((10, 20), (14, 24), subset="dense"))
    assert metrics.pbench(data, [masks((11, 21), (10, 17))]) == {"macro_F1": 1, "macro_F1/dense": 1}


def test_masks_of_two_sizes_are_refused():
    with pytest.raises(ValueError, match="one size"):
        metrics.mask_iou(masks((0, 1)).masks.rle(), [{"size": [1, 1], "counts": "1"}])


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1))
def test_mcc_is_the_correlation(pairs):
    said, truths = np.array(pairs).T
    wanted = np.corrcoef(said, truths)[0, 1] if said.std() and truths.std() else 0
    assert metrics.matthews_correlation(said, truths) == approx(wanted)
