"""What Falcon's users meet beyond parity: sharing, caching, pairing, limits and mistakes."""

import copy
import json
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import visionkern as vk
from python_tests.peers import falcon as peer
from visionkern.engine.request import Answer
from visionkern.engine.search import Hypothesis
from visionkern.models.falcon.decoder import FalconDecoder
from visionkern.nn import fusion
from visionkern.nn.upsampler import Upsampler

SMALL = {"image_size": 64, "max_new_tokens": 14}


@pytest.fixture
def model(falcon_peers):
    return vk.load(falcon_peers["perception"][0])


def counting(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


def assert_alike(got, wanted):
    assert [each.token_ids for each in got.generations] == [each.token_ids for each in wanted.generations]
    torch.testing.assert_close((got.boxes, got.scores), (wanted.boxes, wanted.scores))
    assert wanted.masks is None or (got.masks.dense() != wanted.masks.dense()).float().mean() < 1e-4


def test_an_image_is_prefilled_and_upsampled_once_for_all_its_queries(model, photos):
    names = [f"thing {i}" for i in range(11)]
    with counting(FalconDecoder, "prefill") as prefill, counting(Upsampler, "guide") as guide:
        together = model.predict(photos[0], names, task="segment", **SMALL)
        apart = [model.predict(photos[0], name, task="segment", **SMALL) for name in names]
    assert (prefill.call_count, guide.call_count) == (1, 1)
    assert together.generations == [
        vk.Generation(
            name, each.generations[0].token_ids, pytest.approx(each.generations[0].presence), each.truncated
        )
        for name, each in zip(names, apart, strict=True)
    ]
    assert (together.masks.dense() != torch.cat([each.masks.dense() for each in apart])).float().mean() < 1e-4


def test_a_step_is_replayed_with_its_heads_and_only_steps_have_logits(falcon_peers, photos, dtype):
    model = vk.load(falcon_peers["perception"][0], dtype=dtype)
    with mock.patch.object(fusion, "linear", wraps=fusion.linear) as linear:
        result = model.predict(photos[0], "cat", min_new_tokens=14, **SMALL)
    for head in model.module.output, model.module.coord_decoder.w2, model.module.proj_segm.pixel_layer:
        assert [len(call.args[1]) for call in linear.call_args_list if call.args[0] is head] == [1]
    assert len(result.generations[0].token_ids) == 14


def test_nothing_is_upsampled_when_nothing_is_found(model, photos):
    with counting(Upsampler, "guide") as guide:
        result = model.predict(photos[0], "cat", task="segment", threshold=1, **SMALL)
    assert (guide.call_count, len(result.masks), result.boxes.shape, result.labels) == (0, 0, (0, 4), [])
    assert vk.Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result
    assert result.plot().size == photos[0].size and len(result.to_supervision()) == 0


def test_boxes_and_masks_stay_paired_when_a_mask_is_empty(model, photos):
    """The first answer is cut off before its last seg token, and the second's threshold leaves no pixel."""
    cut = model.predict(
        photos[1], "cat", task="segment", image_size=64, min_new_tokens=6, max_new_tokens=6, mask_threshold=0
    )
    assert cut.truncated and [bool(mask.any()) for mask in cut.masks] == [True, False] and len(cut.boxes) == 2
    bare = model.predict(photos[1], "cat", task="segment", mask_threshold=1, **SMALL)
    assert len(bare.masks) == len(bare.boxes) > 0 and not bare.masks.dense().any()


@given(st.lists(st.sampled_from(["coord", "size", "seg", "pad"]), max_size=12))
def test_any_order_of_tokens_gives_boxes_from_a_centre_and_a_later_size(falcon, names):
    ids = [0, *(falcon.vocabulary[name] for name in names)]
    notes = torch.arange(len(ids)).float()[:, None].expand(-1, 22)
    found = falcon._instances(0, Answer(Hypothesis(tuple(ids), (0.0,) * len(ids), 0), notes, ()), 1)
    boxes = [name for name in names if name in ("coord", "size")]
    assert len(found) == sum(pair == ("coord", "size") for pair in zip(boxes, boxes[1:]))  # noqa: B905, RUF007
    for each in found:
        places = [
            int(x)
            for x in (each.box[0], each.box[2], *([] if each.seg_token is None else each.seg_token[:1]))
        ]
        assert [names[i - 1] for i in places] == ["coord", "size", "seg"][: len(places)] and places == sorted(
            places
        )


def test_overlapping_masks_are_suppressed_within_each_query(model, photos):
    options = {"task": "segment", "image_size": 64, "min_new_tokens": 22, "max_new_tokens": 22}
    photo = photos[0].resize((32, 32))  # the size of the model's own masks
    every = model.predict(photo, ["cat", "dog"], **options)
    result = model.predict(photo, ["cat", "dog"], iou_threshold=0.4, **options)
    groups = [(every.class_ids == i).nonzero()[:, 0] for i in (0, 1)]
    kept = torch.cat(
        [g[vk.reference.mask_nms(every.masks.dense()[g], every.scores[g], 0.4)] for g in groups]
    ).sort()[0]
    assert 2 <= len(kept) < len(every.boxes)
    assert torch.equal(result.boxes, every.boxes[kept]) and torch.equal(
        result.masks.dense(), every.masks.dense()[kept]
    )


def test_an_encoded_image_needs_no_prefill(model, photos):
    wanted = model.predict(photos[1], "cat", task="segment", max_pixels=3200, **SMALL)
    encoded = model.encode(photos[1], image_size=64, max_pixels=3200)
    with counting(FalconDecoder, "prefill") as prefill:
        for _ in range(2):
            model.clear_cache()
            assert_alike(model.predict(encoded, "cat", task="segment", max_new_tokens=14), wanted)
    assert prefill.call_count == 0
    with pytest.raises(ValueError, match="give max_pixels to encode"):
        model.predict(encoded, "cat", max_pixels=9000)


def step_the_optimiser(module):
    module.img_projector.weight.grad = torch.randn_like(module.img_projector.weight)
    torch.optim.AdamW([module.img_projector.weight], lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        step_the_optimiser,
        lambda module: module.img_projector.weight.data.neg_(),
        lambda module: module.img_projector.weight.detach()[3, 5:50].fill_(1),
        lambda module: module.load_state_dict(
            {"freqs_cis_golden": module.freqs_cis_golden + 1}, strict=False
        ),
        lambda module: module.img_projector.register_forward_hook(lambda _, __, out: -out),
        lambda module: module.bfloat16(),
    ],
)
def test_nothing_cached_outlives_a_change_of_the_module(model, photos, change):
    before = model.predict(photos[0], "cat", task="segment", **SMALL)
    change(model.module)
    after = model.predict(photos[0], "cat", task="segment", **SMALL)
    assert after == copy.deepcopy(model).predict(photos[0], "cat", task="segment", **SMALL) != before


