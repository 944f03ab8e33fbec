"""Models that no adapter knows, whose work the rules of a scope find."""

import copy
import inspect
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import visionkern as vk
from visionkern.runtime import scope

from ..peers.random_weights import randomise
from . import hosts

pytestmark = pytest.mark.usefixtures("at_any_size")


class Program(nn.Module):
    """`code(self, x)` is its forward pass."""

    def __init__(self, code, linear=False):
        super().__init__()
        self.code = code
        self.a, self.b, self.c = (
            nn.Linear(8, 8) if linear else nn.Conv2d(8, 8, n, 1, n // 2) for n in (3, 1, 3)
        )
        self.norm = nn.LayerNorm(8) if linear else nn.BatchNorm2d(8)
        self.gain = nn.Parameter(torch.randn(8) if linear else torch.randn(8, 1, 1))
        for buffer in self.norm.buffers():
            buffer.add_(torch.rand(buffer.shape).to(buffer.dtype))
        randomise(self)

    def forward(self, x):
        return self.code(self, x)


def swapped(model, *inputs):
    with torch.no_grad():
        return {row.work: row.calls for row in vk.accelerate.report(model, *inputs).swapped}


def assert_alike(host, x, mode=torch.no_grad):
    """Its outputs, their layouts, and what it does to its input."""
    host, ours = hosts.pair(host)
    with mode():
        inputs = x.clone(), x.clone()
        outputs = [
            torch.utils._pytree.tree_leaves((m(y), y)) for m, y in zip((host, ours), inputs, strict=True)
        ]
    for theirs, mine in zip(*outputs, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4 * max(1, theirs.abs().max().item()))
        assert mine.is_contiguous() or not theirs.is_contiguous()
    assert scope.current.scope is None and not torch._C._len_torch_function_stack()
    return ours


def maps():
    return torch.randn(2, 8, 11, 12)


def _residual_block(m, x):
    x = m.b(x)
    y = m.norm(m.a(x))
    y += x
    return m.c(F.relu(y, inplace=True))


@pytest.mark.parametrize(
    ("code", "linear", "work"),
    [
        (_residual_block, False, "convolution + scale or norm + residual + relu"),
        (lambda m, x: F.silu(m.a(x) * m.gain + m.gain), False, "convolution + scale or norm + silu"),
        (lambda m, x: m.c(x).relu() + m.b(x), False, "convolution + relu + shortcut"),
        (lambda m, x: m.b(F.gelu(m.a(x))), True, "linear + gelu"),
        (
            lambda m, x: m.norm(x + F.dropout(m.a(x), 0.5, False) * m.gain),
            True,
            "linear + scale or norm + residual",
        ),
    ],
)
def test_a_run_is_one_kernel(code, linear, work):
    x = torch.randn(3, 20, 8) if linear else maps()
    assert swapped(assert_alike(Program(code, linear), x), x)[work] == 1


class _Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, layer, x):
        return layer(x)


_STEPS = [
    lambda m, x, y: m.a(x),
    lambda m, x, y: m.b(x),
    lambda m, x, y: m.c(x),
    lambda m, x, y: m.norm(x),
    lambda m, x, y: x + y,
    lambda m, x, y: x * m.gain,
    lambda m, x, y: m.gain + x,
    lambda m, x, y: 0.3 * x,
    lambda m, x, y: x.add_(y),
    lambda m, x, y: x.mul_(m.gain),
    lambda m, x, y: torch.add(x, y, alpha=0.5),
    lambda m, x, y: x * y.sigmoid(),
    lambda m, x, y: F.relu(x),
    lambda m, x, y: F.relu(x, inplace=True),
    lambda m, x, y: F.silu(x, inplace=True),
    lambda m, x, y: F.gelu(x),
    lambda m, x, y: F.gelu(x, approximate="tanh"),
    lambda m, x, y: F.dropout(x, 0.5, False),
    lambda m, x, y: x[:],
    lambda m, x, y: _Calling.apply(m.b, x),
    lambda m, x, y: (x[0].zero_(), y)[1],
    lambda m, x, y: (x.numpy().__imul__(0.5), y)[1],
    lambda m, x, y: (m.b.weight.mul_(-1), m.gain.neg_(), y)[2],
    lambda m, x, y: torch.cat([x[:1], y[1:]]),
    lambda m, x, y: (x + 0).view(len(x), -1).view(y.shape),
    lambda m, x, y: torch.inference_mode(torch.is_inference_mode_enabled())(m.b)(x).detach(),
]


