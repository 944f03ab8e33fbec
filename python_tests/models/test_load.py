"""Checkpoints as they are released, fine-tuned, saved and damaged."""

import json
import os
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import visionkern as vk
from python_tests.disks import files_capped_at
from python_tests.peers import florence2 as peer
from visionkern.models.detr.framing import resized


@pytest.fixture
def folder(florence_peer, tmp_path):
    return shutil.copytree(florence_peer[0], tmp_path / "my modèl")


@pytest.fixture
def microsoft(florence_peer, tmp_path):
    return peer.write_microsoft(florence_peer[0], tmp_path / "microsoft", peer.small_tokenizer())


@pytest.fixture
def answer(photos):
    def answer(source):
        model = source if isinstance(source, vk.Predictor) else vk.load(source)
        return model.predict(photos[0], task="ocr", region=(9, 9, 99, 99), max_new_tokens=20).generations

    return answer


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_both_layouts_and_any_file_of_the_folder(florence, folder, microsoft, answer):
    for source in microsoft, folder / "model.safetensors", str(folder / "config.json"):
        assert answer(source) == answer(florence)


def test_shards(florence, florence_peer, folder, answer):
    (folder / "model.safetensors").unlink()
    florence_peer[1].save_pretrained(folder, max_shard_size="2MB")
    assert len(list(folder.glob("model-*"))) > 2
    assert answer(folder) == answer(min(folder.glob("model-*"))) == answer(florence)


def test_a_pickled_state_dict_with_every_tied_name(florence, microsoft, answer):
    tensors = load_file(microsoft / "model.safetensors")
    for name in "model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head":
        tensors[f"language_model.{name}.weight"] = tensors["language_model.model.shared.weight"]
    torch.save(
        {f"module.{name}": tensor for name, tensor in tensors.items()}, microsoft / "pytorch_model.bin"
    )
    (microsoft / "model.safetensors").unlink()
    model = vk.load(microsoft)
    assert answer(model) == answer(florence)
    assert model.module.language_model.lm_head.weight is model.module.language_model.shared.weight


def test_files_saved_on_windows(florence, folder, answer):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert answer(folder) == answer(florence)


def test_a_fine_tunes_own_head_and_bias_are_used_and_saved(microsoft, photos, tmp_path):
    def change(tensors):
        tensors["language_model.lm_head.weight"] = torch.zeros_like(
            tensors["language_model.model.shared.weight"]
        )
        tensors["language_model.final_logits_bias"][0, 77] = 5

    edit_weights(microsoft, change)
    vk.load(microsoft).save(tmp_path / "saved")
    for source in microsoft, tmp_path / "saved":
        assert vk.load(source).predict(photos[0], max_new_tokens=4).generations[0].token_ids == [
            2,
            0,
            77,
            77,
            2,
        ]


