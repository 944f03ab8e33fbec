"""Made-up runs."""

import numpy as np

from visionkern.bench import Timing


def row(name, ours, peer, peer_name="torch"):
    ours, peer = list(map(float, ours)), list(map(float, peer))
    mine, theirs = float(np.median(ours)), float(np.median(peer))
    figures = mine, theirs, theirs / mine, 0.1, 0.1 / mine, 0, 0, 1e6, 1e5, ours, {peer_name: peer}
    return Timing("gemm", f"{name}x8x8", "float32", peer_name, *figures)


def noisy_run(draw, rows, noise):
    """The machine's speed differs by the run, the row and the round, and each side feels that differently."""
    speed, made = draw.normal(0, 3 * noise), []
    for name in range(1, rows + 1):
        shared = speed + draw.normal(0, noise) + draw.normal(0, noise, 10)
        own = draw.normal(0, noise / 2, (2, 1)) + draw.normal(0, noise, (2, 10))
        spikes = (draw.random((2, 10)) < 0.1) * draw.exponential(1, (2, 10))
        made.append(row(name, *name * np.exp(shared + own + spikes)))
    return made
