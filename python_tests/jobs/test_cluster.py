"""How shares are dealt and tried again, on a stand-in for Ray. test_resuming.py runs the real one."""

import random
import sys
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

from visionkern.jobs.cluster import Cluster
from visionkern.jobs.inputs import File, Item


class Died(Exception):
    pass


class Raised(Died):
    pass


def cluster(seed, dies, pictures):
    """Calls end in a random order. `dies` is asked with each share, and with none as a worker loads."""

    def get(call):
        if dies(call.items):
            raise Died
        return [{"part": item.part} for item in call.items]

    class Call:
        def __init__(self, items=()):
            self.items = items

    chance, ray = random.Random(seed), mock.Mock(get=get)
    ray.exceptions = SimpleNamespace(RayError=Died, RayTaskError=Raised)
    ray.nodes.return_value = [{"Alive": True, "Resources": {"CPU": 3}}]
    ray.wait = lambda calls: ([chance.choice(calls)], None)
    actor = SimpleNamespace(load=SimpleNamespace(remote=Call), records=SimpleNamespace(remote=Call))
    ray.remote().options().remote.return_value = actor
    with mock.patch.dict(sys.modules, ray=ray), mock.patch("visionkern.jobs.cluster.replace"):
        return Cluster(mock.Mock(loading={}), 3, pictures)


@pytest.mark.parametrize("seed", range(20))
def test_only_the_pictures_that_kill_fail(seed):
    chance, alone = random.Random(seed), Counter()
    items = [Item(File("a.pdf", "/a.pdf", unit="page"), part) for part in range(chance.randint(4, 200))]
    bad = set(chance.sample(items, chance.randint(0, 3)))
    accidents = Counter(chance.choices(items, k=2))

    def dies(share):
        alone.update(share if len(share) == 1 else ())
        struck = [item for item in share if accidents[item]]
        accidents.subtract(struck[:1])
        return bool(struck or bad.intersection(share))

    found = list(cluster(seed, dies, len(items)).records(items))
    assert sorted(item.part for item, _ in found) == list(range(len(items)))
    for item, record in found:
        failed = record.get("error") == "its worker died 3 times" and alone[item] == 3
        assert failed if item in bad else record == {"part": item.part}


def test_workers_that_die_as_they_load_stop_the_job():
    with pytest.raises(OSError, match="die as they load"):
        cluster(0, lambda share: True, 10)
