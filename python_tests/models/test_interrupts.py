"""Wherever Ctrl-C lands, the process is as it was and the next answer is right."""

import gc
import os
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image

import visionkern as vk
from visionkern.guard import Guard, finishing
from visionkern.models import phrases

TRIALS = int(os.environ.get("INTERRUPT_TRIALS", "5"))  # for each family
PACKAGE = str(Path(vk.__file__).parent)
KEEPERS = "engine|guard|runtime|memory|pipeline|reader|predictor|steps|generative|detector"
IMAGES = [Image.linear_gradient("L").resize((40, 32)).rotate(angle).convert("RGB") for angle in (0, 90)]


def traced(work, stop=None):
    """Counts the events at each place, and raises at `stop`: a place and its count. Gives both outcomes."""
    counts, caught = {}, None

    def trace(frame, event, _):
        if event != "exception":
            place = frame.f_code.co_filename, frame.f_lineno or 0, event
            counts[place] = counts.get(place, 0) + 1
            if (place, counts[place]) == stop:
                raise KeyboardInterrupt
        return trace

    def ours(frame, event, _):
        name = frame.f_code.co_filename
        return trace(frame, event, _) if name.startswith(PACKAGE) or "grad_mode" in name else None

    before = sys.gettrace()
    with mock.patch("sys.unraisablehook"):  # Python ignores one in a finaliser
        sys.settrace(ours)
        try:
            work()
        except KeyboardInterrupt as error:
            caught = error
        finally:
            sys.settrace(before)
    return counts, caught


def modes():
    torch.autocast_increment_nesting()
    autocast = torch.autocast_decrement_nesting(), torch.is_autocast_enabled("cpu")
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast,
        torch._C._len_torch_dispatch_stack(),
    )


def elsewhere(work):
    """On another thread, which no lock would let in again."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result(timeout=30)
    finally:
        pool.shutdown(wait=False)


def assert_alike(got, wanted):
    assert (got.labels, got.text, got.masks) == (wanted.labels, wanted.text, wanted.masks)
    assert [x.token_ids for x in got.generations or ()] == [x.token_ids for x in wanted.generations or ()]
    torch.testing.assert_close((got.boxes, got.scores), (wanted.boxes, wanted.scores), rtol=1e-4, atol=1e-4)


class Shades(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 16), torch.nn.Dropout())

    def forward(self, images, text, words):
        colours = torch.tensor([image.resize((1, 1)).getpixel((0, 0)) for image in images]) / 255
        return self.layers(colours)[:, : len(words)]


@pytest.fixture(params=["florence", "falcon", "yolo", "detr", "cpt"])
def family(request):
    """A model of its own, a prompt and options."""
    get, brief = request.getfixturevalue, {"max_new_tokens": 4, "image_size": 32}
    if request.param == "florence":
        return vk.load(get("florence_peer")[0]), ["cat", "dog"], brief
    if request.param == "falcon":
        return vk.load(get("falcon_peers")["perception"][0]), ["cat", "dog"], brief | {"task": "segment"}
    if request.param == "yolo":
        return vk.load(get("yolo_files")[2]), None, {"image_size": 32, "threshold": 0, "max_detections": 3}
    if request.param == "detr":
        return vk.load(get("detr_peer")[0]), None, {"image_size": 32, "threshold": 0}
    return vk.cpt.CPT(Shades()), "the cat", {"regions": torch.tensor([[0, 0, 9, 9], [9, 9, 30, 30]])}


def test_any_line_may_be_interrupted(family):
    model, prompt, options = family
    wanted, chance = [model.predict(image, prompt, **options) for image in IMAGES], random.Random(0)
    model.module.train()

    def work():
        model.clear_cache()
        list(model.predict_many(iter(IMAGES * (1 + (model.family == "YOLO-World"))), prompt, **options))
        model.predict(IMAGES[1], prompt, **options)

    def interrupt(stop):
        """Another caller's request is under way meanwhile."""
        other = model.predict_many(IMAGES, prompt, batch_size=2 + len(prompt or ()) // 2, **options)
        return other, next(other), *traced(work, stop)

    work()  # first uses take other lines
    counts = interrupt(None)[2]
    # Layers and ops keep nothing, so they get few of the trials.
    keeping = [place for place in counts if re.search(KEEPERS, place[0].removeprefix(PACKAGE))]
    places = chance.sample(keeping, min(TRIALS, len(keeping)))
    places += chance.sample(list(counts), min(TRIALS // 4, len(counts)))
    before, landed = modes(), 0
    for place in places:
        stop = place, chance.choice([1, counts[place], chance.randint(1, counts[place])])
        other, first, _, caught = interrupt(stop)
        landed += caught is not None
        assert modes() == before and all(part.training for part in model.module.modules()), stop
        again = elsewhere(lambda other=other: [*other, model.predict(IMAGES[0], prompt, **options)])
        for pair in zip([first, *again], [*wanted, wanted[0]], strict=True):
            assert_alike(*pair)
        del caught  # whose frames may hold a context that is left only now
        gc.collect(0)
        assert modes() == before, stop
        if engine := getattr(model, "_engine", None):
            assert engine.pages_held == 0 and not engine._waiting, stop
            assert engine.features.bytes == sum(x.nbytes for xs in engine.features.values() for x in xs)
    assert landed > len(places) / 2


@pytest.mark.parametrize("fails", [False, True])
def test_a_guard_mends_what_was_left_half_done_at_every_line(fails):
    guard, pair, undone = Guard(), [0, 0], []

    def change():
        pair[0] += 1
        guard.run(lambda: None)
        pair[1] += 1
        if fails:
            raise LookupError

    def mend():
        pair[1] = pair[0]

    def work():
        with pytest.raises(LookupError) if fails else nullcontext():
            finishing(lambda: undone.append(1) or guard.run(change, mend), undone.clear)

    work()
    for place, count in traced(work)[0].items():
        for number in range(1, count + 1):
            traced(work, (place, number))
            assert not undone and elsewhere(lambda: guard.run(lambda: pair[0] == pair[1], mend))


def test_a_lexicon_that_was_half_read_is_read_again():
    textblob = pytest.importorskip("textblob._text")
    sentence = "a dog is under the yellow table"
    wanted = phrases.noun_phrases(sentence)

    def half(path, real=textblob._read):
        yield from list(real(path))[:99]
        raise KeyboardInterrupt

    phrases._empty_lexicon()
    with mock.patch.object(textblob, "_read", half), pytest.raises(KeyboardInterrupt):
        phrases.noun_phrases(sentence)
    assert phrases.noun_phrases(sentence) == wanted == [(0, 5), (15, 31)]
