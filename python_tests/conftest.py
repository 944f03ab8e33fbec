from unittest import mock

import hypothesis
import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import visionkern as vk
from visionkern.models import load
from visionkern.ops import backend as backends

from .backends import CUDA, GPUS, KERNELS, STAND_IN, running_on
from .gpu_check.wheels import ULTRALYTICS, absence
from .peers import detr, florence2, roberta, yolo_world

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
backends.strict = True
THREADS = torch.get_num_threads()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if "cuda" in (param for param in params if isinstance(param, str)):
            item.add_marker("gpu")
    # The longest tests go first, so that neither process is left waiting for the other at the end.
    items.sort(key=lambda item: item.path.parent.name not in ("installs", "train", "jobs", "server"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(THREADS)  # ultralytics lowers it, which changes the order of later tests' sums


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu_unless_asked():
    with mock.patch.object(load, "default_device", lambda: "cpu"):
        yield


@pytest.fixture(params=KERNELS)
def kernels(request):
    """Each instruction set that this processor has, the emulated cards, and a GPU if there is one."""
    with running_on(request.param):
        yield request.param


@pytest.fixture(params=["reference", *KERNELS])
def backend(request):
    """The reference as well."""
    with running_on(request.param):
        yield request.param


@pytest.fixture(params=[name for name in ["reference", *KERNELS] if name not in CUDA])
def cpu_backend(request):
    """Those that check indices before they start."""
    with running_on(request.param):
        yield request.param


@pytest.fixture(params=CUDA)
def cuda_kernels(request):
    with running_on(request.param):
        yield request.param


@pytest.fixture(params=CUDA)
def gpu(request):
    """A device on which whole models run the CUDA kernels."""
    emulated = STAND_IN if request.param == "cuda" else request.param
    with running_on(emulated) if emulated else torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield "cpu" if emulated else "cuda"


@pytest.fixture(params=GPUS)
def real_gpu(request):
    """For what no emulator can show."""
    if STAND_IN:
        pytest.skip("needs a real GPU")
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def photos():
    """Public-domain photos of three shapes."""
    return [
        Image.fromarray(np.asarray(getattr(skimage.data, name)()))
        for name in ("astronaut", "chelsea", "coffee")
    ]


@pytest.fixture(scope="session")
def florence_peer(tmp_path_factory):
    """A tiny checkpoint's folder, with transformers' model and processor of it."""
    folder = tmp_path_factory.mktemp("florence2")
    return folder, *florence2.make(folder, florence2.TINY, florence2.small_tokenizer(), padding=5)


@pytest.fixture(scope="session")
def florence(florence_peer):
    return vk.load(florence_peer[0])


@pytest.fixture(scope="session")
def detr_peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    return folder, *detr.make(folder)


@pytest.fixture(scope="session")
def roberta_peer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roberta")
    return folder, *roberta.make(folder)


@pytest.fixture(scope="session")
def falcon_peers(tmp_path_factory):
    """For each variant, a tiny checkpoint's folder, with falcon-perception's model and tokenizer of it."""
    from .peers import falcon  # imports Triton, which only these tests need

    folders = {variant: tmp_path_factory.mktemp(variant) for variant in falcon.VARIANTS}
    return {
        variant: (folder, *falcon.make(folder, variant, falcon.TINY)) for variant, folder in folders.items()
    }


@pytest.fixture(scope="session")
def falcon(falcon_peers):
    return vk.load(falcon_peers["perception"][0])


@pytest.fixture(scope="session")
def ultralytics():
    if reason := absence(*ULTRALYTICS):
        pytest.skip(reason)
    with yolo_world.Oracle() as oracle:
        yield oracle


@pytest.fixture(scope="session")
def yolo_files(ultralytics, tmp_path_factory):
    """For each version, a tiny Ultralytics checkpoint whose vocabulary is `yolo_world.CLASSES`."""
    folder = tmp_path_factory.mktemp("yolo_world")
    return {version: ultralytics.make(folder, "n", version) for version in (1, 2)}


@pytest.fixture(scope="session")
def clip_folder(tmp_path_factory):
    return yolo_world.make_clip(tmp_path_factory.mktemp("clip"))
