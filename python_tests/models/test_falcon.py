"""Falcon against falcon-perception's paged engine, on checkpoints that it wrote."""

import copy
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from falcon_perception import data, paged_inference
from falcon_perception.paged_ocr_inference import OCRInferenceEngine
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import visionkern as vk
from python_tests.peers import falcon as peer
from visionkern.engine import stepper
from visionkern.models.falcon import layout
from visionkern.models.falcon.framing import Framing

NAMES = ["cat", "dog", "a red cup", "person", "spoon", "flag"]
SMALL = {"image_size": 96, "min_image_size": 48, "max_new_tokens": 26}


def theirs(falcon_peers, variant, image, names, task="segmentation", **params):
    prompts = [peer.query(name) for name in names]
    return peer.generate(
        falcon_peers[variant][1:], image, prompts, (48, 96), task, max_new_tokens=26, **params
    )


def tokens(result):
    return [generation.token_ids for generation in result.generations]


def our_logits(model, *args, **options):
    """Those of every token of one query, replayed or not. A wrong draft's are overwritten."""
    steps = {}

    def search(decode, step, state, real=stepper._search):
        logits = decode(step)
        real(lambda _: logits, step, state)
        return (logits,)

    def run(graph, step, real=stepper.Graph.run):
        lengths = step.args[1].own.lengths.tolist()
        steps.update(zip(lengths, real(graph, step)[0].float().clone(), strict=True))

    model.clear_cache()
    with mock.patch.object(stepper, "_search", search), mock.patch.object(stepper.Graph, "run", run):
        (answer,) = tokens(model.predict(*args, **options))
    return answer, torch.stack([steps[length] for length in sorted(steps) if length][: len(answer)]).cpu()


def their_logits(run):
    with mock.patch.object(paged_inference, "sample_token", wraps=paged_inference.sample_token) as sample:
        (sequence,) = run()
    return sequence.output_ids.tolist(), torch.cat([call.args[0] for call in sample.call_args_list])


def one_query(falcon_peers, variant, image):
    """Our prompt, and a call of the peer, for an answer with some length."""
    prompt = OCRInferenceEngine._make_ocr_prompt() if variant == "ocr" else peer.query("a red cup")
    return None if variant == "ocr" else "a red cup", lambda: peer.generate(
        falcon_peers[variant][1:], image, [prompt], (48, 96), "detection", max_new_tokens=26
    )


