"""Whole predictions, from a JPEG file to the answer, by visionkern and by the official stack.

    python -m benchmarks.models detr
    python -m benchmarks.models florence2-base --dtype bfloat16 --device cuda

Each call takes a new photo, the same on both sides. Florence-2 generates 100 tokens for <OD> with 3 beams.
Only `detr` has real weights.
"""

import torch
from PIL import Image

from benchmarks import checkpoints
from benchmarks.checkpoints import sized
from benchmarks.timing import Turns, emit, parser_for, warm_up_calls

TOKENS = dict.fromkeys(("min_new_tokens", "max_new_tokens"), sized(100, 4))
YOLO_SIDE = sized(640, 64)
_MOST_ROUNDS = 40


def load(source, **loading):
    import visionkern as vk

    vk.ops.backend.strict = True  # a fallback would be timed as ours
    return vk.load(source, **loading)


class Model:
    """`peer` gives a function from a batch of photos to their answers, which are as `answer` gives ours."""

    repeats, size, options = 1, (640, 480), ()

    def answer(self, result):
        return sorted(result.class_ids.tolist())

    def unseen(self):
        return iter(checkpoints.photos((_MOST_ROUNDS + 3) * self.repeats, [self.size]))

    def ours(self, **loading):
        model, photos = load(self.source(), **loading), self.unseen()
        return lambda: self.answer(model.predict(next(photos), **dict(self.options)))

    def theirs(self, device, dtype):
        predict, photos = self.peer(device, dtype), self.unseen()
        return lambda: predict([next(photos)])[0]


class Florence2(Model):
    stack, options = "transformers", TOKENS

    def __init__(self, size):
        self.name, self.source = f"Florence-2-{size}", lambda: checkpoints.florence2(size)

    def answer(self, result):
        return result.generations[0].token_ids

    def peer(self, device, dtype, compiled=False):
        import transformers

        from python_tests.peers import florence2 as peer

        kind = transformers.Florence2ForConditionalGeneration
        model = kind.from_pretrained(self.source(), dtype=dtype).to(device)
        processor = peer.make_processor(peer.wide_tokenizer(), sized(peer.BASE, peer.TINY)["side"])
        if compiled:  # the decode step, which is most of the time; beam search has no static cache
            model.compile(dynamic=True, backend=sized("inductor", "eager"))

        def predict(photos):
            images = [Image.open(photo) for photo in photos]
            inputs = processor(images=images, text=["<OD>"] * len(images), return_tensors="pt")
            return model.generate(**inputs.to(model.device, model.dtype), **TOKENS).tolist()

        return predict


class Detr(Model):
    name, stack = "DETR-R50", "transformers"

    def __init__(self, source):
        self.source = source

    def peer(self, device, dtype):
        import transformers

        model = transformers.DetrForObjectDetection.from_pretrained(self.source(), dtype=dtype).to(device)
        processor = transformers.AutoImageProcessor.from_pretrained(self.source())

        @torch.no_grad()
        def predict(photos):
            images = [Image.open(photo) for photo in photos]
            outputs = model(**processor(images, return_tensors="pt").to(model.device, model.dtype))
            found = processor.post_process_object_detection(outputs, 0.5, [x.size[::-1] for x in images])
            return [sorted(each["labels"].tolist()) for each in found]

        return predict


class YoloWorld(Model):
    stack, repeats, size, options = "ultralytics", 5, (640, 640), (("image_size", YOLO_SIDE),)

    def __init__(self, classes):
        self.name, self.classes = f"YOLO-World-s, {classes} classes", classes

    def source(self):
        return checkpoints.yolo_world(self.classes)

    def peer(self, device, dtype, answer=lambda boxes: sorted(boxes.cls.long().tolist())):
        """Its function also takes the options of ultralytics."""
        from python_tests.peers import yolo_world as peer

        threads = torch.get_num_threads()
        peer.peer()  # names a package that is absent, which the checkpoint's writer would not
        model = peer.load(self.source())
        options = {"device": device, "imgsz": YOLO_SIDE, "verbose": False}
        options |= {"half": True} if dtype == "float16" else {}

        def predict(photos, **more):
            # A single path is read by OpenCV, and a list of them by Pillow, which is slower.
            source = photos[0] if isinstance(photos, list) and len(photos) == 1 else photos
            found = [answer(each.boxes) for each in model.predict(source, **options, **more)]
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
    parser.add_argument("--rounds", type=int, choices=range(_MOST_ROUNDS + 1), metavar="N", default=5)
    args = parser.parse_args()
    for model in map(MODELS.get, args.models):
        loading = {"device": args.device, "dtype": args.dtype}
        calls = {"ours": model.ours(**loading), "peer": model.theirs(**loading)}
        turns = Turns(calls, args.rounds, model.repeats, warm_up_calls(args.device))
        row = {"model": model.name, "dtype": args.dtype, "peer": model.stack}
        row |= {"ours, ms": turns.ms("ours"), "peer, ms": turns.ms("peer"), "ratio ×": turns.ratio("peer")}
        emit(row | {"same answer": turns.answers["ours"] == turns.answers["peer"]})


if __name__ == "__main__":
    main()
