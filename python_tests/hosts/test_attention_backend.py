"""`attn_implementation="visionkern"` against transformers' "eager"."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import visionkern as vk
from python_tests.backends import attention_at_any_size

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 16}
SIZES |= {"vocab_size": 50, "initializer_range": 0.2, "pad_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4, "eos_token_id": None}
# Each model's settings, and whether its attention reaches the kernel.
MODELS = {
    "bert": (SIZES, True),
    "vit": (SIZES | {"image_size": 32, "patch_size": 8}, True),
    "llama": (DECODER | {"sliding_window": None}, True),
    "mistral": (DECODER, True),
    "gemma2": (DECODER | {"attn_logit_softcapping": 0.5}, False),
    "gpt_oss": (DECODER | {"num_local_experts": 2, "num_experts_per_tok": 1}, False),
    "t5": ({"d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 4, "vocab_size": 50}, None),
}
IDS = torch.arange(27).view(3, 9) * 7 % 47 + 3
PADDED = torch.tensor([[1] * 9, [0] * 3 + [1] * 6, [1] * 7 + [0] * 2])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def pair(name, auto=AutoModel):
    vk.register_attention()
    for implementation in "eager", "visionkern":
        torch.manual_seed(0)
        config = AutoConfig.for_model(name, **MODELS[name][0])
        yield auto.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_returned_weights_are_eagers(name):
    inputs = {"input_ids": IDS, "attention_mask": PADDED} | (
        {"decoder_input_ids": IDS} if name == "t5" else {}
    )
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32)} if name == "vit" else inputs

    def run(model):
        hidden = model(**inputs).last_hidden_state
        (hidden.sin() * (1 if name == "vit" else PADDED[..., None])).mean().backward()
        with torch.no_grad():
            inferred, asked = model(**inputs).last_hidden_state, model(**inputs, output_attentions=True)
        weights = [asked[key] for key in asked if key.endswith("attentions")]
        assert any(weights)
        return hidden, inferred, asked.last_hidden_state, weights, [p.grad for p in model.parameters()]

    with attention_at_any_size() as launches:
        wanted, got = map(run, pair(name))
    torch.testing.assert_close(got, wanted, **CLOSE)
    assert MODELS[name][1] in (None, launches.called)


@pytest.mark.parametrize(("name", "cache"), [("llama", "static"), ("llama", None), ("mistral", None)])
def test_generate(name, cache):
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": PADDED[:2], "cache_implementation": cache}
    with attention_at_any_size() as launches:
        wanted, got = (model.generate(IDS[:2], **options) for model in pair(name, AutoModelForCausalLM))
    torch.testing.assert_close((got.sequences, got.logits), (wanted.sequences, wanted.logits), **CLOSE)
    assert launches.call_count == 2 * 4


def test_a_causal_flag_a_bool_mask_and_a_mask_that_is_withheld():
    vk.register_attention()
    attend, layer, qkv = (
        ALL_ATTENTION_FUNCTIONS["visionkern"],
        torch.nn.Identity(),
        torch.randn(3, 1, 2, 5, 8),
    )
    wanted = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2)
    torch.testing.assert_close(attend(layer, *qkv, None, is_causal=True)[0], wanted)
    torch.testing.assert_close(attend(layer, *qkv, torch.ones(1, 1, 5, 5).tril().bool())[0], wanted)
    with pytest.raises(ValueError, match='block-sparse mask only to "eager" and "sdpa"'):
        attend(layer, *qkv, None, block_indices=torch.zeros(1))