@pytest.mark.parametrize("linear", [False, True])
def test_random_programs(linear):
    """Any value may be used twice, overwritten, dropped or returned."""

    def code(m, x):
        chance, values = random.Random(seed), [x]
        for _ in range(chance.randint(2, 14)):
            step = chance.choice(_STEPS + _STEPS[:3] * 3 + _STEPS[3:16] * 2)
            first = values[-1] if chance.random() < 0.7 else chance.choice(values)
            values.append(step(m, first, chance.choice(values)))
            if chance.random() < 0.5:
                del values[chance.randrange(len(values) - 1)]
        return values

    fused = 0
    for seed in range(270):
        x = torch.randn(3, 20, 8) if linear else maps()
        ours = assert_alike(Program(code, linear), x, torch.inference_mode if seed % 2 else torch.no_grad)
        fused += any("+" in work for work in swapped(ours, x))
    assert fused > 50


def test_an_output_that_is_wanted_twice_is_soon_computed_once():
    model = vk.accelerate(Program(lambda m, x: (y := m.a(x), y.relu())))
    assert [sum(swapped(model, maps()).values()) for _ in range(3)] == [2, 1, 1]


def test_a_view_of_a_map_shares_its_memory():
    def code(m, x):
        (y := m.a(x)).view(2, -1).zero_()
        return y + 1

    assert_alike(Program(code), maps())


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: m.a(x).view_as(x.flatten(1)),
        lambda m, x: torch.view_as_complex(m.a(x).unflatten(3, (6, 2))).abs(),
        lambda m, x: m.a(x).as_strided((2, 8, 5), (1056, 132, 1)),
        lambda m, x: (y := m.a(x)).as_strided((2, 8, 5, 5), y.stride()),
        lambda m, x: (m.a(x).flatten(2), m.b(x)[0], m.c(x)[None]),
    ],
)
def test_the_host_and_its_caller_may_count_on_a_contiguous_map(code):
    assert_alike(Program(code), maps())


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: F.conv2d(x, torch.complex(m.a.weight, m.c.weight).conj().imag),
        lambda m, x: F.linear(x[..., :8].contiguous(), m.b.weight[..., 0, 0], out=torch.empty(0)),
    ],
)
def test_unusual_arguments_are_torchs(code):
    assert_alike(Program(code), maps())


def test_a_mode_that_the_host_enters_is_left_again():
    def code(m, x):
        y = m.a(x)[0]
        with torch.device("cpu"):
            return m.attention(y, y, y)[0]

    host = Program(code)
    host.attention = nn.MultiheadAttention(12, 2).eval()
    assert_alike(host, maps())


def test_a_scope_that_an_interrupt_left_behind_is_dropped():
    torch._C._push_on_torch_function_stack(scope.Scope({}))
    assert swapped(assert_alike(Program(_residual_block), maps()), maps())


