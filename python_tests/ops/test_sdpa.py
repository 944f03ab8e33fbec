"""`scaled_dot_product_attention` against torch's, which defines it."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.flop_counter import FlopCounterMode

from python_tests.accuracy import assert_accurate, assert_same_gradients
from python_tests.backends import attention_at_any_size
from visionkern import ops
from visionkern.ops.sdpa import try_attention

LAYOUTS = {"contiguous": (0, 1, 2, 3), "tokens first": (0, 2, 1, 3), "batch inside": (2, 0, 1, 3)}
MIN = torch.finfo(torch.float32).min


@pytest.fixture
def launches():
    with attention_at_any_size() as spy:
        yield spy


def ours(*args, **options):
    out = try_attention(*args, **options)
    assert torch.is_tensor(out), out
    return out


def laid_out(shape, order):
    return torch.empty_permuted(shape, tuple(order)).normal_()


def two_runs(*shape):
    cuts, keys = torch.randint(shape[-1] + 1, (*shape[:-1], 4, 1)).sort(-2).values, torch.arange(shape[-1])
    return (cuts <= keys).sum(-2) % 2 == 1


def additive(seen, hidden=-math.inf, dtype=torch.float32):
    return torch.full(seen.shape, hidden, dtype=dtype).masked_fill(seen, -0.0)


def strides(x):
    return [stride for stride, length in zip(x.stride(), x.shape, strict=True) if length > 1]


def test_it_has_torchs_signature():
    arguments = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    for function in ops.scaled_dot_product_attention, try_attention:
        parameters = inspect.signature(function).parameters.values()
        assert [
            (p.name, p.kind == p.KEYWORD_ONLY, None if p.default is p.empty else p.default)
            for p in parameters
        ] == [(a.name, a.kwarg_only, a.default_value) for a in arguments]


@settings(max_examples=150)
@given(st.randoms(use_true_random=False), st.integers(0, 2**31))
def test_any_shape_layout_and_mask_gives_torchs_result_strides_and_gradients(random, seed):
    torch.manual_seed(seed)
    pick = random.choice
    queries, keys, dim = pick([1, 5, 50]), pick([1, 7, 150]), pick([1, 8, 20])
    leading = [pick([1, 2, 3]) for _ in range(pick([0, 1, 2, 2, 2, 2, 3]))]
    options = {"scale": pick([None, 0.3, 1]), "enable_gqa": bool(leading) and pick([False, True])}

    def some(shape):
        return [pick([n, n, n, 1]) for n in shape]

    of_queries, of_keys = some(leading), some(leading)
    if options["enable_gqa"]:
        of_queries[-1] = of_keys[-1] * pick([1, 2])
    elif leading and pick([False, False, True]):
        of_keys = of_keys[1:]
    shapes = (*of_queries, queries, dim), (*of_keys, keys, dim), (*of_keys, keys, pick([dim, dim, 5]))
    orders = [*LAYOUTS.values(), (1, 0, 2, 3), (0, 1, 3, 2)]
    orders = {3: [(0, 1, 2), (1, 0, 2)], 4: orders}
    inputs = [laid_out(shape, pick(orders.get(len(shape), [range(len(shape))]))) for shape in shapes]
    kind, mask = pick(["none", "causal", "bool", "float", "expanded"]), None
    if kind not in ("none", "causal"):
        whole = [*of_queries, queries, keys]
        mask = two_runs(*some(whole)[pick(range(len(whole) - 1)) :])
        mask = {"bool": mask, "float": additive(mask), "expanded": mask.expand(whole)}[kind]
    options["is_causal"] = kind == "causal"

    def given_options(function):
        # torch misreads a float32 mask beside float64 inputs.
        return lambda q, k, v: function(q, k, v, mask.to(q.dtype) if kind == "float" else mask, **options)

    with attention_at_any_size():
        got, wanted = (f(*inputs, mask, **options) for f in (ours, F.scaled_dot_product_attention))
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-5)
        assert strides(got) == strides(wanted)
        assert_same_gradients(given_options(ours), given_options(F.scaled_dot_product_attention), *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_accuracy(launches, dtype):
    def plain(q, k, v):
        return (q @ k.mT / 8).masked_fill(~seen, -math.inf).softmax(-1) @ v

    seen = torch.ones(70, 200, dtype=torch.bool).tril(130).triu(20)
    mask = additive(seen, torch.finfo(dtype).min, dtype)
    inputs = (torch.randn(2, 2, n, 64).to(dtype) for n in (70, 200, 200))
    assert_accurate(lambda *qkv: ours(*qkv, mask), plain, *inputs)


@pytest.mark.parametrize("layout", [*LAYOUTS, "fused"])
@pytest.mark.parametrize("padded", [False, True])
def test_the_usual_layouts_are_read_in_place(launches, layout, padded):
    if layout == "fused":
        inputs = torch.randn(2, 9, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind()
    else:
        inputs = [laid_out((2, 4, 9, 8), LAYOUTS[layout]) for _ in range(3)]
    ours(*inputs, two_runs(2 if padded and layout != "batch inside" else 1, 1, 1, 9) if padded else None)
    assert [x.data_ptr() for x in launches.call_args.args[:3]] == [x.data_ptr() for x in inputs]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hidden_row_gives_zeros_or_the_mean_as_in_torch(launches, dtype):
    q, k, v = torch.randn(3, 2, 2, 6, 8).to(dtype)
    lowest = torch.finfo(dtype).min
    mask = additive(torch.ones(6, 6, dtype=torch.bool).tril(), lowest, dtype)
    mask[0], mask[1], mask[2, :3], mask[2, 3:] = -math.inf, lowest, -math.inf, lowest
    out = ours(q, k, v, mask)
    wanted = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask.float())
    torch.testing.assert_close(out.float(), wanted, rtol=0, atol=4 * torch.finfo(dtype).eps)
    assert not out[:, :, 0].any()
    torch.testing.assert_close(out[:, :, 1], v.mean(2))
    assert "finfo.min" in try_attention(q.requires_grad_(), k, v, mask)


def test_it_follows_autocast_which_also_casts_the_mask(launches):
    q, k, v = torch.randn(3, 2, 2, 6, 8)
    mask = additive(torch.ones(6, 6, dtype=torch.bool).tril(-1), MIN)
    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = (f(q, k, v.bfloat16(), mask) for f in (ours, F.scaled_dot_product_attention))
    torch.testing.assert_close(got, wanted, rtol=0, atol=4 * torch.finfo(torch.bfloat16).eps)


def outcome(function, args, options):
    torch.manual_seed(0)
    try:
        out = function(*args, **options)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        return type(error), str(error)
    return out.shape if out.is_meta else [x.nan_to_num().tolist() for x in out.unbind()]


X = torch.linspace(-2, 2, 384).view(2, 4, 6, 8).sin()
SEEN = torch.ones(6, 6, dtype=torch.bool).tril()
LEFT_TO_TORCH = {
    "dropout": lambda: ((X, X, X, None, 0.5), {}),
    "bias": lambda: ((X, X, X, X[..., :6]), {}),
    "bias in one row": lambda: ((X, X, X, torch.zeros(6, 6).index_fill(0, torch.tensor(2), -1e4)), {}),
    "NaN in the mask": lambda: ((X, X, X, additive(SEEN, math.nan)), {}),
    "learned mask": lambda: ((X, X, X, torch.zeros(6, 6, requires_grad=True)), {}),
    "three runs": lambda: ((X, X, X, SEEN & (torch.arange(6) % 2 == 0)), {}),
    "float16's minimum": lambda: ((*[X.half()] * 3, torch.full((6, 6), -65504.0).half()), {}),
    "float64": lambda: ([X.double()] * 3, {}),
    "meta": lambda: ([X.to("meta")] * 3, {}),
    "wide heads": lambda: ([X.repeat(1, 1, 1, 33)] * 3, {}),
    "no batch": lambda: ([X[:0]] * 3, {}),
    "no keys": lambda: ((X, X[:, :, :0], X[:, :, :0]), {}),
    "no queries": lambda: ((X[:, :, :0], X, X), {}),
    "nested": lambda: ([torch.nested.nested_tensor([X[0], X[1, :, :3]])] * 3, {}),
    "torch's causal bias": lambda: ((X[:, :, :3], X, X, causal_lower_right(3, 6)), {}),
    "other value heads": lambda: ((X, X[:, :2], X[:, :1]), {"enable_gqa": True}),
    "infinite scale": lambda: ((X, X, X), {"scale": math.inf}),
    "causal and a mask": lambda: ((X, X, X, SEEN), {"is_causal": True}),
    "groups without the flag": lambda: ((X, X[:, :2], X[:, :2]), {}),
    "uneven groups": lambda: ((X, X[:, :3], X[:, :3]), {"enable_gqa": True}),
    "mixed dtypes": lambda: ((X, X.half(), X), {}),
    "integer mask": lambda: ((X, X, X, SEEN.long()), {}),
    "short mask": lambda: ((X, X, X, SEEN[:, :5]), {}),
    "mask with more axes": lambda: ((X[0], X[0], X[0], SEEN.expand(2, 1, 6, 6)), {}),
    "other key size": lambda: ((X, X[..., :4], X), {}),
    "vectors": lambda: ([X[0, 0, 0]] * 3, {}),
    "no tensor": lambda: ((X, None, X), {}),
    "a number as is_causal": lambda: ((X, X, X, None, 0.0, 1), {}),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("case", LEFT_TO_TORCH)
def test_all_else_gets_torchs_own_result_or_error(launches, case):
    args, options = LEFT_TO_TORCH[case]()
    assert isinstance(try_attention(*args, **options), str)
    got = outcome(ops.scaled_dot_product_attention, args, options)
    assert got == outcome(F.scaled_dot_product_attention, args, options)


def test_a_chosen_back_end_and_a_recorded_mask_are_torchs(launches):
    with sdpa_kernel(SDPBackend.MATH):
        assert "sdpa_kernel" in try_attention(X, X, X)
    with FlopCounterMode(display=False):
        assert "dispatch mode" in try_attention(X, X, X, SEEN)


def test_sizes_at_which_torch_is_as_fast_are_its_own():
    keys = torch.zeros(1, 1, 1, 64).expand(1, 8, 1 << 16, 64)
    with attention_at_any_size():
        ours(X, X, X)
    assert try_attention(keys[:, :, :1], keys, keys) == "too few queries"
    assert try_attention(*[keys[:, :, :16]] * 3) == "too small to gain"
    assert try_attention(*[keys[:, :, :512, :8]] * 3, torch.zeros(8, 512, 512)) == "too small to gain"


def test_second_derivatives_batched_gradients_and_writes_to_the_result(launches):
    def derivatives(function):
        x = X.clone().requires_grad_()
        out = function(x[0], x[1, :2], x[1, 2:], SEEN, enable_gqa=True).clone().mul_(2)
        many = torch.stack([out, -out]).detach()
        (batched,) = torch.autograd.grad(out, x, many, is_grads_batched=True, retain_graph=True)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return batched, first, *torch.autograd.grad(first.square().mean(), x)

    with sdpa_kernel(SDPBackend.MATH):
        wanted = derivatives(F.scaled_dot_product_attention)
    torch.testing.assert_close(derivatives(ours), wanted)
    x = X.clone().requires_grad_()
    ours(x, X, X).zero_().sum().backward()
    assert not x.grad.any()
