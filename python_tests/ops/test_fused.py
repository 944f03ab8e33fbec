import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from python_tests.accuracy import assert_accurate, assert_same_gradients, randn
from visionkern.ops import backend, fused
from visionkern.reference import fused as reference

activations = st.sampled_from(fused.ACTIVATIONS)


@given(st.integers(0, 40), st.integers(8, 300), st.booleans(), st.sampled_from([0, 30]))
def test_add_norm(kernels, dtype, rows, channels, add, offset):
    x, residual = (randn(rows, channels, dtype=dtype) for _ in range(2))
    weight, bias = randn(2, channels, dtype=dtype)
    assert_accurate(
        fused.add_norm, reference.add_norm, x.add_(offset), residual if add else None, weight, bias, 1e-5
    )


@given(st.tuples(st.integers(0, 2), st.integers(1, 7), st.integers(1, 11), st.integers(8, 80)))
def test_conv_norm(kernels, dtype, shape):
    x, kernel = randn(*shape, dtype=dtype), randn(shape[3], 1, 3, 3, dtype=dtype)
    kernel = kernel.contiguous() if shape[2] % 2 else kernel
    assert_accurate(fused.conv_norm, reference.conv_norm, x, kernel, *randn(3, shape[3], dtype=dtype), 1e-5)


@given(st.integers(0, 14), st.integers(1, 200), st.integers(1, 300), st.booleans(), activations)
def test_few_row_linear(kernels, dtype, rows, inputs, outputs, biased, activation):
    x, weight = randn(rows, inputs, dtype=dtype), randn(outputs, inputs, dtype=dtype).div_(inputs**0.5)
    bias = randn(outputs, dtype=dtype).add_(3) if biased else None
    assert_accurate(fused.few_row_linear, reference.few_row_linear, x, weight, bias, activation)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 9), st.integers(14, 100), activations)
def test_few_rows_of_whole_matrices(cpu_backend, rows, steps, outputs, activation):
    shapes = (rows, 32 * steps), (outputs, 32 * steps), (outputs,)
    args = (randn(*shape, dtype=torch.bfloat16) for shape in shapes)
    assert_accurate(fused.few_row_linear, reference.few_row_linear, *args, activation)


@pytest.mark.parametrize(("rows", "channels"), [(3, 768), (35, 1160)])
@pytest.mark.parametrize("aligned", [False, True])
def test_wide_rows(kernels, dtype, rows, channels, aligned):
    x, weight = (randn(count, channels, dtype=dtype, aligned=aligned) for count in (rows, 21))
    assert_accurate(fused.add_norm, reference.add_norm, x, x.flip(0), *weight[:2], 1e-5)
    assert_accurate(fused.few_row_linear, reference.few_row_linear, x, weight / 30, None, "none")
    kernel = torch.randn(channels, 1, 3, 3).to(dtype, memory_format=torch.channels_last)
    assert_accurate(fused.conv_norm, reference.conv_norm, x.expand(2, 2, -1, -1), kernel, *weight[:3], 1e-5)


def returning(op):
    def call(x, weight, scale, bias, residual, *settings):
        op(out := x.new_full(residual.shape, torch.nan), x, weight, scale, bias, residual, None, *settings)
        return out

    return call


convolve = returning(fused.convolve)


def convolve_into(residual, x, weight, scale, bias, *settings):
    fused.convolve(residual, x, weight, scale, bias, residual, None, *settings)