class _Writing(nn.Module):
    def forward(self, x, found):
        found.append(_scripted(x.relu_()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_opaque_layer_may_write_to_its_arguments(mode):
    def code(m, x):
        m.writing(y := m.a(x), found := [])
        return y, found

    host = Program(code)
    host.writing = _Writing()
    assert swapped(assert_alike(host, maps(), mode), maps())


def test_a_weight_that_was_run_can_be_swapped():
    model = vk.accelerate(Program(lambda m, x: (y := m.a(x), y.relu())))
    swapped(model, maps())
    torch.utils.swap_tensors(model.a.weight, model.c.weight)


def test_what_a_hook_keeps_is_filled_even_after_an_error():
    def code(m, x):
        m.norm(m.a(x)).relu()
        raise KeyError

    model, kept, x = vk.accelerate(Program(code)), [], maps()
    model.a.register_forward_hook(lambda _, inputs, output: kept.append(output))
    with torch.no_grad(), pytest.raises(KeyError):
        model(x)
    torch.testing.assert_close(kept[0], model.a(x))
    assert not torch._C._len_torch_function_stack()


_scripted = torch.jit.CompilationUnit("def double(x):\n  return x.view(-1) * 2\n").double


def _through_a_helper(x):
    return _scripted(x)


class ScriptedLeaf(nn.Module):
    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        return _through_a_helper(x)


def _writing_through_a_reshape(m, x):
    (y := m.a(x)).flatten(1)[:, :50] = 0
    return y


def _on_a_thread(m, x):
    y, found = m.a(x), []
    (thread := threading.Thread(target=lambda: found.append(y + 1))).start()
    thread.join()
    return found


@pytest.mark.parametrize(
    "code",
    [
        lambda m, x: _scripted(m.a(x)),
        lambda m, x: _through_a_helper(m.a(x)),
        lambda m, x: torch.autograd.Variable(m.a(x)),
        lambda m, x: torch.Tensor(m.a(x)),
        lambda m, x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(m.a(x))),
        lambda m, x: x.new_empty(0).set_(m.a(x)),
        _on_a_thread,
        _writing_through_a_reshape,
        lambda m, x: (y := m.a(x), y.permute(0, 2, 3, 1).contiguous().relu_()),
    ],
)
def test_code_that_a_scope_cannot_see_gets_no_placeholder(code):
    ours = assert_alike(nn.Sequential(nn.Conv2d(8, 8, 1), nn.Sequential(Program(code))).eval(), x := maps())
    with torch.no_grad():
        assert "compiled code" in str(vk.accelerate.report(ours, x))
    assert swapped(ours, x) == {"convolution": 1}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("how", ["leaf", "later", "scripted", "hook"])
def test_nor_does_such_a_layer_or_hook(how):
    host, ours = hosts.pair(nn.Sequential(nn.Conv2d(8, 8, 1), ScriptedLeaf() if how == "leaf" else nn.ReLU()))
    for model in host, ours:
        if how == "hook":
            model[0].register_forward_hook(lambda _, inputs, output: _scripted(output))
        elif how != "leaf":
            model[1] = ScriptedLeaf() if how == "later" else torch.jit.script(nn.ReLU())
    x = maps()
    hosts.assert_same_outputs(host, ours, lambda model: model(x))
    assert bool(swapped(ours, x)) == (how == "leaf")


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(8, 8, 3, groups=2),
        lambda: nn.Conv2d(8, 8, 3, dilation=2),
        lambda: nn.Conv2d(8, 8, 3, stride=(1, 2)),
        lambda: nn.Conv2d(8, 8, (1, 3)),
        lambda: nn.Conv2d(8, 8, 1, padding=2),
        lambda: nn.Conv2d(8, 8, 3, padding="same"),
        lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv2d(8, 1, 2, 3, bias=False),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3)),
        lambda: nn.BatchNorm2d(8, affine=False),
        lambda: nn.BatchNorm2d(8, track_running_stats=False),
        lambda: nn.MaxPool2d(3, 2, 1),
        lambda: nn.MaxPool2d(2, 2, 1),
        lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        lambda: nn.LayerNorm(12),
        lambda: nn.LayerNorm((11, 12)),
        lambda: nn.Linear(12, 5),
    ],
)
def test_any_setting_gives_torchs_result(layer):
    assert_alike(randomise(nn.Sequential(nn.Conv2d(8, 8, 1), layer(), nn.ReLU())), maps())