def test_a_fine_tunes_added_tokens_and_generation_settings(florence_peer, folder, photos):
    tokenizer = peer.make_processor(peer.small_tokenizer(), 160).tokenizer
    tokenizer.add_tokens(["<DocVQA>"])
    tokenizer.add_tokens(["<ask>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", lambda c: c.update(num_beams=2, repetition_penalty=1.0))
    model = vk.load(folder)
    assert model.vocabulary.encode("<DocVQA>") == [len(tokenizer) - 2]
    assert model.vocabulary.encode("<ask>", tags=True) == [len(tokenizer) - 1]
    assert model.search.num_beams == 2


def test_a_null_turns_a_forced_token_off(folder, photos, tmp_path):
    edit_json(folder / "generation_config.json", lambda c: c.update(forced_bos_token_id=None))
    vk.load(folder).save(tmp_path / "saved")
    for source in folder, tmp_path / "saved":
        assert vk.load(source).predict(photos[0], max_new_tokens=3).generations[0].token_ids[1] != 0


@pytest.mark.parametrize(
    "settings",
    [
        {"do_normalize": False},
        {"do_rescale": False},
        {"rescale_factor": 0.01},
        {"size": 100, "max_size": 120},
    ],
)
def test_preprocessing_settings_are_transformers(detr_peer, photos, tmp_path, settings):
    folder = shutil.copytree(detr_peer[0], tmp_path / "detr")
    edit_json(folder / "preprocessor_config.json", lambda c: c.update(settings))
    wanted = transformers.DetrImageProcessorPil.from_pretrained(folder)(photos[1], return_tensors="pt")
    vk.load(folder).save(tmp_path / "saved")
    for model in vk.load(folder), vk.load(tmp_path / "saved"):
        pixels = model.preprocessing.apply(photos[1], resized(model.preprocessing.size, photos[1].size))
        torch.testing.assert_close(pixels, wanted["pixel_values"])


def test_saving_follows_the_module_as_it_is_now(folder, answer, tmp_path):
    model = vk.load(folder)
    bart = model.module.language_model
    bart.lm_head.weight = torch.nn.Parameter(bart.lm_head.weight.flip(0))
    wanted = answer(model)
    model.module.vision_tower = torch.compile(model.module.vision_tower)
    model.save(folder)
    assert answer(folder) == wanted
    bart.encoder.layers[0].fc1 = torch.nn.Sequential(bart.encoder.layers[0].fc1)
    with pytest.raises(ValueError, match="nothing was saved"):
        model.save(folder)
    assert answer(folder) == wanted


def test_saving_over_another_family(detr_peer, folder, photos):
    model = vk.load(detr_peer[0])
    vk.load(folder).save(folder)
    model.save(folder)
    assert vk.load(folder).predict(photos[1], threshold=0) == model.predict(photos[1], threshold=0)


def test_saving_over_its_own_folder_loads_here_and_in_transformers(florence, florence_peer, folder, answer):
    model = vk.load(folder)
    model.save(folder)
    assert answer(model) == answer(folder) == answer(florence)
    assert json.loads((folder / "config.json").read_text())["visionkern_format_version"] == 1
    theirs = transformers.Florence2ForConditionalGeneration.from_pretrained(folder)
    torch.testing.assert_close(theirs.state_dict(), florence_peer[1].state_dict(), rtol=0, atol=0)
    assert theirs.config.image_token_id == florence_peer[1].config.image_token_id


def test_a_failed_save_leaves_the_old_checkpoint(florence, folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with files_capped_at(10_000), pytest.raises(OSError, match="cannot be written: File too large"):
        florence.save(folder, overwrite=True)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_an_unreachable_hub(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("Name or service not known\nand much more")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(vk.CheckpointError, match=r"^some/model: .*\(Name or service not known\); check"):
        vk.load("some/model")


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_pickle_runs_no_code(folder):
    torch.save({"weight": RunsCode(folder / "ran")}, folder / "weights.pt")
    with pytest.raises(vk.CheckpointError, match="not safe to load"):
        vk.load(folder / "weights.pt")
    assert not (folder / "ran").exists()


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda c: c.update(changes))


def text_config(**changes):
    return lambda folder: edit_json(folder / "config.json", lambda c: c["text_config"].update(changes))


DAMAGE = {
    "no such folder or file": shutil.rmtree,
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "recursion": lambda folder: (folder / "config.json").write_text("[" * 200_000),
    "config.json is not valid JSON": lambda folder: cut_short(folder / "config.json"),
    "tokenizer.json is damaged": lambda folder: cut_short(folder / "tokenizer.json"),
    "model.safetensors is missing or damaged": lambda folder: cut_short(folder / "model.safetensors"),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "int8; load the weights from before": lambda folder: edit_weights(
        folder, lambda tensors: tensors.update({name: x.to(torch.int8) for name, x in tensors.items()})
    ),
    "window_size must be at least 1": lambda folder: edit_json(
        folder / "config.json", lambda c: c["vision_config"].update(window_size=0)
    ),
    "do not describe a florence2 model": text_config(pad_token_id=99999),
    "there are no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "model_type is 'bert'": config(model_type="bert"),
    "format version is 3": config(visionkern_format_version=3),
    "'vision_config' is missing": lambda folder: edit_json(
        folder / "config.json", lambda c: c.pop("vision_config")
    ),
    "d_model is '64'": text_config(d_model="64"),
    "the shape of .*fc1": text_config(encoder_ffn_dim=128),
    "missing tensors": text_config(decoder_layers=3),
    "unknown tensors": text_config(decoder_layers=1),
    "token id 99999 is outside": text_config(eos_token_id=99999),
    "outside its folder": lambda folder: (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../x"}}'
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_gets_one_line_that_names_it(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(vk.CheckpointError, match=message) as caught:
        vk.load(folder)
    assert str(caught.value).startswith(str(folder)) and "\n" not in str(caught.value)


def test_mistakes_are_named(folder):
    with pytest.raises(vk.CheckpointError, match="the short names are florence-2-base"):
        vk.load("florence")
    for name in "yolov8s-worldv2.pt", "weights/yolov8x-world.pt":
        with pytest.raises(vk.CheckpointError, match=f"download it from https://.*/{os.path.basename(name)}"):
            vk.load(name)
    with pytest.raises(ValueError, match="dtype must be one of float32"):
        vk.load(folder, dtype=torch.int8)
    for device in "gpu", "meta":
        with pytest.raises(ValueError, match=f"device '{device}' cannot be used"):
            vk.load(folder, device=device)
