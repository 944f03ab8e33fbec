"""`MultiheadAttention` against torch's."""

import copy
import inspect
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import visionkern as vk
from python_tests.backends import attention_at_any_size

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def pair(*args, **options):
    theirs, ours = nn.MultiheadAttention(*args, **options), vk.nn.MultiheadAttention(*args, **options)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.2)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def test_the_signatures_are_torchs():
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(vk.nn.MultiheadAttention.forward) == described(nn.MultiheadAttention.forward)


@settings(max_examples=60)
@given(st.randoms(use_true_random=False), st.integers(0, 2**31))
def test_any_call_gives_torchs_result_and_gradients(random, seed):
    torch.manual_seed(seed)
    pick, either = random.choice, [False, True]
    sharing, batch, first = (
        pick(["all", "keys", "queries", "none", "widths"]),
        pick([None, 1, 3]),
        pick(either),
    )
    sizes = {"kdim": 6, "vdim": 10} if sharing == "widths" else {}
    theirs, ours = pair(16, 2, bias=pick(either), batch_first=first, **sizes)
    queries, keys = 13, 13 if sharing in ("all", "queries") else 17

    def tokens(count, width=16):
        shape = (count,) if batch is None else (batch, count) if first else (count, batch)
        return torch.randn(*shape, width, requires_grad=True)

    q, k, v = tokens(queries), tokens(keys, theirs.kdim), tokens(keys, theirs.vdim)
    inputs = {"all": (q, q, q), "keys": (q, k, k), "queries": (q, q, v)}.get(sharing, (q, k, v))
    masks, causal = {}, torch.ones(queries, keys, dtype=torch.bool).triu(1)
    if pick(either):
        masks["key_padding_mask"] = torch.arange(keys) > torch.randint(keys, (batch, 1) if batch else (1,))
    if kind := pick([None, "causal", "hinted", "by head"]):
        by_head = torch.arange(keys) > torch.randint(keys, (2 * (batch or 1), queries, 1))
        masks["attn_mask"] = by_head if kind == "by head" else causal
    if pick(either):
        masks = {name: torch.zeros(x.shape).masked_fill(x, -math.inf) for name, x in masks.items()}

    def run(layer):
        options = masks | {"need_weights": False, "is_causal": kind == "hinted"}
        out, weights = layer(*inputs, **options)
        with torch.no_grad():
            inferred, _ = layer(*inputs, **options)
        return out, inferred, weights, torch.autograd.grad(out.sin().sum(), [*inputs, *layer.parameters()])

    wanted = run(theirs)
    with attention_at_any_size() as launches:
        torch.testing.assert_close(run(ours), wanted, **CLOSE)
        torch.testing.assert_close(run(vk.accelerate(theirs)), wanted, **CLOSE)
    assert launches.call_count == 4


X = torch.linspace(-2, 2, 160).view(5, 2, 16).sin()


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(
    ("settings", "call"),
    [
        ({}, {"need_weights": True}),
        ({}, {"need_weights": True, "average_attn_weights": False}),
        ({"dropout": 0.5}, {}),
        ({"add_bias_kv": True}, {}),
        ({"add_zero_attn": True}, {}),
        ({"dtype": torch.float64}, dict.fromkeys(["query", "key", "value"], X.double())),
        ({}, {"attn_mask": torch.zeros(5, 5), "key_padding_mask": torch.zeros(2, 5, dtype=torch.bool)}),
        ({}, {"is_causal": True}),
        ({}, {"attn_mask": torch.zeros(1, 5)}),
        ({}, {"key_padding_mask": torch.zeros(5, 2)}),
        ({}, {"key_padding_mask": torch.zeros(2, 5, dtype=torch.int64)}),
        ({}, {"query": X[..., :8]}),
        ({}, {"query": X[:0]}),
        ({}, {"value": X[:3]}),
        ({}, {"key": X.half()}),
    ],
)
def test_all_else_gets_torchs_own_result_or_error(settings, call):
    def outcome(layer):
        torch.manual_seed(0)
        try:
            outputs = layer(**{"query": X, "key": X, "value": X, "need_weights": False} | call)
        except (AssertionError, RuntimeError) as error:
            return type(error), str(error)
        return [None if x is None else x.tolist() for x in outputs]

    with attention_at_any_size() as launches:
        theirs, ours = map(outcome, pair(16, 2, **settings))
    assert ours == theirs and not launches.called


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_it_works_inside_torchs_transformer(batch_first, training):
    theirs = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=batch_first).train(training)
    ours = copy.deepcopy(theirs)
    for name, layer in theirs.named_modules():
        if isinstance(layer, nn.MultiheadAttention):
            parent, _, child = name.rpartition(".")
            swapped = vk.nn.MultiheadAttention(16, 2, batch_first=batch_first).train(training)
            setattr(ours.get_submodule(parent), child, swapped)
    ours.load_state_dict(theirs.state_dict())
    x, padding = X.transpose(0, 1) if batch_first else X, torch.arange(5) >= torch.tensor([[5], [3]])
    masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(5)
    with attention_at_any_size() as launches, torch.set_grad_enabled(training):
        torch.testing.assert_close(ours(x, x, **masks), theirs(x, x, **masks), **CLOSE)
    # For inference with the batch first, torch's encoder layer reads the weights and never calls the layer.
    assert launches.call_count == (2 if batch_first and not training else 3)


def test_a_bias_long_inputs_and_autocast():
    theirs, ours = pair(16, 2)
    x, bias = torch.randn(8, 130, 16), torch.randn(8, 8)

    def run(layer, **options):
        out, _ = layer(x, x, x, need_weights=False, **options)
        return out, torch.autograd.grad(out.square().mean(), list(layer.parameters()))

    with attention_at_any_size():
        torch.testing.assert_close(run(ours, attn_mask=bias), run(theirs, attn_mask=bias), **CLOSE)
        exact, _ = run(theirs)
        with torch.autocast("cpu", torch.bfloat16):
            (got, _), (rough, _) = run(ours), run(theirs)
    assert got.dtype == rough.dtype and (got - exact).abs().max() <= 2 * (rough - exact).abs().max()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_it_can_be_scripted():
    theirs, ours = pair(16, 2)
    torch.testing.assert_close(torch.jit.script(ours)(X, X, X), theirs(X, X, X))
    assert type(ours) is vk.nn.MultiheadAttention
