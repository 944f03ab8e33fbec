import pytest

from visionkern import metrics

from .scenes import dataset, result, sample, truth


def test_f1_on_paper():
    data = dataset(sample(truth(0, 10), truth(20, 30)), sample(truth(0, 10, 1)))
    found = result((0, 9, 1, "cat"), (1, 10, 1, "Cat"), (20, 24, 1, "cat")), result((0, 10, 1, "cat"))
    wanted = {"F1": 2 / 7, "mask_F1": 2 / 7, "precision": 1 / 4, "recall": 1 / 3, "absent_found": 1 / 2}
    assert metrics.score(data, found, "mask-f1") == pytest.approx(wanted)


def test_a_box_that_fits_two_is_left_for_the_one_that_needs_it():
    data = dataset(sample(truth(0, 10), truth(4, 14)))
    assert metrics.score(data, [result((1, 12, 1, "cat"), (0, 8, 1, "cat"))], "f1")["F1"] == 1


def test_a_class_goes_by_its_name_too_and_an_invented_label_is_a_mistake():
    found = result((0, 10, 1, "k9"), (0, 10, 1, "horse"))
    assert metrics.score(dataset(sample(truth(0, 10, 1))), [found], "f1")["precision"] == 0.5


def test_crowds_and_unknown_classes_are_not_counted():
    data = dataset(sample(truth(0, 10), truth(50, 100, crowd=True), absent=frozenset()))
    found = result((0, 10, 1, "cat"), (60, 70, 1, "cat"), (0, 10, 1, "dog"))
    assert metrics.score(data, [found], "f1") == {"F1": 1, "precision": 1, "recall": 1}
