"""What the detectors share: one pass for a batch of images, and one copy of its outputs to the host."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence

from ..ops.backend import on_gpu
from .predictor import Predictor
from .steps import MAX_BATCH_SIZE, Encoded, Features, Frame, Group, Output, Plan, Prepared, Size

_CPU_PIXELS = 2_500_000  # of a batch. An image of over a third of that goes alone


class Detector(Predictor[Plan, Frame, Features, Output]):
    def _on_canvas(self, canvas: Size, *key: Hashable, most: int = MAX_BATCH_SIZE) -> Group | None:
        """The group of images that have this canvas and key. On a CPU, a hook sees one image at a time."""
        state = self._state
        if state and on_gpu(state.graphs.device):
            return Group((canvas, *key), most)
        most = min(most, _CPU_PIXELS // (canvas[0] * canvas[1]))
        return Group((canvas, *key), most) if state and state.plain and most >= 3 else None

    @abstractmethod
    def _start_batch(self, batch: Sequence[Prepared[Frame, Features]], plan: Plan) -> Sequence[Output]: ...

    def _start(self, source: Frame | Encoded[Features], size: Size, plan: Plan) -> Output:
        return self._start_batch([Prepared(source, size)], plan)[0]
