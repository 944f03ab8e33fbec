"""The step loop: admits requests while there is room, and decodes all their beams together."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from ..ops import backend
from .pages import CacheLayout, PagePool, pages_for, slots_of
from .sampling import Sampler
from .search import Hypothesis, Search
from .settings import SearchSettings
from .state import State
from .step import Step
from .stepper import Stepper

CACHE_BYTES = 2 << 30  # requests wait when they could outgrow this; one alone may exceed it
# A GPU takes this many steps between the host's looks, and steps places in groups of this many: a vacant one
# costs it less than a new graph would. A CPU gains nothing by either.
GPU_STRIDE = 8

Prompt = TypeVar("Prompt")
Prompt_contra = TypeVar("Prompt_contra", contravariant=True)


@dataclass(frozen=True)
class Request(Generic[Prompt]):
    prompt: Prompt  # whatever the decoder's prefill takes
    context_tokens: int  # how many keys that prefill writes
    settings: SearchSettings

    @property
    def most_pages(self) -> int:
        return pages_for(self.context_tokens) + pages_for(
            self.settings.num_beams * self.settings.max_new_tokens
        )


class Decoder(Protocol[Prompt_contra]):
    """What the engine needs of a model."""

    def cache_layout(self) -> CacheLayout: ...

    def prefill(self, prompts: Sequence[Prompt_contra], pool: PagePool, slots: Tensor) -> None:
        """Writes every layer's keys and values of the prompts, one after another, to the slots."""

    def decode(self, step: Step) -> Tensor:
        """The logits [beams, vocabulary] of the next token. It is replayed if a tape can record it."""


@dataclass
class _Running:
    search: Search
    pages: list[int]
    sampler: Sampler | None


@torch.inference_mode()
def generate(
    decoder: Decoder[Prompt], requests: Sequence[Request[Prompt]], batch_size: int
) -> list[Hypothesis]:
    """The best hypothesis of each request. Up to `batch_size` run at once."""
    if not requests:
        return []
    layout, settings = decoder.cache_layout(), [request.settings for request in requests]
    stride = GPU_STRIDE if backend.on_gpu(layout.device) else 1
    needs = sorted((request.most_pages for request in requests), reverse=True)
    pages = max(needs[0], min(sum(needs[:batch_size]), CACHE_BYTES // layout.page_bytes))
    pool, places = PagePool(layout, pages), min(batch_size, len(requests), pages // needs[-1])
    context_pages = pages_for(max(request.context_tokens for request in requests))
    state = State.vacant(places, settings, context_pages, stride, layout.device)

    searches = [Search(each) for each in settings]
    waiting = deque(zip(requests, searches, strict=True))
    running: list[_Running] = []  # in the order of their places
    stepper = None
    while waiting or running:
        _admit(decoder, pool, state, waiting, running)
        used = min(places, -(-len(running) // stride) * stride)
        if stepper is None or stepper.places != used:
            stepper = Stepper(
                decoder.decode, pool, state.first(used), any(each.do_sample for each in settings)
            )
        samplers = {place: run.sampler for place, run in enumerate(running) if run.sampler}
        steps = min(stride, max(run.search.settings.max_new_tokens - run.search.steps for run in running))
        for _ in range(steps):
            stepper(samplers)
        _collect(pool, state, running, steps)
    return [search.best for search in searches]


def _admit(
    decoder: Decoder[Prompt],
    pool: PagePool,
    state: State,
    waiting: deque[tuple[Request[Prompt], Search]],
    running: list[_Running],
) -> None:
    """A request takes the most pages that it can need, so none ever runs out halfway."""
    prompts, slots, device = [], [], pool.memory.device
    while waiting and len(running) < len(state.scores) and waiting[0][0].most_pages <= pool.free_pages:
        request, search = waiting.popleft()
        pages, cut = pool.take(request.most_pages), pages_for(request.context_tokens)
        state.start(len(running), request.settings, pages[:cut], request.context_tokens, pages[cut:])
        running.append(
            _Running(search, pages, Sampler(request.settings, device) if request.settings.do_sample else None)
        )
        prompts.append(request.prompt)
        slots.append(slots_of(pages[:cut], request.context_tokens))
    if prompts:
        decoder.prefill(prompts, pool, torch.cat(slots).to(device))


def _collect(pool: PagePool, state: State, running: list[_Running], steps: int) -> None:
    """Reads what the last steps ranked: the one wait for the device. The last request fills each gap."""
    rings = state.ranked[: len(running)].tolist()
    for place in reversed(range(len(running))):
        search, ring = running[place].search, rings[place]
        for _ in range(steps):
            if not search.done:
                search.follow(ring[search.steps % len(ring)])
        if search.done:
            pool.release(running[place].pages)
            running[place] = running[-1]
            running.pop()
            if place < len(running):
                state.move(len(running), place)
            state.vacate(len(running))
