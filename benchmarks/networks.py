"""A network from a tensor to its outputs: ours, the official stack, and the compilers that are installed.

    python -m benchmarks.networks tower --dtype bfloat16
    python -m benchmarks.networks yolo --classes 1203 --peers OpenVINO

`tower` is Florence-2-base's at 768x768. `yolo` is YOLO-World-s v2 at 640x640, to every anchor's box and
scores, with each side's own folding. In float32, all sides must give the official outputs.
"""

import copy
import os

import numpy as np
import torch
from PIL import Image

from benchmarks import checkpoints, runtimes
from benchmarks.models import load
from benchmarks.timing import Turns, emit, parser_for

os.environ["TORCHINDUCTOR_FREEZING"] = "1"  # lets torch.compile fold and pack the weights


class FirstOutput(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x)[0]


class Tower:
    name, key, stack, side, repeats = "Florence-2 tower", "tower", "transformers", 768, 1

    def official(self):
        import transformers

        model = transformers.Florence2ForConditionalGeneration.from_pretrained(checkpoints.florence2())
        return FirstOutput(model.model.vision_tower).eval()

    def ours(self, dtype):
        tower = load(checkpoints.florence2(), device="cpu", dtype=dtype).module.vision_tower
        return lambda x: tower(x).movedim(3, 1)

    def compared(self, outputs):
        return outputs


class Yolo:
    stack, side, repeats = "ultralytics", 640, 5

    def __init__(self, classes):
        self.name, self.key = f"YOLO-World-s, {classes} classes", f"yolo-{classes}"
        self.classes, self.path = classes, checkpoints.yolo_world(classes)

    def official(self):
        from python_tests.peers import yolo_world as peer

        threads = torch.get_num_threads()
        model = peer.load(self.path).model.float().eval().fuse(verbose=False)
        torch.set_num_threads(threads)
        model.model[-1].export = True  # as its exporter sets it: the one output, and no raw maps
        model(torch.zeros(1, 3, self.side, self.side))  # makes its anchors
        return model

    def ours(self, dtype):
        fixed = load(self.path, device="cpu", dtype=dtype).reparameterize().module
        return lambda x: fixed(x)[1].mT

    def compared(self, outputs):
        return outputs[:, -self.classes :]


def example(network):
    pixels = np.array(Image.open(checkpoints.photo(network.side, network.side)))
    return (torch.from_numpy(pixels).movedim(2, 0)[None] / 255).contiguous()


def exported(network, runtime):
    def write(folder):
        runtimes.export(runtime, network.official(), example(network), folder)

    return checkpoints.kept(f"{network.key}-{runtimes.PACKAGES[runtime]}", write)


def in_torch(module, x, dtype):
    """An eager call and a compiled one, in channels-last, where their convolutions are fastest."""
    module = copy.deepcopy(module).to(dtype, memory_format=torch.channels_last)
    if hasattr(module, "txt_feats"):
        module.txt_feats = module.txt_feats.to(dtype)
    x = x.to(dtype, memory_format=torch.channels_last)
    compiled = torch.compile(module, dynamic=False)
    return lambda: module(x), lambda: compiled(x)


@torch.no_grad()
def first_compiled(network):
    return in_torch(network.official(), example(network), torch.float32)[1]()


@torch.no_grad()
def compare(network, dtype, peers, rounds):
    x, kind, official = example(network), getattr(torch, dtype), network.official()
    ours, wanted = network.ours(dtype), network.compared(official(x))
    calls = dict(zip((network.stack, "torch.compile"), in_torch(official, x, kind), strict=True))
    given = x.to(kind, memory_format=torch.channels_last)
    calls = {"ours": lambda: ours(given)} | {k: call for k, call in calls.items() if not peers or k in peers}
    for runtime in runtimes.installed(dtype):
        if not peers or runtime in peers:
            run = runtimes.opened(runtime, exported(network, runtime), dtype, torch.get_num_threads())
            calls[runtime] = lambda run=run: run(x.numpy())
    turns = Turns(calls, rounds, network.repeats)
    for side, call in calls.items():
        error = (network.compared(torch.as_tensor(call())) - wanted).norm() / wanted.norm()
        assert error < 1e-4 or dtype != "float32", f"{side} errs by {error}"
    ratios = {
        f"{'official stack' if side == network.stack else side} ×": turns.ratio(side)
        for side in list(calls)[1:]
    }
    emit({"network": network.name, "dtype": dtype, "ours, ms": turns.ms("ours")} | ratios)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("network", choices=["tower", "yolo"])
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--peers", nargs="+", help="default: all")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    compare(Tower() if args.network == "tower" else Yolo(args.classes), args.dtype, args.peers, args.rounds)
