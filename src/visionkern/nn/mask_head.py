from torch import Tensor, nn

from .. import ops
from . import fusion


class MaskHead(nn.Module):
    """Falcon's `proj_segm`: `num_layers - 1` rounds of `relu(linear(x)) ** 2`, and then `pixel_layer`.

    Called with hidden [n, dim], it gives tokens [n, mask_dim]; with features [h, w, mask_dim] too, logits
    [n, h, w].
    """

    def __init__(self, dim: int, mask_dim: int, num_layers: int = 3) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"num_layers counts pixel_layer too, so it must be at least 1, not {num_layers}")
        self.layers = nn.ModuleList(nn.Linear(dim, dim) for _ in range(num_layers - 1))
        self.pixel_layer = nn.Linear(dim, mask_dim, bias=False)

    def forward(self, hidden: Tensor, features: Tensor | None = None) -> Tensor:
        for layer in self.layers:
            hidden = fusion.linear(layer, hidden, "relu").square()
        tokens = fusion.linear(self.pixel_layer, hidden)
        return tokens if features is None else ops.mask_logits(tokens, features)
