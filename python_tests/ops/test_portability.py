"""Public ops and layers under torch's compiler, exporters, tracer and transforms.

Each is captured on one input and run on another. The slow tools take a few subjects, and with
`EVERY_EXPORT=1` all of them.
"""

import inspect
import io
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import visionkern as vk
from visionkern.ops.cases import all_cases
from visionkern.ops.registry import KERNELS

EVERY = bool(os.environ.get("EVERY_EXPORT"))
RAGGED = "nms", "batched_nms", "mask_nms"
LEVELS = torch.tensor([[3, 4], [2, 2]])
randn = torch.randn
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


class Subject(nn.Module):
    """A call whose tensors are its only arguments. It returns the results, or the caches that it wrote."""

    def __init__(self, function, **args):
        super().__init__()
        self.function, self.names = function, [name for name, x in args.items() if torch.is_tensor(x)]
        self.settings = {name: x for name, x in args.items() if name not in self.names}
        self.inputs = lambda: tuple(args[name].clone() for name in self.names)

    def forward(self, *tensors):
        args = dict(zip(self.names, tensors, strict=True))
        args = {name: x.clone() if name.endswith("_cache") else x for name, x in args.items()}
        results = self.function(**args, **self.settings)
        if results is None:
            return args["k_cache"], args["v_cache"]
        return tuple(x for x in results if x is not None) if isinstance(results, tuple) else (results,)

    def others(self):
        return tuple(x.flip(0) * 0.9 if x.is_floating_point() else x for x in self.inputs())


class Pooling(vk.nn.ImagePoolingAttention):
    def forward(self, x, texts):
        return super().forward([x], texts)


def boxes(*shape):
    corners = torch.rand(*shape, 2) * 20
    return torch.cat([corners, corners + 20], -1)


def calls_of(name):
    """One for each set of options among the op's samples."""
    if name == "split_qkv":
        return [{"qkv": randn(2, 5, 3, 2, 4)}]
    if name == "scaled_dot_product_attention":
        qkv = dict(zip(["query", "key", "value"], randn(3, 2, 4, 150, 64), strict=True))
        return [qkv | {"attn_mask": torch.ones(150, 150).tril().bool()}, qkv | {"is_causal": True}]
    if name == "deformable_attention":
        samples = {
            "sampling_locations": torch.rand(2, 5, 2, 2, 3, 2),
            "attention_weights": torch.rand(2, 5, 2, 2, 3),
        }
        return [
            samples | {"value": randn(2, 16, 2, 8), "spatial_shapes": x} for x in (LEVELS.tolist(), LEVELS)
        ]
    source, found = "batched_nms" if name == "nms" else name, {}
    cases, parameters = all_cases()[source], inspect.signature(getattr(vk.ops, name)).parameters
    for sample in cases.samples(cases.dtypes[0]):
        args = dict(zip(KERNELS[source].names, sample, strict=True))
        args |= {"size": (args.get("width"), args.get("height")), "return_lse": True}
        if "order" in args:
            args["scores"] = torch.rand(len(args["order"]))
        args = {key: x for key, x in args.items() if key in parameters}
        if name != "batched_nms" or args["idxs"] is not None:
            found.setdefault(
                tuple(
                    x if isinstance(x, (bool, str)) else x is None or (type(x) is int and not x)
                    for x in args.values()
                ),
                args,
            )
    return list(found.values())


