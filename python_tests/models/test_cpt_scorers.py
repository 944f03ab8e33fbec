"""The supplied scorers against transformers, on tiny random-weight checkpoints."""

import copy
import math
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import visionkern as vk
from python_tests.peers import vilt as peer
from visionkern.cpt import CPT, Cloze, Florence2Scorer, ViltScorer, tune
from visionkern.data.dataset import Instance, Sample

TEXT = Cloze("a cat is in ", " color.")
BOXES = [(10, 10, 200, 150), (220, 100, 440, 290)]


@pytest.fixture(scope="module")
def vilt_peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vilt")
    return folder, *peer.make(folder)


@pytest.fixture(scope="module")
def vilt(vilt_peer):
    return ViltScorer(vilt_peer[0])


@pytest.fixture(params=["vilt", "florence2"])
def model(request):
    """With weights of its own. The tiny Florence-2 has no token for "none"."""
    if request.param == "vilt":
        return CPT(ViltScorer(request.getfixturevalue("vilt_peer")[0]), none_word="dog")
    return CPT(Florence2Scorer(request.getfixturevalue("florence_peer")[0], image_size=64), none_word="dog")


def test_importing_leaves_transformers_alone():
    code = "import sys, visionkern.cpt; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_vilts_bias_is_read_under_the_name_that_transformers_4_kept(vilt, vilt_peer, photos, tmp_path):
    path = shutil.copytree(vilt_peer[0], tmp_path / "old") / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    bias = tensors.pop("mlm_score.decoder.bias")
    save_file(tensors | {"mlm_score.bias": bias}, path, {"format": "pt"})
    assert bias.any() and torch.equal(
        ViltScorer(path.parent)(photos, TEXT, ["red"]), vilt(photos, TEXT, ["red"])
    )
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(vk.CheckpointError, match=r"lacks mlm_score\.decoder\.bias"):
        ViltScorer(path.parent)


@torch.no_grad()
def test_vilt_gives_transformers_logits(vilt, vilt_peer, photos):
    words, before = ["red", "none", "blue"], torch.get_rng_state()
    got = vilt(photos, TEXT, words)
    assert torch.equal(before, torch.get_rng_state()) and torch.equal(got, vilt(photos, TEXT, words))
    wanted = torch.stack([peer.mask_logits(*vilt_peer[1:], x, "a cat is in [MASK] color.") for x in photos])
    torch.testing.assert_close(got, wanted[:, [peer.WORDS.index(word) for word in words]], rtol=0, atol=1e-4)
    assert (got[0] - got[1]).abs().max() > 1e-2


def test_florence_gives_transformers_logits_and_gradients(florence, florence_peer, photos):
    _, model, processor = florence_peer
    inputs = processor(images=photos, text=["<CAPTION>"] * 3, return_tensors="pt")
    *begun, red, car = processor.tokenizer("</s><s>a cat is in red car", add_special_tokens=False).input_ids
    wanted = model(**inputs, decoder_input_ids=torch.tensor([begun] * 3)).logits[:, -1, [red, car]]
    for gradients in False, True:
        with torch.set_grad_enabled(gradients):
            got = Florence2Scorer(florence)(photos, TEXT, ["red", "car"])
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)
    # The tower's first weights are reached through every layer.
    (ours,) = torch.autograd.grad(got.sum(), next(florence.module.vision_tower.parameters()))
    (theirs,) = torch.autograd.grad(wanted.sum(), next(model.model.vision_tower.parameters()))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_special_tokens_in_an_expression_are_words(vilt, florence):
    ids = vilt.text_ids(Cloze("[MASK] [SEP] ", ""))
    wanted = "[CLS] [ mask ] [ [UNK] ] [MASK] [SEP]"
    assert [peer.WORDS[index] for index in ids] == wanted.split()
    text = "<s> </s> <pad> <mask> <loc_5> <image> {}"
    ids = Florence2Scorer(florence).text_ids(Cloze(text + " "))[2:]
    assert florence.vocabulary.decode(ids) == text and not florence.vocabulary.structure & set(ids)
    assert max(ids) < florence.vocabulary.locations.start


def test_florence_encodes_each_copy_once_and_in_a_batch(florence_peer, photos):
    model, batches = CPT(Florence2Scorer(florence_peer[0], image_size=64)), []
    alone = [model.predict(photos[1], text, regions=BOXES, batch_size=1).scores for text in ("cat", "a dog")]
    model.scorer.model.vision_tower.register_forward_pre_hook(
        lambda _, inputs: batches.append(len(inputs[0]))
    )
    torch.testing.assert_close(
        model.predict(photos[1], ["cat", "a dog"], regions=BOXES).scores, torch.cat(alone), rtol=0, atol=1e-4
    )
    assert batches == [2]


