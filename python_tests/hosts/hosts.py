"""Checks that hold for every host. `run(model)` gives one tensor."""

import copy
import io
import os
import pickletools
import zipfile
from collections import Counter
from contextlib import ExitStack
from contextvars import copy_context

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import visionkern as vk
from visionkern.runtime.scope import listener

from .. import edits
from ..peers.random_weights import randomise


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.name().removeprefix("visionkern::")] += 1
        return func(*args, **kwargs or {})


def kernels_of(run, model):
    with torch.no_grad(), Calls() as calls:
        run(model)
    return calls.counts


def ops_of(run, model):
    """The work that `accelerate.report` would call ours."""
    counts, context = Counter(), copy_context()
    context.run(listener.set, lambda _, work, reason: counts.update([] if reason else [work]))
    with torch.no_grad():
        context.run(run, model)
    return counts


def tower():
    sizes = {"embed_dim": [32, 64], "depths": [1, 2], "num_heads": [1, 2], "num_groups": [1, 2]}
    config = transformers.Florence2VisionConfig(**sizes, drop_path_rate=0.3)
    return randomise(transformers.Florence2VisionBackbone(config))


def pair(host):
    return host, vk.accelerate(copy.deepcopy(host))


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape and ours.dtype == theirs.dtype
    assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


@torch.no_grad()
def assert_same_outputs(host, ours, run):
    assert_close(run(ours), run(host))


def assert_trains_alike(host, ours, run):
    """Gradients, and then inference after an optimiser step and after `load_state_dict`."""
    assert list(ours.state_dict()) == list(host.state_dict())
    start, gradients = copy.deepcopy(host.state_dict()), []
    with torch.no_grad():
        run(ours.eval())  # a small model is handed back to torch after its first call
        before = run(ours)
    for model in host, ours:
        torch.manual_seed(1)
        out = run(model.train())
        (out * torch.linspace(-1, 1, out.numel()).view(out.shape)).mean().backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    assert gradients[0].keys() == gradients[1].keys()
    largest = max(x.abs().max() for x in gradients[0].values())
    for name, theirs in gradients[0].items():
        assert (gradients[1][name] - theirs).abs().max() <= 1e-3 * theirs.abs().max() + 1e-5 * largest, name
    for model in host, ours:
        torch.optim.SGD(model.eval().parameters(), 0.01 / largest.item()).step()
    assert_same_outputs(host, ours, run)
    with torch.no_grad():
        assert (run(ours) - before).abs().max() > 1e-3 * before.abs().max()
        ours.load_state_dict(start)
        assert torch.equal(run(ours), before)


def assert_saves_as_the_host(host, ours, run):
    torch.save(ours, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    assert not any("visionkern" in str(argument) for _, argument, _ in pickletools.genops(pickled))
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert list(map(type, loaded.modules())) == list(map(type, host.modules()))
    assert_same_outputs(host, loaded, run)
    assert ops_of(run, copy.deepcopy(ours)) == ops_of(run, vk.accelerate(ours)) != ops_of(run, host)


def assert_hooks_fire(host, ours, run, names):
    """A hook that changes a layer's output has the same effect on both."""
    for name in names:
        hooks = [
            m.get_submodule(name).register_forward_hook(lambda _, x, y: y * 0.5 + 0.1) for m in (host, ours)
        ]
        assert_same_outputs(host, ours, run)
        for hook in hooks:
            hook.remove()


def assert_edits_act_alike(host, run):
    """Each random edit to an accelerated model does what it does to the host's own."""
    everything = list(edits.EDITS) * int(os.environ.get("EDIT_ROUNDS", "2"))
    for first in range(0, len(everything), 3):
        models = pair(copy.deepcopy(host))
        with ExitStack() as stack, torch.no_grad():
            for seed in range(first, min(first + 3, len(everything))):
                what = edits.edit_alike(models, everything[seed], seed, stack)
                try:
                    wanted = run(models[0])
                except AttributeError:  # the host reads an attribute that a wrapper hides
                    break
                assert (run(models[1]) - wanted).abs().max() <= 1e-4 * wanted.abs().max(), what
