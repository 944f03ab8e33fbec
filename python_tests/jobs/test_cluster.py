"""How shares are dealt and tried again, on stand-ins. test_resuming.py runs real processes, and Ray."""

import os
import random
from collections import Counter
from unittest import mock

import pytest

from visionkern.data.inputs import File, Item
from visionkern.jobs import processes
from visionkern.jobs.actor import Died, Loaded
from visionkern.jobs.cluster import Cluster


class Actors:
    """Three, whose calls end in a random order. `dies` is asked with each share, and with none at a load."""

    flag = "--workers"

    def __init__(self, seed, dies, batch_size=8):
        self.chance, self.dies, self.batch_size, self.calls = random.Random(seed), dies, batch_size, {}
        self.start = self.close = mock.Mock()

    def plan(self, job):
        return [(job, 1)] * 3

    def call(self, number, method, *arguments):
        assert number not in self.calls
        self.calls[number] = arguments[0] if method == "records" else ()

    def wait(self):
        items = self.calls.pop(number := self.chance.choice(list(self.calls)))
        if self.dies(items):
            return number, Died("")
        return number, [{"part": item.part} for item in items] or Loaded([], self.batch_size)


def cluster(seed, dies, pictures, **options):
    return Cluster(None, Actors(seed, dies, **options), pictures)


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


@pytest.mark.parametrize(("batch_size", "most"), [(1, 32), (8, 32), (64, 256)])
def test_shares_follow_the_batch_size_and_shrink_at_the_end(batch_size, most):
    items, shares = [Item(File("a.pdf", "/a.pdf", unit="page"), part) for part in range(2000)], []
    assert len(list(cluster(0, shares.append, 2000, batch_size=batch_size).records(items))) == 2000
    sizes = [len(share) for share in sorted(filter(None, shares))]
    assert sizes[0] == most and sizes == sorted(sizes, reverse=True) and sizes[-2] == batch_size


def test_no_actor_waits_while_its_records_are_stored():
    items, actors = [Item(File("a", "/a"), part) for part in range(500)], Actors(0, lambda share: False)
    next(Cluster(None, actors, 500).records(items))
    assert len(actors.calls) == 3


@pytest.mark.parametrize(("visible", "seen"), [(None, ["0", "2"]), ("5, GPU-a,GPU-b", ["5", "GPU-b"])])
def test_each_process_sees_its_own_card_alone(monkeypatch, visible, seen):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    actors = processes.Processes(["cuda:0", "cuda:2"])
    with mock.patch("subprocess.Popen") as popen:
        actors.start(0), actors.start(1), actors.close()
    assert [call.kwargs["env"]["CUDA_VISIBLE_DEVICES"] for call in popen.call_args_list] == seen
    assert [device for device, _ in actors.plan(mock.Mock(on=str))] == ["cuda", "cuda"]


def test_a_process_passes_on_a_mistake_and_ends_when_its_job_has_gone(label, yolo):
    real, ended = processes.Processes.close, []

    def close(self):
        for number, child in self._children.items():
            self._pipes[number].close()  # which is all that a kill of the job does
            ended.append(child.wait(60))
        real(self)

    with mock.patch.object(processes.Processes, "close", close):
        said = label("photos", *yolo, "--out", "out.jsonl", "--device", "cpu,cpu", "--num-beams", 2, status=1)
    assert said.startswith("error: YOLO-World has no option 'num_beams'") and len(ended) == 2