def test_bad_input_gets_torchs_error():
    model = vk.accelerate(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(3, 3)))
    for x in torch.randn(1, 7, 5, 5), torch.randn(1, 8, 2, 2), maps(), maps().bfloat16():
        errors = []
        for run in model, lambda x: model[1](model[0](x)):
            with torch.no_grad(), pytest.raises(RuntimeError) as error:
                run(x)
            errors.append(str(error.value))
        assert errors[0] == errors[1]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested")
def test_torchs_transformer(padded):
    host = randomise(nn.Transformer(32, 2, 1, 1, 64, batch_first=True))
    mask = torch.arange(40) >= torch.tensor([[40], [25]]) if padded else None
    x, causal = torch.randn(2, 40, 32), nn.Transformer.generate_square_subsequent_mask(40)
    host, ours = hosts.pair(host)

    def run(model):
        return model(x, x, tgt_mask=causal, src_key_padding_mask=mask)

    hosts.assert_same_outputs(host, ours, run)
    assert hosts.ops_of(run, ours)["multi-head attention"] >= 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_call_a_bare_layer(reentrant):
    host = Program(lambda m, x: m.c(checkpoint(m.b, m.a(x), use_reentrant=reentrant)), linear=True)
    x = torch.randn(1200, 8)
    hosts.assert_trains_alike(*hosts.pair(host), lambda model: model(x))


def test_it_still_looks_like_the_host():
    host, ours = hosts.pair(Program(_residual_block))
    assert isinstance(ours, Program) and type(ours.a) is nn.Conv2d and repr(ours) == repr(host)
    assert inspect.signature(ours.forward) == inspect.signature(host.forward)
    assert all(x.is_contiguous() for x in ours.state_dict().values())
    x, counts = maps(), []
    for model in host, ours:
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(x)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_captures_hold_the_hosts_code():
    host, ours = hosts.pair(Program(_residual_block))
    x = maps()
    with torch.no_grad():
        for captured in (
            torch.compile(ours, backend="eager", fullgraph=True),
            torch.export.export(ours, (x,)).module(),
            torch.jit.trace(ours, x),
            torch.fx.symbolic_trace(ours),
        ):
            assert torch.equal(captured(x), host(x))


def test_threads_have_scopes_of_their_own():
    host, ours = hosts.pair(Program(_residual_block))
    inputs, found = [maps() for _ in range(4)], {}

    def work(index):
        found[index] = [torch.no_grad()(ours)(inputs[index]) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    for index, x in enumerate(inputs):
        torch.testing.assert_close(torch.stack(found[index]), host(x).expand(20, *x.shape), atol=1e-4, rtol=0)


def test_a_model_that_would_not_gain_is_left_to_torch_from_its_second_call(monkeypatch):
    monkeypatch.undo()
    host, ours = hosts.pair(nn.Sequential(nn.Linear(256, 256), nn.Sequential(nn.Linear(256, 256), nn.Tanh())))
    few, many = (torch.randn(rows * torch.get_num_threads(), 256) for rows in (32, 256))
    assert [len(swapped(ours, x)) for x in (few, many, few, many)] == [1, 1, 0, 1]
    with torch.no_grad():
        assert torch.equal(ours(few), host(few)) and "too small" in str(vk.accelerate.report(ours, few))


def test_the_report_names_layers_and_reasons():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.GroupNorm(2, 8))
    with pytest.raises(ValueError, match=r"has been through visionkern\.accelerate"):
        vk.accelerate.report(model, maps())
    with pytest.raises(TypeError, match="give one"):
        vk.accelerate.report(vk.accelerate(model))
    with torch.no_grad():
        report = vk.accelerate.report(model, maps())
        wide = vk.accelerate.report(copy.deepcopy(model).double(), maps().double())
    assert [(row.work, row.layers) for row in report.swapped] == [("convolution + relu", ("0",))]
    assert "convolution (2): it is grouped" in str(report) and "group_norm (3): no kernel" in str(report)
    assert not wide.swapped and "not float32" in wide.left[0].reason
