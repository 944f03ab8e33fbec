"""A worker's records from several actors: deals out the pictures in shares, and outlives an actor."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ..data.inputs import Item
from .actor import Actors, Died
from .job import Job
from .journal import Record
from .worker import failure

# An actor's pipeline drains at the end of a share, and a kill loses the shares under way.
_BATCHES, _SMALLEST_SHARE = 4, 32
_TRIES = 3


class _Share(NamedTuple):
    items: list[Item]  # none while an actor loads
    deaths: int  # of the actors that had this share, or that were loading in this one's place


class Cluster:
    def __init__(self, job: Job, actors: Actors, pictures: int) -> None:
        self._actors, self._left = actors, pictures
        self._busy: dict[int, _Share] = {}
        self._idle: list[int] = []
        self._batch_sizes: dict[int, int] = {}
        self._again: deque[_Share] = deque()  # those whose actor died
        self.classes: list[str] = []
        try:
            self._plan = actors.plan(job)[: max(1, pictures)]
            self._even = -(-pictures // len(self._plan))
            for number in range(len(self._plan)):
                self._start(number, 0)
            while not self._idle:
                self._collect()
        except BaseException:
            self.close()
            raise

    def records(self, items: Iterable[Item]) -> Iterator[tuple[Item, Record]]:
        """As they are finished, which is in no order."""
        self._deal(items := iter(items))
        while not self._idle or any(share.items for share in self._busy.values()):
            found = self._collect()
            self._deal(items)  # first, so that no actor waits for the journal
            yield from found

    def close(self) -> None:
        self._actors.close()

    def _start(self, number: int, deaths: int) -> None:
        self._actors.start(number)
        self._actors.call(number, "load", *self._plan[number])
        self._busy[number] = _Share([], deaths)

    def _deal(self, items: Iterator[Item]) -> None:
        while self._idle:
            share = self._again.popleft() if self._again else self._cut(items, self._idle[-1])
            if not share.items:
                return
            self._busy[number := self._idle.pop()] = share
            self._actors.call(number, "records", share.items)

    def _cut(self, items: Iterator[Item], number: int) -> _Share:
        """The last shares shrink to one batch, so that the actors end together."""
        batch_size, part = self._batch_sizes[number], -(-self._left // len(self._plan))
        size = min(max(_BATCHES * batch_size, _SMALLEST_SHARE), max(part, batch_size), self._even)
        self._left -= size
        return _Share(list(islice(items, max(1, size))), 0)

    def _collect(self) -> list[tuple[Item, Record]]:
        number, answer = self._actors.wait()
        share = self._busy.pop(number)
        if isinstance(answer, Died):
            return self._after_death(number, share, answer.cause)
        self._idle.append(number)
        if share.items:
            return list(zip(share.items, answer, strict=True))
        self.classes, self._batch_sizes[number] = answer
        return []

    def _after_death(self, number: int, share: _Share, cause: str) -> list[tuple[Item, Record]]:
        items, deaths = share.items, share.deaths + 1
        if not items and deaths == _TRIES:
            raise OSError(f"the workers die as they load; try fewer, by {self._actors.flag}: {cause:.300}")
        self._start(number, 0 if items else deaths)
        if deaths < _TRIES:
            self._again += [_Share(items, deaths)] if items else []
        elif len(items) > 1:
            self._again += [_Share([item], 0) for item in items]
        else:
            return [(items[0], failure(items[0], f"its worker died {_TRIES} times"))]
        return []
