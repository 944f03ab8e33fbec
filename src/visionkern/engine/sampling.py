"""Draws a step's candidates at random, with torch ops that never wait for the device."""

import math

import torch
from torch import Tensor

from .settings import SearchSettings


class Sampler:
    """On a CPU, a seed gives transformers' draws."""

    def __init__(self, settings: SearchSettings, device: torch.device) -> None:
        self.settings = settings
        self._generator = None
        if settings.seed is not None:
            self._generator = torch.Generator(device).manual_seed(int(settings.seed))

    def draw(self, logits: Tensor, banned: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gains, log-probabilities and tokens for `advance_beams`, of one request's beams."""
        beams, vocabulary = logits.shape
        log_probs = logits.float().log_softmax(1)
        # A spare column takes the -1s.
        spared = torch.nn.functional.pad(log_probs, (1, 0))
        allowed = spared.scatter_(1, (banned.long() + 1).clamp_(0, vocabulary), -math.inf)[:, 1:]
        gains = _warp(allowed, self.settings)
        chances = (gains + scores[:, None]).flatten().softmax(0)
        # This is how torch.multinomial draws, without its check, which a NaN would make fatal on a GPU.
        noise = torch.empty_like(chances).exponential_(generator=self._generator)
        drawn = (chances / noise).topk(min(self.settings.rules.candidates, len(chances))).indices
        tokens = (drawn % vocabulary).expand(beams, -1)
        others = drawn // vocabulary != torch.arange(beams, device=logits.device)[:, None]
        own = gains.gather(1, tokens).masked_fill(others, -math.inf)
        gains, order = own.sort(descending=True, stable=True)
        tokens = tokens.gather(1, order)
        return gains, log_probs.gather(1, tokens), tokens


def _warp(scores: Tensor, settings: SearchSettings) -> Tensor:
    """Applies the temperature, then top-k, then top-p."""
    fewest = 1 if settings.num_beams == 1 else 2
    scores = scores / settings.temperature
    if settings.top_k:
        kept = min(max(settings.top_k, fewest), scores.shape[1])
        scores = scores.masked_fill(scores < scores.topk(kept).values[:, -1:], -math.inf)
    if settings.top_p < 1:
        rising, order = scores.sort()
        dropped = rising.softmax(1).cumsum(1) <= 1 - settings.top_p
        dropped[:, -fewest:] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    return scores
