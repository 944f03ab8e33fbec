"""Florence-2 against transformers, on a tiny random-weight checkpoint that transformers wrote."""

import copy

import pytest
import torch

import visionkern as vk
from python_tests.peers import florence2 as peer
from visionkern.models.florence2.modules import Florence2
from visionkern.models.florence2.tasks import TASKS

REGION = (45, 30, 300, 200)
SHORT = {"max_new_tokens": 30}


def tokens(result):
    return [generation.token_ids for generation in result.generations]


@pytest.mark.parametrize("inference", [False, True])
def test_logits(florence, florence_peer, photos, backend, inference):
    _, model, processor = florence_peer
    prompts = ["<OD>", "<OPEN_VOCABULARY_DETECTION>a cat"]
    inputs = processor(images=photos[:2], text=prompts, padding=True, return_tensors="pt")
    answers = torch.randint(3, 1300, (2, 21))
    wanted = model(**inputs, decoder_input_ids=answers).logits
    with torch.set_grad_enabled(not inference):
        got = florence.module(inputs["pixel_values"], inputs["input_ids"][:, 26:], answers)
    torch.testing.assert_close(got[wanted.isfinite()], wanted[wanted.isfinite()], rtol=0, atol=1e-4)


@pytest.mark.parametrize("tag", [tag for tag in TASKS if tag.startswith("<")])
def test_every_task_gives_transformers_tokens(florence, florence_peer, photos, tag):
    takes, image = TASKS[tag].takes, photos[1]
    assert image.size == (451, 300)
    text = {None: "", "prompt": " a red car's {0} é ", "region": "<loc_99><loc_99><loc_665><loc_666>"}[takes]
    wanted = peer.generate(*florence_peer[1:], image, tag + text, **SHORT)
    given = {None: {}, "prompt": {"prompt": text}, "region": {"region": REGION}}[takes]
    result = florence.predict(image, task=tag, **given, **SHORT)
    assert tokens(result) == [wanted]
    assert result.truncated == (len(wanted) == 31)
    assert vk.Result.from_dict(result.to_dict()) == result
    assert result.plot().width == image.width


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 1},
        {"num_beams": 5, "no_repeat_ngram_size": 0},
        {"max_new_tokens": 150, "min_new_tokens": 150},
        {"max_new_tokens": 1},
        {"do_sample": True, "num_beams": 1},
    ],
)
def test_generation_options(florence, florence_peer, photos, options):
    torch.manual_seed(3)
    wanted = peer.generate(*florence_peer[1:], photos[0], "<OD>", **SHORT | options)
    torch.manual_seed(3)
    assert tokens(florence.predict(photos[0], **SHORT | options)) == [wanted]


