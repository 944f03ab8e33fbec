"""Other packages' models before and after `vk.accelerate`, on random weights of the released sizes.

    python -m benchmarks.accelerate florence2

Inference is one image without gradients. Training is a forward and a backward pass. The two sides take turns.
"""

import argparse
import copy
import statistics
import tempfile

import torch

import visionkern as vk
from benchmarks.models import seconds


def florence2():
    import transformers

    tower = transformers.Florence2VisionBackbone(transformers.Florence2VisionConfig())
    tower.set_attn_implementation("sdpa")
    return tower, lambda model, x: model(x).last_hidden_state, 768, 1


def davit():
    import timm

    return timm.create_model("davit_tiny"), lambda model, x: model(x), 224, 8


def yolo_world():
    from python_tests.peers import yolo_world as peer

    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        module = peer.load(peer.make(folder, "s", 2, 80)).model.float().requires_grad_()
    torch.set_num_threads(threads)

    def run(model, x):
        out = model(x)
        return torch.cat([out["boxes"], out["scores"]], 1) if model.training else out[0]

    return module, run, 640, 2


def main():
    hosts = {make.__name__: make for make in (florence2, davit, yolo_world)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("host", choices=hosts)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    host, run, side, batch = hosts[args.host]()
    images = torch.rand(batch, 3, side, side)

    def infer(model):
        with torch.inference_mode():
            run(model, images[:1])

    def train(model):
        torch.manual_seed(0)
        model.zero_grad()
        run(model, images).square().mean().backward()

    for work in infer, train:
        theirs = copy.deepcopy(host).train(work is train)
        if work is infer and args.host == "yolo_world":
            theirs.fuse(verbose=False)  # as its predictor does
        sides = theirs, vk.accelerate(copy.deepcopy(theirs))
        rounds = [[seconds(lambda: work(model)) for model in sides] for _ in range(args.rounds + 1)][1:]  # noqa: B023
        before, after = (1e3 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = statistics.median(a / b for a, b in rounds)
        print(f"{args.host} {work.__name__}: {before:.0f} ms, accelerated {after:.0f} ms, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