def convolution(shape, outputs, taps, stride, padding, dtype, dense):
    x, weight = randn(*shape, dtype=dtype), randn(outputs, *taps, shape[3], dtype=dtype)
    if dense:
        x, weight = x.contiguous(), weight.contiguous()
    grid = [(side + 2 * padding - tap) // stride + 1 for side, tap in zip(shape[1:3], taps, strict=True)]
    scale = torch.rand(outputs) * weight[0].numel() ** -0.5
    return x, weight, scale, randn(outputs), randn(shape[0], *grid, outputs, dtype=dtype), stride, padding


@pytest.mark.parametrize(
    "case",
    [
        ((1, 1, 1300, 40), 130, (1, 1), 1, 0),  # several blocks of rows and of outputs
        ((1, 1, 50, 1100), 33, (1, 1), 1, 0),  # several slices of the sum
        ((2, 40, 31, 6), 70, (1, 1), 1, 0),  # a tall GEMM, whose strips cross lines
        ((1, 6, 7, 250), 40, (3, 3), 2, 1),  # slices that end inside a tap
        ((2, 33, 29, 3), 64, (7, 7), 2, 3),
        ((2, 9, 12, 72), 70, (2, 3), 2, 1),
        ((1, 9, 12, 70), 20, (3, 3), 2, 1),
        ((2, 25, 27, 64), 64, (3, 3), 1, 1),  # Winograd from here on
        ((1, 13, 12, 67), 141, (3, 3), 1, 0),
        ((1, 10, 11, 530), 65, (3, 3), 1, 2),
        ((1, 30, 41, 19), 17, (3, 3), 1, 1),
    ],
)
@pytest.mark.parametrize("dense", [False, True])
def test_convolve(cpu_backend, dtype, case, dense):
    assert_accurate(convolve, returning(reference.convolve), *convolution(*case, dtype, dense), "relu")


@given(st.data(), st.integers(1, 5), st.integers(1, 5), st.integers(1, 3), st.booleans(), activations)
def test_convolve_any_shape(cpu_backend, data, down, across, stride, dense, activation):
    shape = data.draw(
        st.tuples(st.integers(0, 2), st.integers(5, 12), st.integers(5, 12), st.integers(1, 40))
    )
    padding, outputs = data.draw(st.integers(0, min(down, across) - 1)), data.draw(st.integers(1, 40))
    args = convolution(shape, outputs, (down, across), stride, padding, torch.float32, dense)
    assert_accurate(convolve, returning(reference.convolve), *args, activation)


@settings(max_examples=25)
@given(st.integers(1, 200), st.sampled_from([1, 15, 100, 1024, 2100]), st.integers(1, 270), activations)
def test_convolve_as_a_linear_layer(cpu_backend, rows, inputs, outputs, activation):
    *operands, residual, stride, padding = convolution(
        (1, 1, rows, inputs), outputs, (1, 1), 1, 0, torch.float32, False
    )
    assert_accurate(convolve, returning(reference.convolve), *operands, residual, stride, padding, activation)
    wanted, into = convolve(*operands, residual, stride, padding, activation), residual.clone()
    convolve_into(into, *operands, stride, padding, activation)
    torch.testing.assert_close(into, wanted)


@settings(max_examples=40)
@given(
    st.tuples(
        st.integers(1, 2), st.integers(1, 5), st.integers(1, 70), st.sampled_from([3, 32, 50, 64, 160])
    ),
    st.integers(1, 150),
    st.sampled_from([1, 3]),
    st.integers(1, 2),
    st.booleans(),
)
def test_convolve_long_lines_of_bfloat16(cpu_backend, shape, outputs, taps, stride, dense):
    """The matrix unit reads 16 pixels in place, and finishes their sums a turn later."""
    *operands, residual, stride, padding = convolution(
        shape, outputs, (taps, taps), stride, taps // 2, torch.bfloat16, dense
    )
    args, into = (*operands, residual, stride, padding, "silu"), residual.clone()
    assert_accurate(convolve, returning(reference.convolve), *args)
    convolve_into(into, *operands, stride, padding, "silu")
    assert torch.equal(into, convolve(*args))


@pytest.mark.parametrize("taps", [1, 3])
def test_convolve_overwrites_the_residual_with_the_same_result(cpu_backend, taps):
    *operands, into, stride, padding = convolution(
        (2, 12, 11, 64), 150, (taps, taps), 1, taps // 2, torch.float32, True
    )
    wanted, into = convolve(*operands, into, stride, padding, "relu"), into.contiguous()
    convolve_into(into, *operands, stride, padding, "relu")
    assert torch.equal(into, wanted)


@pytest.mark.parametrize(
    "case",
    [
        ((2, 12, 14, 24), 40, (3, 3), 1, 1),
        ((1, 12, 8, 32), 19, (3, 3), 2, 1),
        ((2, 6, 10, 40), 72, (1, 1), 1, 0),
        ((1, 8, 12, 3), 32, (3, 3), 2, 1),
    ],
)
@pytest.mark.parametrize("extras", [False, True])
def test_convolve_writes_its_view_alone(cpu_backend, dtype, case, extras):
    *operands, shortcut, stride, padding = convolution(*case, dtype, False)
    batch, height, width, outputs = shortcut.shape
    added = (
        (randn(batch, height // 2, width // 2, outputs, dtype=dtype), shortcut) if extras else (None, None)
    )

    def written(op):
        def call(x, *rest):
            wider = x.new_full((batch, height, width, outputs + 16), 7)
            op(wider[..., 8:-8], x, *rest)
            assert (wider[..., :8] == 7).all() and (wider[..., -8:] == 7).all()
            return wider[..., 8:-8]

        return call

    args = *operands, *added, stride, padding, "silu"
    assert_accurate(written(fused.convolve), written(reference.convolve), *args)


@pytest.mark.parametrize("kernels", backend._C.instruction_sets(), indirect=True)
@settings(max_examples=25)
@given(
    st.integers(1, 2),
    st.integers(12, 30),
    st.integers(12, 30),
    st.integers(16, 90),
    st.integers(16, 90),
    st.integers(0, 2),
)
def test_convolve_by_winograd(kernels, batch, height, width, inputs, outputs, padding):
    x, weight, scale, bias, residual, *settings = convolution(
        (batch, height, width, inputs), outputs, (3, 3), 1, padding, torch.float32, False
    )
    assert_accurate(
        convolve, returning(reference.convolve), x, weight, scale, bias, residual, *settings, "none"
    )
    whole = convolve(x, weight, scale, bias, residual, *settings, "none")
    alone = convolve(x[-1:], weight, scale, bias, residual[-1:], *settings, "none")
    assert torch.equal(whole[-1:], alone)


@settings(max_examples=20)
@given(
    st.tuples(st.integers(0, 2), st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 8, 21, 40, 520])),
    st.lists(st.booleans(), min_size=6, max_size=6),
    st.sampled_from(["view", "y", "residual"]),
    activations,
)
def test_epilogue(kernels, dtype, coarse, choices, target, activation):
    (batch, height, width, channels), (aligned, halved, *given) = coarse, choices
    shape = batch, 2 * height, 2 * width, channels
    y, shortcut = (randn(*shape, dtype=dtype, aligned=aligned) for _ in range(2))
    residual = randn(*(coarse if halved and target != "residual" else shape), dtype=dtype)
    terms = randn(channels), randn(channels), residual, shortcut

    def written(op):
        def call(y, scale, bias, residual, shortcut):
            out = randn(*shape, dtype=y.dtype)
            if target == "y":
                y = out.copy_(y)
            elif target == "residual" and residual is not None:
                residual = out.copy_(residual)
            op(out, y, scale, bias, residual, shortcut, activation)
            assert (~out._base.isnan()).sum() == out.numel()
            return out

        return call

    terms = (x if wanted else None for x, wanted in zip(terms, given, strict=True))
    assert_accurate(written(fused.epilogue), written(reference.epilogue), y, *terms)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_bfloat16_activations_are_right_to_their_rounding(kernels, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, 0])]).bfloat16()
    got = fused.few_row_linear(torch.ones(1, 1).bfloat16(), x[:, None], None, activation)[0]
    torch.testing.assert_close(
        got.double(), reference.activate(x.double(), activation), rtol=2**-8 + 3e-4, atol=3e-5
    )