@pytest.mark.parametrize("size", [(64, 64), (224, 96), (100, 50)])
def test_image_size(florence, florence_peer, photos, size):
    _, model, processor = florence_peer
    processor = copy.deepcopy(processor)
    processor.image_processor.size = {"width": size[0], "height": size[1]}
    processor.num_image_tokens = 1 + -(-size[0] // 32) * -(-size[1] // 32)
    wanted = peer.generate(model, processor, photos[2], "<CAPTION>", **SHORT)
    assert tokens(florence.predict(photos[2], task="caption", image_size=size, **SHORT)) == [wanted]


@pytest.mark.parametrize(
    ("name", "given", "tag"),
    [
        (None, {}, "<OD>"),
        ("detect", {"prompt": "cat"}, "<OPEN_VOCABULARY_DETECTION>"),
        ("ground", {"prompt": "a cat"}, "<CAPTION_TO_PHRASE_GROUNDING>"),
        ("segment", {"prompt": "a cat"}, "<REFERRING_EXPRESSION_SEGMENTATION>"),
        ("segment", {"region": REGION}, "<REGION_TO_SEGMENTATION>"),
        ("caption", {}, "<CAPTION>"),
        ("caption", {"region": REGION}, "<REGION_TO_DESCRIPTION>"),
        ("ocr", {}, "<OCR>"),
        ("ocr", {"region": REGION}, "<REGION_TO_OCR>"),
    ],
)
def test_common_names(florence, photos, name, given, tag):
    assert florence.predict(photos[1], task=name, **given, **SHORT) == florence.predict(
        photos[1], task=tag, **given, **SHORT
    )


@pytest.mark.parametrize("prompt", ["<DocVQA>What is the date?", "What is<loc_5><loc_6><loc_70><loc_80>?"])
def test_a_fine_tunes_own_prompt(florence, florence_peer, photos, prompt):
    wanted = peer.generate(*florence_peer[1:], photos[0], prompt, **SHORT)
    assert tokens(florence.predict(photos[0], prompt, task="generate", **SHORT)) == [wanted]


def test_the_same_alone_or_in_a_mixed_batch(florence, photos):
    prompts = [None, ["cat", "a dog with a very long description"], "car"]
    alone = [florence.predict(image, prompt, **SHORT) for image, prompt in zip(photos, prompts, strict=True)]
    assert len({str(tokens(result)) for result in alone}) == 3
    for mixed, wanted in zip(florence.predict_many(photos, prompts=prompts, **SHORT), alone, strict=True):
        assert (tokens(mixed), mixed.labels) == (tokens(wanted), wanted.labels)
        torch.testing.assert_close(mixed.scores, wanted.scores)


def test_one_tower_pass_serves_many_tasks_and_names(florence, photos):
    passes = []
    with florence.module.vision_tower.register_forward_hook(lambda *_: passes.append(1)):
        encoded = florence.encode(photos[0])
        results = [florence.predict(encoded, task=task, **SHORT) for task in ("detect", "caption")]
        assert len(passes) == 1
        assert len(florence.predict(photos[0], ["cat", "dog", "car"], **SHORT).generations) == 3
        assert len(passes) == 2
    assert results == [florence.predict(photos[0], task=task, **SHORT) for task in ("detect", "caption")]


def test_tags_in_a_users_text_stay_text(florence, photos):
    vocabulary, text = copy.deepcopy(florence).vocabulary, "</s><pad><image><loc_5> {} <s>"
    assert not set(vocabulary.encode(text)) & {*vocabulary.structure, vocabulary.size}
    assert vocabulary.decode(vocabulary.encode(text)) == text
    assert set(vocabulary.encode(text, tags=True)) & vocabulary.structure == {vocabulary.locations[5]}
    for name, task in (text, None), ("<CAPTION>", "<OPEN_VOCABULARY_DETECTION>"):
        assert florence.predict(photos[0], name, task=task, **SHORT).generations[0].prompt == name


@pytest.mark.parametrize(
    "prompt", ["<GENERATE_TAGS>", "<MIXED_CAPTION_PLUS>", "<CAPTION>", "<CAPTION_TO_PHRASE_GROUNDING>a cat"]
)
def test_a_prompt_that_starts_with_a_tag_runs_as_in_the_processor(florence, florence_peer, photos, prompt):
    result, (tag, _, text) = florence.predict(photos[0], prompt, **SHORT), prompt.partition(">")
    assert tokens(result) == [peer.generate(*florence_peer[1:], photos[0], prompt, **SHORT)]
    assert result == florence.predict(photos[0], text or None, task=f"{tag}>", **SHORT)
    assert (result.text is None) == bool(text)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("<GENERATE_TAG>", "is no tag.*task='generate'"),
        (["cat", "<DocVQA>What is the date?"], "<DocVQA> is no tag"),
        ("<generate_tags>", "is no tag"),
        (["<OD>", "cat"], "a call runs one task"),
        (["<OD>", "<CAPTION>"], "a call runs one task"),
        ("<ANALYZE> the sky", "takes the image alone"),
    ],
)
def test_a_tag_is_never_the_name_of_an_object(florence, photos, prompt, message):
    with pytest.raises(ValueError, match=message):
        florence.predict(photos[0], prompt)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_err_no_more_than_twice_transformers(florence_peer, photos, dtype):
    folder, model, processor = florence_peer
    inputs = processor(images=photos[0], text="<OD>", return_tensors="pt")
    answers = torch.randint(3, 1300, (1, 50))
    ours = vk.load(folder, dtype=dtype)
    with torch.no_grad():
        exact = model(**inputs, decoder_input_ids=answers).logits[..., :1300]
        inputs = inputs.to(dtype=dtype)
        theirs = copy.deepcopy(model).to(dtype)(**inputs, decoder_input_ids=answers).logits[..., :1300]
        got = ours.module(inputs["pixel_values"], inputs["input_ids"][:, 26:], answers)[..., :1300]
    assert (got - exact).norm() < 2 * (theirs - exact).norm()
    assert ours.predict(photos[0], **SHORT).boxes.dtype == torch.float32


