"""A training step of each family beside its peer's: forward, loss, backward, clipping and AdamW.

    python -m benchmarks.training detr yolo florence2

Both sides take the same batches of photos with 12 boxes each, ready in memory, and train the same weights.
Memory is the peak of a process that runs one side alone. Falcon and DQ-DETR have no peer that trains.
"""

import random
import subprocess
import sys
from itertools import cycle

import torch

import visionkern as vk
from benchmarks import checkpoints
from benchmarks.timing import Turns, emit, mebibytes, parser_for
from visionkern.data.dataset import Category, Dataset, Instance, Sample
from visionkern.train.families import recipe_for
from visionkern.train.loop import Loop, OneProcess


def detr_peer(source, recipe):
    import transformers

    settings = {"num_labels": 3, "auxiliary_loss": True, "ignore_mismatched_sizes": True}
    model = transformers.DetrForObjectDetection.from_pretrained(source, **settings)
    for name, x in model.named_parameters():
        x.requires_grad_("backbone" not in name or any(f"layer{n}" in name for n in (2, 3, 4)))

    def loss(batch):
        labels = [{"class_labels": x.targets.tokens.int().argmax(1), "boxes": x.targets.boxes} for x in batch]
        return model(torch.cat([x.pixels for x in batch]), labels=labels).loss

    return model, loss


def yolo_peer(source, recipe):
    from python_tests.peers import yolo_world

    threads, texts = torch.get_num_threads(), recipe.model.embed(recipe.model.vocabulary).clone()
    model = yolo_world.load(source).model.float().requires_grad_()
    model.args, model.model[-1].nc = yolo_world.peer().cfg.get_cfg(), len(texts)
    torch.set_num_threads(threads)

    def loss(batch):
        images = torch.stack([x.pixels for x in batch]).movedim(3, 1).contiguous()
        boxes, ids = (torch.cat([x.truths[field] for x in batch]) for field in (0, 1))
        low, high = (boxes / torch.tensor(images.shape[:1:-1] * 2)).chunk(2, 1)
        owners = torch.cat([torch.full((len(x.truths[0]),), float(i)) for i, x in enumerate(batch)])
        given = {"img": images, "txt_feats": texts.expand(len(batch), -1, -1), "batch_idx": owners}
        given |= {"cls": ids[:, None].float(), "bboxes": torch.cat([(low + high) / 2, high - low], 1)}
        return model.loss(given)[0].sum()

    return model, loss


def florence2_peer(source, recipe):
    import transformers

    model = transformers.Florence2ForConditionalGeneration.from_pretrained(source)
    image = [model.config.image_token_id] * recipe.model.image_tokens(None)

    def loss(batch):
        ((pixels, (query,)),) = batch
        ids, labels = torch.tensor([image + query.prompt]), torch.tensor([recipe._labels(query)])
        return model(input_ids=ids, pixel_values=pixels.contiguous(), labels=labels).loss

    return model, loss


FAMILIES = {  # name, checkpoint, peer and its name, batch and image size
    "detr": ("DETR-R50", lambda: checkpoints.DETR, detr_peer, "transformers", 2, (640, 480)),
    "yolo": ("YOLO-World-s", checkpoints.yolo_world, yolo_peer, "ultralytics", 4, (640, 640)),
    "florence2": ("Florence-2-base", checkpoints.florence2, florence2_peer, "transformers", 1, (768, 768)),
}


def steps_of(family, sides):
    _, source, peer, _, size, image_size = FAMILIES[family]
    model, chance = vk.load(source(), device="cpu"), random.Random(0)
    names = (model.classes or ["cat", "dog", "bus"])[-3:]
    corners = [(chance.randrange(500), chance.randrange(380)) for _ in range(12)]
    boxes = tuple(Instance((x, y, x + 120, y + 90), i % 3) for i, (x, y) in enumerate(corners))
    samples = [
        Sample(i, x, (640, 480), boxes) for i, x in enumerate(checkpoints.photos(2 * size, [(640, 480)]))
    ]
    dataset = Dataset("", tuple(samples), tuple(Category(i, x, x) for i, x in enumerate(names)))
    kind = recipe_for(model, family)
    recipe = kind(model, dataset, kind.settings_type(100, size, image_size=image_size)).train()
    batches = [[recipe.example(x, chance) for x in half] for half in (samples[:size], samples[size:])]
    steps = {}
    if "ours" in sides:
        loop, mine = Loop(recipe, OneProcess(model.device)), cycle(batches)
        steps["ours"] = lambda: loop._update(loop.gradients(next(mine))["loss"])
    if "peer" in sides:
        (module, loss), theirs = peer(source(), recipe), cycle(batches)
        if "ours" not in sides:
            model.module.to("meta")
        learning = [x for x in module.train().parameters() if x.requires_grad]
        optimizer = torch.optim.AdamW(learning, 1e-6, fused=True)

        def step():
            loss(next(theirs)).backward()
            torch.nn.utils.clip_grad_norm_(learning, 1)
            optimizer.step()
            optimizer.zero_grad()

        steps["peer"] = step
    return steps


def peak_of(family, side):
    command = [sys.executable, "-m", "benchmarks.training", family, "--alone", side]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()[-1])


def main():
    parser = parser_for(__doc__)
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--alone", choices=["ours", "peer"], help="print this side's peak memory")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for family in args.families:
        if args.alone:
            step = steps_of(family, [args.alone])[args.alone]
            step(), step(), print(mebibytes("VmHWM"))
            continue
        name, _, _, peer, size, (width, height) = FAMILIES[family]
        turns = Turns(steps_of(family, ["ours", "peer"]), args.rounds)
        row = {"model": name, "images": f"{size} × {width}×{height}", "peer": peer}
        row |= {"ours, ms": turns.ms("ours"), "peer, ms": turns.ms("peer"), "ratio ×": turns.ratio("peer")}
        emit(row | {f"{side}, MiB": peak_of(family, side) for side in ("ours", "peer")})


if __name__ == "__main__":
    main()
