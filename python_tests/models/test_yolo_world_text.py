import copy
import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from visionkern.data.errors import CheckpointError
from visionkern.models.yolo_world.text import TextEncoder

from ..peers.yolo_world import make_clip

NAMES = ["cat", "", "a dog on a long red sofa", " ", "Straße", "猫 🐈", "cat", "CAT!"]


def peer(folder, names):
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(names, padding=True, return_tensors="pt")
    with torch.no_grad():
        features = transformers.CLIPModel.from_pretrained(folder).get_text_features(**tokens)
    return F.normalize(features.pooler_output, dim=1)


@pytest.fixture(scope="module")
def expected(clip_folder):
    return peer(clip_folder, NAMES)


@pytest.fixture
def encoder(clip_folder):
    return TextEncoder(str(clip_folder), 512, None, "cpu")


@pytest.fixture
def folder(clip_folder, tmp_path):
    return shutil.copytree(clip_folder, tmp_path / "clip")


@pytest.fixture
def tower(clip_folder):
    return {k: x for k, x in load_file(clip_folder / "model.safetensors").items() if k.startswith("text_")}


@pytest.fixture
def batches():
    """The shape of each batch of tokens that CLIP is given."""
    model = transformers.CLIPTextModelWithProjection
    with mock.patch.object(model, "forward", autospec=True, side_effect=model.forward) as forward:
        yield lambda: [tuple(call.args[1].shape) for call in forward.call_args_list]


def test_embeddings_are_those_of_transformers_and_come_quietly(encoder, expected, capfd, caplog, recwarn):
    state = torch.get_rng_state()
    torch.testing.assert_close(encoder(NAMES), expected)
    assert (*capfd.readouterr(), caplog.text, len(recwarn)) == ("", "", "", 0)
    assert torch.equal(torch.get_rng_state(), state)
    assert encoder([]).shape == (0, 512)


def test_a_tower_needs_only_a_tokenizer(folder, tower, expected):
    (folder / "model.safetensors").unlink()
    (folder / "config.json").unlink()
    encoder = TextEncoder(str(folder), 512, tower, "cpu")
    torch.testing.assert_close(encoder(NAMES), expected)
    assert encoder.tower is tower


def test_the_layout_of_older_checkpoints(folder, expected):
    tensors = load_file(folder / "model.safetensors")
    tensors["text_model.embeddings.position_ids"] = torch.arange(77)[None]
    torch.save(tensors, folder / "pytorch_model.bin")
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    (folder / "model.safetensors").unlink()
    (folder / "tokenizer.json").unlink()
    torch.testing.assert_close(TextEncoder(str(folder), 512, None, "cpu")(NAMES), expected)


def test_settings_that_no_shape_shows_are_followed(folder):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= {"hidden_act": "gelu", "num_attention_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(TextEncoder(str(folder), 512, None, "cpu")(NAMES), peer(folder, NAMES))


@pytest.mark.parametrize(("dim", "repo"), [(512, "base-patch32"), (768, "large-patch14-336")])
def test_the_default_is_downloaded_at_the_first_name(tmp_path, dim, repo):
    make_clip(tmp_path, dim)
    with mock.patch("huggingface_hub.snapshot_download", return_value=str(tmp_path)) as download:
        encoder = TextEncoder(None, dim, None, "cpu")
        download.assert_not_called()
        torch.testing.assert_close(encoder(NAMES), peer(tmp_path, NAMES))
    assert {call.args[0] for call in download.call_args_list} == {f"openai/clip-vit-{repo}"}


def test_a_special_token_in_a_name_is_text(encoder):
    cat, first, second = encoder(["cat", "cat<|endoftext|>dog", "cat<|endoftext|>cup"])
    assert min((cat - first).norm(), (first - second).norm()) > 0.01
    torch.testing.assert_close(first, encoder(["cat <| endoftext |> dog"])[0])


def test_bad_names_are_refused(encoder):
    assert encoder(["cat " * 75]).shape == (1, 512)
    with pytest.raises(ValueError, match=r"78 tokens.*at most 77"):
        encoder(["dog", "cat " * 76])
    with pytest.raises(ValueError, match="not valid Unicode"):
        encoder(["caf\udce9"])
    for names in "cat", ["cat", 3]:
        with pytest.raises(TypeError, match="list of strings"):
            encoder(names)


def test_many_names_go_in_few_batches_with_little_padding(encoder, clip_folder, batches):
    names = [f"{i}" + " cat" * (i % 5) for i in range(1203)]
    torch.testing.assert_close(encoder(names), peer(clip_folder, names))
    assert len(batches()) < 12
    assert sum(rows * length for rows, length in batches()) < 1.1 * sum(len(str(i)) + 4 for i in range(1203))


def test_the_cache_keeps_the_latest_names(encoder, batches, expected, monkeypatch):
    monkeypatch.setattr(encoder._cache, "budget", 2 * expected[0].nbytes)
    for names in ["a", "b"], ["a"], ["c", "a"], ["b"]:
        encoder(names)
    assert [rows for rows, _ in batches()] == [2, 1, 1]
    encoder(NAMES[-1:]).zero_()
    torch.testing.assert_close(encoder(NAMES), expected)


def test_threads_share_one_encoder(encoder, expected, monkeypatch):
    monkeypatch.setattr(encoder._cache, "budget", 2 * expected[0].nbytes)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(encoder, [[name] for name in NAMES * 3]))
    torch.testing.assert_close(torch.cat(rows), expected.repeat(3, 1))


def test_the_callers_modes_change_nothing(encoder, expected):
    with torch.inference_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(encoder(NAMES[:4]), expected[:4])
    rows = encoder(NAMES)
    torch.testing.assert_close(rows, expected)
    assert not (rows.requires_grad or rows.is_inference())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_used_encoder_can_be_copied(clip_folder, tower, duplicate):
    tower["text_projection.weight"] = -tower["text_projection.weight"]
    encoder = TextEncoder(str(clip_folder), 512, tower, "cpu")
    rows = encoder(NAMES)
    torch.testing.assert_close(duplicate(encoder)(NAMES), rows)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "neither tokenizer.json"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "Expecting"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "'bert', not 'clip'"),
        (lambda folder: make_clip(folder, 768), "768 values, not 512"),
    ],
)
def test_a_bad_folder_says_what_would_work(folder, damage, cause):
    damage(folder)
    with pytest.raises(CheckpointError, match=f"{cause}.*text_encoder=.*text_embeddings="):
        TextEncoder(str(folder), 512, None, "cpu")(["cat"])


def test_a_tokenizer_must_fit_the_tower(clip_folder, tower):
    tower["text_model.embeddings.token_embedding.weight"] = torch.zeros(1000, 128)
    with pytest.raises(CheckpointError, match="tokens, and the weights 1000"):
        TextEncoder(str(clip_folder), 512, tower, "cpu")(["cat"])


def test_no_default_or_a_refused_one_says_what_would_work():
    with mock.patch("huggingface_hub.snapshot_download", side_effect=OSError("403 Forbidden")):
        for dim, cause in (512, "403 Forbidden"), (96, "96 values"):
            with pytest.raises(CheckpointError, match=f"{cause}.*text_encoder=.*text_embeddings="):
                TextEncoder(None, dim, None, "cpu")(["cat"])


def test_a_missing_transformers_names_the_extra(clip_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    encoder = TextEncoder(str(clip_folder), 512, None, "cpu")
    with pytest.raises(ImportError, match=r"pip install 'visionkern\[text\]'"):
        encoder(["cat"])