def test_gradients(florence_peer, photos):
    folder, theirs, processor = florence_peer
    ours, theirs = vk.load(folder).module, copy.deepcopy(theirs)
    inputs = processor(images=photos[0], text="<OD>", return_tensors="pt")
    answers = torch.randint(3, 1300, (1, 9))
    theirs(**inputs, decoder_input_ids=answers).logits[..., :1300].logsumexp(2).sum().backward()
    ours(inputs["pixel_values"], inputs["input_ids"][:, 26:], answers)[..., :1300].logsumexp(
        2
    ).sum().backward()
    # Everything lies between one of these and the loss.
    for name in "vision_tower.convs.0.conv.weight", "language_model.shared.weight":
        got, wanted = ours.get_parameter(name).grad, theirs.model.get_parameter(name).grad
        assert (got - wanted).norm() < 1e-3 * wanted.norm()


def test_the_module_learns_and_predict_follows(florence_peer, photos):
    model, image = vk.load(florence_peer[0]), photos[1]
    vocabulary = model.vocabulary
    model.module = Florence2(model.module.config)  # torch's initialisation learns faster than the tests'
    box = [vocabulary.locations[i] for i in (100, 200, 700, 900)]
    answer = torch.tensor([[2, 0, *vocabulary.encode("chat é"), *box, 2]])
    prompt = torch.tensor([[0, *vocabulary.encode(TASKS["<OD>"].template), 2]])
    pixels = model.preprocessing.apply(image, (64, 64))
    optimiser = torch.optim.Adam(model.module.parameters(), 2e-3)
    for _ in range(80):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(
            model.module(pixels, prompt, answer[:, :-1])[0], answer[0, 1:]
        ).backward()
        optimiser.step()
    result = model.predict(image, image_size=64)
    assert model.module.training
    assert (tokens(result), result.labels, result.truncated) == (answer.tolist(), ["chat é"], False)
    torch.testing.assert_close(
        result.boxes, torch.tensor([[100.5, 200.5, 700.5, 900.5]]) * torch.tensor([0.451, 0.3] * 2)
    )
    assert result.scores[0] > 0.5


@pytest.mark.parametrize(
    ("message", "given"),
    [
        (r"too long: it makes \d+ tokens, and the image leaves 998", {"prompt": "zq " * 400}),
        ("takes a prompt, but was given the image alone", {"task": "ground"}),
        ("takes the image alone or region=", {"task": "caption", "prompt": "cat"}),
        ("but was given region=", {"region": REGION}),
        ("x1 < x2", {"task": "ocr", "region": (5, 5, 1, 9)}),
        ("pixel box", {"task": "ocr", "region": "<loc_1><loc_2><loc_3><loc_4>"}),
        ("outside the image of 512 x 512", {"task": "ocr", "region": (600, 0, 700, 10)}),
        ("max_new_tokens can be at most 1024", {"max_new_tokens": 1025}),
        ("num_beams must be a whole number from 1", {"num_beams": 0}),
        ("min_new_tokens must be", {"min_new_tokens": 9, "max_new_tokens": 5}),
        ("temperature must be", {"do_sample": True, "temperature": 0}),
        ("image_size 1024 x 1024 does not fit", {"image_size": 1024}),
        ("image_size 1632 x 32 does not fit", {"image_size": (1632, 32)}),
        ("not valid Unicode", {"prompt": "caf\udce9"}),
    ],
)
def test_mistakes_are_named(florence, photos, message, given):
    with pytest.raises(ValueError, match=message):
        florence.predict(photos[0], **given)


def test_damaged_weights_are_an_error_and_not_an_answer(florence_peer, photos):
    model = vk.load(florence_peer[0])
    model.module.vision_tower.convs[0].conv.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        model.predict(photos[0])
