"""YOLO-World as the ONNX exporter takes it."""

from ..exported import Network
from ..steps import Size
from .framing import LOOK, Letterbox
from .predictor import YoloWorldPredictor


def network(model: YoloWorldPredictor, names: list[str], size: Size | None) -> Network:
    folded = model.reparameterize(names or None)
    module, known = folded.module, folded.vocabulary
    assert known is not None and module.texts is not None
    if len(module.texts) != len(known):
        raise ValueError(
            "its vocabulary has a background class, which ONNX files lack; give the names as --prompt"
        )
    bounds = size or (module.config.image_size,) * 2
    canvas = Letterbox.around(bounds, bounds, "full").canvas
    return Network(module, module, known, canvas, LOOK, True, {"prompt": names or None}, letterboxed=True)
