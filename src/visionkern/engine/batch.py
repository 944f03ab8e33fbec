"""The running requests: their places in the state, their pages, and the steps that move them on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

from .contexts import Contexts, Resident, packs
from .features import FeatureCache
from .pages import PAGE_SIZE, pages_for, slots_of
from .request import Answer, Decoder
from .sampling import Sampler
from .state import Beam, Shape, State
from .step import Step, Table, integers
from .stepper import Stepper
from .ticket import Ticket

_POSITION_GRAIN = 64  # so that a slightly longer prompt needs no new state


@dataclass(eq=False)
class Run:
    ticket: Ticket
    context: Resident
    pages: list[int] = field(default_factory=list)
    spare: list[int] = field(default_factory=list)  # slots of those pages that no beam lists
    listed: int = 0  # the positions for which every beam has a slot


class Batch:
    """A device takes `stride` steps between the host's looks, and steps places in groups of as many."""

    def __init__(self, decoder: Decoder, contexts: Contexts, stride: int) -> None:
        self.runs: list[Run] = []  # in the order of their places
        self._decoder, self._contexts, self._stride = decoder, contexts, stride
        self._layout = decoder.cache_layout()
        self._state = self._vacant(Shape(1, 1, 1))
        self._stepper: Stepper | None = None
        self._grouped: list[Resident] = []  # the contexts as the stepper last saw them

    @property
    def rows(self) -> int:
        """That a step computes."""
        return len(self.runs) * self._state.shape.beams

    @property
    def room(self) -> int:
        """The rows that its state has."""
        return self._state.scores.numel()

    def rest(self) -> None:
        self._grouped = []  # or their features would outlast their pages

    def _vacant(self, shape: Shape) -> State:
        return State.vacant(shape, self._stride, self._layout.notes, self._layout.device)

    def join(self, runs: Sequence[Run]) -> None:
        """Places requests that hold their first pages, and writes the keys of the tokens that they have."""
        self._fit(runs)
        known: list[tuple[int, Run, Beam]] = []
        for run in runs:
            ticket, request, place = run.ticket, run.ticket.request, len(self.runs)
            if request.settings.do_sample and ticket.sampler is None:
                ticket.sampler = Sampler(request.settings, self._layout.device)
            paths = [(score, [*request.lead, *tokens]) for score, tokens in ticket.search.open_beams()]
            paths += [(-math.inf, paths[0][1])] * (request.settings.num_beams - len(paths))
            beams = [Beam(*path, slots) for path, slots in zip(paths, self._deal(run), strict=True)]
            rules = request.settings.rules_after(request.lead)
            self._state.start(place, rules, beams, request.dial, ticket.notes)
            self.runs.append(run)
            ticket.notes = None
            known += [(place, run, beam) for beam in beams if ticket.position and beam.score > -math.inf]
        for pack in packs(known, lambda each: len(each[2].tokens)):
            self._decoder.catch_up(self._known_step(pack))

    def _fit(self, joining: Sequence[Run] = ()) -> None:
        """Gives the state the shape that its requests need, and sheds what only those that left did."""
        requests, old = [run.ticket.request for run in (*self.runs, *joining)], self._state
        places = _round_up(len(requests), self._stride) if self.runs else len(requests)
        beams = max(each.settings.num_beams for each in requests)  # vacant ones cost as much as open ones
        positions = _round_up(max(each.positions for each in requests), _POSITION_GRAIN)
        if self.runs:  # a new state needs a new recording, so spare places and some spare positions stay
            places = old.shape.places if len(requests) <= old.shape.places else places
            positions = (
                old.shape.positions if positions <= old.shape.positions <= 2 * positions else positions
            )
        if (shape := Shape(places, beams, positions)) != old.shape:
            self._state, self._stepper = self._vacant(shape), None
            if self.runs:
                self._state.take_over(old)

    def _known_step(self, beams: Sequence[tuple[int, Run, Beam]]) -> Step:
        """Over all but the last token of each beam."""
        state, device = self._state, self._layout.device
        rows = [
            (token, position, beam.slots[position], place * state.notes.shape[1])
            for place, _, beam in beams
            for position, token in enumerate(beam.tokens[:-1])
        ]
        tokens, positions, slots, first_notes = integers(list(zip(*rows, strict=True)), device)
        counts = [len(beam.tokens) - 1 for *_, beam in beams]
        own = Table.of([(beam.slots[:n], n, n) for (*_, beam), n in zip(beams, counts, strict=True)], device)
        contexts = Table.of(_grouped([run.context for _, run, _ in beams], counts), device)
        rest = state.notes, first_notes.long(), state.paths[:, 0, 0], state.dials
        return Step(self._contexts.pool, tokens, positions, slots, own, contexts, *rest)

    def pages_wanted(self, run: Run) -> int:
        """How many more it needs for the next steps."""
        beams = run.ticket.request.settings.num_beams
        wanted = beams * (self._horizon(run) - run.listed)
        if wanted > len(run.spare) and beams > 1 and run.listed:
            # The slots of beams that died are in no path any more.
            listed = self._state.paths[self.runs.index(run), 1, :beams, : run.listed].flatten().tolist()
            run.spare = sorted(set(slots_of(run.pages)).difference(listed))
        return pages_for(max(0, wanted - len(run.spare)))

    def _horizon(self, run: Run) -> int:
        """The positions that need slots before the next steps. They are listed a page at a time."""
        return min(_round_up(run.ticket.position + self._stride + 1, PAGE_SIZE), run.ticket.request.positions)

    def give(self, run: Run, count: int, cache: FeatureCache) -> None:
        pages = self._contexts.take(count, cache)
        run.pages += pages
        run.spare += slots_of(pages)

    def _deal(self, run: Run) -> list[list[int]]:
        """Each beam's slots up to the horizon."""
        beams, horizon = run.ticket.request.settings.num_beams, self._horizon(run)
        count, run.listed = beams * (horizon - run.listed), horizon
        dealt, run.spare = run.spare[:count], run.spare[count:]
        return [dealt[beam::beams] for beam in range(beams)]

    def advance(self) -> None:
        """Takes some steps, for which every run has its pages, and settles the requests that end."""
        self._fit()
        for place, run in enumerate(self.runs):
            if (first := run.listed) < self._horizon(run):
                self._state.list_slots(place, first, self._deal(run))
        longest = max(run.ticket.request.positions - run.ticket.position for run in self.runs)
        steps = min(self._stride, longest)
        samplers = {place: run.ticket.sampler for place, run in enumerate(self.runs) if run.ticket.sampler}
        stepper = self._stepper_for(bool(samplers))
        for _ in range(steps):
            stepper(samplers)
        rings = self._state.ranked[: len(self.runs)].tolist()  # the one wait for the device
        for place in reversed(range(len(self.runs))):
            self._follow(place, rings[place], steps)

    def _stepper_for(self, sampling: bool) -> Stepper:
        places = min(_round_up(len(self.runs), self._stride), self._state.shape.places)
        contexts = [run.context for run in self.runs]
        pages, stepper = max(len(each.pages) for each in contexts), self._stepper
        if not stepper or (stepper.places, stepper.sampling) != (places, sampling) or stepper.pages < pages:
            self._stepper = stepper = None  # its buffers go before the next one's come
            state, pool = self._state.first(places), self._contexts.pool
            self._stepper = stepper = Stepper(self._decoder, pool, state, pages, sampling)
            self._grouped = []
        if contexts != self._grouped:
            self._grouped = contexts
            stepper.set_contexts(_grouped(contexts, [self._state.shape.beams] * len(contexts)))
        return stepper

    def _follow(self, place: int, ring: list[list[list[float]]], steps: int) -> None:
        run = self.runs[place]
        ticket, search = run.ticket, run.ticket.search
        try:
            for _ in range(steps):
                if not search.done:
                    search.follow(ring[ticket.position % len(ring)])
        except (FloatingPointError, ValueError) as error:  # no fault of its neighbours
            ticket.outcome = error
        if search.done:
            best, first = search.best, len(ticket.request.lead)
            notes = self._state.notes[place, first : first + len(best.tokens)].to("cpu", copy=True)
            ticket.outcome = Answer(best, notes, run.context.features)
        if ticket.done:
            self.leave(run)

    def preempt(self, run: Run) -> None:
        """The host's search holds its beams, so only the notes need saving."""
        run.ticket.notes = self._state.notes[self.runs.index(run), : run.ticket.position + 1].clone()
        run.ticket.preemptions += 1
        self.leave(run)

    def leave(self, run: Run) -> None:
        """Frees its pages. The last request fills the gap."""
        self._contexts.pool.release(run.pages)
        self._contexts.release(run.context)
        place = self.runs.index(run)
        self.runs[place] = self.runs[-1]
        self.runs.pop()
        if place < len(self.runs):
            self._state.move(len(self.runs), place)
        self._state.vacate(len(self.runs))


def _grouped(contexts: Sequence[Resident], queries: Sequence[int]) -> list[tuple[list[int], int, int]]:
    """For `Table.of`, with one sequence for each run of neighbours that share a context."""
    runs = groupby(zip(contexts, queries, strict=True), lambda pair: pair[0])
    return [(context.pages, context.tokens, sum(count for _, count in run)) for context, run in runs]


def _round_up(count: int, grain: int) -> int:
    return -(-count // grain) * grain
