import dataclasses
import re
import shutil
import zipfile

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import visionkern as vk
from visionkern.data.errors import CheckpointError
from visionkern.data.pickled import read_pickled
from visionkern.models.yolo_world.config import YoloWorldConfig
from visionkern.models.yolo_world.released import read_released

from ..peers.yolo_world import CLASSES, pretend_classes

TINY = YoloWorldConfig(widths=[16, 32, 64, 128, 256], class_width=80)
HEAD = "bbox_head.head_module"


@pytest.fixture(scope="module")
def official_files(ultralytics, yolo_files, clip_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("official")
    return {
        v: ultralytics.to_official(path, folder / f"v{v}.pth", clip_folder) for v, path in yolo_files.items()
    }


@pytest.fixture(scope="module")
def released(yolo_files):
    return read_released(str(yolo_files[2]))


@pytest.fixture(scope="module")
def theirs(ultralytics, yolo_files):
    return ultralytics.state_dict(yolo_files[2])


@pytest.fixture(scope="module")
def official(official_files):
    return dict(read_pickled(official_files[2])["state_dict"])


@pytest.fixture
def read(tmp_path):
    def save_and_read(content, name="model.pt"):
        torch.save(content, tmp_path / name)
        return read_released(str(tmp_path / name))

    return save_and_read


def as_module(tensors, **attributes):
    """A tree of modules with that state dict."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *parents, leaf = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, torch.nn.Module())
            module = getattr(module, parent)
        module.register_buffer(leaf, tensor)
    for name, value in attributes.items():
        setattr(root, name, value)
    return root


def without(tensors, pattern):
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


def assert_same(found, expected):
    assert found.config == expected.config
    torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("version", [1, 2])
def test_an_ultralytics_file_gives_its_tensors_and_vocabulary(ultralytics, yolo_files, version):
    found, peer = read_released(str(yolo_files[version])), ultralytics.state_dict(yolo_files[version])
    assert found.config == dataclasses.replace(TINY, version=version)
    assert len(found.tensors) == len(without(peer, r"dfl|num_batches_tracked"))
    assert {(x.dtype, x.requires_grad) for x in found.tensors.values()} == {(torch.float16, False)}
    shift = version == 1
    for ours, name in {
        "backbone.9.cv2.bn.running_var": "9.cv2.bn.running_var",
        "top_down.0.attn.bias": "12.attn.bias",
        "top_down.1.attn.gl.weight": "15.attn.gl.weight",
        "downsample.1.conv.weight": f"{19 + shift}.conv.weight",
        "bottom_up.0.m.0.cv1.conv.weight": f"{18 + shift}.m.0.cv1.conv.weight",
        "heads.2.box.2.bias": f"{22 + shift}.cv2.2.2.bias",
        "heads.1.embed.0.conv.weight": f"{22 + shift}.cv3.1.0.conv.weight",
        "heads.0.contrast.logit_scale": f"{22 + shift}.cv4.0.logit_scale",
    }.items():
        assert torch.equal(found.tensors[ours].float(), peer[f"model.{name}"])
    assert found.tensors["heads.0.contrast.bias"].shape == (1,)
    assert found.tensors["heads.0.contrast.logit_scale"].shape == ()
    assert (found.names, found.text_tower) == (CLASSES, None)
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(
        ultralytics.forward(yolo_files[version], images, found.text_embeddings),
        ultralytics.forward(yolo_files[version], images),
    )


@pytest.mark.parametrize("version", [1, 2])
def test_an_official_file_gives_the_same_and_its_clip(yolo_files, official_files, clip_folder, version):
    found = read_released(str(official_files[version]))
    assert_same(found, read_released(str(yolo_files[version])))
    assert (found.names, found.text_embeddings) == (None, None)
    clip = without(load_file(clip_folder / "model.safetensors"), r"^(?!text_)")
    torch.testing.assert_close(found.text_tower, clip, rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_the_oracle_finds_some_tens_of_things(ultralytics, yolo_files, photos, tmp_path, version):
    photos[version].save(tmp_path / "photo.png")
    boxes, scores, class_ids = ultralytics.predict(yolo_files[version], tmp_path / "photo.png")
    assert 10 <= len(boxes) < 200
    assert len(scores.unique()) > 0.9 * len(scores)
    assert len(class_ids.unique()) > 1


def test_sizes_are_read_from_the_shapes(ultralytics, tmp_path):
    found = read_released(str(ultralytics.save_untrained("yolov8m-worldv2.yaml", tmp_path / "m.pt")))
    assert found.config == YoloWorldConfig(widths=[48, 96, 192, 384, 576], depth=2, class_width=192)
    assert (found.names, found.text_embeddings) == (None, None)  # its classes were never set


def test_folded_norms_become_identities(ultralytics, yolo_files, released, tmp_path):
    fused = read_released(str(ultralytics.save_fused(yolo_files[2], tmp_path / "fused.pt")))
    assert (fused.config, fused.names) == (released.config, released.names)
    assert fused.tensors.keys() == released.tensors.keys()

    def run(tensors, layer, x):
        norm = [tensors[f"{layer}.bn.{k}"].float() for k in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv2d(x, tensors[f"{layer}.conv.weight"].float()), *norm, eps=1e-3)

    for layer in "backbone.1", "top_down.0.attn.proj_conv", "heads.2.embed.1":
        x = torch.randn(1, fused.tensors[f"{layer}.conv.weight"].shape[1], 5, 5)
        expected = run(released.tensors, layer, x)
        torch.testing.assert_close(run(fused.tensors, layer, x), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.module."])
def test_bare_state_dicts(read, released, theirs, official, prefix):
    for tensors in theirs, official:
        assert_same(read({prefix + name: tensor for name, tensor in tensors.items()}), released)


def test_the_suffix_does_not_matter(yolo_files, released, theirs, tmp_path):
    assert_same(read_released(shutil.copy(yolo_files[2], str(tmp_path / "a.safetensors"))), released)
    save_file(theirs, tmp_path / "b.pt")
    assert_same(read_released(str(tmp_path / "b.pt")), released)


def test_averaged_weights_are_preferred(read, released, theirs):
    raw = {name: tensor + 1 for name, tensor in theirs.items()}
    assert_same(read({"model": as_module(raw), "ema": as_module(theirs)}), released)
    assert_same(read({"model": None, "ema": theirs}), released)


def test_a_whole_module_with_a_pickled_clip(read, released, theirs):
    with pretend_classes("clip.model", "CLIP", base=torch.nn.Sequential) as (clip,):
        vocabulary = {"names": CLASSES, "txt_feats": released.text_embeddings[None]}
        model = as_module(theirs, clip_model=clip(torch.nn.Linear(2, 2)), **vocabulary)
        found = read(torch.nn.ModuleDict({"module": model}))
    assert_same(found, released)
    assert found.names == CLASSES


@pytest.mark.parametrize(
    ("names", "rows", "expected"),
    [
        ({1: "dog", 0: "cat"}, 2, ["cat", "dog"]),
        (["cat", ""], 2, ["cat", ""]),
        ({0: "cat", 1: "dog"}, 80, None),
        ({0: "cat", 5: "dog"}, 2, None),
        (["cat", "dog"], 3, ["cat", "dog", " "]),
        (None, 2, ["class0", "class1"]),
    ],
)
def test_a_vocabulary_needs_one_embedding_a_name(read, theirs, names, rows, expected):
    embeddings = F.normalize(torch.randn(1, rows, 512), dim=2).half()
    found = read({"model": as_module(theirs, names=names, txt_feats=embeddings)})
    assert found.names == expected
    torch.testing.assert_close(found.text_embeddings, embeddings[0].float() if expected else None)


def test_a_background_whose_name_ultralytics_dropped(ultralytics, yolo_files, photos, tmp_path):
    model = vk.load(ultralytics.save_named(yolo_files[2], tmp_path / "named.pt", CLASSES[:-1]))
    photos[0].save(tmp_path / "photo.png")
    boxes, _, class_ids = ultralytics.predict(yolo_files[2], tmp_path / "photo.png")
    result, kept = model.predict(photos[0]), class_ids < len(CLASSES) - 1
    assert model.vocabulary == CLASSES[:-1] and torch.equal(result.class_ids, class_ids[kept]) and kept.any()
    torch.testing.assert_close(result.boxes, boxes[kept], rtol=0, atol=0.05)


def test_a_file_without_names_has_those_that_ultralytics_gives_it(ultralytics, tmp_path):
    path = ultralytics.save_named(ultralytics.make(tmp_path, classes=80), tmp_path / "yolov8n-world.pt", None)
    assert vk.load(path).vocabulary == ultralytics.names(path)


def test_an_official_file_as_a_legacy_pickle(ultralytics, yolo_files, released, tmp_path):
    path = ultralytics.to_official(yolo_files[2], tmp_path / "old.pth", legacy=True)
    assert not zipfile.is_zipfile(path)
    assert_same(read_released(path), released)


@pytest.mark.parametrize(("classes", "names"), [(("cat", "dog"), ["cat", "dog"]), (("cat",), ["0", "1"])])
def test_tuned_prompts_are_the_vocabulary(read, official, classes, names):
    tensors = without(official, "text_model") | {"embeddings": torch.randn(2, 512)}
    found = read({"state_dict": tensors, "meta": {"dataset_meta": {"classes": classes}}})
    assert (found.names, found.text_tower) == (names, None)
    assert torch.equal(found.text_embeddings, tensors["embeddings"])


@pytest.mark.parametrize(
    ("entries", "name", "size"),
    [
        ({"train_args": {"imgsz": 320}}, "best.pt", 320),
        ({"train_args": {"imgsz": [480, 1000]}}, "best.pt", 1024),
        ({"train_args": {"imgsz": None}}, "run1280.pt", 640),
        ({"meta": {"cfg": "lr = 1\nimg_scale = (\n    1280,\n    1280,\n)\n"}}, "epoch_5.pth", 1280),
        ({}, "l_stage2-b3e3dc3f.pth", 1280),
    ],
)
def test_the_image_size_is_that_of_training(read, theirs, entries, name, size):
    assert read({"model": theirs, **entries}, name).config.image_size == size


@pytest.mark.parametrize(
    ("yaml", "cause"),
    [("yolov8n.yaml", "plain YOLO"), ("yolov8n-seg.yaml", "segmentation"), ("yoloe-11n.yaml", "YOLOE")],
)
def test_other_ultralytics_models_are_refused_by_name(ultralytics, tmp_path, yaml, cause):
    with pytest.raises(CheckpointError, match=rf"other\.pt: .*{cause}"):
        read_released(str(ultralytics.save_untrained(yaml, tmp_path / "other.pt")))


@pytest.mark.parametrize(
    ("removed", "added", "cause"),
    [
        ("logit_scale", f"{HEAD}.cls_contrasts.0.conv.weight", "re-parameterised"),
        (None, "adapter.0.weight", "MLP adapter"),
        (None, f"{HEAD}.seg_preds.0.2.weight", "segmentation"),
        (None, "neck.reduce_layers.0.conv.weight", "have no neck.reduce_layers"),
        (None, "embeddings", r"prompt embeddings are \[1\]"),
        ("guide_fc", None, "efficient neck"),
        (r"cls_contrasts.*norm", None, "mixes"),
        (r"stage3\.0", None, "backbone.5.conv are missing"),
        ("attn_block.bias", "neck.top_down_layers.0.attn_block.bias", "not 32 wide"),
        ("text_projection", None, "not transformers' CLIP"),
        (".", "encoder.weight", "such as encoder.weight.*config.json"),
        (".", None, "neither a model nor a state dict"),
    ],
)
def test_other_state_dicts_are_refused_by_name(read, official, removed, added, cause):
    tensors = without(official, removed or "^$") | ({added: torch.ones(1)} if added else {})
    with pytest.raises(CheckpointError, match=rf"pytorch_model\.bin: .*{cause}"):
        read(tensors, "pytorch_model.bin")


@pytest.mark.parametrize("content", [None, [1], torch.ones(2), {1: torch.ones(2)}, {"model": "yolov8s.yaml"}])
def test_other_pickles_are_refused(read, content):
    with pytest.raises(CheckpointError, match=r"model\.pt: it "):
        read(content)


def test_another_activation_is_refused(read, theirs):
    model = as_module(theirs)
    model.get_submodule("model.0").act = torch.nn.ReLU()
    with pytest.raises(CheckpointError, match="activation is ReLU"):
        read({"model": model})
