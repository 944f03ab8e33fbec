"""YOLO-World against ultralytics, on random-weight checkpoints that it wrote."""

import pytest
import torch
import torch.nn.functional as F

import visionkern as vk

versions = pytest.mark.parametrize("version", [1, 2])


def assert_same_outputs(got, wanted):
    torch.testing.assert_close(got[0], wanted[0], rtol=0, atol=0.05)
    torch.testing.assert_close(got[1], wanted[1], rtol=0, atol=1e-4)


def assert_same_detections(result, boxes, scores, class_ids):
    """Scores within the tolerance of each other may come in either order."""
    assert len(result.boxes) == len(boxes) > 0
    torch.testing.assert_close(result.scores, scores, rtol=0, atol=1e-4)
    same = (result.boxes[:, None] - boxes).abs().amax(2) <= 0.05
    same &= ((result.scores[:, None] - scores).abs() <= 1e-4) & (result.class_ids[:, None] == class_ids)
    assert same.any(0).all() and same.any(1).all()


def parts(result):
    return result.boxes, result.scores, result.class_ids


def batch_of(photos, size):
    pixels = [
        torch.frombuffer(bytearray(photo.resize(size).tobytes()), dtype=torch.uint8) for photo in photos
    ]
    return torch.stack(pixels).view(len(photos), size[1], size[0], 3).movedim(3, 1).contiguous() / 255


@versions
def test_each_instruction_set_gives_ultralytics_outputs(
    cpu_backend, ultralytics, yolo_files, photos, version
):
    images, texts = batch_of(photos[:2], (224, 160)), F.normalize(torch.randn(19, 512), dim=1)
    with torch.no_grad():
        got = vk.load(yolo_files[version]).module(images, texts)
    assert_same_outputs(got, ultralytics.forward(yolo_files[version], images, texts))


@pytest.mark.parametrize(("size", "version"), [("s", 1), ("s", 2), ("m", 2), ("l", 1), ("x", 2)])
def test_each_released_size(ultralytics, photos, tmp_path, size, version):
    path, images = ultralytics.make(tmp_path, size, version), batch_of(photos[1:2], (384, 320))
    module, texts = vk.load(path).module, F.normalize(torch.randn(80, 512), dim=1)
    wanted = ultralytics.forward(path, images, texts)
    path.unlink()
    with torch.no_grad():
        assert_same_outputs(module(images, texts), wanted)


@versions
def test_the_trainable_module_with_a_vocabulary_for_each_image(ultralytics, yolo_files, photos, version):
    images, texts = batch_of(photos[:2], (96, 128)), F.normalize(torch.randn(2, 7, 512), dim=2)
    module = vk.load(yolo_files[version]).module
    boxes, scores = module(images, texts)
    assert_same_outputs((boxes, scores), ultralytics.forward(yolo_files[version], images, texts))
    (boxes.mean() + scores.sum()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in module.parameters())


@versions
@pytest.mark.parametrize("size", [(451, 300), (333, 777), (1280, 960), (2011, 1300), (90, 64)])
def test_predict_finds_what_ultralytics_does(ultralytics, yolo_files, photos, tmp_path, version, size):
    photos[size[0] % 3].resize(size).save(path := tmp_path / "photo.png")
    result = vk.load(yolo_files[version]).predict(path, threshold=0.15)
    assert_same_detections(result, *ultralytics.predict(yolo_files[version], path, conf=0.15))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"image_size": 310, "threshold": 0.05}, {"imgsz": 310, "conf": 0.05}),
        ({"image_size": (512, 256), "threshold": 0.1}, {"imgsz": (256, 512), "conf": 0.1}),
        ({"canvas": "full"}, {"rect": False}),
        ({"threshold": 0.05, "max_detections": 20}, {"conf": 0.05, "max_det": 20}),
        ({"class_agnostic": True, "iou_threshold": 0.1}, {"agnostic_nms": True, "iou": 0.1}),
    ],
)
def test_options_mean_what_ultralytics_do(ultralytics, yolo_files, photos, tmp_path, ours, theirs):
    photos[2].save(path := tmp_path / "photo.jpg")
    result = vk.load(yolo_files[2]).predict(path, **ours)
    assert_same_detections(result, *ultralytics.predict(yolo_files[2], path, **theirs))


@versions
def test_an_official_file_gives_the_same(ultralytics, yolo_files, clip_folder, photos, tmp_path, version):
    official = ultralytics.to_official(yolo_files[version], tmp_path / "official.pth", clip_folder)
    first, second = (
        vk.load(path, text_encoder=clip_folder).predict(photos[1], ["dog", "sofa"], threshold=0.02)
        for path in (yolo_files[version], official)
    )
    assert len(first.boxes) and first == second


@versions
@pytest.mark.parametrize("background", [False, True])
def test_reparameterised_equals_plain(yolo_files, clip_folder, photos, tmp_path, version, background):
    plain, names = vk.load(yolo_files[version], text_encoder=clip_folder), ["cat", "a red kite", "cup"]
    folded = plain.reparameterize(names, background=background)
    folded.save(tmp_path)
    reloaded, images = vk.load(tmp_path), batch_of(photos[:1], (160, 128))
    assert not any(".bn." in name for name in reloaded.module.state_dict())
    for options in {"threshold": 0.1}, {"threshold": 0.1, "multi_label": True}:
        result = reloaded.predict(photos[1], **options)
        assert result == folded.predict(photos[1], names, **options)
        assert_same_detections(
            result, *parts(plain.predict(photos[1], names, background=background, **options))
        )
    assert_same_outputs(reloaded.module(images), plain.module(images, reloaded.module.texts))


@versions
@pytest.mark.parametrize("multi_label", [False, True])
def test_the_cuda_kernels_replay_the_cpus_detections(gpu, yolo_files, photos, version, multi_label):
    options = {"image_size": 64, "threshold": 0.01, "max_detections": 20, "multi_label": multi_label}
    model = vk.load(yolo_files[version], device=gpu, dtype="float32")
    for _ in range(2):
        model.predict(photos[2], **options)
    got = model.predict(photos[1], **options)
    (graph,) = model._state.graphs._graphs.values()
    assert graph.replays
    with vk.ops.backend.use("reference"):
        assert_same_detections(got, *parts(vk.load(yolo_files[version]).predict(photos[1], **options)))


@versions
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_narrow_dtype_errs_no_more_than_twice_plain_torch(yolo_files, photos, version, dtype):
    images, texts = batch_of(photos[:1], (128, 128)), F.normalize(torch.randn(9, 512), dim=1)
    exact = vk.load(yolo_files[version]).module(images, texts)
    module = vk.load(yolo_files[version], dtype=dtype).module
    rough = module(images.to(dtype), texts.to(dtype))
    with torch.no_grad():
        ours = module(images.to(dtype), texts.to(dtype))
    for got, plain, wanted in zip(ours, rough, exact, strict=True):
        assert (got - wanted).abs().mean() < 2 * (plain - wanted).abs().mean()