LAYERS = {
    "BatchedNMS": lambda: Subject(
        vk.nn.BatchedNMS(max_detections=9), boxes=boxes(2, 30), scores=torch.rand(2, 30, 3)
    ),
    "ChannelAttention": lambda: Subject(vk.nn.ChannelAttention(16, 2), x=randn(2, 9, 16)),
    "ContrastiveHead": lambda: Subject(
        vk.nn.ContrastiveHead(8), embeddings=randn(2, 3, 4, 8), texts=randn(5, 8)
    ),
    "DaViT": lambda: Subject(vk.nn.DaViT((32, 32), (1, 1), window_size=3), images=randn(2, 3, 32, 32)),
    "DaViTBlock": lambda: Subject(vk.nn.DaViTBlock(16, 2, 3), x=randn(2, 4, 5, 16)),
    "DeformableAttention": lambda: Subject(
        vk.nn.DeformableAttention(16, 2, 2, 3),
        query=randn(2, 5, 16),
        reference_points=torch.rand(2, 5, 2, 2),
        input_flatten=randn(2, 16, 16),
        input_spatial_shapes=LEVELS,
        input_padding_mask=torch.rand(2, 16) < 0.2,
    ),
    "FourierEncoder": lambda: Subject(vk.nn.FourierEncoder(2, 8, 4), coords=torch.rand(2, 3, 2)),
    "HybridAttention": lambda: Subject(
        vk.nn.HybridAttention(16, 4, num_kv_heads=2),
        x=randn(7, 16),
        key_ranges=vk.masks.hybrid(torch.arange(7) < 3),
    ),
    "ImagePoolingAttention": lambda: Subject(
        Pooling([8], 8, dim=16, num_heads=2), x=randn(2, 6, 9, 8), texts=randn(5, 8)
    ),
    "LocationQuantizer": lambda: Subject(
        vk.nn.LocationQuantizer(), coords=torch.rand(3, 4) * 50, size=(64, 48)
    ),
    "MaskHead": lambda: Subject(vk.nn.MaskHead(8, 4), hidden=randn(3, 8), features=randn(5, 6, 4)),
    "MultiheadAttention": lambda: Subject(
        vk.nn.MultiheadAttention(128, 4),
        **dict(zip(["query", "key", "value"], randn(3, 200, 2, 128), strict=True)),
        key_padding_mask=torch.arange(200) >= torch.tensor([[200], [90]]),
        need_weights=False,
    ),
    "TextGuidedCSPLayer": lambda: Subject(
        vk.nn.TextGuidedCSPLayer(8, 64, 8), x=randn(2, 4, 5, 8), texts=randn(5, 8)
    ),
    "WindowAttention": lambda: Subject(
        vk.nn.WindowAttention(16, 2, 3, shift=1, relative_position_bias=True), x=randn(2, 4, 5, 16)
    ),
}
NAMES = [*(name for name in vk.ops.__all__ if name.islower()), *vk.nn.__all__]


def subjects(name):
    if name in vk.nn.__all__:
        return [LAYERS[name]().eval()]
    calls = calls_of(name)
    return [Subject(getattr(vk.ops, name), **args).eval() for args in (calls if EVERY else calls[-1:])]


def assert_same(got, wanted):
    for result, expected in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        peak = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.is_floating_point() else 0
        torch.testing.assert_close(
            result, expected, rtol=0, atol=2e-5 * max(1, peak) if peak else 0, equal_nan=True
        )


def compiled(subject):
    torch.compiler.reset()
    return torch.compile(subject, fullgraph=True, backend="aot_eager")


def exported(subject, strict=False):
    torch.export.save(torch.export.export(subject, subject.inputs(), strict=strict), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert "ops.visionkern" not in program.graph_module.print_readable(print_output=False)
    return program.module()


def traced(subject):
    torch.jit.save(torch.jit.trace(subject, subject.inputs(), check_trace=False), file := io.BytesIO())
    module = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "visionkern::" not in str(module.inlined_graph)
    return module


def in_onnx(subject, dynamo, **options):
    runtime, file = pytest.importorskip("onnxruntime"), io.BytesIO()
    options |= {
        "input_names": [f"input_{name}" for name in subject.names],
        "dynamo": dynamo,
        "verbose": False,
    }
    if dynamo:
        pytest.importorskip("onnxscript")
        model = torch.onnx.export(subject, subject.inputs(), **options).model_proto.SerializeToString()
    else:
        torch.onnx.export(subject, subject.inputs(), file, **options)
        model = file.getvalue()
    session = runtime.InferenceSession(model)

    def run(*tensors):
        given = dict(zip(options["input_names"], tensors, strict=True))
        feed = {each.name: given[each.name].numpy() for each in session.get_inputs()}
        return list(map(torch.from_numpy, session.run(None, feed)))

    return run


TOOLS = {
    "compile": (compiled, ["scaled_dot_product_attention"]),
    "export": (exported, ["paged_attention"]),
    "strict export": (partial(exported, strict=True), ["mask_logits"]),
    "trace": (traced, NAMES),
    "ONNX": (partial(in_onnx, dynamo=True), []),
    "ONNX by trace": (partial(in_onnx, dynamo=False), ["WindowAttention", "hybrid_attention"]),
}


@pytest.mark.parametrize(
    ("tool", "name"), [(tool, name) for tool, (_, few) in TOOLS.items() for name in (NAMES if EVERY else few)]
)
def test_a_captured_program_gives_the_eager_result(tool, name):
    for subject in subjects(name):
        assert_same(TOOLS[tool][0](subject)(*subject.others()), subject(*subject.others()))


@pytest.mark.parametrize("name", NAMES)
def test_vmap(name):
    for subject in subjects(name):
        pair = subject.inputs(), subject.others()
        mapped = partial(torch.func.vmap(subject), *map(torch.stack, zip(*pair, strict=True)))
        if name in RAGGED:
            with pytest.raises(ValueError, match="lengths depend on the data"):
                mapped()
        else:
            assert_same(mapped(), [*map(torch.stack, zip(*(subject(*x) for x in pair), strict=True))])


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name != "dequantize_coords"]
)  # it takes no floats
def test_grad_jacrev_and_jvp_agree_with_autograd(name):
    for subject in subjects(name):
        inputs = subject.inputs()
        floats = {i: x for i, x in enumerate(inputs) if x.is_floating_point()}

        def loss(floats, subject=subject, inputs=inputs):
            results = subject(*(floats.get(i, x) for i, x in enumerate(inputs)))
            terms = (x.float().nan_to_num(0, 0, 0).sin().mean() for x in results)
            return sum(terms) + sum(x.nan_to_num(0, 0, 0).mean() for x in floats.values())

        leaves = {i: x.clone().requires_grad_() for i, x in floats.items()}
        wanted = torch.autograd.grad(value := loss(leaves), list(leaves.values()))
        assert_same(torch.func.grad_and_value(loss)(floats), (wanted, value))
        assert_same(torch.func.jacrev(loss)(floats), wanted)
        _, slope = torch.func.jvp(
            loss, (floats,), ({i: x.sign() for i, x in zip(floats, wanted, strict=True)},)
        )
        assert_same(slope, sum(x.abs().sum() for x in wanted))


