"""A request's way through the engine, as the host keeps it."""

from dataclasses import dataclass
from itertools import count

from torch import Tensor

from .repeats import Drafter
from .request import Answer, Request
from .sampling import Sampler
from .search import Search

_numbers = count()


@dataclass
class Usage:
    """The seconds that the host spent on a request and on those beside it."""

    joined: float = 0  # when it first did, by `time.perf_counter`
    prefill: float = 0
    prefill_batch: int = 0  # the requests that joined with it, itself included
    decode: float = 0
    rounds: int = 0  # of decoding
    company: int = 0  # the running requests, summed over those rounds


class Ticket:
    def __init__(self, request: Request) -> None:
        self.request, self.number = request, next(_numbers)
        self.outcome: Answer | BaseException | None = None
        self.cancelled = False
        self.preemptions, self.usage = 0, Usage()
        self.turn = 0  # see `Engine.interleave`
        self.epoch = 0  # of the engine's weights, when it last joined
        self.suspect = False  # it was among several that failed to join, and now joins alone
        self.restart()

    def restart(self) -> None:
        self.search = Search(self.request.settings)
        self.sampler: Sampler | None = None
        self.drafter: Drafter | None = None
        self.notes: Tensor | None = None  # while it is preempted

    @property
    def done(self) -> bool:
        return self.cancelled or self.outcome is not None

    @property
    def position(self) -> int:
        """That of the last token, whose keys are yet to be written."""
        return len(self.request.lead) + self.search.steps

    def answer(self) -> Answer:
        if isinstance(self.outcome, Answer):
            return self.outcome
        raise self.outcome or RuntimeError("the request was cancelled, or has yet to finish")
