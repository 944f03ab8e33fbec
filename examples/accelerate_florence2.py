"""Speeds up the vision tower of transformers' Florence-2, on random weights."""

import logging
import time

import torch
from transformers import Florence2VisionBackbone, Florence2VisionConfig

import visionkern as vk

logging.basicConfig(format="%(message)s")
logging.getLogger("visionkern").setLevel(logging.INFO)

tower, image = Florence2VisionBackbone(Florence2VisionConfig()).eval(), torch.randn(1, 3, 384, 384)


@torch.no_grad()
def timed(name: str) -> torch.Tensor:
    tower(image)
    start = time.perf_counter()
    features = tower(image).last_hidden_state
    print(f"{name}: {time.perf_counter() - start:.2f} s")
    return features


before = timed("transformers")
vk.accelerate(tower)
after = timed("accelerated")
print(f"relative difference: {(after - before).norm() / before.norm():.0e}")
