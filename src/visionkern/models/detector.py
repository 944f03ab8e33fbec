"""What the detectors share: one pass for a batch of images, and one copy of its outputs to the host."""

from abc import abstractmethod
from collections.abc import Sequence

from .predictor import Predictor
from .steps import Encoded, Features, Frame, Output, Plan, Prepared, Size


class Detector(Predictor[Plan, Frame, Features, Output]):
    @abstractmethod
    def _start_batch(self, batch: Sequence[Prepared[Frame, Features]], plan: Plan) -> Sequence[Output]: ...

    def _start(self, source: Frame | Encoded[Features], size: Size, plan: Plan) -> Output:
        return self._start_batch([Prepared(source, size)], plan)[0]
