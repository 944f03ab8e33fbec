import functools
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from visionkern.nn import fusion, kinds
from visionkern.runtime import gate
from visionkern.runtime.cache import LRU

X = torch.randn(1, 9, 8, 4)


@torch.no_grad()
@given(
    st.sampled_from([1, 3, (3, 1), 2]),
    st.sampled_from([1, 2, (1, 2)]),
    st.sampled_from([0, 1, 3, (1, 0), "same"]),
    st.sampled_from([1, 2]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    st.booleans(),
)
def test_a_convolution_with_any_settings_gives_torchs_result(
    taps, stride, padding, dilation, groups, mode, bias
):
    layer = nn.Conv2d(4, 4, taps, 1 if padding == "same" else stride, padding, dilation, groups, bias, mode)
    norm = nn.BatchNorm2d(4).eval()
    norm.running_mean.normal_()
    wanted = norm(layer(X.movedim(3, 1))).relu().movedim(1, 3)
    torch.testing.assert_close(fusion.conv(layer, X, norm, "relu"), wanted)
    if wanted.shape == X.shape:
        total = X + layer(X.movedim(3, 1)).movedim(1, 3)
        torch.testing.assert_close(fusion.conv_norm(layer, nn.LayerNorm(4), X)[0], total)


def test_every_setting_of_this_torchs_layers_is_accounted_for():
    for kind in vars(kinds).values():
        assert not isinstance(kind, gate.Kind) or all(map(kind.covers, kind.classes))


@torch.no_grad()
def test_a_new_setting_or_a_patched_class_closes_it(monkeypatch):
    def allowed():
        return gate.allows(X, (nn.Linear(4, 4), gate.Kind(nn.Linear, free=kinds.LINEAR.free)))

    assert allowed()
    with monkeypatch.context() as patch:
        patch.setattr(nn.Linear, "__constants__", [*nn.Linear.__constants__, "temperature"])
        assert not allowed()
    real = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(real)(lambda self, x: 2 * real(self, x)))
    assert not allowed() and not gate.allows(X, (nn.Linear(4, 4), kinds.LINEAR))


@pytest.mark.parametrize("context", [torch.enable_grad, lambda: torch.autocast("cpu"), nullcontext])
def test_only_inference_and_a_differentiable_kernel_pass(context):
    with torch.no_grad(), context():
        assert gate.allows(X) == (context is nullcontext) and gate.allows(X, differentiable=True)
        torch.func.vmap(lambda x: x + int(not gate.allows(X, differentiable=True) or pytest.fail("open")))(X)


def test_a_backward_hook_fires_in_a_long_linear_layer():
    layer, seen = nn.Linear(4, 4), []
    with nn.modules.module.register_module_full_backward_hook(lambda module, *_: seen.append(module)):
        fusion.linear(layer, torch.randn(2000, 4, requires_grad=True)).sum().backward()
    assert seen == [layer]


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6), st.integers(0, 12)), max_size=40))
def test_the_lru_keeps_the_latest_entries_that_fit(steps):
    cache, wanted = LRU(10), {}
    for puts, key, size in steps:
        if puts:
            cache.put(key, (key, size), size)
            wanted.pop(key, None)
            wanted |= {key: size} if size <= 10 else {}
            while sum(wanted.values()) > 10:
                del wanted[next(iter(wanted))]
        elif cache.get(key):
            wanted[key] = wanted.pop(key)
        assert cache.values() == list(wanted.items()) and cache.bytes == sum(wanted.values())
