"""What the server was started with, and what its requests hold of that."""

import asyncio
import io
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException

from ...data.images import MAX_PIXELS

_BODIES = 16  # of the largest size, that may be in memory together


@dataclass(frozen=True)
class Limits:
    api_key: str | None
    body_bytes: int
    queue: int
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

    def __init__(self, limits: Limits) -> None:
        self.limits, self._held = limits, 0
        self.places: list[Claim] = []  # oldest first

    @contextmanager
    def claim(self, address: str | None) -> Iterator[Claim]:
        claim = Claim(address)
        try:
            yield claim
        finally:
            self._held -= claim.size
            if claim in self.places:
                self.places.remove(claim)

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
        if self._held + claim.size > _BODIES * self.limits.body_bytes:
            raise busy(f"requests of {self._held:,} bytes are under way")

    def expect_place(self, claim: Claim) -> Claim | None:
        """In a full queue, that of the newest request of an address that has more than its share."""
        if len(self.places) < self.limits.queue:
            return None
        counts = Counter(each.address for each in self.places)
        newest = max(reversed(self.places), key=lambda each: counts[each.address])
        if counts[newest.address] <= counts[claim.address] + 1:
            raise busy(f"{self.limits.queue} requests are under way")
        return newest

    def seat(self, claim: Claim) -> None:
        if other := self.expect_place(claim):
            self.places.remove(other)
            other.displaced.set()
        self.places.append(claim)


def busy(cause: str) -> HTTPException:
    return HTTPException(429, f"{cause}; try again", {"Retry-After": "1"})