def test_gelu_is_the_erf_form_everywhere(kernels):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, 1e30, 0])])
    got = fused.few_row_linear(torch.ones(1, 1), x[:, None], None, "gelu")[0]
    torch.testing.assert_close(got.double(), torch.nn.functional.gelu(x.double()), rtol=3e-7, atol=3e-7)


@given(st.integers(0, 4), st.integers(1, 3000), st.integers(0, 5), st.integers(1, 12))
def test_top_tokens(kernels, dtype, rows, vocabulary, bans, count):
    logits = randn(rows, vocabulary, dtype=dtype).mul_(4).round_()  # many ties
    logits[:, 1::7] = -torch.inf
    banned = torch.cat([torch.randint(-1, vocabulary + 1, (rows, bans)), logits.argmax(1, keepdim=True)], 1)
    log_probs, tokens = fused.top_tokens(logits, banned, count)
    wanted, wanted_tokens = reference.top_tokens(logits.double(), banned, count)
    assert torch.equal(tokens, wanted_tokens)
    torch.testing.assert_close(log_probs, wanted.float())


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_top_tokens_shows_a_bad_logit(backend, poison):
    logits = torch.randn(1, 100).index_fill(1, torch.tensor(41), poison)
    assert fused.top_tokens(logits, torch.zeros(1, 0).int(), 2)[0][0, 0].isnan()


def test_top_tokens_of_a_real_vocabulary_whose_best_crowd_together(kernels):
    logits = torch.randn(1, 51289)
    logits[0, 7::1024] += 10
    banned = logits.topk(40).indices[:, ::2]
    torch.testing.assert_close(fused.top_tokens(logits, banned, 35), reference.top_tokens(logits, banned, 35))


def test_gradients():
    x, vectors = torch.randn(2, 4, 5, 8), torch.randn(3, 8)
    for name, args in {
        "add_norm": (x[0, 0], x[0, 1], *vectors[:2], 1e-5),
        "conv_norm": (x, torch.randn(8, 1, 3, 3), *vectors, 1e-5),
        "few_row_linear": (x[0, 0], torch.randn(8, 8), vectors[0], "gelu"),
    }.items():
        assert_same_gradients(getattr(fused, name), getattr(reference, name), *args)
