"""These run in the oracle's process, since importing ultralytics changes torch."""

import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image

import visionkern as vk

from ..peers import yolo_world as peer
from . import hosts


def _prepared(path):
    photos = [torch.from_numpy(getattr(skimage.data, name)()) for name in ("astronaut", "coffee")]
    images = torch.cat([F.interpolate(x.movedim(2, 0)[None] / 255, (96, 128), mode="area") for x in photos])

    def run(model):
        out = model(images)
        raw = out if isinstance(out, dict) else out[1]
        return torch.cat([raw["boxes"], raw["scores"]], 1)

    return *hosts.pair(peer.load(path).model.float().eval().requires_grad_()), run


def outputs(path):
    host, ours, run = _prepared(path)
    hosts.assert_same_outputs(host, ours, run)
    hosts.assert_saves_as_the_host(host, ours, run)
    names = "0.conv", "2.m.0", "2.m.0.cv1.bn", "9.m", "12.attn", "12.attn.proj_conv", "12.attn.gl"
    hosts.assert_hooks_fire(host, ours, run, [f"model.{name}" for name in names])
    counts = [hosts.kernels_of(run, ours)]
    for fused in ours.fuse(verbose=False), vk.accelerate(_prepared(path)[0].fuse(verbose=False)):
        hosts.assert_same_outputs(host, fused, run)
        counts.append(hosts.kernels_of(run, fused))
    return counts


def training(path):
    hosts.assert_trains_alike(*_prepared(path))


def edited(path):
    host, _, run = _prepared(path)
    hosts.assert_edits_act_alike(host, run)


def predictions(path, target):
    photo, found = Image.fromarray(skimage.data.coffee()), []
    model = peer.load(path)
    for _ in range(2):
        found.append(model.predict(photo, device="cpu", verbose=False)[0].boxes.data.clone())
        vk.accelerate(model)
    vk.accelerate(peer.load(path)).save(target)
    return found, hosts.kernels_of(lambda m: m.predict(photo, device="cpu", verbose=False), model)
