"""DQ-DETR as the ONNX exporter takes it, with its names' text states in place of RoBERTa."""

import copy

import torch
from torch import Tensor, nn

from ...data.captions import MOST_CLASSES
from ..detr.exporting import USUAL_PHOTO
from ..detr.framing import corners
from ..exported import Network
from ..steps import Size
from .predictor import DqDetrPredictor


class _Fixed(nn.Module):
    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self.states = nn.Parameter(states)

    def forward(self, _: object) -> Tensor:
        return self.states


@torch.no_grad()
def network(model: DqDetrPredictor, names: list[str], size: Size | None) -> Network:
    if not 1 <= len(names := [*dict.fromkeys(names)]) <= MOST_CLASSES:
        raise ValueError(
            f"give DQ-DETR 1 to {MOST_CLASSES} names, which make one caption, each as a --prompt"
        )
    plan, size = model._plan("detect", names, {"batch_size": 1}), size or model.seen_size(USUAL_PHOTO)
    ids, tokens = [plan.captions[0].ids], plan.name_tokens[0].T.float()
    module = copy.copy(model.module)
    module._modules = module._modules | {"text_encoder": _Fixed(model.module.text_encoder(ids))}

    def candidates(images: Tensor) -> tuple[Tensor, Tensor]:
        ((boxes, logits),) = module(None, ids, features=[module.backbone(images)[0]])
        return corners(boxes[-1:]) * torch.tensor(size * 2), logits[-1:].softmax(2)[..., :-1] @ tokens

    return Network(module, candidates, names, size, model.preprocessing.look, False, {"prompt": names})
