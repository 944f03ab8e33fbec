import torch

from . import hosts
from .hosts import tower


def test_outputs_on_a_gpu(gpu):
    host, ours = (model.to(gpu) for model in hosts.pair(tower()))
    images = torch.randn(1, 3, 40, 56).to(gpu)
    hosts.assert_same_outputs(host, ours, lambda model: model(images).last_hidden_state)
