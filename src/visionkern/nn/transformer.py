"""What the post-norm transformer layers of BART and DETR share."""

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.fused import ACTIVATIONS
from . import fusion


class PostNormLayer(nn.Module):
    """The feed-forward half of a layer. Subclasses put their attention in front of it."""

    def __init__(
        self, dim: int, hidden: int, activation: str, dropout: float, activation_dropout: float
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"the activation {activation!r} is not supported; relu, gelu and silu are")
        self.activation, self.dropout, self.activation_dropout = activation, dropout, activation_dropout
        self.fc1, self.fc2 = nn.Linear(dim, hidden), nn.Linear(hidden, dim)
        self.final_layer_norm = nn.LayerNorm(dim)

    def add_norm(self, norm: nn.LayerNorm, x: Tensor, update: Tensor) -> Tensor:
        return fusion.norm(norm, F.dropout(update, self.dropout) if self.training else update, x)

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = fusion.linear(self.fc1, x, self.activation)
        if self.training:
            hidden = F.dropout(hidden, self.activation_dropout)
        return self.add_norm(self.final_layer_norm, x, fusion.linear(self.fc2, hidden))
