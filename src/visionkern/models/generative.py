"""What the families that generate tokens share: one engine, whose caches follow the weights."""

import hashlib
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from PIL import Image

from ..data.result import Result
from ..engine.loop import Engine
from ..engine.request import Answer, Decoder, Request
from .fingerprint import Fingerprint
from .pipeline import Work
from .predictor import Predictor

SAMPLING_OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "seed")


class Generative(Predictor):
    _engine: Engine | None = None
    _fingerprint: Fingerprint  # there with the engine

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
        own = "_engine", "_engine_lock", "_fingerprint"
        return {name: value for name, value in vars(self).items() if name not in own}

    def _submit(self, requests: Sequence[Request], finish: Callable[[list[Answer]], Result]) -> Work:
        return Work(finish, self.engine, self.engine.submit(requests))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with super()._inference():
            with vars(self).setdefault("_engine_lock", threading.Lock()):
                if self._engine is None:
                    self._fingerprint = Fingerprint(self.module)
                    self._engine = Engine(self._decoder(), self.memory)
                elif not self._fingerprint.matches(self.module):
                    self._engine.use(self._decoder())
                    self._fingerprint = Fingerprint(self.module)
                elif not self._fingerprint.foreseeable:
                    self._engine.forget()
            yield


def content_key(image: Image.Image) -> Hashable:
    return image.size, hashlib.sha256(image.tobytes()).digest()
