"""Whole predictions, from a JPEG file to the answer, by visionkern and by the official stack.

    python -m benchmarks.models detr
    python -m benchmarks.models florence2-base --dtype bfloat16 --device cuda

Florence-2 generates 100 tokens for <OD> with 3 beams. Only `detr` has real weights.
"""

import torch
from PIL import Image

from benchmarks import checkpoints
from benchmarks.checkpoints import sized
from benchmarks.timing import Turns, emit, parser_for

TOKENS = dict.fromkeys(("min_new_tokens", "max_new_tokens"), sized(100, 4))
YOLO_SIDE = sized(640, 64)


def load(source, **loading):
    import visionkern as vk

    vk.ops.backend.strict = True  # a fallback would be timed as ours
    return vk.load(source, **loading)


class Florence2:
    stack, repeats = "transformers", 1

    def __init__(self, size):
        self.name, self.size = f"Florence-2-{size}", size

    def ours(self, **loading):
        model, photo = load(checkpoints.florence2(self.size), **loading), checkpoints.photo()
        # Without this, every round but the first would skip the tower.
        return lambda: model.clear_cache() or model.predict(photo, **TOKENS).generations[0].token_ids

    def theirs(self, device, dtype):
        import transformers

        from python_tests.peers import florence2 as peer

        source, photo = checkpoints.florence2(self.size), checkpoints.photo()
        model = transformers.Florence2ForConditionalGeneration.from_pretrained(source, dtype=dtype).to(device)
        processor = peer.make_processor(peer.wide_tokenizer(), sized(peer.BASE, peer.TINY)["side"])
        return lambda: peer.generate(model, processor, Image.open(photo), "<OD>", **TOKENS)


class Detr:
    name, stack, repeats = "DETR-R50", "transformers", 1

    def __init__(self, source):
        self.source = source

    def ours(self, **loading):
        model, photo = load(self.source(), **loading), checkpoints.photo()
        return lambda: sorted(model.predict(photo).class_ids.tolist())

    def theirs(self, device, dtype):
        import transformers

        from python_tests.peers import detr as peer

        model = transformers.DetrForObjectDetection.from_pretrained(self.source(), dtype=dtype).to(device)
        processor = transformers.AutoImageProcessor.from_pretrained(self.source())
        photo = checkpoints.photo()
        return lambda: sorted(peer.predict(model, processor, Image.open(photo))["labels"].tolist())


class YoloWorld:
    stack, repeats = "ultralytics", 5

    def __init__(self, classes):
        self.name, self.classes = f"YOLO-World-s, {classes} classes", classes

    def ours(self, **loading):
        model, photo = load(checkpoints.yolo_world(self.classes), **loading), checkpoints.photo(640, 640)
        return lambda: sorted(model.predict(photo, image_size=YOLO_SIDE).class_ids.tolist())

    def theirs(self, device, dtype):
        from python_tests.peers import yolo_world as peer

        threads, photo = torch.get_num_threads(), checkpoints.photo(640, 640)
        model = peer.load(checkpoints.yolo_world(self.classes))
        options = {"device": device, "imgsz": YOLO_SIDE, "verbose": False}
        options |= {"half": True} if dtype == "float16" else {}

        def predict():
            found = sorted(model.predict(photo, **options)[0].boxes.cls.long().tolist())
            torch.set_num_threads(threads)  # its first call leaves one core idle
            return found

        return predict


MODELS = {
    "florence2-base": Florence2("base"),
    "florence2-large": Florence2("large"),
    "detr": Detr(lambda: checkpoints.DETR),
    "detr-random": Detr(checkpoints.detr),
    "yolo-80": YoloWorld(80),
    "yolo-1203": YoloWorld(1203),
}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for model in map(MODELS.get, args.models):
        loading = {"device": args.device, "dtype": args.dtype}
        calls = {"ours": model.ours(**loading), "peer": model.theirs(**loading)}
        turns = Turns(calls, args.rounds, model.repeats)
        row = {"model": model.name, "dtype": args.dtype, "peer": model.stack}
        row |= {"ours, ms": turns.ms("ours"), "peer, ms": turns.ms("peer"), "ratio ×": turns.ratio("peer")}
        emit(row | {"same answer": turns.answers["ours"] == turns.answers["peer"]})


if __name__ == "__main__":
    main()
