"""What a model and the engine hand each other."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from torch import Tensor, nn

from .features import Features
from .pages import CacheLayout, pages_for
from .search import Hypothesis
from .settings import SearchSettings
from .step import Prefill, Step

if TYPE_CHECKING:  # a default needs Python 3.13; it spares the code that only passes a context on
    import typing_extensions

    Inputs = typing_extensions.TypeVar("Inputs", default=Any)  # what a model's prefill takes of a context
    _Taken = typing_extensions.TypeVar("_Taken", default=Any, contravariant=True)
else:
    Inputs, _Taken = TypeVar("Inputs"), TypeVar("_Taken", contravariant=True)


class Decoder(Protocol[_Taken]):
    """What the engine needs of a model."""

    @property
    def module(self) -> nn.Module:
        """All that `decode` runs. It is replayed from a recording unless this has hooks or foreign layers."""

    def cache_layout(self) -> CacheLayout: ...

    def prefill(self, inputs: Sequence[_Taken], prefill: Prefill) -> Sequence[Features]:
        """Writes every layer's keys and values of some contexts. Returns what else is to be kept of each."""

    def catch_up(self, step: Step) -> object:
        """Writes the keys and values of tokens that are known already."""

    def decode(self, step: Step) -> Tensor:
        """The same, and gives the logits [beams, vocabulary] of the next."""


@dataclass(frozen=True, eq=False)
class Context(Generic[Inputs]):
    """What every token of a request attends to, such as an image."""

    inputs: Inputs
    tokens: int  # how many keys that prefill writes
    key: Hashable | None = None  # contexts with one key share their pages, which outlast their requests
    stored: Features | None = None  # from `contexts.prefill_apart`, in place of the prefill


@dataclass(frozen=True)
class Request(Generic[Inputs]):
    context: Context[Inputs]
    settings: SearchSettings
    lead: tuple[int, ...] = ()  # the tokens before the start token
    batch_size: int = 8  # it joins fewer running requests than this
    dial: float = 0  # a setting of the decoder's own, which it finds in `Step.dials`
    # Tokens that nearly always follow others, and so are drafted. The decoder must not read their notes.
    sequels: Mapping[int, int] = field(default_factory=dict, compare=False)

    @property
    def positions(self) -> int:
        return len(self.lead) + self.settings.max_new_tokens

    def pages(self, positions: int | None = None) -> int:
        """The most that its beams need for so many positions, or for all."""
        return pages_for(self.settings.num_beams * min(positions or self.positions, self.positions))

    @property
    def most_pages(self) -> int:
        return pages_for(self.context.tokens) + self.pages()


@dataclass(frozen=True)
class Answer:
    best: Hypothesis
    notes: Tensor  # on the CPU, for each token of `best`; only a search with one beam can have any
    features: Features  # what the prefill kept of the context
