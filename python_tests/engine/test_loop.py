"""The engine against transformers' generate, on a BART of so few tokens that beams end and repeat."""

import copy
import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version

import visionkern as vk
from python_tests.peers.bart import bart_decoder, load_bart
from python_tests.peers.random_weights import randomise
from visionkern.engine import loop
from visionkern.engine.request import Context, Request
from visionkern.engine.settings import SearchSettings
from visionkern.models.florence2.decoder import Florence2Decoder
from visionkern.ops import backend
from visionkern.runtime import graph

IDS = {"decoder_start_token_id": 2, "eos_token_id": 2}
prompts = st.lists(st.integers(3, 23), min_size=1, max_size=20)


@pytest.fixture(scope="module")
def barts(tmp_path_factory):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=24, d_model=32, scale_embedding=True, forced_eos_token_id=None, **sizes
    )
    torch.manual_seed(2)  # with 1, two tokens of a short answer tie to 4e-7
    theirs = randomise(transformers.BartForConditionalGeneration(config), lambda name: 1.5)
    theirs.final_logits_bias.normal_(0, 0.3)[0, :3] = torch.tensor([-9, -9, 0.5])
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("bart"))
    return load_bart(str(folder)), theirs


def request(prompt, **options):
    context = Context((torch.zeros(0, 32), list(prompt)), len(prompt))
    return Request(context, SearchSettings(**IDS, **options))


def generate(bart, requests, batch_size=8):
    requests = [dataclasses.replace(each, batch_size=batch_size) for each in requests]
    return [answer.best for answer in loop.Engine(bart_decoder(bart, 24)).generate(requests)]


searches = st.fixed_dictionaries(
    {
        "max_new_tokens": st.integers(4, 24),
        "min_new_tokens": st.integers(0, 4),
        "num_beams": st.integers(1, 5),
        "length_penalty": st.sampled_from([-1.0, 0.0, 1.0, 2.0]),
        "early_stopping": st.sampled_from([True, False, "never"]),
        "no_repeat_ngram_size": st.sampled_from([0, 2, 3]),
        "forced_bos_token_id": st.sampled_from([None, 0]),
        "forced_eos_token_id": st.sampled_from([None, 2]),
    }
)


@settings(max_examples=120)
@given(prompts, searches)
def test_search_gives_transformers_tokens(barts, prompt, options):
    (found,) = generate(barts[0], [request(prompt, **options)])
    assert list(found.tokens) == barts[1].generate(torch.tensor([prompt]), **options)[0].tolist()


