"""The scheduler: who runs, who waits and who makes way, within one budget of memory."""

import sys
import time
import traceback
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Generic

import torch

from ..guard import Guard, finishing
from ..ops import backend
from ..runtime.modes import in_inference_mode
from .batch import GPU_LISTING, Run
from .budget import Budget
from .contexts import Contexts
from .features import FeatureCache
from .lanes import Lanes
from .pages import PAGE_SIZE
from .request import Answer, Decoder, Inputs, Request
from .ticket import Ticket

# A GPU takes this many steps between the host's looks. A CPU would gain nothing by it.
GPU_STRIDE = 8
HEADROOM = 128  # positions that all could still grow by when one joins; a preemption may cost a prefill


class Engine(Generic[Inputs]):
    """Any thread may submit, cancel and wait. Whichever is waiting steps the requests of all.

    An open ticket is always in `_waiting` or `_begun`. All else is dropped unless each change to it finishes.
    """

    def __init__(self, decoder: Decoder[Inputs], memory: int | None = None) -> None:
        self._memory, self._guard = memory, Guard()
        self._waiting: deque[Ticket] = deque()
        self._begun: list[Ticket] = []
        self._admitting: list[Ticket] = []
        self._contexts: Contexts | None = None  # with the pool
        self._lanes: Lanes | None = None  # both outlast a call, so that its recorded step does
        self._stream: torch.cuda.Stream | None = None
        self._epoch = 0
        self.use(decoder)

    def use(self, decoder: Decoder[Inputs]) -> None:
        """Drops all that came from the weights before. Requests under way start over."""

        def change() -> None:
            self._start_over()
            self._epoch += 1
            self._most_running = sys.maxsize  # halved when a batch runs out of memory, until all are done
            layout = decoder.cache_layout()
            self.decoder, self._layout, self._budget = decoder, layout, Budget(layout, self._memory)
            self.features = self._new_cache()

        self._guard.run(change)

    def _new_cache(self) -> FeatureCache:
        if backend.on_gpu(self._layout.device):
            # torch keeps the block for later tensors, so a filling cache does not go to the driver each time.
            torch.empty(self._budget.beside_pool, dtype=torch.uint8, device=self._layout.device)
        return FeatureCache(self._budget.feature_bytes)

    def forget(self) -> None:
        """Frees whatever no request is using."""

        def free() -> None:
            self.features.clear()
            if self._contexts:
                self._contexts.forget()
            self._tidy()
            if not (self._waiting or self._begun):
                self._lanes = self._contexts = None

        self._guard.run(partial(in_inference_mode, free), self._start_over)

    @property
    def pages_held(self) -> int:
        """By requests, and not just kept in case a context comes again."""
        return self._contexts.pool.pages - self._contexts.room() if self._contexts else 0

    def tickets(self, requests: Sequence[Request[Inputs]]) -> list[Ticket]:
        """For all or, if one is refused, none. They are queued apart, once their owner could cancel them."""
        for request in requests:
            self._budget.check(request)
        return [Ticket(request) for request in requests]

    def queue(self, tickets: Sequence[Ticket]) -> None:
        self._waiting.extend(tickets)

    def interleave(self, tickets: Sequence[Ticket]) -> None:
        """Queues them to take turns with the others that wait, a batch at a time.

        No other thread may queue any meanwhile.
        """

        def merge() -> None:
            first = self._waiting[0].turn + 1 if self._waiting else 0
            for place, ticket in enumerate(tickets):
                ticket.turn = first + place // ticket.request.batch_size
            self._waiting = deque(sorted([*self._waiting, *tickets], key=lambda ticket: ticket.turn))

        self._guard.run(merge, self._start_over)

    def renew(self, tickets: Sequence[Ticket]) -> None:
        """Queues again, ahead of the others, those that finished under earlier weights."""
        for ticket in reversed(tickets):
            if ticket.outcome is not None and ticket.epoch != self._epoch:
                self._guard.run(partial(self._again, ticket), self._start_over)

    def _again(self, ticket: Ticket) -> None:
        ticket.outcome = None
        ticket.restart()
        self._waiting.appendleft(ticket)

    def cancel(self, tickets: Iterable[Ticket]) -> None:
        """Never waits: if a step is under way, the pages are freed at its end."""
        for ticket in tickets:
            ticket.cancelled = ticket.outcome is None
        self._guard.run(partial(in_inference_mode, self._tidy), self._start_over, 0)

    def generate(self, requests: Sequence[Request[Inputs]]) -> list[Answer]:
        tickets = self.tickets(requests)

        def wait() -> list[Answer]:
            self.queue(tickets)
            for ticket in tickets:
                while not ticket.done:
                    self.step()
            return [ticket.answer() for ticket in tickets]

        return finishing(wait, partial(self.cancel, tickets))

    def step(self) -> None:
        """Admits what there is room for and decodes a little, unless another thread is doing so.

        An interrupt ends only the call that it reached.
        """
        if self._guard.is_mine():
            raise RuntimeError("a hook cannot predict with the model that called it; load a second one")
        self._guard.run(partial(in_inference_mode, self._step), self._start_over, 0.005)

    def _step(self) -> None:
        try:
            with self._one_stream():
                self._tidy()
                self._make_way()
                self._admit()
                if self._lanes:
                    self._lanes.advance()
                self._tidy()
        except Exception as error:
            self._fail(error)

    def _one_stream(self) -> AbstractContextManager[object]:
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
        lanes, contexts = self._lanes, self._contexts
        if lanes is None or contexts is None:
            return
        queue = deque(sorted(lanes.runs, key=lambda run: run.ticket.number))
        while queue:
            batch = lanes.batch_for(queue[0])
            if (wanted := batch.pages_wanted(queue[0])) <= contexts.room():
                batch.give(queue.popleft(), wanted)
            else:
                newest = queue.pop()
                lanes.batch_for(newest).preempt(newest)
                self._waiting.appendleft(newest.ticket)

    def _admit(self) -> None:
        joining: list[Run] = []
        while self._waiting:
            ticket = self._waiting[0]
            if ticket.cancelled:
                self._waiting.popleft()
                continue
            running = [*(self._lanes.runs if self._lanes else ()), *joining]
            if running and not self._has_room(ticket, running):
                break
            if joining and (ticket.suspect or joining[0].ticket.suspect):
                break
            ticket.epoch = self._epoch
            self._begun.append(ticket)
            self._admitting.append(self._waiting.popleft())
            lanes, contexts = self._open(ticket.request)
            joining.append(run := Run(ticket, contexts.hold(ticket.request.context)))
            batch = lanes.batch_for(run)
            batch.give(run, batch.pages_wanted(run))
        if joining:
            start = time.perf_counter()
            contexts.fill(self.features)
            lanes.join(joining)
            for run in joining:
                usage = run.ticket.usage
                usage.joined, usage.prefill_batch = usage.joined or start, len(joining)
                usage.prefill += time.perf_counter() - start
        self._admitting.clear()

    def _has_room(self, ticket: Ticket, running: list[Run]) -> bool:
        assert self._contexts is not None
        listed = GPU_LISTING if backend.on_gpu(self._layout.device) else PAGE_SIZE
        request, ahead = ticket.request, max(HEADROOM + PAGE_SIZE, listed) + GPU_STRIDE
        if len(running) >= min(request.batch_size, self._most_running) or not self._suits(
            self._contexts, request
        ):
            return False
        growth = sum(
            max(0, run.ticket.request.pages(run.ticket.position + ahead) - len(run.pages)) for run in running
        )
        return growth + request.pages(ticket.position + ahead) <= self._contexts.room(request.context)

    def _pool_for(self, request: Request) -> int:
        """Its pages. Contexts that outlast their requests can use the whole budget."""
        lasting, budget = request.context.key is not None, self._budget.pages
        return max(
            request.most_pages, budget if lasting else min(request.batch_size * request.most_pages, budget)
        )

    def _suits(self, contexts: Contexts, request: Request) -> bool:
        """A pool that was made for another request must neither cramp this one, nor stay over the budget."""
        pages, budget = contexts.pool.pages, self._budget.pages
        enough = pages >= max(request.most_pages, self._pool_for(request) // 2)
        return enough and (pages <= budget or request.most_pages > budget)

    def _open(self, request: Request) -> tuple[Lanes, Contexts]:
        """A pool that does not suit the request is replaced, which only happens when nothing runs."""
        if self._contexts is None or not self._suits(self._contexts, request):
            self._lanes = self._contexts = None
            self._contexts = Contexts(self.decoder, self._pool_for(request))
        stride = GPU_STRIDE if backend.on_gpu(self._layout.device) else 1
        self._lanes = self._lanes or Lanes(self.decoder, self._contexts, stride)
        return self._lanes, self._contexts

    def _tidy(self) -> None:
        """Lets go of cancelled requests, and of whatever only running ones need."""
        while self._waiting and self._waiting[0].cancelled:
            self._waiting.popleft()
        if self._lanes:
            self._lanes.drop_cancelled()
        self._begun = [run.ticket for run in self._lanes.runs] if self._lanes else []
        if not (self._waiting or self._begun):
            self._most_running = sys.maxsize
            if self._lanes and self._contexts and self._contexts.pool.pages <= self._budget.pages:
                self._lanes.rest()
                self._contexts.pool.trim()
            else:
                self._lanes = self._contexts = None

    def _fail(self, error: Exception) -> None:
        """A failure while one was joining is its own. If several were, each tries again alone.

        A batch that runs out of memory goes on at half its size.
        """
        stepped = [run.ticket for run in self._lanes.stepping] if self._lanes else []
        crowded = isinstance(error, torch.OutOfMemoryError) and len(self._begun) > 1
        self._most_running = len(self._begun) // 2 if crowded else self._most_running
        for ticket in () if crowded else self._admitting or stepped or self._begun:
            ticket.suspect = len(self._admitting) > 1
            if not ticket.suspect:
                ticket.outcome = ticket.outcome or error
        traceback.clear_frames(error.__traceback__)  # or their tensors would last as long as the error
        self._start_over()

    def _start_over(self) -> None:
        """The state may be half written, so it goes."""
        again = sorted(set(self._begun) - set(self._waiting), key=lambda ticket: ticket.number, reverse=True)
        self._waiting.extendleft([ticket for ticket in again if not ticket.done])
        for ticket in list(self._waiting):
            ticket.restart()
        self._lanes, self._contexts, self._admitting, self._begun = None, None, [], []