@pytest.mark.parametrize("change", [step_the_optimiser, torch.nn.Module.bfloat16])
def test_results_that_are_under_way_follow_a_change_too(model, photos, change):
    results = model.predict_many(photos, "cat", task="segment", min_new_tokens=14, **SMALL)
    next(results), next(results)
    change(model.module)
    wanted = copy.deepcopy(model).predict(photos[2], "cat", task="segment", min_new_tokens=14, **SMALL)
    assert (
        next(results) == wanted == model.predict(photos[2], "cat", task="segment", min_new_tokens=14, **SMALL)
    )


def test_a_global_hook_leaves_nothing_behind(model, photos):
    wanted = copy.deepcopy(model).predict(photos[0], "cat", **SMALL)
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, out: -out if module is model.module.img_projector else out
    ):
        assert model.predict(photos[0], "cat", **SMALL) != wanted
    assert model.predict(photos[0], "cat", **SMALL) == wanted


def test_an_image_that_fails_in_the_model_fails_alone(model, photos):
    def refuse(_, inputs):
        if len(inputs[0]) != 4 * 4:
            raise ValueError("bad")

    model.module.img_projector.register_forward_pre_hook(refuse)
    images = [photos[0], photos[0].rotate(90), photos[1], photos[0].rotate(180)]
    results = model.predict_many(images, "cat", on_error="record", batch_size=np.int8(100), **SMALL)
    assert [result.error for result in results] == [None, None, "bad", None]


def test_a_budget_beyond_the_machine_is_only_a_limit(falcon_peers, falcon, photos):
    roomy = vk.load(falcon_peers["perception"][0], memory=1e13)
    assert roomy.predict(photos[0], "cat", **SMALL) == falcon.predict(photos[0], "cat", **SMALL)


def test_a_module_with_a_hook_is_never_served_from_the_cache(model, photos):
    calls = []
    model.module.img_projector.register_forward_hook(lambda *_: calls.append(1))
    for _ in range(2):
        model.predict(photos[0], ["cat", "dog"], **SMALL)
    assert len(calls) == 2


@pytest.mark.parametrize("wrap", [list, iter])
def test_many_images_give_what_each_gives_alone_on_little_memory(falcon_peers, falcon, photos, wrap):
    model = vk.load(falcon_peers["perception"][0], memory=150_000)
    images = [*photos, "gone.png", *photos]
    prompts = [["cat", "dog"], "cup", "x" * 900, "cat", "flag", "dog", "cat"]
    results = list(
        model.predict_many(
            wrap(images), prompts=prompts, task="segment", on_error="record", batch_size=3, **SMALL
        )
    )
    assert "could need memory=" in results[2].error and "gone.png" in results[3].error
    for i in 0, 1, 4, 5, 6:
        assert_alike(results[i], falcon.predict(images[i], prompts[i], task="segment", **SMALL))


def test_closing_the_results_cancels_the_rest(model, photos):
    results = model.predict_many(photos * 3, "cat", image_size=64, min_new_tokens=30, max_new_tokens=30)
    next(results)
    assert model.engine.pages_held > 0
    results.close()
    assert model.engine.pages_held == 0 and not model.engine._waiting
    model.clear_cache()
    assert model.engine._contexts is None


