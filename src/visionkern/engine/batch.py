"""The running requests: their places in the state, their pages, and the steps that move them on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ..runtime.cache import LRU
from ..runtime.device import Download, Shapes, bucket, integers, pack, unpack
from ..runtime.graph import clones
from ..runtime.scratch import Scratch
from .contexts import Contexts, Resident, graphs_for, packs
from .pages import PAGE_SIZE, pages_for, slots_of
from .repeats import MOST_DRAFTED, Drafter
from .request import Answer, Decoder
from .sampling import Sampler
from .settings import SearchSettings
from .state import Beam, Begun, Shape, State
from .step import Step, Table, bucketed_table
from .stepper import Stepper, is_recordable
from .ticket import Ticket

_POSITION_GRAIN = 64  # so that a slightly longer prompt needs no new state
GPU_LISTING = 128  # positions that get their slots at once, since each listing is an upload
_GPU_PLACES = 64  # the most that a state has to spare. A new state needs new graphs
_KEPT_STEPPERS = 32


@dataclass(eq=False)
class Run:
    ticket: Ticket
    context: Resident
    pages: list[int] = field(default_factory=list)
    spare: list[int] = field(default_factory=list)  # slots of those pages that no beam lists
    listed: int = 0  # the positions for which every beam has a slot


class Batch:
    """A device takes `stride` steps between the host's looks. Over 1 is for a GPU."""

    def __init__(self, decoder: Decoder, contexts: Contexts, stride: int) -> None:
        self.runs: list[Run] = []  # in the order of their places
        self._decoder, self._contexts, self._stride = decoder, contexts, stride
        self._layout = decoder.cache_layout()
        self._pages = 1  # the most that a context has had
        # A hook sees one call a token, and no guess.
        self._drafting = stride == 1 and is_recordable(decoder, self._layout.device)
        self._use(Shape(1, 1, 1))

    def _use(self, shape: Shape) -> None:
        self._state = State.vacant(shape, self._stride, self._layout.notes, self._layout.device)
        self._graphs, self._scratch = graphs_for(self._decoder), Scratch()
        kept = _KEPT_STEPPERS if self._stride > 1 else 1 + MOST_DRAFTED
        self._steppers = LRU[tuple[int, int, bool], Stepper](kept)
        self._seen: tuple[Stepper, list[Resident]] | None = None  # the contexts that a stepper was last given
        self._used = 0  # places from here on are vacant; a request that leaves does not vacate its own

    @property
    def rows(self) -> int:
        """That a step computes."""
        return len(self.runs) * self._state.shape.beams

    @property
    def room(self) -> int:
        """The rows that its state has."""
        return self._state.scores.numel()

    def rest(self) -> None:
        self._seen = None  # or their features would outlast their pages

    def join(self, runs: Sequence[Run]) -> None:
        """Places requests that hold their first pages, and writes the keys of the tokens that they have."""
        self._fit(runs)
        begun, known = list[Begun](), list[tuple[int, Run, Beam]]()
        for run in runs:
            ticket, request, place = run.ticket, run.ticket.request, len(self.runs)
            if request.settings.do_sample and ticket.sampler is None:
                ticket.sampler = Sampler(request.settings, self._layout.device)
            if self._drafting and ticket.drafter is None and _can_draft(request.settings):
                # Notes are not known ahead, and a ban on n-grams would refuse every repeat.
                ngrams = not (self._layout.notes or request.settings.no_repeat_ngram_size)
                ticket.drafter = Drafter(request.sequels, ngrams)
            paths = [(score, [*request.lead, *tokens]) for score, tokens in ticket.search.open_beams()]
            paths += [(-math.inf, paths[0][1])] * (request.settings.num_beams - len(paths))
            beams = [Beam(*path, slots) for path, slots in zip(paths, self._deal(run), strict=True)]
            begun.append(Begun(place, request.settings.rules_after(request.lead), beams, request.dial))
            if ticket.notes is not None:
                self._state.notes[place, : len(ticket.notes)], ticket.notes = ticket.notes, None
            self.runs.append(run)
            known += [(place, run, beam) for beam in beams if ticket.position and beam.score > -math.inf]
        self._used = max(self._used, len(self.runs))
        flat, shapes = pack(self._state.starting(begun))
        self._graphs.run(("start", shapes), lambda x: self._state.start(*unpack(x, shapes)), [flat], clones)
        for some in packs(known, lambda each: len(each[2].tokens), self._layout.device):
            self._catch_up(some)

    def _fit(self, joining: Sequence[Run] = ()) -> None:
        """Gives the state the shape that its requests need, and sheds what only those that left did."""
        requests, old = [run.ticket.request for run in (*self.runs, *joining)], self._state
        spare = min(requests[0].batch_size, _GPU_PLACES) if self._stride > 1 else 0
        spare = 1 + MOST_DRAFTED if self._drafting and _can_draft(requests[0].settings) else spare
        places = bucket(max(len(requests), spare), self._layout.device)
        beams = max(each.settings.num_beams for each in requests)  # vacant ones cost as much as open ones
        positions = _round_up(max(each.positions for each in requests), _POSITION_GRAIN)
        # A new state needs new recordings, so spare places and some spare positions stay.
        places = max(places, old.shape.places) if self.runs or beams == old.shape.beams else places
        fits = positions <= old.shape.positions <= 2 * positions
        positions = old.shape.positions if fits else bucket(positions, self._layout.device)
        if (shape := Shape(places, beams, positions)) != old.shape:
            used = self._used
            self._use(shape)
            if self.runs:
                self._state.take_over(old)
                self._used = used

    def _catch_up(self, beams: Sequence[tuple[int, Run, Beam]]) -> None:
        """Over all but the last token of each beam."""
        state, device = self._state, self._layout.device
        rows = [
            (token, position, beam.slots[position], place * state.notes.shape[1])
            for place, _, beam in beams
            for position, token in enumerate(beam.tokens[:-1])
        ]
        rows += [(0, 0, -1, 0)] * (bucket(len(rows), device, 1) - len(rows))
        counts = [len(beam.tokens) - 1 for *_, beam in beams]
        own = [(beam.slots[:n], n, n) for (*_, beam), n in zip(beams, counts, strict=True)]
        tables = own, _grouped([run.context for _, run, _ in beams], counts)
        flat, shapes = pack(
            [integers(rows).T.copy(), *(x for t in tables for x in bucketed_table(t, len(rows), device))]
        )
        self._graphs.run(("catch up", shapes), partial(self._write_known, shapes), [flat], clones)

    def _write_known(self, shapes: Shapes, flat: Tensor) -> tuple[()]:
        state, (rows, *tables) = self._state, unpack(flat, shapes)
        tokens, positions, slots, first_notes = rows
        rest = Table(*tables[:3]), Table(*tables[3:]), state.notes, first_notes.long(), state.paths[:, 0, 0]
        self._decoder.catch_up(Step(self._contexts.pool, tokens, positions, slots, *rest, state.dials))
        return ()

    def pages_wanted(self, run: Run) -> int:
        """How many more it needs for the next steps."""
        beams = run.ticket.request.settings.num_beams
        wanted = beams * (self._horizon(run) - run.listed)
        # The slots of beams that died are in no path any more. To look costs a GPU a wait.
        thrifty = self._stride == 1 or pages_for(wanted) > self._contexts.pool.free_pages
        if wanted > len(run.spare) and beams > 1 and run.listed and thrifty:
            (listed,) = Download([self._state.paths[self.runs.index(run), 1, :beams, : run.listed]]).wait()
            run.spare = sorted(set(slots_of(run.pages)).difference(listed.flatten().tolist()))
        return pages_for(max(0, wanted - len(run.spare)))

    def _horizon(self, run: Run) -> int:
        """The positions that need slots before the next steps."""
        grain = GPU_LISTING if self._stride > 1 else PAGE_SIZE
        return min(_round_up(run.ticket.position + self._stride + 1, grain), run.ticket.request.positions)

    def give(self, run: Run, count: int) -> None:
        pages = self._contexts.take(count)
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
        if draft := self._draft():
            self._verify(self.runs[0], draft)
        else:
            self._step()
        self._answer()
        for run in reversed([run for run in self.runs if run.ticket.done]):
            self.leave(run)

    def _step(self) -> None:
        longest = max(run.ticket.request.positions - run.ticket.position for run in self.runs)
        steps = min(self._stride, longest)
        samplers = {place: run.ticket.sampler for place, run in enumerate(self.runs) if run.ticket.sampler}
        stepper = self._stepper_for(self.runs, bool(samplers))
        for _ in range(steps):
            stepper(samplers)
        (rings,) = Download([self._state.ranked[: len(self.runs)]]).wait()
        for run, ring in zip(self.runs, rings.tolist(), strict=True):
            _follow(run.ticket, ring, steps)

    def _draft(self) -> list[int]:
        """For a request that runs alone. The token after the draft needs a slot too."""
        run, ticket = self.runs[0], self.runs[0].ticket
        if len(self.runs) > 1 or ticket.drafter is None:
            return []
        return ticket.drafter.draft(ticket.search.answer, run.listed - ticket.position - 2)

    def _verify(self, run: Run, draft: list[int]) -> None:
        """One step with a place for each drafted token. Each counts if the one before it chose that token."""
        ticket, state, position, rows = run.ticket, self._state, run.ticket.position, len(draft) + 1
        assert ticket.drafter is not None
        stepper = self._stepper_for([run] * rows, False)
        state.branch(position, draft)
        self._used = rows
        stepper({})
        score = np.float32(0)  # summed as the device would have
        for ring, guess in zip(state.ranked[:rows].tolist(), [*draft, None], strict=True):
            best = ring[0][0]
            best[0] = float(score := score + np.float32(best[0]))
            _follow(ticket, ring, 1)
            if best[2] != guess or ticket.done or ticket.search.done:
                break
        ticket.drafter.rows += len(draft)
        if (right := ticket.position - position - 1) > 0:
            ticket.drafter.saved += right
            state.accept(position, right, float(score))

    def _stepper_for(self, runs: Sequence[Run], sampling: bool) -> Stepper:
        device, contexts = self._layout.device, [run.context for run in runs]
        places = min(bucket(len(runs), device), self._state.shape.places)
        if self._used > len(runs):
            self._state.vacate(slice(len(runs), self._used))
            self._used = len(runs)
        self._pages = max(self._pages, bucket(max(len(each.pages) for each in contexts), device, 1))
        if (stepper := self._steppers.get(key := (places, self._pages, sampling))) is None:
            given = self._decoder, self._contexts.pool, self._state.first(places), self._pages, sampling
            self._steppers.put(key, stepper := Stepper(*given, self._scratch), 1)
        if self._seen != (stepper, contexts):
            self._seen = stepper, contexts
            stepper.set_contexts(_grouped(contexts, [self._state.shape.beams] * len(contexts)))
        return stepper

    def _answer(self) -> None:
        """Those whose search has ended."""
        ended = [
            (place, run)
            for place, run in enumerate(self.runs)
            if run.ticket.search.done and not run.ticket.done
        ]
        bests = [run.ticket.search.best for _, run in ended]
        notes = [
            self._state.notes[place, len(run.ticket.request.lead) :][: len(best.tokens)]
            for (place, run), best in zip(ended, bests, strict=True)
        ]
        notes = (
            Download(notes).wait() if notes and self._layout.notes else [torch.empty(x.shape) for x in notes]
        )
        for (_, run), best, own in zip(ended, bests, notes, strict=True):
            run.ticket.outcome = Answer(best, own.clone(), run.context.features)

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


def _can_draft(settings: SearchSettings) -> bool:
    """A fixed length is how steps get timed, often on random weights, whose repeats would flatter them."""
    greedy = settings.num_beams == 1 and not settings.do_sample
    return greedy and settings.min_new_tokens < settings.max_new_tokens


def _follow(ticket: Ticket, ring: list[list[list[float]]], steps: int) -> None:
    try:
        for _ in range(steps):
            if not ticket.search.done:
                ticket.search.follow(ring[ticket.position % len(ring)])
    except (FloatingPointError, ValueError) as error:  # no fault of its neighbours
        ticket.outcome = error


def _grouped(contexts: Sequence[Resident], queries: Sequence[int]) -> list[tuple[list[int], int, int]]:
    """One sequence for each run of neighbours that share a context."""
    runs = groupby(zip(contexts, queries, strict=True), lambda pair: pair[0])
    return [(context.pages, context.tokens, sum(count for _, count in run)) for context, run in runs]


def _round_up(count: int, grain: int) -> int:
    return -(-count // grain) * grain
