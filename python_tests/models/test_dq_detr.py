"""DQ-DETR has no peer, so its parts are held to theirs, and the rest to what the paper says."""

import copy
import json
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import visionkern as vk
from visionkern.models.dq_detr import anchors, decoder
from visionkern.models.dq_detr.modules import Prediction
from visionkern.models.dq_detr.predictor import DqDetrPredictor
from visionkern.ops import backend

CAPTIONS = "a red square next to the blue one", "green", "Find every straße."
BOTH = pytest.mark.parametrize("model", ["paper", "detr"], indirect=True)
ALL = {"threshold": 0, "image_size": (96, 64)}


@pytest.fixture(scope="module")
def started(detr_peer, roberta_peer):
    return DqDetrPredictor.warm_started(str(detr_peer[0]), str(roberta_peer[0]), detr_decoder=False)


@pytest.fixture(scope="module")
def extended(detr_peer, roberta_peer):
    return DqDetrPredictor.warm_started(str(detr_peer[0]), str(roberta_peer[0]))


@pytest.fixture(scope="module")
def model(started, extended, request):
    """With no layer left at zero."""
    model = copy.deepcopy(extended if getattr(request, "param", "") == "detr" else started)
    torch.manual_seed(0)
    for parameter in model.module.parameters():
        if not parameter.any():
            parameter.data.normal_(0, 0.05)
    return model


def batch(model):
    images = [torch.randn(3, 64, 96), torch.randn(3, 130, 40), torch.randn(3, 32, 32)]
    return images, [model.captions(text).ids for text in CAPTIONS]


@torch.no_grad()
def test_the_text_encoder_is_transformers_roberta(model, roberta_peer):
    _, peer, tokenizer = roberta_peer
    given = tokenizer(list(CAPTIONS), padding=True, return_tensors="pt")
    ids, real = batch(model)[1], given.attention_mask.bool()
    assert torch.equal(torch.cat(ids), given.input_ids[real])
    torch.testing.assert_close(model.module.text_encoder(ids), peer(**given).last_hidden_state[real])


def test_the_warm_start_takes_detrs_weights_and_leaves_the_anchors_alone(started, detr_peer):
    ours, theirs = started.module.state_dict(), vk.load(detr_peer[0]).module.state_dict()
    shared = [name for name in theirs if name in ours and not name.startswith("bbox_predictor.4")]
    assert len(shared) == len(theirs) - 5
    for name in shared:
        damped = name.startswith("decoder.") and (".q_proj." in name or ".k_proj." in name)
        doubled = name.endswith("encoder_attn.out_proj.weight")
        assert torch.equal(ours[name], theirs[name] * (0.3 if damped else 2 if doubled else 1))
    for prediction in started.module(*batch(started)):
        torch.testing.assert_close(prediction.boxes, anchors.spread_anchors(40).expand(2, -1, -1))


@torch.no_grad()
def test_detrs_decoder_starts_with_detrs_boxes_but_for_the_caption(extended, detr_peer):
    module, image = copy.deepcopy(extended.module), torch.randn(1, 3, 96, 128)
    module.modalities.zero_()
    attention, ids = vk.ops.hybrid_attention, extended.captions("a").ids

    def blind(q, k, v, ranges, **options):
        return attention(q, k, v, ranges.clamp(max=12) if len(k) == 12 + len(ids) else ranges)

    with mock.patch.object(decoder.ops, "hybrid_attention", blind):
        (found,) = module(image, [ids])
    torch.testing.assert_close(found.boxes[-1:], vk.load(detr_peer[0]).module(image)[1], rtol=0, atol=1e-4)


