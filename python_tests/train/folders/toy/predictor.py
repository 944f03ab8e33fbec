import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ...checks import expect_number
from ...data import saving
from ...data.result import Result
from .. import weights
from ..predictor import Predictor
from ..steps import Encoded


def network():
    return nn.Linear(3, 1)


def ink(image):
    """How far each channel's mean is from white."""
    return 6 * (1 - torch.from_numpy(np.array(image)).float().mean((0, 1)) / 255)


class ToyPredictor(Predictor[int, Image.Image, Tensor, Tensor]):
    family, tasks, options = "Toy", ("caption",), ("at_most",)

    def __init__(self, module, noun):
        self.module, self.noun = module, noun

    def _plan(self, task, texts, options):
        expect_number("at_most", most := options.get("at_most", 99), 0, whole=True)
        return most

    def _frame(self, image, options):
        return image.resize(options.get("image_size", (32, 32)), Image.Resampling.BOX)

    def _encode(self, framed):
        return self.module(ink(framed).to(self.device, self.dtype))

    def _start(self, source, size, plan):
        return source.features if isinstance(source, Encoded) else self._encode(source)

    def _finish(self, output, size, plan):
        return Result(text=f"{min(round(float(output)), plan)} {self.noun}")

    def _save(self, folder):
        saving.write(folder, weights.savable(self.module, network), {"model_type": "toy"}, {})


def load_toy(checkpoint, device, dtype, noun="objects"):
    with weights.without_storage():
        module = network()
    weights.assign(module, weights.read(checkpoint, str, device, dtype), checkpoint)
    return ToyPredictor(module, noun)


def untrained(name, texts, noun="objects"):
    return ToyPredictor(network().eval(), noun)
