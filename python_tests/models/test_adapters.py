"""PEFT's adapters, against PEFT's own merge."""

import re
import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import visionkern as vk
from python_tests.peers import detr, florence2, lora

from .test_load import cut_short, edit_json

pytestmark = pytest.mark.filterwarnings("ignore:.*(tied|tie_word).*:UserWarning:peft")

CONVOLUTIONS = lora.AS_RELEASED | {"target_modules": [*lora.AS_RELEASED["target_modules"], "conv"]}
PROMPT, ANSWER = torch.tensor([[0, 270, 44, 2]]), torch.tensor([[2, 0, 500, 81, 900]])


@pytest.fixture(scope="module")
def microsoft(florence_peer, tmp_path_factory):
    return florence2.write_microsoft(
        florence_peer[0], tmp_path_factory.mktemp("ms"), florence2.small_tokenizer()
    )


@pytest.fixture(scope="module")
def released(florence_peer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, lora.make(florence2.read(florence_peer[0]), folder, **CONVOLUTIONS)


@pytest.fixture
def adapter(released, tmp_path):
    return shutil.copytree(released[0], tmp_path / "adapter")


@torch.no_grad()
def assert_same_logits(ours, theirs):
    pixels, size = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)), ours.vocabulary.size
    slots = torch.full((1, 5), theirs.config.image_token_id)
    inputs = {"input_ids": torch.cat([slots, PROMPT], 1), "decoder_input_ids": ANSWER, "pixel_values": pixels}
    wanted = theirs(**inputs).logits[..., :size]
    torch.testing.assert_close(ours.module(pixels, PROMPT, ANSWER)[..., :size], wanted, rtol=0, atol=2e-4)


def edit_adapter(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change({name: x.clone() for name, x in load_file(path).items()}), path)


@settings(max_examples=12)
@given(
    targets=st.sets(
        st.sampled_from(["q_proj", "out_proj", "qkv", "fc1", "conv", "image_projection"]), min_size=1
    ),
    tables=st.sets(st.sampled_from(["lm_head", "row_embeddings"])),
    switches=st.fixed_dictionaries({"use_rslora": st.booleans(), "use_dora": st.booleans()}),
    sizes=st.fixed_dictionaries({"r": st.integers(1, 9), "lora_alpha": st.integers(1, 16)}),
    patterns=st.sampled_from([{}, {"rank_pattern": {"fc1": 3}, "alpha_pattern": {r"layers\.1\..*proj": 5}}]),
    others=st.sampled_from([{}, {"bias": "all"}, {"bias": "all", "modules_to_save": ["image_proj_norm"]}]),
)
def test_any_lora_is_pefts_merge(
    florence_peer, tmp_path_factory, targets, tables, switches, sizes, patterns, others
):
    folder, options = tmp_path_factory.mktemp("any"), switches | sizes | patterns | others
    model = florence2.read(florence_peer[0], untied=True)
    merged = lora.make(model, folder, target_modules=sorted(targets | tables), **options).merge_and_unload()
    assert_same_logits(vk.load(folder), merged)


def test_an_update_with_a_bias(florence_peer, tmp_path):
    adapted = lora.make(
        florence2.read(florence_peer[0]), tmp_path, target_modules=["fc1"], lora_bias=True, r=2
    )
    assert_same_logits(vk.load(tmp_path), adapted.merge_and_unload())


def test_a_tied_head_changes_alone_as_it_did_in_training(released, florence, tmp_path):
    model = vk.load(released[0])
    assert_same_logits(model, released[1])
    assert model.module.language_model.shared.weight.equal(florence.module.language_model.shared.weight)
    with pytest.raises(AssertionError):
        assert_same_logits(florence, released[1])
    model.save(tmp_path)
    assert_same_logits(vk.load(tmp_path), released[1])


def test_either_layout_goes_onto_either_base(released, adapter, florence_peer, microsoft):
    rows = released[1].config.image_token_id

    def renamed(tensors):
        for name, x in tensors.items():
            name = florence2.microsoft_name(name.removeprefix("base_model.model."))
            cut = re.search("shared|embed_tokens|lm_head", name) and "lora_A" not in name
            yield f"base_model.model.{name}", x[:rows] if cut else x

    assert_same_logits(vk.load(adapter, base=microsoft), released[1])
    edit_adapter(adapter, lambda tensors: dict(renamed(tensors)))
    for base in microsoft, florence_peer[0]:
        assert_same_logits(vk.load(adapter, base=base), released[1])