def test_vmap_names_a_cache_that_its_calls_would_share():
    caches, slots = torch.zeros(2, 1, 4, 1, 8), torch.tensor([0])
    with pytest.raises(ValueError, match="writes into k_cache, so vmap must map over that too"):
        torch.func.vmap(lambda k: vk.ops.append_kv(k, k, *caches, slots))(randn(3, 1, 1, 8))


def test_a_compiled_program_keeps_the_kernel_unless_it_is_transformed():
    graphs, x = [], randn(1, 5, 2, 8)

    def loss(x):
        return vk.ops.channel_attention(x, x, x).square().sum()

    for function in loss, torch.func.grad(loss):
        program = torch.compile(
            function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )
        assert_same(program(x), function(x))
    assert ["ops.visionkern" in graph.code for graph in graphs] == [True, False]


def test_an_exported_program_that_returns_detections_can_be_saved():
    layer, inputs = vk.nn.BatchedNMS(max_detections=4), (boxes(1, 9), torch.rand(1, 9, 2))
    torch.export.save(torch.export.export(layer, inputs), file := io.BytesIO())
    found = torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs)
    assert_same(found.indices, layer(*inputs).indices)


def test_the_checks_hold_under_every_tool():
    x = randn(1, 4, 4, 2, 8)
    for run in torch.func.vmap, lambda f: partial(torch.jit.trace, f):
        with pytest.raises(ValueError, match="window_size must be"):
            run(lambda x: vk.ops.window_attention(*[x.view(1, 4, 4, 2, 8)] * 3, 0))(x)


@pytest.mark.parametrize("seed", range(24 if EVERY else 4))
def test_traced_nms_keeps_the_rules_for_ties_odd_boxes_and_float64(seed):
    torch.manual_seed(seed)
    dtype = torch.float64 if seed % 3 == 2 else torch.float32
    corners, scores = boxes(2, 60).round().to(dtype), (torch.rand(2, 60, 3) * 8).round().to(dtype) / 8
    corners[:, 0], corners[:, 1, 0], corners[:, 2] = 0, torch.nan, corners[:, 2].flip(1)
    scores[:, 3], scores[:, 4] = torch.nan, torch.inf
    options = {
        "multi_label": seed % 2 == 1,
        "class_agnostic": seed == 3,
        "max_candidates": 50,
        "iou_threshold": 0.4,
    }
    first = {"boxes": corners[0], "scores": scores[0, :, 0], "iou_threshold": 0.4}
    for subject in (
        Subject(
            vk.ops.detection_nms, boxes=corners, scores=scores, max_detections=(7, 70)[seed < 3], **options
        ),
        Subject(vk.ops.batched_nms, idxs=torch.randint(3, (60,)).to(dtype if seed % 2 else int), **first),
    ):
        for capture in [traced, partial(in_onnx, dynamo=False)][: 2 if EVERY or seed == 1 else 1]:
            assert_same(capture(subject)(*subject.others()), subject(*subject.others()))
