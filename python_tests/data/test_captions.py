import random
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from visionkern.data.captions import MOST_CLASSES, captioned, joined
from visionkern.data.dataset import Category, Instance, Sample


def labelled(count, class_ids):
    instances = tuple(Instance((0, 0, 1 + i, 1), class_id) for i, class_id in enumerate(class_ids))
    return Sample(0, Path("a.png"), (99, 9), instances), [
        Category(i, "", f"élan <{i}>") for i in range(count)
    ]


def test_an_unused_twin_of_a_class_is_not_an_absent_class():
    sample, categories = labelled(3, [1])
    categories[0] = Category(0, "", categories[1].phrase.upper())
    for seed in range(30):
        made = captioned(sample, categories, random.Random(seed))
        assert made.caption.count("<1>") == len(made.instances)


def test_names_are_joined_by_full_stops():
    assert joined(["cat", "hot dog"]) == ("cat. hot dog.", [(0, 3), (5, 12)])


@given(st.integers(1, 40), st.lists(st.integers(0, 39), max_size=30), st.integers())
def test_a_caption_keeps_just_the_boxes_that_it_names(count, ids, seed):
    sample, categories = labelled(count, [i % count for i in ids])
    made = captioned(sample, categories, random.Random(seed))
    named = {i for i, category in enumerate(categories) if category.phrase in made.caption}
    assert 1 <= len(named) <= MOST_CLASSES
    assert [x.box for x in made.instances] == [x.box for x in sample.instances if x.class_id in named]
    assert all(made.caption[slice(*x.spans[0])] == categories[x.class_id].phrase for x in made.instances)


def test_captions_vary_and_name_absent_classes():
    made = [captioned(*labelled(3, [0, 1]), random.Random(seed)) for seed in range(200)]
    assert len({x.caption for x in made}) > 60
    assert {len(x.instances) for x in made if "<2>" in x.caption} == {0, 1, 2}