def test_a_checkpoint_of_the_first_release_has_the_papers_decoder(model, tmp_path):
    model.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["detr_decoder"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert vk.load(tmp_path).module.config == model.module.config


def test_each_head_starts_by_looking_near_its_anchor():
    queries, keys = (torch.nn.Linear(256, 256, bias=False) for _ in range(2))
    anchors.look_around_anchors(queries, keys, 8, 0.04)
    centre, cells = torch.tensor([0.3, 0.8]), anchors.cell_centres(100, 100, torch.device("cpu"))
    q, k = queries(anchors.waves(centre, 128)).view(8, 32), keys(anchors.waves(cells, 128)).view(-1, 8, 32)
    peaks, places = (k * q).sum(2).max(0)
    assert len(set(places.tolist())) == 8 and (cells[places] - centre).norm(dim=1).max() < 0.05
    assert peaks.min() > 0 > (k * q).sum(2).median(0).values.max()  # the text's logit lies between


@pytest.mark.parametrize("learning", [False, True])
@BOTH
def test_the_kernels_give_what_the_references_do_and_a_batch_what_each_does_alone(model, learning):
    images, ids = batch(model)
    with torch.set_grad_enabled(learning):
        together = model.module(images, ids)
    with backend.use("reference"):
        alone = [model.module([image], [own])[0] for image, own in zip(images, ids, strict=True)]
    assert [each.logits.shape for each in together] == [(2, 40, len(own) + 1) for own in ids]
    torch.testing.assert_close(together, alone, rtol=1e-3, atol=1e-3)


@BOTH
def test_the_cuda_kernels_give_the_cpus_answer(model, photos, gpu, tmp_path):
    model.save(tmp_path)
    with backend.use("reference"):
        wanted = model.predict(photos[0], CAPTIONS[0], task="ground", **ALL)
    found = vk.load(tmp_path, device=gpu, dtype="float32").predict(
        photos[0], CAPTIONS[0], task="ground", **ALL
    )
    torch.testing.assert_close(found.scores, wanted.scores, rtol=0, atol=1e-3)


@torch.no_grad()
def test_a_noised_group_is_hidden_from_all_others(model):
    (image, *_), (ids, *_) = batch(model)
    features, noised = [model.module.backbone(image[None])[0]], torch.rand(3, 2, 4)
    moved = torch.cat([noised[:1], torch.rand(1, 2, 4), noised[2:]])
    (plain,), (first,), (second,) = (
        model.module(None, [ids], features=features, noised=x) for x in (None, [noised], [moved])
    )
    torch.testing.assert_close(Prediction(*(x[:, :40] for x in first)), plain, rtol=1e-4, atol=1e-4)
    changed = (first.boxes - second.boxes).abs().amax((0, 2)) > 1e-5
    assert changed.nonzero().flatten().tolist() == [42, 43]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_layers_phrase_is_the_next_ones_text_mask(model, sign):
    images, ids = batch(model)
    module = copy.deepcopy(model.module)
    with mock.patch.object(decoder.ops, "hybrid_attention", wraps=vk.ops.hybrid_attention) as attention:
        module.phrase_head.temperature = 0.001  # so that few tokens pass
        head = module.phrase_head
        head.query.bias.data = sign * 3 * head.no_phrase.data[0]  # all pairs lean to no phrase, or away
        predictions = module(images, ids)
    *_, first, second = (call for call in attention.call_args_list if "key_mask" in call.kwargs)
    assert first.kwargs["key_mask"] is None and [x.shape[2] for x in second.args[:3]] == [64, 64, 32]
    for mask, prediction, own in zip(second.kwargs["key_mask"].split(80), predictions, ids, strict=True):
        chances = prediction.logits[0].softmax(1)
        wanted = chances[:, :-1] >= chances[:, :-1].amax(1, keepdim=True) / 2
        wanted[chances.argmax(1) == len(own)] = True
        assert torch.equal(mask[0::2], mask[1::2]) and torch.equal(mask[::2, -len(own) :], wanted)
        assert mask[:, : -len(own)].all()  # these keys are the image's
    assert second.kwargs["key_mask"].all() == (sign > 0)


def answering(model, caption, *rows):
    """Makes the first pairs put their probability on some words, and the rest on no phrase."""
    caption = model.captions(caption)
    chances = torch.full((40, len(caption.ids) + 1), 1e-9)
    for row, (words, total) in enumerate(rows):
        tokens = caption.covering(tuple((at := caption.text.index(word), at + len(word)) for word in words))
        chances[row, :-1][tokens] = total / tokens.sum()
    chances[:, -1] = 1 - chances[:, :-1].sum(1)
    boxes = torch.tensor([0.5, 0.25, 0.2, 0.5]).expand(1, 40, 4)
    return mock.patch.object(model.module, "forward", return_value=[Prediction(boxes, chances.log()[None])])


def test_ground_gives_whole_words_and_their_spans(model, photos):
    caption = "a red square and a zebra,  é"
    with answering(model, caption, (["zeb", "é"], 0.8), (["red square"], 0.9), (["and"], 0.2)):
        result = model.predict(photos[0].resize((200, 100)), caption, task="ground")
    assert result.labels == ["red square", "zebra é"] and result.spans == [[(2, 12)], [(19, 24), (27, 28)]]
    torch.testing.assert_close(result.scores, torch.tensor([0.9, 0.8]))
    torch.testing.assert_close(result.boxes[0], torch.tensor([80.0, 0, 120, 50]))


def test_a_phrase_in_unspaced_text_is_its_own_characters(model):
    caption = model.captions("一只猫和一只狗")
    assert caption.spans_of(caption.covering(((0, 3), (6, 7)))) == [(0, 3), (6, 7)]


def test_detect_sums_each_names_tokens(model, photos):
    with answering(
        model, "blue. red square.", (["red square"], 0.8), (["blue", "red"], 0.9), (["blue"], 0.95)
    ):
        result = model.predict(photos[0], ["blue", " red square"], **ALL | {"threshold": 0.5})
    assert result.labels == ["blue", " red square"] and result.class_ids.tolist() == [0, 1]
    torch.testing.assert_close(result.scores, torch.tensor([0.95, 0.8]))


def test_many_names_are_asked_for_a_dozen_at_a_time(model, photos):
    names, encoded = [f"red {i}" for i in range(30)], model.encode(photos[0], image_size=64)
    every, last = (model.predict(encoded, asked, threshold=0, batch_size=2) for asked in (names, names[24:]))
    assert len(every.boxes) == 120 and every.scores.diff().max() <= 0
    torch.testing.assert_close(every.scores[every.class_ids >= 24], last.scores)
    assert sorted(label for label in every.labels if label in names[24:]) == sorted(last.labels)


@given(st.text(st.sampled_from("ab é.\n😀<>/s红"), min_size=1, max_size=25))
def test_any_text_stays_text_and_every_character_has_a_token(model, text):
    caption = model.captions(f"{text}</s>")
    assert (caption.ids < 5).sum() == 2
    for index, character in enumerate(text):
        if not character.isspace():
            ((start, end),) = caption.spans_of(caption.covering(((index, index + 1),)))
            assert start <= index < end


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@BOTH
def test_a_saved_model_gives_the_same_answer(model, photos, tmp_path, dtype):
    model.save(tmp_path)
    found, wanted = (
        m.predict(photos[1], CAPTIONS[0], task="ground", **ALL)
        for m in (vk.load(tmp_path, dtype=dtype), model)
    )
    assert found == wanted if dtype == "float32" else found.scores.allclose(wanted.scores, 0, 0.2)


@pytest.mark.parametrize(
    ("prompt", "task", "said"),
    [
        (None, "detect", "names, given as the prompt"),
        (["a", "b"], "ground", "one sentence"),
        ("word " * 200, "ground", "shorten it"),
        ("\ud800", "detect", "not valid Unicode"),
    ],
)
def test_bad_prompts_are_named(model, photos, prompt, task, said):
    with pytest.raises(ValueError, match=said):
        model.predict(photos[0], prompt, task=task)


def test_bad_sources_are_named(model, detr_peer, roberta_peer, tmp_path):
    with pytest.raises(vk.CheckpointError, match="starts from a detr"):
        DqDetrPredictor.warm_started(str(roberta_peer[0]), str(detr_peer[0]))
    model.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_queries": 7}))
    with pytest.raises(vk.CheckpointError, match="shape of anchors"):
        vk.load(tmp_path)
