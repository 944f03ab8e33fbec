from unittest import mock

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from visionkern.nn import fusion
from visionkern.nn.resnet import ResNet
from visionkern.ops import backend, trained_conv


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 2), st.integers(5, 19), st.integers(5, 19), st.sampled_from([3, 16, 70])),
    st.sampled_from([1, 8, 64]),
    st.sampled_from([1, 3, 4]),
    st.integers(1, 3),
    st.integers(0, 2),
    st.booleans(),
    st.sampled_from(backend._C.instruction_sets()),
)
def test_the_gradients_are_torchs(shape, outputs, size, stride, padding, twice, instruction_set):
    padding %= size
    given = torch.randn(*shape), torch.randn(outputs, shape[3], size, size) / 9, torch.randn(outputs)
    if outputs == 1:  # a lone bias's gradient is one sum, whose terms must not cancel
        given = [x.abs() for x in given]

    def gradients(conv, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in given]
        first = torch.autograd.grad((y := conv(*leaves)).square().mean(), leaves, create_graph=twice)
        second = torch.autograd.grad(sum(x.square().sum() for x in first), leaves) if twice else ()
        return y, *first, *second

    with mock.patch.object(trained_conv, "_WINDOW_BYTES", 9000), backend.use(instruction_set):
        ours = gradients(lambda *x: trained_conv.conv(*x, stride, padding), torch.float32)
    exact = gradients(
        lambda x, *more: F.conv2d(x.movedim(3, 1), *more, stride, padding).movedim(1, 3), torch.float64
    )
    for got, wanted in zip(ours, exact, strict=True):
        assert got.shape == wanted.shape and (got - wanted).norm() <= 1e-5 * wanted.norm() + 1e-9


def test_a_resnet_learns_as_its_layers_would():
    net, x = ResNet((1, 2, 1, 1), (32, 64, 64, 64), 16), torch.randn(2, 3, 64, 64)
    for buffer in net.buffers():
        buffer.uniform_(0.5, 1)
    net.conv1.requires_grad_(False)
    learning = [x for x in net.parameters() if x.requires_grad]
    with (
        mock.patch.object(trained_conv, "_WORTH", 0),
        mock.patch.object(fusion, "_trained", wraps=fusion._trained) as used,
    ):
        ours = torch.autograd.grad(net(x).square().mean(), learning)
    with backend.use("reference"):
        wanted = torch.autograd.grad(net(x).square().mean(), learning)
    assert used.call_count == len(learning)
    assert all((a - b).norm() <= 1e-4 * b.norm() for a, b in zip(ours, wanted, strict=True))


def test_a_window_that_is_not_square_is_left_to_torch():
    x = torch.empty(1, 64, 64, 64)
    assert [trained_conv.suits(x, torch.empty(64, 64, n, 3)) for n in (3, 1)] == [True, False]
