"""Real checkpoints from the hub. `pytest -m "not hub"` leaves these out."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import visionkern as vk
from python_tests.peers import detr, florence2
from python_tests.peers.bart import bart_decoder, load_bart
from visionkern.engine.loop import Engine
from visionkern.engine.request import Context, Request
from visionkern.engine.settings import SearchSettings
from visionkern.models.dq_detr.predictor import DqDetrPredictor
from visionkern.models.florence2.vocabulary import Vocabulary

pytestmark = pytest.mark.hub

ARTICLE = (
    "The old harbour bridge reopened on Monday after two years of repairs, the town council said. Engineers "
    "replaced 140 steel cables and widened the footpath, at a cost of 38 million euros. It was closed "
    "when inspectors found rust in its main supports, and drivers had to take a ferry or a detour of twelve "
    "kilometres. Shop owners on the north bank say they lost a third of their trade. The mayor, who cut the "
    "ribbon in heavy rain, promised that tolls would not rise before next summer."
)


def test_detr_finds_what_transformers_finds(photos):
    name = "facebook/detr-resnet-50"
    theirs = transformers.DetrForObjectDetection.from_pretrained(name)
    wanted = detr.predict(theirs, transformers.DetrImageProcessorPil.from_pretrained(name), photos[2])
    result, order = vk.load("detr-resnet-50").predict(photos[2]), wanted["scores"].argsort(descending=True)
    assert {"cup", "spoon"} <= set(result.labels)
    assert torch.equal(result.class_ids, wanted["labels"][order])
    torch.testing.assert_close(result.boxes, wanted["boxes"][order], rtol=0, atol=0.05)
    torch.testing.assert_close(result.scores, wanted["scores"][order], rtol=0, atol=1e-4)


@torch.no_grad()
def test_a_new_dq_detr_reads_captions_as_roberta_does(tmp_path):
    name, caption = "FacebookAI/roberta-base", "A naïve dog, beside two platelets."
    for file in "config.json", "tokenizer.json", "model.safetensors":
        (tmp_path / file).symlink_to(hf_hub_download(name, file))
    model = DqDetrPredictor.warm_started("facebook/detr-resnet-50", str(tmp_path))
    ids = transformers.AutoTokenizer.from_pretrained(name)(caption, return_tensors="pt").input_ids
    assert torch.equal(model.captions(caption).ids, ids[0])
    states = model.module.text_encoder(list(ids))
    wanted = transformers.RobertaModel.from_pretrained(name)(ids).last_hidden_state[0]
    torch.testing.assert_close(states, wanted, rtol=0, atol=1e-4)
    words = model.module.text_projection(states)
    assert words.std(0).norm() > words.mean(0).norm()  # what all tokens share is mostly gone


def test_the_language_half_summarises_as_transformers_does():
    name = "facebook/bart-large-cnn"
    tokenizer = florence2.real_tokenizer()
    prompt = torch.tensor(tokenizer.encode(ARTICLE).ids)
    wanted = (
        transformers.BartForConditionalGeneration.from_pretrained(name).generate(prompt[None])[0].tolist()
    )
    # Its generation_config.json, with lengths counted after the start token.
    released = florence2.RELEASED_SEARCH | {"num_beams": 4, "length_penalty": 2.0, "eos_token_id": 2}
    search = SearchSettings(**released, min_new_tokens=55, max_new_tokens=141)
    request = Request(Context((torch.zeros(0, 1024), prompt.tolist()), len(prompt)), search)
    (found,) = Engine(bart_decoder(load_bart(name), 50264)).generate([request])
    assert list(found.best.tokens) == wanted
    assert "steel cables" in tokenizer.decode(wanted)


def test_the_released_token_ids():
    vocabulary = Vocabulary(florence2.real_tokenizer())
    assert vocabulary.encode("What does the image describe?") == [2264, 473, 5, 2274, 6190, 116]
    assert (vocabulary.locations, vocabulary.sep, vocabulary.size) == (range(50269, 51269), 51279, 51289)


def test_a_fine_tune_that_ships_no_tokenizer(tmp_path, photos):
    model, processor = florence2.make(tmp_path, florence2.TINY, florence2.real_tokenizer(), padding=38)
    (tmp_path / "tokenizer.json").unlink()
    result = vk.load(tmp_path).predict(photos[0], task="caption", region=(0, 0, 256, 512), max_new_tokens=12)
    prompt = "<REGION_TO_DESCRIPTION><loc_0><loc_0><loc_499><loc_999>"
    assert result.generations[0].token_ids == florence2.generate(
        model, processor, photos[0], prompt, max_new_tokens=12
    )