@given(prompts, searches, st.sampled_from([0.7, 1.5]), st.sampled_from([0, 12]), st.sampled_from([0.9, 1.0]))
def test_sampling_gives_transformers_tokens_from_the_same_seed(
    barts, prompt, options, temperature, top_k, top_p
):
    options |= {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    if Version(transformers.__version__) < Version("5.27"):
        options["num_beams"] = 1  # Python 3.10 gets a release that leaves drawn beams unranked
    torch.manual_seed(5)
    wanted = barts[1].generate(torch.tensor([prompt]), **options)[0].tolist()
    assert list(generate(barts[0], [request(prompt, seed=5, **options)])[0].tokens) == wanted


def test_log_probs_are_the_models(barts):
    (found,) = generate(barts[0], [request([5, 6, 7], num_beams=3, min_new_tokens=40, max_new_tokens=40)])
    tokens = torch.tensor([found.tokens])
    logits = barts[1](torch.tensor([[5, 6, 7]]), decoder_input_ids=tokens[:, :-1]).logits
    wanted = logits.log_softmax(2).gather(2, tokens[:, 1:, None]).flatten()
    torch.testing.assert_close(torch.tensor(found.log_probs[1:]), wanted, rtol=0, atol=1e-4)
    assert found.truncated


@settings(max_examples=40)
@given(
    st.lists(st.tuples(prompts, searches), min_size=2, max_size=9),
    st.integers(1, 9),
    st.sampled_from([0, 1 << 17, 1 << 30]),
    st.sampled_from([1, 3, 8]),
    st.sampled_from([None, 0, 1]),
)
def test_requests_do_not_affect_each_other(barts, queries, batch_size, budget, stride, sampled):
    """Whether the host looks at every step, or leaves the device to run ahead as on a GPU."""
    requests = [
        request(prompt, **options, do_sample=i == sampled, seed=i)
        for i, (prompt, options) in enumerate(queries)
    ]
    alone = [generate(barts[0], [each])[0].tokens for each in requests]
    page = bart_decoder(barts[0], 24).cache_layout().page_bytes
    budget += 2 * page * max(each.most_pages if each.settings.num_beams > 1 else 0 for each in requests)
    with (
        mock.patch("visionkern.engine.budget.memory_of", return_value=2 * budget),
        mock.patch.multiple(loop, GPU_STRIDE=stride, HEADROOM=0),
        mock.patch.object(backend, "on_gpu", return_value=True),
    ):
        assert [found.tokens for found in generate(barts[0], requests, batch_size)] == alone


@settings(max_examples=4)
@given(st.lists(st.tuples(prompts, searches), min_size=1, max_size=4))
def test_a_gpu_gives_the_cpus_tokens(barts, gpu, queries):
    found = generate(copy.deepcopy(barts[0]).to(gpu), [request(p, **options) for p, options in queries], 3)
    with backend.use("reference"):
        wanted = generate(barts[0], [request(prompt, **options) for prompt, options in queries])
    assert [each.tokens for each in found] == [each.tokens for each in wanted]


def test_a_gpu_samples_the_same_from_the_same_seed(barts, gpu):
    bart = copy.deepcopy(barts[0]).to(gpu)
    options = {"min_new_tokens": 9, "max_new_tokens": 9, "num_beams": 2}
    first, again, other = generate(bart, [request([9], do_sample=True, seed=s, **options) for s in (1, 1, 2)])
    assert first.tokens == again.tokens != other.tokens


@pytest.mark.parametrize(("beams", "sampling"), [(3, False), (40, False), (2, True)])
def test_a_gpu_is_neither_waited_for_nor_driven_from_python_at_each_token(
    barts, gpu, monkeypatch, beams, sampling
):
    bart, waits, decodes = copy.deepcopy(barts[0]).to(gpu), [], []
    for name in "tolist", "item", "cpu", "__bool__", "__int__", "__float__", "nonzero":
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, real=real: waits.append(1) or real(x))
    monkeypatch.setattr(
        Florence2Decoder,
        "decode",
        lambda *args, real=Florence2Decoder.decode: decodes.append(1) or real(*args),
    )

    def count(tokens):
        waits.clear(), decodes.clear()
        options = {
            "num_beams": beams,
            "do_sample": sampling,
            "min_new_tokens": tokens,
            "max_new_tokens": tokens,
        }
        generate(bart, [request([9], **options)])
        return len(waits), len(decodes)

    count(1)  # first uses are checked
    (few, recorded), (more, still) = count(8), count(16)
    assert (more - few, recorded, still) == (1, 1, 1)


def test_narrow_numpy_integers_are_numbers(barts):
    plain, narrow = (request([9], num_beams=kind(3), max_new_tokens=kind(200)) for kind in (int, np.uint8))
    assert generate(barts[0], [narrow]) == generate(barts[0], [plain])


def test_steps_are_replayed_unless_a_layer_is_not_a_kernel(barts, monkeypatch):
    run = functools.partial(
        generate, barts[0], [request([9], num_beams=2, min_new_tokens=20, max_new_tokens=20)]
    )
    layer, calls, real = barts[0].decoder.layers[0], [], Florence2Decoder.decode
    monkeypatch.setattr(Florence2Decoder, "decode", lambda *args: calls.append(1) or real(*args))
    (replayed,) = run()
    assert len(calls) == 1
    with layer.fc1.register_forward_hook(lambda *_: None):
        assert run()[0].tokens == replayed.tokens
    assert len(calls) == 21


def test_without_the_ngram_ban_a_run_of_bos_still_ends(barts):
    bart = copy.deepcopy(barts[0])
    bart.final_logits_bias[0, :3] = torch.tensor([200, 0, 100])
    (found,) = generate(bart, [request([9], bos_token_id=0)])
    assert found.tokens == (2, 0, 0, 0, 2) and not found.truncated


def test_a_search_with_nothing_left_to_choose_says_so(barts):
    with pytest.raises(ValueError, match="every token is banned"):
        generate(barts[0], [request([9], no_repeat_ngram_size=1)])


def test_a_recorded_step_serves_later_calls_until_the_cache_is_cleared(florence_peer, photos):
    model, options = vk.load(florence_peer[0]), {"max_new_tokens": 5, "image_size": 64}
    with mock.patch.object(graph, "record", wraps=graph.record) as record:
        results = [model.predict(photo, **options) for photo in photos]
        assert record.call_count == 1
        for photo, result in zip(photos, results, strict=True):
            model.clear_cache()
            assert model.predict(photo, **options) == result
        assert record.call_count == 4
