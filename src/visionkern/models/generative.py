"""What the families that generate tokens share: one engine, whose caches follow the weights."""

import hashlib
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from ..data.result import Result
from ..engine.loop import Engine
from ..engine.request import Answer, Decoder, Request
from ..ops import backend
from .pipeline import Work
from .predictor import Predictor

SAMPLING_OPTIONS = ("do_sample", "temperature", "top_k", "top_p", "seed")

_PROBES = 8  # values of each weight that are compared


class Generative(Predictor):
    _engine: Engine | None = None
    _fingerprint: Hashable = None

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
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_engine", "_engine_lock", "_fingerprint")
        }

    def _submit(self, requests: Sequence[Request], finish: Callable[[list[Answer]], Result]) -> Work:
        return Work(finish, self.engine, self.engine.submit(requests))

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with super()._inference():
            fingerprint, foreseeable = _fingerprint(self.module)
            with vars(self).setdefault("_engine_lock", threading.Lock()):
                if self._engine is None:
                    self._engine = Engine(self._decoder(), self.memory)
                elif fingerprint != self._fingerprint:
                    self._engine.use(self._decoder())
                elif not foreseeable:
                    self._engine.forget()
                self._fingerprint = fingerprint
            yield


def content_key(image: Image.Image) -> Hashable:
    return image.size, hashlib.sha256(image.tobytes()).digest()


def _fingerprint(root: nn.Module) -> tuple[Hashable, bool]:
    """What changes with a module's weights and layers, and whether its outputs follow from those alone.

    An adapter or a hook may change its ways without a trace. A write through `.data` leaves no version, but
    shows in a few values unless it is sparse.
    """
    marks: list[Hashable] = [backend.current()]
    probes: list[Tensor] = []
    foreseeable = not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
    for module in root.modules():
        hooks = (*module._forward_hooks, *module._forward_pre_hooks)
        marks.append((id(module), hooks, id(vars(module).get("forward"))))
        ours = type(module).__module__.startswith(("visionkern.", "torch.nn.modules."))
        foreseeable &= ours and not hooks and "forward" not in vars(module)
        for x in *module._parameters.values(), *module._buffers.values():
            if type(x) not in (Tensor, nn.Parameter):
                foreseeable &= x is None
            elif x is not None and x.numel():
                foreseeable &= not x.is_inference()  # which keeps no version
                marks.append((x.data_ptr(), x.dtype, x.shape, 0 if x.is_inference() else x._version))
                count, last = min(_PROBES, x.numel()), 0 if 0 in x.stride() else x.numel() - 1
                probes.append(x.as_strided((count,), (last // max(1, count - 1),)))
    return (*marks, foreseeable, torch.cat(probes).float().cpu().numpy().tobytes()), foreseeable
