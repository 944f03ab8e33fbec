"""YOLO-World's vocabularies, caches, saved folders and refusals."""

import copy
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import visionkern as vk
from python_tests.models.test_yolo_world import assert_same_detections, parts, versions
from python_tests.peers.yolo_world import CLASSES
from visionkern.models.yolo_world.framing import Letterbox
from visionkern.models.yolo_world.text import TextEncoder
from visionkern.ops import backend

SMALL = {"image_size": 160, "threshold": 0.02}


@pytest.fixture
def model(yolo_files, clip_folder):
    return vk.load(yolo_files[2], text_encoder=clip_folder)


@pytest.fixture
def no_encoder():
    with mock.patch.object(TextEncoder, "__call__", side_effect=AssertionError):
        yield


def test_stored_names_need_no_encoder(model, photos, no_encoder):
    result = model.predict(photos[0], **SMALL)
    assert model.vocabulary == CLASSES and result.labels == [CLASSES[i] for i in result.class_ids]
    turned = model.predict(photos[0], CLASSES[::-1], **SMALL)
    assert_same_detections(turned, result.boxes, result.scores, len(CLASSES) - 1 - result.class_ids)


def test_names_are_embedded_once_by_clip(model, clip_folder, photos):
    names = ["Dog", "a red kite"]
    rows = TextEncoder(str(clip_folder), 512, None, torch.device("cpu"))(names)
    result = model.predict(photos[0], names, **SMALL)
    assert_same_detections(
        result, *parts(model.predict(photos[0], names, text_embeddings=3 * rows.numpy(), **SMALL))
    )
    with mock.patch.object(TextEncoder, "__call__", side_effect=AssertionError):
        assert model.predict(photos[0], names, **SMALL) == result


def test_embeddings_that_change_in_place_are_noticed(model, photos):
    rows = torch.randn(2, 512)
    before = model.predict(photos[0], ["a", "b"], text_embeddings=rows, **SMALL)
    after = model.predict(photos[0], ["a", "b"], text_embeddings=rows.normal_(), **SMALL)
    assert (
        before != after == copy.deepcopy(model).predict(photos[0], ["a", "b"], text_embeddings=rows, **SMALL)
    )


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_background_is_a_blank_class_whose_boxes_are_dropped(model, clip_folder, photos, multi_label):
    rows = torch.cat(
        [torch.randn(2, 512), TextEncoder(str(clip_folder), 512, None, torch.device("cpu"))([""])]
    )
    options = SMALL | {"multi_label": multi_label, "max_detections": 3000}
    every = model.predict(photos[0], ["a", "b", "blank"], text_embeddings=rows, **options)
    result = model.predict(photos[0], ["a", "b"], text_embeddings=rows[:2], background=True, **options)
    assert "blank" in every.labels
    assert_same_detections(result, *(x[every.class_ids < 2] for x in parts(every)))


def test_ground_finds_noun_phrases_with_their_spans(model, photos):
    sentence = "A dog sleeps on the red sofa, beside a dog."
    result = model.predict(photos[0], sentence, task="ground", multi_label=True, **SMALL)
    wanted = model.predict(photos[0], ["A dog", "the red sofa"], multi_label=True, **SMALL)
    assert torch.equal(result.boxes, wanted.boxes) and result.labels == wanted.labels
    spans = {
        label: [sentence[a:b] for a, b in own] for label, own in zip(result.labels, result.spans, strict=True)
    }
    assert spans == {"A dog": ["A dog", "a dog"], "the red sofa": ["the red sofa"]}
    assert model.predict(photos[0], " quickly ", task="ground", threshold=0).spans[0] == [(1, 8)]


@versions
def test_embeddings_give_the_scores(yolo_files, photos, version):
    model, rows = vk.load(yolo_files[version]), F.normalize(torch.randn(4, 512), dim=1)
    result = model.predict(
        photos[0], list("abcd"), text_embeddings=rows, embeddings=True, image_size=96, threshold=0
    )
    products = (result.embeddings * rows[result.class_ids]).sum(1)
    heads = [head.contrast for head in model.module.heads]
    by_level = torch.stack([(products * head.logit_scale.exp() + head.bias).sigmoid() for head in heads])
    matches = torch.isclose(by_level, result.scores, rtol=1e-3, atol=0)
    assert matches.any(0).all() and matches.any(1).all()
    assert model.predict(photos[0], embeddings=True, image_size=64, threshold=1).embeddings.shape == (0, 512)


