"""What the families that generate tokens share: one engine, whose caches follow the weights."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from PIL import Image

from ..data.result import Result
from ..engine.loop import Engine
from ..engine.request import Answer, Decoder, Request
from ..guard import Guard
from .fingerprint import Fingerprint
from .pipeline import Work
from .predictor import Predictor

SAMPLING_OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "seed")


class Generative(Predictor):
    _engine: Engine | None = None
    _fingerprint: Fingerprint | None = None  # of the weights that the engine has

    @abstractmethod
    def _decoder(self) -> Decoder: ...

    @property
    def engine(self) -> Engine:
        """Private, and there from the first prediction on."""
        assert self._engine is not None
        return self._engine

    def clear_cache(self) -> None:
        if self._engine:
            self._engine.forget()

    def __getstate__(self) -> dict[str, Any]:
        own = "_engine", "_fingerprint"
        return {name: value for name, value in vars(self).items() if name not in own}

    def _submit(self, requests: Sequence[Request], finish: Callable[[list[Answer]], Result]) -> Work:
        return Work(finish, self.engine, self.engine.tickets(requests))

    def _follow_weights(self) -> None:
        vars(self).setdefault("_engine_guard", Guard()).run(self._renew_engine)

    def _renew_engine(self) -> None:
        if self._fingerprint and self._fingerprint.matches(self.module):
            if not self._fingerprint.foreseeable:
                self.engine.forget()
            return
        self._fingerprint = None  # until the engine is ready
        if self._engine:
            self._engine.use(self._decoder())
        else:
            self._engine = Engine(self._decoder(), self.memory)
        self._fingerprint = Fingerprint(self.module)


def content_key(image: Image.Image) -> Hashable:
    return image.size, hashlib.sha256(image.tobytes()).digest()
