"""What the server was started with, and what its requests hold of that."""

import asyncio
import io
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from ...data.images import MAX_PIXELS

# For each replica: the bodies of the largest size that may be in memory together, and the default queue.
_BODIES = 16
_SHORTEST_QUEUE, _QUEUED_BATCHES = 64, 2


@dataclass(frozen=True)
class Limits:
    api_key: str | None
    body_bytes: int
    queue: int | None  # None follows from the replicas
    urls: bool
    origins: Sequence[str] = ()
    hosts: Sequence[str] | None = None  # the names that it answers to, or None for any
    pixels: int = MAX_PIXELS

    def expect_size(self, size: int) -> None:
        if size > self.body_bytes:
            raise HTTPException(
                413, f"the limit is {self.body_bytes:,} bytes; send a smaller image, or raise --max-body-mb"
            )


@dataclass(eq=False)
class Claim:
    """A request's part of the load."""

    address: str | None
    size: int = 0  # the bytes received and fetched for it
    displaced: asyncio.Event = field(default_factory=asyncio.Event)


class Load:
    """A request holds bytes as they come, and a place once it is whole, so a slow upload takes no place."""

    def __init__(self, limits: Limits, batch_sizes: Sequence[int]) -> None:
        """`batch_sizes` has one for each replica."""
        self.limits, self._held, self._most_bytes = limits, 0, _BODIES * len(batch_sizes) * limits.body_bytes
        self._queue = limits.queue or sum(max(_SHORTEST_QUEUE, _QUEUED_BATCHES * x) for x in batch_sizes)
        self._claims: list[Claim] = []
        self.places: list[Claim] = []  # oldest first

    @contextmanager
    def claim(self, address: str | None) -> Iterator[Claim]:
        self._claims.append(claim := Claim(address))
        try:
            yield claim
        finally:
            self._free(claim)
            self._claims.remove(claim)

    async def read(self, claim: Claim, chunks: AsyncIterator[bytes]) -> bytes:
        with io.BytesIO() as body:  # freed even while an error holds this frame
            async for chunk in chunks:
                self.limits.expect_size(body.tell() + len(chunk))
                self.hold(claim, body.write(chunk))
            return body.getvalue()

    def hold(self, claim: Claim, size: int) -> None:
        """None holds more than it leaves free, so large requests leave room for small ones."""
        claim.size += size
        self._held += size
        while self._held + claim.size > self._most_bytes:
            sizes = {each: each.size for each in self._claims if each.size}
            self._displace(_over_share(sizes, claim, 0, f"requests of {self._held:,} bytes are under way"))

    def expect_place(self, claim: Claim) -> Claim | None:
        """In a full queue, the request that would give up its place."""
        if len(self.places) < self._queue:
            return None
        places = dict.fromkeys(self.places, 1)
        return _over_share(places, claim, 1, f"{self._queue} requests are under way")

    def seat(self, claim: Claim) -> None:
        if other := self.expect_place(claim):
            self._displace(other)
        self.places.append(claim)

    def _displace(self, claim: Claim) -> None:
        self._free(claim)
        claim.displaced.set()

    def _free(self, claim: Claim) -> None:
        self._held -= claim.size
        claim.size = 0
        if claim in self.places:
            self.places.remove(claim)


def _over_share(parts: dict[Claim, int], claim: Claim, more: int, cause: str) -> Claim:
    """The largest, then newest, of the address that holds most. That address keeps no less than `claim`'s."""
    held: Counter[str | None] = Counter()
    for each, part in parts.items():
        held[each.address] += part
    spare = [each for each, part in parts.items() if held[each.address] - part >= held[claim.address] + more]
    if not spare:
        raise busy(cause)
    return max(reversed(spare), key=lambda each: (held[each.address], parts[each]))


def busy(cause: str) -> HTTPException:
    return HTTPException(429, f"{cause}; try again", {"Retry-After": "1"})
