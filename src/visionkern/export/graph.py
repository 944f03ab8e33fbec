"""From a family's network to an ONNX model of standard operators."""

import io
import json
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import onnx
import torch
from onnx import helper
from torch import Tensor, nn

from ..models.exported import Network

INPUT, CANDIDATES, ROWS = "images", ("boxes", "scores"), "output0"

_OPSET = 17


class _Traced(nn.Module):
    def __init__(self, network: Network, nms: Mapping[str, Any] | None) -> None:
        super().__init__()
        self.network, self.module, self.nms = network, network.module, nms

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        boxes, scores = self.network.candidates(images)
        if not self.network.letterboxed:
            return boxes, scores
        if self.nms is None:
            low, high = boxes[..., :2], boxes[..., 2:]
            return boxes, scores, torch.cat([(low + high) / 2, high - low, scores], 2).transpose(1, 2)
        return boxes, scores, _suppressed(boxes, scores, **self.nms)


class _NonMaxSuppression(torch.autograd.Function):
    """Rows of image, class and box. Only the graph computes them, so tracing finds none."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, *_: Tensor) -> Tensor:
        return boxes.new_zeros((0, 3), dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        rows = graph.op("NonMaxSuppression", *inputs)
        return rows.setType(inputs[2].type().with_sizes([None, 3]))


def _suppressed(
    boxes: Tensor, scores: Tensor, score_threshold: float, iou_threshold: float, max_detections: int
) -> Tensor:
    """[batch, rows, 6] of box, score and class, best first and then zeros. A box has only its best class."""
    best, classes = scores.max(2)
    own = classes[:, None] == torch.arange(scores.shape[2])[:, None]
    limits = (torch.tensor([x]) for x in (max_detections, float(iou_threshold), float(score_threshold)))
    found = _NonMaxSuppression.apply(boxes, torch.where(own, best[:, None], -1.0), *limits)
    # No size is read from a tensor, as the exporter may take the batch for a constant.
    places = found[:, 0] * (count := int(best.shape[1])) + found[:, 2]
    kept = (0 * best.view(-1)).scatter(0, places, (places >= 0).float()).view(-1, count)
    rows = torch.cat([boxes, best[..., None], classes[..., None].float()], 2) * kept[..., None]
    order = rows[..., 4].topk(min(max_detections, count))[1]
    return rows.gather(1, torch.stack([order] * 6, 2))


def traced(network: Network, nms: Mapping[str, Any] | None) -> onnx.ModelProto:
    """Its outputs are the `CANDIDATES` and, if it is letterboxed, the `ROWS` that are made of them."""
    names, example = [*CANDIDATES, *[ROWS] * network.letterboxed], torch.zeros(1, 3, *network.size[::-1])
    axes = {name: {0: "batch"} for name in (INPUT, *names)} if network.batched else None
    module, file = _Traced(network, nms).eval(), io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # of sizes that become constants; the check would show a wrong one
        settings: Any = {"input_names": [INPUT], "output_names": names, "dynamic_axes": axes, "dynamo": False}
        torch.onnx.export(module, (example,), file, opset_version=_OPSET, **settings)  # type: ignore[arg-type]
    model = onnx.load_model_from_string(file.getvalue())
    if not network.batched:
        _loop_over_batch(model)
    model.producer_name, model.producer_version = "visionkern", version("visionkern")
    helper.set_model_props(model, _metadata(network, nms))
    return model


def state_shapes(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Keeps only these outputs. The tracer leaves most of their sizes unknown.

    The batch axis has no name, since ultralytics would take a named one to mean that any image size will do.
    """
    del model.graph.output[:]
    model.graph.output.extend(_value(name, None, *shape[1:]) for name, shape in shapes.items())
    model.graph.input[0].type.tensor_type.shape.dim[0].Clear()


def _value(name: str, *shape: int | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape or None)


def _loop_over_batch(model: onnx.ModelProto) -> None:
    """The graph of one image becomes the body of a Scan."""
    graph, node = model.graph, helper.make_node
    shape = [axis.dim_value for axis in graph.input[0].type.tensor_type.shape.dim][1:]
    for each in graph.node:
        for names in each.input, each.output:
            names[:] = [f"{x}_of_one" if x in (INPUT, *CANDIDATES) else x for x in names]
    nodes = [
        node("Constant", [], ["first_axis"], value=helper.make_tensor("", onnx.TensorProto.INT64, [1], [0]))
    ]
    nodes += node("Unsqueeze", ["image", "first_axis"], [f"{INPUT}_of_one"]), *graph.node
    nodes += [node("Squeeze", [f"{x}_of_one", "first_axis"], [f"its_{x}"]) for x in CANDIDATES]
    outputs = [_value(f"its_{x}") for x in CANDIDATES]
    body = helper.make_graph(nodes, "one_image", [_value("image", *shape)], outputs, graph.initializer)
    scan = node("Scan", [INPUT], CANDIDATES, body=body, num_scan_inputs=1)
    graph.CopyFrom(
        helper.make_graph([scan], graph.name, [_value(INPUT, None, *shape)], [*map(_value, CANDIDATES)])
    )


def _metadata(network: Network, nms: Mapping[str, Any] | None) -> dict[str, str]:
    """`names`, `imgsz`, `task`, `stride`, `batch` and `args` are as ultralytics reads them."""
    look, fit = network.look, "letterbox" if network.letterboxed else "stretch"
    resampling = "bilinear" if isinstance(look.filter, str) else look.filter.name.lower()
    steps = {"resize": fit, "filter": resampling, "antialias": not isinstance(look.filter, str)}
    steps |= {"channels": "RGB", "divide_by": 255, "mean": look.mean, "std": look.std}
    steps |= {"fill": round(255 * look.fill)} if network.letterboxed else {}
    return {
        "names": repr(dict(enumerate(network.names))),
        "classes": json.dumps([*network.names]),
        "preprocessing": json.dumps(steps),
        "nms": json.dumps(nms),
        "imgsz": repr([*network.size[::-1]]),
        "task": "detect",
        "stride": "32",
        "batch": "1",
        "args": repr({"nms": nms is not None, "dynamic": False}),
    }
