"""What the families that generate tokens share: one engine, whose caches follow the weights."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

from ..engine.loop import Engine
from ..engine.request import Decoder, Inputs, Request
from ..guard import Guard
from ..runtime.checksum import Checksum
from ..runtime.state import ModuleState
from .predictor import Predictor
from .steps import Decoding, Features, Frame, Output, Plan, T

SAMPLING_OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "seed")


class Generative(Predictor[Plan, Frame, Features, Output], Generic[Plan, Frame, Features, Output, Inputs]):
    _engine: Engine[Inputs] | None = None
    _followed: tuple[ModuleState, Checksum | None] | None = None  # what the engine's caches came from

    @abstractmethod
    def _decoder(self) -> Decoder[Inputs]: ...

    @property
    def engine(self) -> Engine[Inputs]:
        """Private, and there from the first prediction on."""
        assert self._engine is not None
        return self._engine

    def clear_cache(self) -> None:
        super().clear_cache()
        self._followed = self._followed if self._state else None
        if self._engine:
            self._engine.forget()

    def __getstate__(self) -> dict[str, Any]:
        own = "_engine", "_followed"
        return {name: value for name, value in vars(self).items() if name not in own}

    def _submit(self, requests: Sequence[Request[Inputs]], kept: T) -> Decoding[T]:
        return Decoding(self.engine, self.engine.tickets(requests), kept)

    def _follow_module(self, state: ModuleState) -> None:
        vars(self).setdefault("_engine_guard", Guard()).run(partial(self._renew_engine, state))

    def _renew_engine(self, state: ModuleState) -> None:
        (before, weights), self._followed = self._followed or (None, None), None  # until the engine is ready
        if before is not state:
            weights = None if state.frozen else state.checksum()
        elif not ((weights and weights.has_changed()) or state.was_edited()):
            if not state.plain:
                self.engine.forget()
            self._followed = state, weights
            return
        if self._engine:
            self._engine.use(self._decoder())
        else:
            self._engine = Engine(self._decoder(), self.memory)
        self._followed = state, weights