def test_the_ways_in_which_it_is_stored(released, adapter, florence_peer, florence):
    assert_same_logits(vk.load(adapter / "adapter_model.safetensors"), released[1])
    tensors = load_file(adapter / "adapter_model.safetensors")
    bare = {
        re.sub(r"(lora_[AB])", r"\1.default", k.removeprefix("base_model.model.")): x
        for k, x in tensors.items()
    }
    torch.save(bare, adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert_same_logits(vk.load(adapter), released[1])


def test_beside_a_whole_model_it_is_applied_once(released, adapter, florence_peer, hub):
    shutil.copytree(florence_peer[0], adapter, dirs_exist_ok=True)
    config(base_model_name_or_path="/gone")(adapter)
    hub.push("my/both", adapter)
    for source in adapter, "my/both":
        assert_same_logits(vk.load(source), florence_peer[1])
        assert_same_logits(vk.load(source, base=source), released[1])
    config(base_model_name_or_path=str(adapter))(adapter)
    assert_same_logits(model := vk.load(adapter), released[1])
    model.save(adapter)
    assert_same_logits(vk.load(adapter), released[1])


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["shared", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj", "shared"]},
        {"target_modules": ".*decoder.*(q_proj|embed_tokens)"},
    ],
)
def test_one_that_parts_the_prompts_embeddings_from_the_decoders_is_refused(florence_peer, tmp_path, options):
    lora.make(florence2.read(florence_peer[0]), tmp_path, **options)
    with pytest.raises(vk.CheckpointError, match="different token embeddings"):
        vk.load(tmp_path)


def test_its_own_settings_replace_the_bases(adapter):
    (adapter / "preprocessor_config.json").write_text('{"size": {"height": 64, "width": 96}}')
    (adapter / "generation_config.json").write_text('{"num_beams": 2}')
    model = vk.load(adapter, dtype="bfloat16")
    assert (model.image_size, model.search.num_beams) == ((96, 64), 2)
    assert {x.dtype for x in model.module.parameters()} == {torch.bfloat16}


def test_detr_with_a_head_of_its_own(detr_peer, photos, tmp_path):
    base = transformers.DetrForObjectDetection.from_pretrained(detr_peer[0])
    options = {"target_modules": ["q_proj", "o_proj", "fc1", "convolution"], "r": 4, "lora_alpha": 1}
    adapted = lora.make(
        base, tmp_path, modules_to_save=["class_labels_classifier", "bbox_predictor"], **options
    )
    wanted = detr.predict(adapted.merge_and_unload(), detr_peer[2], photos[1], 0)
    result, order = (
        vk.load(tmp_path).predict(photos[1], threshold=0),
        wanted["scores"].argsort(descending=True),
    )
    torch.testing.assert_close(result.scores, wanted["scores"][order], rtol=0, atol=1e-4)
    torch.testing.assert_close(result.boxes, wanted["boxes"][order], rtol=0, atol=0.05)


def config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", lambda c: c.update(changes))


def weights(change):
    return lambda folder: edit_adapter(folder, change)


REFUSED = {
    "peft_type is 'IA3'": config(peft_type="IA3"),
    "init_lora_weights is 'pissa'": config(init_lora_weights="pissa"),
    "layer_replication is": config(layer_replication=[[0, 2], [1, 2]]),
    "use_something_new is True": config(use_something_new=True),
    "alpha_pattern is no regular expression": config(alpha_pattern={"(": 1}),
    "does not name its base model; give that as base": config(base_model_name_or_path=None),
    "base model does not load .*/content/florence: no such folder.*as base": config(
        base_model_name_or_path="/content/florence"
    ),
    "it is an adapter too": lambda folder: config(base_model_name_or_path=str(folder))(folder),
    "neither adapter_model.safetensors": lambda folder: (folder / "adapter_model.safetensors").unlink(),
    "missing or damaged": lambda folder: cut_short(folder / "adapter_model.safetensors"),
    "base model has no .*layers.7": weights(lambda t: {k.replace("layers.1", "layers.7"): t[k] for k in t}),
    "do not fit": weights(lambda t: {k: x[:, :1].contiguous() if "lora_A" in k else x for k, x in t.items()}),
    "'A'.* do not fit": weights(lambda t: {k: x for k, x in t.items() if "fc2.lora_B" not in k}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_merged_is_refused_by_name(adapter, message):
    REFUSED[message](adapter)
    with pytest.raises(vk.CheckpointError, match=message) as caught:
        vk.load(adapter)
    assert str(caught.value).startswith(str(adapter)) and "\n" not in str(caught.value)


def test_a_base_that_takes_none_is_refused(adapter, yolo_files, tmp_path):
    vk.load(yolo_files[2]).save(tmp_path / "yolo")
    for base in yolo_files[2], tmp_path / "yolo":
        with pytest.raises(vk.CheckpointError, match="takes no adapter"):
            vk.load(adapter, base=base)