def test_images_are_framed_on_another_thread_and_a_reused_buffer_is_safe(model, photos):
    buffer, threads, frame = np.zeros((40, 50, 3), np.uint8), set(), model._frame
    frames = [np.array(photo.resize((50, 40))) for photo in photos * 2]

    def video():
        for each in frames:
            buffer[:] = each
            yield buffer

    with mock.patch.object(
        model, "_frame", lambda *args: threads.add(threading.current_thread()) or frame(*args)
    ):
        results = list(model.predict_many(video(), "cat", batch_size=2, **SMALL))
    assert threads - {threading.current_thread()}
    for result, each in zip(results, frames, strict=True):
        assert_alike(result, model.predict(each, "cat", **SMALL))


@settings(max_examples=15)
@given(st.sampled_from([1, 7, 300, 4000]), st.sampled_from([1, 15, 64]), st.booleans())
def test_any_shape_of_image_gets_masks_of_its_own_size(falcon, long, short, upright):
    size = (short, long) if upright else (long, short)
    result = falcon.predict(
        Image.new("L", size, 90), "cat", task="segment", image_size=40, min_new_tokens=4, max_new_tokens=4
    )
    assert result.masks.dense().shape[1:] == size[::-1] and len(result.masks) == len(result.boxes)


@given(st.text(), st.sampled_from(peer._NAMES))
def test_a_users_text_stays_text(falcon, text, name):
    words, prompt = falcon.vocabulary, f"{text}<|{name}|>"
    assert (
        min(words.encode(prompt)) >= len(peer._NAMES) and words.decode(words.encode(prompt)) == prompt.strip()
    )
    assert copy.copy(words).encode(prompt) == words.encode(prompt)


def test_a_sentence_is_one_query(model, photos):
    result = model.predict(photos[0], "the cat, or a dog", task="ground", **SMALL)
    assert set(result.labels) == {"the cat, or a dog"} and result.spans == [[(0, 17)]] * len(result.boxes)


def test_an_answer_ends_with_the_models_positions(model, photos):
    result = model.predict(photos[0], "x" * 980, image_size=64, min_new_tokens=500)
    assert result.truncated and len(result.generations[0].token_ids) == 1024 - 21 - 990


@pytest.mark.parametrize(
    ("variant", "message", "given"),
    [
        ("perception", "needs a prompt", {"prompt": None}),
        ("perception", "ground takes one sentence", {"prompt": ["a", "b"], "task": "ground"}),
        ("perception", "no option 'num_beams'", {"num_beams": 2}),
        ("perception", "one number: its longest side", {"image_size": (64, 96)}),
        ("perception", "min_image_size must be a whole number from 16 to 64", {"min_image_size": 65}),
        ("perception", "upsample_ratio must be", {"upsample_ratio": 3}),
        ("perception", "masks need an image_size of at most 4096", {"task": "segment", "image_size": 8192}),
        ("perception", "canvas must be", {"canvas": 256}),
        ("perception", "needs task='segment'", {"iou_threshold": 0.5}),
        ("perception", "duplicate_distance must be", {"duplicate_distance": -1}),
        ("perception", "none of this model's 1024 positions", {"image_size": 1024, "min_image_size": 600}),
        ("perception", "not valid Unicode", {"prompt": "\ud800"}),
        ("perception-300m", "no task 'segment'; it has detect, ground", {"task": "segment"}),
        ("perception", "no option 'loop_tokens'", {"loop_tokens": 64}),
        ("ocr", "loop_tokens must be", {"prompt": None, "loop_tokens": 15}),
        ("ocr", "takes no prompt", {}),
        ("ocr", "kind must be one of text, formula", {"prompt": None, "kind": "poem"}),
        ("ocr", "leave out kind", {"prompt": None, "kind": "table", "layout": True}),
        ("ocr", "needs layout=True", {"prompt": None, "threshold": 0.5}),
        ("ocr", "lies outside", {"prompt": None, "region": (900, 0, 950, 9)}),
    ],
)
def test_mistakes_are_named(falcon_peers, photos, variant, message, given):
    with pytest.raises(ValueError, match=message):
        vk.load(falcon_peers[variant][0]).predict(photos[0], **{"prompt": "cat", "image_size": 64} | given)


def without_a_tensor(folder):
    tensors = peer.load_file(folder / "model.safetensors")
    del tensors["layers.1.attention.sinks"]
    peer.save_file(tensors, folder / "model.safetensors")


def without_a_token(folder):
    (folder / "tokenizer.json").write_text(
        (folder / "tokenizer.json").read_text().replace("REF_SEG", "OTHER")
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_a_tensor, "missing tensors: 1, such as layers.1.attention.sinks"),
        (without_a_token, r"lacks <\|REF_SEG\|>"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer.json is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_named(falcon_peers, tmp_path, damage, message):
    damage(folder := shutil.copytree(falcon_peers["perception"][0], tmp_path / "copy"))
    with pytest.raises(vk.CheckpointError, match=message):
        vk.load(folder)


def test_damaged_weights_are_an_error_and_not_an_answer(model, photos):
    model.module.norm.weight.data[:] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        model.predict(photos[0], "cat", **SMALL)
    assert model.engine.pages_held == 0