@versions
def test_any_order_of_requests_gives_what_each_would_alone(yolo_files, photos, version, monkeypatch):
    monkeypatch.setattr("visionkern.runtime.graph._GRAPH_BYTES", 8 << 20)  # so that some are evicted
    shared, fresh, rows = vk.load(yolo_files[version]), vk.load(yolo_files[version]), torch.randn(40, 512)
    requests = st.tuples(
        st.integers(0, 2), st.sampled_from([64, 160]), st.sampled_from([1, 40]), st.booleans(), st.booleans()
    )

    def ask(model, photo, side, count, multi_label, encoded):
        image = model.encode(photos[photo], image_size=side) if encoded else photos[photo]
        names, options = list(map(str, range(count))), {"multi_label": multi_label, "threshold": 0.01}
        return model.predict(
            image, names, text_embeddings=rows[:count], image_size=side, embeddings=True, **options
        )

    @settings(max_examples=8)
    @given(st.lists(requests, min_size=2, max_size=4))
    def check(asked):
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda request: ask(shared, *request), asked * 3))
        alone = [fresh.clear_cache() or ask(fresh, *request[:-1], False) for request in asked]
        assert results == alone * 3

    check()


@pytest.mark.parametrize("change", ["step", "data", "statistics", "hook", "dtype"])
def test_predictions_follow_the_module(model, photos, change):
    module, before = model.module, model.predict(photos[0], **SMALL)
    if change == "step":
        module(torch.rand(1, 3, 64, 64), torch.randn(2, 512))[1].sum().backward()
        torch.optim.Adam(module.parameters(), 1e-4).step()
    elif change == "data":
        module.top_down[1].attn.gl.weight.data.mul_(0.5)
    elif change == "statistics":
        module.train()(torch.rand(2, 3, 64, 64), torch.randn(2, 512))
    elif change == "hook":
        module.bottom_up[0].cv2.bn.register_forward_hook(lambda _, __, y: y * 0.9)
    else:
        module.bfloat16().float()
    after = model.predict(photos[0], embeddings=True, **SMALL)
    with vk.ops.backend.use("reference"):
        wanted = model.predict(model.encode(photos[0], image_size=160), embeddings=True, **SMALL)
    assert not torch.equal(after.scores, before.scores)
    assert_same_detections(after, *parts(wanted))


def test_torchs_modes_change_nothing(yolo_files, photos):
    wanted = vk.load(yolo_files[1]).predict(photos[0], embeddings=True, **SMALL)
    for mode in torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu"):
        outside = vk.load(yolo_files[1])
        with mode():
            models = outside, vk.load(yolo_files[1])
            results = [model.predict(photos[0], embeddings=True, **SMALL) for model in models]
        results += [model.predict(photos[0], embeddings=True, **SMALL) for model in models]
        assert results == [wanted] * 4


def test_a_saved_folder_keeps_the_vocabulary_and_the_files_own_clip(
    ultralytics, yolo_files, clip_folder, photos, tmp_path
):
    official = ultralytics.to_official(yolo_files[1], tmp_path / "official.pth", clip_folder)
    tokenizer = shutil.copytree(
        clip_folder, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("*.safetensors")
    )
    model = vk.load(official, text_encoder=tokenizer)
    with pytest.raises(ValueError, match="stores no vocabulary"):
        model.predict(photos[0])
    model.set_vocabulary(["猫", "dog"], background=True)
    model.save(tmp_path)
    assert vk.load(official).vocabulary is None  # the config.json beside it is not its own
    for again in vk.load(tmp_path), pickle.loads(pickle.dumps(model)):
        assert again.vocabulary == ["猫", "dog"]
        for prompt in None, "zebra":
            assert again.predict(photos[0], prompt, **SMALL) == model.predict(photos[0], prompt, **SMALL)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"names": ["one"]}, "1 names do not fit"),
        ({"names": "cat"}, "names must be a list"),
        ({"widths": [1, 2]}, "five widths"),
        ({"depth": 2}, "missing tensors"),
        ({"version": 3}, "version must be 1 or 2"),
        ({"text_encoder": 5}, "text_encoder must be"),
    ],
)
def test_a_bad_config_is_named(model, tmp_path, edit, said):
    model.save(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edit))
    with pytest.raises(vk.CheckpointError, match=said):
        vk.load(tmp_path)


