"""The loss of a number that is predicted as one of many bins."""

import torch
from torch import Tensor


def bin_loss(log_probs: Tensor, bins: Tensor, blur: float) -> Tensor:
    """The summed cross entropy of [..., bins]. `blur` spreads each target over so large a share of them."""
    if not blur:
        return -log_probs.gather(-1, bins[..., None]).sum()
    count = log_probs.shape[-1]
    apart = (torch.arange(count, device=bins.device) - bins[..., None]) / (blur * count)
    # The floor keeps the far bins from being subnormal, which a CPU is slow with.
    return -((apart.square().clamp(max=80) / -2).softmax(-1) * log_probs).sum()
