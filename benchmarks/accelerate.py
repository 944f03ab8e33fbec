"""Other packages' models before and after `vk.accelerate`, on random weights of the released sizes.

    python -m benchmarks.accelerate florence2

Inference is one image without gradients. Training is a forward and a backward pass. The two sides take turns.
"""

import copy
from functools import partial

import torch

import visionkern as vk
from benchmarks import checkpoints
from benchmarks.timing import Turns, emit, parser_for


def florence2():
    import transformers

    tower = transformers.Florence2VisionBackbone(transformers.Florence2VisionConfig())
    tower.set_attn_implementation("sdpa")
    return "transformers' Florence-2-base tower", tower, lambda model, x: model(x).last_hidden_state, 768, 1


def davit():
    import timm

    return "timm's `davit_tiny`", timm.create_model("davit_tiny"), lambda model, x: model(x), 224, 8


def yolo_world():
    from python_tests.peers import yolo_world as peer

    threads = torch.get_num_threads()
    module = peer.load(checkpoints.yolo_world()).model.float().requires_grad_()
    torch.set_num_threads(threads)

    def run(model, x):
        out = model(x)
        return torch.cat([out["boxes"], out["scores"]], 1) if model.training else out[0]

    return "ultralytics' YOLO-World-s v2", module, run, 640, 2


def main():
    hosts = {make.__name__: make for make in (florence2, davit, yolo_world)}
    parser = parser_for(__doc__)
    parser.add_argument("host", choices=hosts)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    name, host, run, side, batch = hosts[args.host]()
    images = torch.rand(batch, 3, side, side)

    def infer(model):
        with torch.inference_mode():
            run(model, images[:1])

    def train(model):
        torch.manual_seed(0)
        model.zero_grad()
        run(model, images).square().mean().backward()

    row = {"host": name, "image size": side, "training batch": batch}
    for label, work in ("inference", infer), ("training", train):
        theirs = copy.deepcopy(host).train(work is train)
        if work is infer and args.host == "yolo_world":
            theirs.fuse(verbose=False)  # as its predictor does
        ours = vk.accelerate(copy.deepcopy(theirs))
        turns = Turns({"ours": partial(work, ours), "host": partial(work, theirs)}, args.rounds)
        row |= {f"{label}, ms": turns.ms("ours"), f"{label} ×": turns.ratio("host")}
    emit(row)


if __name__ == "__main__":
    main()
