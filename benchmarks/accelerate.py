"""Other packages' models before and after `vk.accelerate`.

    python -m benchmarks.accelerate swin resnet --compile
    python -m benchmarks.accelerate swin --train

Inference is one new image at each call, without gradients. Training is a forward and a backward pass.
The host runs as it comes, channels-last, and with its other attention; the fastest counts.
"""

import copy
from itertools import cycle

import torch

import visionkern as vk
from benchmarks.hosts import HOSTS
from benchmarks.timing import Turns, emit, parser_for
from visionkern.bench.timer import elapsed


def eager_settings(model):
    """Each model with the layout of its images."""
    last = torch.channels_last
    settings = {
        "default": (model, torch.contiguous_format),
        "channels-last": (copy.deepcopy(model).to(memory_format=last), last),
    }
    if getattr(getattr(model, "config", None), "_attn_implementation", None) == "sdpa":
        settings["eager attention"] = (other := copy.deepcopy(model)), torch.contiguous_format
        other.set_attn_implementation("eager")
    elif any(getattr(layer, "fused_attn", None) is False for layer in model.modules()):
        settings["SDPA"] = (other := copy.deepcopy(model).to(memory_format=last)), last
        for layer in other.modules():
            layer.fused_attn = True
    return settings


def measure(host, args):
    dtype, batch = getattr(torch, args.dtype), host.training_batch if args.train else args.batch
    model = host.model.to(dtype).train(args.train)
    if hasattr(model, "fuse") and not args.train:
        model.fuse(verbose=False)  # as ultralytics' predictor does
    images = torch.rand(4, batch, 3, *host.size).to(dtype)

    def call(model, layout):
        inputs = cycle([x.contiguous(memory_format=layout) for x in images])

        def step():
            torch.manual_seed(0)
            model.zero_grad()
            (out := host.run(model, next(inputs))).square().mean().backward()
            return out.detach()

        return step if args.train else torch.no_grad()(lambda: host.run(model, next(inputs)))

    eager = {name: call(*setting) for name, setting in eager_settings(model).items()}
    calls = eager | {"ours": call(vk.accelerate(copy.deepcopy(model)), torch.contiguous_format)}
    if args.compile:
        calls["compiled"] = call(torch.compile(copy.deepcopy(model)), torch.contiguous_format)
    seconds = elapsed(call(model, torch.contiguous_format))
    turns = Turns(calls, args.rounds or (3 if seconds > 1 else 9), 1 if seconds > 0.3 else 3, warm_up=2)
    best = min(eager, key=turns.ms)
    wanted = turns.answers["default"].float()
    return {
        "host": host.name,
        "images": f"{batch} × {host.size[0]}×{host.size[1]}",
        "ours, ms": turns.ms("ours"),
        "as it comes ×": turns.ratio("default"),
        "best eager setting": best,
        "at its best ×": turns.ratio(best),
        **({"`torch.compile` ×": turns.ratio("compiled")} if args.compile else {}),
        "relative error": f"{(turns.answers['ours'] - wanted).norm() / wanted.norm():.0e}",
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("hosts", nargs="+", choices=HOSTS)
    parser.add_argument("--rounds", type=int, help="default: 9, or 3 for a host that takes over a second")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--compile", action="store_true", help="time torch.compile too")
    parser.add_argument("--train", action="store_true")
    args = parser.parse_args()
    for name in args.hosts:
        torch.manual_seed(0)
        emit(measure(HOSTS[name](), args))


if __name__ == "__main__":
    main()
