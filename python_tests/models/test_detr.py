from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.image_transforms import get_size_with_aspect_ratio

import visionkern as vk
from python_tests.peers import detr as peer
from visionkern.models.detr.config import DetrConfig
from visionkern.models.detr.framing import resized


@pytest.fixture(scope="module")
def detr(detr_peer):
    return vk.load(detr_peer[0])


@pytest.mark.parametrize("inference", [False, True])
def test_logits_and_boxes(detr, detr_peer, backend, inference):
    pixels = torch.randn(2, 3, 170, 203)
    wanted = detr_peer[1](pixels)
    assert wanted.pred_boxes.std(1).min() > 0.005
    with torch.set_grad_enabled(not inference):
        torch.testing.assert_close(detr.module(pixels), (wanted.logits, wanted.pred_boxes), rtol=0, atol=1e-4)


@torch.no_grad()
def test_inference_spares_what_a_hook_or_a_caller_holds(detr):
    backbone, pixels, seen = detr.module.backbone, torch.randn(1, 3, 64, 64), []
    wanted = backbone(pixels)
    with backbone.layer1[0].register_forward_hook(
        lambda _, __, output: seen.extend([output, output.clone()])
    ):
        torch.testing.assert_close(backbone(pixels), wanted)
    backbone.layer1[1](seen[0])
    assert torch.equal(*seen)


def test_a_new_head_needs_its_labels(detr_peer, photos):
    model = vk.load(detr_peer[0])
    model.module.class_labels_classifier = torch.nn.Linear(64, 9)
    with pytest.raises(ValueError, match=r"scores 8 classes, but module\.config has 5"):
        model.predict(photos[0])


def test_photos_give_transformers_detections(detr, detr_peer, photos):
    for photo, result in zip(photos, detr.predict_many(photos, threshold=0), strict=True):
        wanted = peer.predict(*detr_peer[1:], photo, 0)
        match = torch.cdist(result.boxes.double(), wanted["boxes"].double()).argmin(1)
        assert sorted(match.tolist()) == list(range(40))
        torch.testing.assert_close(result.boxes, wanted["boxes"][match], rtol=0, atol=0.05)
        torch.testing.assert_close(result.scores, wanted["scores"][match], rtol=0, atol=1e-4)
        assert result.labels == [peer.LABELS[i] for i in wanted["labels"][match]]
        assert (result.scores.diff() <= 0).all()


@given(st.integers(20, 3000), st.integers(20, 3000))
def test_images_are_resized_as_in_transformers(detr, width, height):
    assert resized(detr.preprocessing.size, (width, height))[::-1] == get_size_with_aspect_ratio(
        (height, width), 200, 280
    )


def test_names_keep_their_classes_under_the_callers_spelling(detr, photos):
    encoded = detr.encode(photos[0])
    everything = detr.predict(encoded, threshold=0)
    found = everything.labels[0]
    other = next(label for label in peer.LABELS if label != found)
    kept = detr.predict(encoded, [other, found.upper()], threshold=0)
    assert torch.equal(
        kept.boxes[kept.class_ids == 1], everything.boxes[everything.class_ids == everything.class_ids[0]]
    )
    assert kept.labels[0] == found.upper() and set(kept.labels) <= {other, found.upper()}
    assert detr.predict(encoded, threshold=1).boxes.shape == (0, 4)
    with pytest.raises(ValueError, match="no class 'zebra'; it has cat, dog"):
        detr.predict(encoded, "zebra")


@torch.no_grad()
def test_the_gaps_in_cocos_numbering_are_no_classes(detr_peer, photos):
    def with_labels(labels):
        model.module.config = replace(model.module.config, labels=labels)
        return model.predict(encoded, threshold=0)

    model, coco = vk.load(detr_peer[0]), [f"class {i}" for i in range(91)]
    coco[0], coco[1], coco[26], coco[29], coco[90] = "N/A", "person", "hat", "shoe", "toothbrush"
    model.module.class_labels_classifier = head = torch.nn.Linear(64, 92)
    head.weight.zero_()
    head.bias[[26, 0, 90]] = torch.tensor([3.0, 2, 1])
    encoded = model.encode(photos[0], image_size=32)
    assert with_labels(coco).class_ids.tolist() == [90] * 40
    for name in "hat", "Shoe", "N/A":
        with pytest.raises(ValueError, match=f"no class '{name}'; it has person, (?!.*(hat|shoe|N/A))"):
            model.predict(encoded, name)
    for tuned in [*coco[:90], "boot"], [*coco[:26], "Hat", *coco[27:]]:
        assert with_labels(tuned).class_ids.tolist() == [26] * 40
        assert model.predict(encoded, "hat", threshold=0).labels == ["hat"] * 40


def test_any_shape_of_image(detr):
    for shape in (3, 1, 1), (3, 1, 5000), (3, 5000, 2):
        assert detr.predict(torch.rand(shape), threshold=0).boxes.isfinite().all()


def test_what_is_saved_loads_here_and_in_transformers(detr, detr_peer, photos, tmp_path):
    detr.save(tmp_path)
    assert vk.load(tmp_path).predict(photos[1], threshold=0) == detr.predict(photos[1], threshold=0)
    theirs = transformers.DetrForObjectDetection.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs.state_dict(), detr_peer[1].state_dict(), rtol=0, atol=0)


def test_a_fine_tune_on_timms_resnet(tmp_path):
    theirs = transformers.DetrForObjectDetection(
        transformers.DetrConfig(encoder_layers=1, decoder_layers=1)
    ).eval()
    theirs.save_pretrained(tmp_path)
    pixels, model = torch.randn(1, 3, 64, 64), vk.load(tmp_path)
    torch.testing.assert_close(model.module(pixels)[0], theirs(pixels).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "config", [{"dilation": True}, {"backbone": "swin"}, {"position_embedding_type": "learned"}]
)
def test_other_variants_are_refused(config):
    with pytest.raises(ValueError, match=r"not supported|not one of"):
        DetrConfig.from_json(config)