def test_a_hook_or_a_subclass_of_a_scorer_reaches_the_answer_and_tuning(model, photos, tmp_path):
    photos[1].save(path := tmp_path / "cat.bmp")
    plain = model.predict(path, "a cat", regions=BOXES)
    with model.module.register_forward_hook(lambda *call: -call[2]):
        assert model.predict(path, "a cat", regions=BOXES).boxes.tolist() == plain.boxes.flip(0).tolist()

    class Undecided(type(model.scorer)):
        def forward(self, *arguments):
            return super().forward(*arguments) * 0

    (scorer := copy.copy(model.scorer)).__class__ = Undecided
    assert CPT(scorer).predict(path, "a cat", regions=BOXES).scores.tolist() == [0.5, 0.5]
    sample = Sample(0, path, photos[1].size, (Instance(BOXES[1]),), "cat")
    (loss,) = tune(CPT(scorer, none_word="dog"), [sample], regions={path: BOXES}, steps=1, learning_rate=0)
    assert loss == pytest.approx(math.log(2))


def test_tuning_saving_and_loading(model, photos, tmp_path):
    photos[1].save(path := tmp_path / "cat.bmp")
    sample, scorer = Sample(0, path, photos[1].size, (Instance(BOXES[1]),), "a cat"), model.scorer
    with torch.no_grad():
        logits = scorer.logits(scorer.encode(model.tint(path, BOXES)), TEXT)
    first = F.cross_entropy(logits, torch.tensor(scorer.word_ids(TEXT, ["dog", "red"])))
    before = {name: x.clone() for name, x in scorer.named_parameters() if "pooler" not in name}
    losses = tune(model, [sample], regions={path: BOXES}, steps=5, learning_rate=2e-3)
    assert losses[0] == pytest.approx(first.item(), rel=0.02)  # Florence-2 trains with dropout
    assert losses[-1] < 0.8 * losses[0]
    assert not [name for name, x in before.items() if torch.equal(x, scorer.get_parameter(name))]
    result = model.predict(path, "a cat", regions=BOXES)
    model.save(tmp_path / "tuned")
    again = CPT.load(tmp_path / "tuned")
    assert again.settings == model.settings and again.scorer.image_size == scorer.image_size
    torch.testing.assert_close(again.predict(path, "a cat", regions=BOXES).scores, result.scores)


@pytest.mark.parametrize("right", BOXES)
def test_vilt_learns_an_example(vilt_peer, photos, tmp_path, right):
    photos[1].save(path := tmp_path / "cat.bmp")
    model, sample = CPT(ViltScorer(vilt_peer[0])), Sample(0, path, photos[1].size, (Instance(right),), "cat")
    tune(model, [sample], regions={path: BOXES}, steps=30, learning_rate=2e-3)
    assert model.predict(path, "cat", regions=BOXES, threshold=0.5).boxes.tolist() == [list(right)]


def test_a_detector_is_saved_too(vilt, detr_peer, photos, tmp_path):
    options = {"threshold": 0, "image_size": 64}
    model = CPT(vilt, vk.load(detr_peer[0]), detector_options=options, max_regions=2)
    model.save(tmp_path)
    result = CPT.load(tmp_path).predict(photos[1], "cat")
    assert result == model.predict(photos[1], "cat") and len(result.boxes) == 2


def test_what_a_scorer_cannot_read_is_refused_before_any_image(model):
    with pytest.raises(ValueError, match=r"too long.*at most"):
        model.predict("absent.jpg", "cat " * 1100, regions=BOXES)
    with pytest.raises(ValueError, match=r"'redish' makes \d tokens"):
        CPT(model.scorer, colors={"redish": (200, 0, 0)})
    with pytest.raises(TypeError, match="must be a Cloze"):
        model.scorer([Image.new("RGB", (9, 9))], "a cat is in [MASK]", ["red"])


def test_limits_of_each_scorer(vilt, florence, detr_peer):
    with pytest.raises(ValueError, match="'teal' is not in the vocabulary"):
        CPT(vilt, colors={"teal": (0, 128, 128)})
    with pytest.raises(ValueError, match="same token"):
        CPT(vilt, colors={"red": (255, 0, 0), "Red": (200, 0, 0)})
    with pytest.raises(ValueError, match="too narrow"):
        CPT(vilt).predict(Image.new("RGB", (400, 20)), "cat", regions=BOXES[:1])
    assert CPT(vilt).predict(Image.new("RGB", (3, 1)), "cat", regions=[[0, 0, 2, 1]]).scores.tolist() == [1]
    with pytest.raises(ValueError, match="reads only up to the blank"):
        CPT(Florence2Scorer(florence), template="the {color} one is {query}")
    with pytest.raises(TypeError, match="not a DETR"):
        Florence2Scorer(detr_peer[0])


def test_folders_that_are_no_masked_vilt(vilt_peer, florence_peer, tmp_path):
    peer.make(tmp_path / "vqa", transformers.ViltForQuestionAnswering)
    shutil.copytree(vilt_peer[0], tmp_path / "mute", ignore=shutil.ignore_patterns("tokenizer*", "vocab*"))
    for folder, message in (
        (tmp_path / "absent", "no such folder"),
        (florence_peer[0], "model_type is 'florence2'"),
        (tmp_path / "vqa", "lacks mlm_score"),
        (tmp_path / "mute", "tokenizer.json"),
    ):
        with pytest.raises(vk.CheckpointError, match=message):
            ViltScorer(folder)
    with pytest.raises(vk.CheckpointError, match=r"not a folder that CPT\.save wrote"):
        CPT.load(vilt_peer[0])
