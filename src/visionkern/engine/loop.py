"""The scheduler: who runs, who waits and who makes way, within one budget of memory."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch

from ..ops import backend
from .batch import Batch, Run
from .contexts import Contexts
from .features import FeatureCache
from .pages import PAGE_SIZE
from .request import Answer, Decoder, Request
from .ticket import Ticket

DEFAULT_MEMORY = 4 << 30
# A GPU takes this many steps between the host's looks, and steps places in groups of this many: a vacant one
# costs it less than a new graph would. A CPU gains nothing by either.
GPU_STRIDE = 8
HEADROOM = 128  # positions that all could still grow by when one joins; a preemption may cost a prefill

_FEATURE_SHARE = 8  # an eighth of the budget
_MOST_PAGES = (2**31 - 1) // PAGE_SIZE


class Engine:
    """Any thread may submit, cancel and wait. Whichever is waiting steps the requests of all.

    Without `memory`, the default budget holds, except for a request that needs more by itself.
    """

    def __init__(self, decoder: Decoder, memory: int | None = None) -> None:
        self._memory, self._lock = memory, threading.Lock()
        self._waiting: deque[Ticket] = deque()
        self._admitting: list[Ticket] = []
        self._contexts: Contexts | None = None  # with the pool, while anything is in it
        self._batch: Batch | None = None  # while requests run
        self._stream: torch.cuda.Stream | None = None
        self._epoch = 0
        self.use(decoder)

    def use(self, decoder: Decoder) -> None:
        """Drops all that came from the weights before. Requests under way start over."""
        with self._lock:
            self._abandon(None)
            self._epoch += 1
            self.decoder, self._layout = decoder, decoder.cache_layout()
            whole = _memory_of(self._layout.device)
            self._budget = min(self._memory, whole) if self._memory else min(DEFAULT_MEMORY, whole // 2)
            self._pages = min(self._pages_in(self._budget), _MOST_PAGES)
            self.features = self._new_cache()

    def _pages_in(self, budget: int) -> int:
        return (budget - budget // _FEATURE_SHARE) // self._layout.page_bytes

    def _new_cache(self) -> FeatureCache:
        spills = backend.on_gpu(self._layout.device)
        return FeatureCache(self._budget // _FEATURE_SHARE, self._budget if spills else 0)

    def forget(self) -> None:
        """Frees whatever no request is using."""
        with self._lock:
            self.features = self._new_cache()
            if self._contexts:
                self._contexts.forget()
            self._tidy()

    @property
    def pages_held(self) -> int:
        """By requests, and not just kept in case a context comes again."""
        return self._contexts.pool.pages - self._contexts.room() if self._contexts else 0

    def check(self, request: Request) -> None:
        """Refuses a request that could not finish even alone."""
        if self._memory is not None and request.most_pages > self._pages:
            needed = request.most_pages * self._layout.page_bytes * _FEATURE_SHARE // (_FEATURE_SHARE - 1) + 1
            raise ValueError(
                f"this request could need memory={needed:,} bytes, but the model was loaded with "
                f"{self._memory:,}; raise that, or lower image_size or max_new_tokens"
            )

    def submit(self, requests: Sequence[Request]) -> list[Ticket]:
        """Queues all or, if one is refused, none."""
        for request in requests:
            self.check(request)
        tickets = [Ticket(request) for request in requests]
        self._waiting.extend(tickets)
        return tickets

    def interleave(self, tickets: Sequence[Ticket]) -> None:
        """Has those just submitted take turns with the others that wait, a batch at a time.

        No other thread may submit meanwhile.
        """
        with self._lock:
            first = self._waiting[0].turn + 1 if self._waiting else 0
            for place, ticket in enumerate(tickets):
                ticket.turn = first + place // ticket.request.batch_size
            self._waiting = deque(sorted(self._waiting, key=lambda ticket: ticket.turn))

    def renew(self, tickets: Sequence[Ticket]) -> None:
        """Queues again, ahead of the others, those that finished under earlier weights."""
        for ticket in reversed(tickets):
            if ticket.outcome is not None and ticket.epoch != self._epoch:
                ticket.outcome = None
                ticket.restart()
                with self._lock:
                    self._waiting.appendleft(ticket)

    def cancel(self, tickets: Iterable[Ticket]) -> None:
        """Never waits: if a step is under way, the pages are freed at its end."""
        for ticket in tickets:
            ticket.cancelled = ticket.outcome is None
        if self._lock.acquire(blocking=False):
            try:
                self._tidy()
            finally:
                self._lock.release()

    def generate(self, requests: Sequence[Request]) -> list[Answer]:
        tickets = self.submit(requests)
        try:
            while not all(ticket.done for ticket in tickets):
                self.step()
            return [ticket.answer() for ticket in tickets]
        finally:
            self.cancel(tickets)

    def step(self) -> None:
        """Admits what there is room for and decodes a little, unless another thread is doing so."""
        if not self._lock.acquire(timeout=0.005):
            return
        try:
            with torch.inference_mode(), self._on_one_stream():
                self._tidy()
                self._make_way()
                self._admit()
                if self._batch and self._batch.runs:
                    self._advance(self._batch)
                self._tidy()
        except Exception as error:
            self._abandon(error)
        except BaseException:  # an interrupt ends only the call that it reached
            self._abandon(None)
            raise
        finally:
            self._lock.release()

    def _advance(self, batch: Batch) -> None:
        usages, start = [run.ticket.usage for run in batch.runs], time.perf_counter()
        batch.advance()
        seconds = time.perf_counter() - start
        for usage in usages:
            usage.decode += seconds
            usage.rounds += 1
            usage.company += len(usages)

    def _on_one_stream(self) -> torch.cuda.StreamContext | nullcontext[None]:
        """Threads take turns with one state, so their work must keep its order."""
        if self._layout.device.type != "cuda":
            return nullcontext()
        current = torch.cuda.current_stream(self._layout.device)
        if self._stream is None or self._contexts is None:
            self._stream = current
        elif self._stream != current:
            self._stream.wait_stream(current)
        return torch.cuda.stream(self._stream)

    def _make_way(self) -> None:
        """The older requests get their pages first, at the cost of the newest."""
        batch, contexts = self._batch, self._contexts
        if batch is None or contexts is None:
            return
        queue = deque(sorted(batch.runs, key=lambda run: run.ticket.number))
        while queue:
            if (wanted := batch.pages_wanted(queue[0])) <= contexts.room():
                batch.give(queue.popleft(), wanted, self.features)
            else:
                batch.preempt(newest := queue.pop())
                self._waiting.appendleft(newest.ticket)

    def _admit(self) -> None:
        joining: list[Run] = []
        while self._waiting:
            ticket = self._waiting[0]
            if ticket.cancelled:
                self._waiting.popleft()
                continue
            running = [*(self._batch.runs if self._batch else ()), *joining]
            if running and not self._has_room(ticket, running):
                break
            if joining and (ticket.suspect or joining[0].ticket.suspect):
                break
            ticket.epoch = self._epoch
            self._admitting.append(self._waiting.popleft())
            batch, contexts = self._open(ticket.request)
            joining.append(run := Run(ticket, contexts.hold(ticket.request.context, self.features)))
            batch.give(run, batch.pages_wanted(run), self.features)
        if joining:
            start = time.perf_counter()
            contexts.fill(self.decoder)
            batch.join(joining)
            for run in joining:
                usage = run.ticket.usage
                usage.joined, usage.prefill_batch = usage.joined or start, len(joining)
                usage.prefill += time.perf_counter() - start
        self._admitting.clear()

    def _has_room(self, ticket: Ticket, running: list[Run]) -> bool:
        assert self._contexts is not None
        request, ahead = ticket.request, HEADROOM + PAGE_SIZE + GPU_STRIDE
        growth = sum(
            max(0, run.ticket.request.pages(run.ticket.position + ahead) - len(run.pages)) for run in running
        )
        return (
            len(running) < request.batch_size
            and request.most_pages <= self._contexts.pool.pages
            and growth + request.pages(ticket.position + ahead) <= self._contexts.room(request.context)
        )

    def _open(self, request: Request) -> tuple[Batch, Contexts]:
        """A pool that is too small for the request is replaced, which only happens when nothing runs."""
        if self._contexts is None or self._contexts.pool.pages < request.most_pages:
            self._batch = self._contexts = None
            # Contexts that outlast their requests can use the whole budget.
            lasting = request.context.key is not None
            useful = self._pages if lasting else request.batch_size * request.most_pages
            self._contexts = Contexts(self._layout, max(request.most_pages, min(useful, self._pages)))
        stride = GPU_STRIDE if backend.on_gpu(self._layout.device) else 1
        self._batch = self._batch or Batch(self.decoder, self._contexts, stride)
        return self._batch, self._contexts

    def _tidy(self) -> None:
        """Lets go of cancelled requests, and of whatever only running ones need."""
        while self._waiting and self._waiting[0].cancelled:
            self._waiting.popleft()
        for run in list(self._batch.runs) if self._batch else ():
            if run.ticket.cancelled and self._batch:
                self._batch.leave(run)
        if not (self._waiting or (self._batch and self._batch.runs)):
            self._batch = None
            if self._contexts and (not self._contexts.kept or self._contexts.pool.pages > self._pages):
                self._contexts = None
            elif self._contexts:
                self._contexts.pool.trim()

    def _abandon(self, error: Exception | None) -> None:
        """The state may be half written, so it goes. Its requests fail with the error, or start over.

        A failure while one was joining is its own. If several were, each tries again alone.
        """
        running = [run.ticket for run in self._batch.runs] if self._batch else []
        for ticket in (self._admitting or running) if error else ():
            ticket.suspect = len(self._admitting) > 1
            if not ticket.suspect:
                ticket.outcome = ticket.outcome or error
        again = sorted({*running, *self._admitting}, key=lambda ticket: ticket.number, reverse=True)
        self._waiting.extendleft(ticket for ticket in again if not ticket.done)
        for ticket in list(self._waiting):
            ticket.restart()
        self._batch, self._contexts, self._admitting = None, None, []


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