@pytest.mark.parametrize(
    ("prompt", "options", "said"),
    [
        (None, {"text_embeddings": torch.ones(5, 512)}, "need a prompt"),
        ("a", {"text_embeddings": torch.ones(1, 384)}, r"must have shape \[1, 512\]"),
        ("a", {"text_embeddings": torch.zeros(1, 512)}, "not all zeros"),
        ("a", {"text_embeddings": "a"}, "a tensor or an array"),
        (None, {"task": "ground"}, "one sentence"),
        (None, {"task": "segment"}, "it has detect, ground"),
        (None, {"canvas": "square"}, "'fitted' or 'full'"),
        (None, {"iou_threshold": 45}, "from 0 to 1"),
        (None, {"max_detections": 0}, "from 1 to"),
        (None, {"background": "no"}, "True or False"),
        (["a"] * 140_000, {}, "up to 131,072 names"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_are_named(model, photos, prompt, options, said):
    with pytest.raises((TypeError, ValueError), match=said):
        model.predict(photos[0], prompt, **options)


def test_what_a_folded_model_cannot_do(model, photos, no_encoder):
    folded = model.reparameterize()
    for prompt, options in ("dog", {}), (None, {"background": True}), (None, {"embeddings": True}):
        with pytest.raises(ValueError, match="the model that it was made from"):
            folded.predict(photos[0], prompt, **options)


def test_bad_sources_are_named(detr_peer, clip_folder, tmp_path):
    with pytest.raises(vk.CheckpointError, match="no such file"):
        vk.load(tmp_path / "yolov8s-worldv2.pt")
    with pytest.raises(ValueError, match="text_encoder is for YOLO-World"):
        vk.load(detr_peer[0], text_encoder=clip_folder)


def test_damaged_weights_are_not_an_empty_result(model, photos):
    model.module.heads[2].embed[0].conv.weight.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="not finite"):
        model.predict(photos[0], **SMALL)


@given(
    *[st.tuples(st.integers(low, 9000), st.integers(low, 9000)) for low in (1, 32)],
    st.sampled_from(["fitted", "full"]),
)
def test_the_letterbox_holds_any_image_and_maps_back(size, bounds, canvas):
    box = Letterbox.around(size, bounds, canvas)
    (left, top), (width, height) = box.corner, box.scaled
    assert min(left, top) >= 0 and all(
        side % 32 == 0 and side < most + 32 for side, most in zip(box.canvas, bounds, strict=True)
    )
    corners = box.to_image(torch.tensor([[left, top, left + width, top + height], [-5, -5, 1e5, 1e5]]))
    torch.testing.assert_close(corners, torch.tensor([[0.0, 0, *size]] * 2))


def test_naming_the_stored_vocabulary_is_asking_for_it(model, photos):
    rows = F.normalize(torch.randn(3, 512))
    model.set_vocabulary(["cat", "cat", "dog"], text_embeddings=rows, background=True)
    assert model.predict(photos[0], model.vocabulary, **SMALL) == model.predict(photos[0], **SMALL)
    given = model.predict(photos[0], ["a", "b", "c"], text_embeddings=rows, **SMALL)
    assert_same_detections(model.predict(photos[0], background=False, **SMALL), *parts(given))


def test_a_files_blank_last_name_is_the_background(ultralytics, tmp_path, photos, no_encoder):
    plain, blank = (
        vk.load(ultralytics.make(tmp_path / last, "n", 2, ["cat", "dog", last[1:]])) for last in ("ab", "c")
    )
    every, found = (m.predict(photos[0], max_detections=3000, **SMALL) for m in (plain, blank))
    assert blank.vocabulary == ["cat", "dog"] and 0 < len(found.boxes) < len(every.boxes)
    assert_same_detections(found, *(x[every.class_ids < 2] for x in parts(every)))


def test_graphs_of_many_sizes_share_one_scratch(yolo_files, photos):
    model, held = vk.load(yolo_files[2]), []
    for size in 128, 64, 96:
        assert len({str(model.predict(photos[0], image_size=size).to_dict()) for _ in range(3)}) == 1
        held.append(model._state.graphs._scratch.nbytes)
    assert len(set(held)) == 1 and [x.replays for x in model._state.graphs._graphs.values()] == [True] * 3


@versions
def test_a_folded_module_exports(yolo_files, version):
    module, pixels = vk.load(yolo_files[version]).reparameterize().module, torch.rand(1, 3, 64, 64)
    program = torch.export.export(module, (pixels,))
    with backend.use("reference"):  # which is what an exported program holds
        torch.testing.assert_close(program.module()(pixels), module(pixels))


def test_damage_inside_a_tensor_is_noticed(yolo_files, tmp_path):
    content = bytearray(yolo_files[2].read_bytes())
    content[len(content) // 2 : len(content) // 2 + 40] = b"\x01" * 40
    (tmp_path / "damaged.pt").write_bytes(content)
    with pytest.raises(vk.CheckpointError, match="checksum"):
        vk.load(tmp_path / "damaged.pt")