@pytest.mark.parametrize("variant", peer.VARIANTS)
def test_logits(falcon_peers, photos, variant):
    prompt, run = one_query(falcon_peers, variant, photos[1])
    wanted = their_logits(run)
    got = our_logits(vk.load(falcon_peers[variant][0]), photos[1], prompt, **SMALL)
    assert got[0] == wanted[0] and len(got[0]) > 7
    torch.testing.assert_close(got[1], wanted[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", ["perception", "ocr"])
def test_logits_on_a_gpu(falcon_peers, photos, gpu, variant):
    prompt, run = one_query(falcon_peers, variant, photos[1])
    model = vk.load(falcon_peers[variant][0], device=gpu, dtype="float32", memory=1 << 22)
    got, wanted = our_logits(model, photos[1], prompt, **SMALL | {"max_new_tokens": 5}), their_logits(run)
    torch.testing.assert_close(got[1], wanted[1][:5], rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", peer.VARIANTS[:2])
@pytest.mark.parametrize("distance", [0, 0.2])
def test_boxes(falcon_peers, photos, variant, distance):
    model, photo = vk.load(falcon_peers[variant][0]), photos[2]
    result = model.predict(photo, NAMES, duplicate_distance=distance, **SMALL)
    wanted = theirs(falcon_peers, variant, photo, NAMES, "detection", coord_dedup_threshold=distance)
    assert tokens(result) == [each.output_ids.tolist() for each in wanted]
    boxes = [peer.boxes(each, photo.size) for each in wanted]
    torch.testing.assert_close(result.boxes, torch.cat(boxes), rtol=0, atol=1e-3)
    assert result.labels == [name for name, found in zip(NAMES, boxes, strict=True) for _ in found]
    assert (
        result.labels == [NAMES[i] for i in result.class_ids]
        and result.masks is None
        and len(result.boxes) > 8
    )
    assert torch.equal(result.boxes, model.predict(photo, NAMES, **SMALL).boxes) == (distance == 0)


def assert_same_masks(result, sequences, logits, threshold):
    """They may differ only where the peer's logit is within rounding of the threshold."""
    wanted = torch.cat(logits)[:, 0]
    ours = torch.stack([mask for mask, has in zip(result.masks, has_seg_token(result), strict=True) if has])
    clear = (wanted - torch.tensor(threshold).logit()).abs() > 1e-4 * wanted.abs().max()
    assert torch.equal(ours[clear], (wanted.sigmoid() > threshold)[clear]) and clear.float().mean() > 0.99
    assert ((ours.float().mean((1, 2)) - 0.5).abs() < 0.49).any()
    assert int(ours.flatten(1).any(1).sum()) == sum(len(each.output_aux.masks_rle) for each in sequences)


def has_seg_token(result):
    size, seg = peer._NAMES.index("size"), peer._NAMES.index("seg")
    return [
        b == seg for ids in tokens(result) for a, b in zip(ids, [*ids[1:], None], strict=True) if a == size
    ]


def their_masks(run):
    """Its sequences, and its logits at the image's size."""
    logits, real = [], torch.nn.functional.interpolate
    with mock.patch(
        "torch.nn.functional.interpolate", lambda *a, **k: logits.append(real(*a, **k)) or logits[-1]
    ):
        return run(), logits


@pytest.mark.parametrize(("ratio", "most"), [(8, 7), (8, 26), (16, 26), (1, 26)])
def test_masks(falcon_peers, falcon, photos, ratio, most):
    """Two instances take the product before the attention, and more take it after."""
    photo, options = photos[1], SMALL | {"upsample_ratio": ratio, "max_new_tokens": most}
    result = falcon.predict(photo, "a red cup", task="segment", **options)
    params = {"hr_upsample_ratio": ratio, "max_new_tokens": most}
    run = partial(
        peer.generate, falcon_peers["perception"][1:], photo, [peer.query("a red cup")], (48, 96), **params
    )
    assert (len(result.masks) < 4) == (most == 7)
    assert_same_masks(result, *their_masks(run), 0.3)


def test_masks_on_a_gpu(falcon_peers, falcon, photos, gpu):
    options = {
        "task": "segment",
        "image_size": 32,
        "max_new_tokens": 4,
        "upsample_ratio": 2,
        "pool_image": True,
    }
    photo = photos[1].resize((45, 30))
    got = vk.load(falcon_peers["perception"][0], device=gpu, dtype="float32", memory=1 << 22).predict(
        photo, "cat", **options
    )
    with vk.ops.backend.use("reference"):
        wanted = falcon.predict(photo, "cat", **options)
    assert len(got.masks) == 1 and (got.masks.dense() != wanted.masks.dense()).sum() <= 1


def test_the_later_repositorys_options(falcon_peers, falcon, photos):
    """Its pooling and canvas are put around 1.0.0's upsampler, the only release there is."""
    module = falcon_peers["perception"][1]
    photo, forward = photos[1].resize((200, 120)), module.itok_upsampler.forward
    options = {
        "image_size": 512,
        "min_image_size": 48,
        "canvas": "fitted",
        "pool_image": True,
        "max_pixels": 9000,
    }
    result = falcon.predict(
        photo, "a red cup", task="segment", max_new_tokens=7, mask_threshold=0.5, **options
    )

    def pooled(images, **rest):
        return forward(images=torch.nn.functional.avg_pool2d(images, 2), **rest)

    engine = peer.engine(*falcon_peers["perception"][1:], max_pixels=9000)
    params = {"max_new_tokens": 7, "segmentation_threshold": 0.5}
    with mock.patch.object(module.itok_upsampler, "forward", pooled):
        found = their_masks(
            lambda: peer.generate(engine, photo, [peer.query("a red cup")], (48, 256), **params)
        )
    assert_same_masks(result, *found, 0.5)


def test_scores_follow_from_the_token_probabilities(falcon_peers, falcon, photos):
    ids, logits = their_logits(one_query(falcon_peers, "perception", photos[1])[1])
    result, find = falcon.predict(photos[1], "a red cup", **SMALL), falcon.vocabulary.__getitem__
    presence = logits[0, [find("presence"), find("absence")]].softmax(0)[0]
    chances = logits.softmax(1)[torch.tensor(ids) == find("coord"), find("coord")]
    assert result.generations[0].presence == pytest.approx(float(presence), abs=1e-5)
    torch.testing.assert_close(result.scores, presence * chances[: len(result.scores)], rtol=0, atol=1e-5)
    cut = float(result.scores.median())
    kept = falcon.predict(photos[1], "a red cup", threshold=cut - 1e-6, **SMALL)
    assert torch.equal(kept.boxes, result.boxes[result.scores >= cut]) and len(kept.boxes) < len(result.boxes)


def test_every_kind_of_content(falcon_peers, photos):
    model, options = vk.load(falcon_peers["ocr"][0]), {"min_image_size": 48, "max_new_tokens": 12}
    with peer.on_a_cpu():
        engine = peer.engine(*falcon_peers["ocr"][1:], OCRInferenceEngine)
        wanted = engine.generate_plain(
            [photos[0]] * len(layout.KINDS),
            category=list(layout.KINDS),
            max_image_size=96,
            use_tqdm=False,
            **options,
        )
    got = [model.predict(photos[0], kind=kind, image_size=96, **options).text for kind in layout.KINDS]
    assert got == [text.removesuffix("<|end_of_text|>").strip() for text in wanted] and len(set(got)) > 1


@settings(max_examples=300)
@given(*[st.integers(1, 5000)] * 2, st.sampled_from([(256, 1024), (64, 1024), (48, 100)]), st.booleans())
def test_images_take_the_peers_size(width, height, sides, later):
    framing = Framing(*sides, 10_035_200 if later else 1_003_520)
    stand_in = mock.Mock(size=(width, height), resize=lambda size: mock.Mock(size=size))
    first = data.resize_image_if_necessary(stand_in, *sides).size
    ours = framing.in_patches(framing.bounded((width, height)))
    assert min(ours) >= 16
    if min(first) >= 16:
        with mock.patch.multiple(
            data, _get_image_size=lambda _: first[::-1], _resize_image=lambda _, size, *a: size
        ):
            assert ours[::-1] == data.smart_resize(None, 16, None, None, max_pixels=framing.max_pixels)


def test_the_module_gives_the_engines_logits_and_trains(falcon_peers, photos):
    model = vk.load(falcon_peers["perception"][0])
    photo, words = photos[1].resize((96, 64), Image.Resampling.BICUBIC), model.vocabulary
    with mock.patch.object(model, "_finish", wraps=model._finish) as result:
        answer, wanted = our_logits(model, photo, "a red cup", **SMALL)
    prompt = [words["end_of_image"], *model._plan("detect", ["a red cup"], {"batch_size": 1}).prompts[0]]
    boxes = torch.cat([torch.zeros(len(prompt), 4), result.call_args.args[0].answers()[0].notes[1:-1, :4]])
    pixels = torch.from_numpy(np.array(photo)) / 127.5 - 1
    outputs = model.module(pixels, torch.tensor(prompt + answer[:-1]), boxes)
    torch.testing.assert_close(outputs.logits[len(prompt) - 1 :], wanted, rtol=0, atol=1e-4)
    (outputs.logits.square().mean() + outputs.patches.square().mean()).backward()
    trained = {
        name.split(".")[0]
        for name, x in model.module.named_parameters()
        if x.grad is not None and x.grad.any()
    }
    assert trained >= {
        "img_projector",
        "tok_embeddings",
        "layers",
        "coord_encoder",
        "size_encoder",
        "norm",
        "output",
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_model_errs_no_more_than_twice_the_peer(falcon_peers, photos, dtype):
    """Over the first steps of several images, before any tokens can part."""
    folder, module, tokenizer = falcon_peers["ocr"]
    model, narrow, errors = vk.load(folder, dtype=dtype), copy.deepcopy(module).to(dtype), torch.zeros(2)
    for photo in photos:
        exact, rough = (
            their_logits(
                lambda m=m, photo=photo: peer.generate(
                    (m, tokenizer),
                    photo,
                    [OCRInferenceEngine._make_ocr_prompt()],
                    (48, 96),
                    "ocr",
                    max_new_tokens=1,
                )
            )[1]
            for m in (module, narrow)
        )
        ours = our_logits(model, photo, **SMALL | {"max_new_tokens": 1})[1]
        errors += torch.stack([(x - exact).abs().mean() for x in (ours, rough)])
    assert errors[0] < 2 * errors[1]
    assert model.module.freqs_cis_golden.dtype == model.module.half().freqs_cis_golden.dtype == torch.float32


@pytest.mark.parametrize("variant", peer.VARIANTS)
def test_a_saved_model_opens_here_and_in_the_peer(falcon_peers, photos, tmp_path, variant):
    folder, module, _ = falcon_peers[variant]
    model, prompt = vk.load(folder), None if variant == "ocr" else "cat"
    model.save(tmp_path)
    assert vk.load(tmp_path).predict(photos[0], prompt, **SMALL) == model.predict(photos[0], prompt, **SMALL)
    assert peer.upstream._detect_variant(tmp_path) == variant
    torch.testing.assert_close(
        peer.read(tmp_path, variant, peer.TINY)[0].state_dict(), module.state_dict(), rtol=0, atol=0
    )
