"""Closes connections that only take up room, which uvicorn would keep for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

_PATIENCE_SECONDS = 30


class Connection(H11Protocol):
    """Ends when, from one look to the next, it has neither begun a request nor read any of a reply."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        answering = self.cycle is not None and not self.cycle.response_complete
        now = self.cycle, answering, unsent
        if now == before and (unsent or not answering):
            self.transport.abort()
        else:
            self._next_look = self.loop.call_later(_PATIENCE_SECONDS, self._look, now)
