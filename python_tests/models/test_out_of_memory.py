"""Running out of memory is no image's fault."""

import errno
from unittest import mock

import pytest
import torch
from PIL import Image

from visionkern.apps import cli
from visionkern.data.errors import out_of_memory

IMAGE = Image.linear_gradient("L").convert("RGB")
BRIEF = {"max_new_tokens": 2, "on_error": "record"}


def allocate(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


def wrapped(*_, **__):
    try:
        raise MemoryError
    except MemoryError:
        raise ValueError("a.png: MemoryError") from None


FAILURES = [
    MemoryError(),
    allocate,
    wrapped,
    torch.OutOfMemoryError("CUDA"),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    OSError("out of memory when reading image file"),
    RuntimeError("can't start new thread"),
]


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("stage", ["steps.load_image", "florence2.decoder.Florence2Decoder.decode"])
def test_it_is_raised_and_never_recorded(florence, stage, failure):
    wanted = list(florence.predict_many([IMAGE], **BRIEF))
    with mock.patch(f"visionkern.models.{stage}", side_effect=failure):
        with pytest.raises((MemoryError, OSError, RuntimeError)) as raised:
            next(florence.predict_many([IMAGE] * 2, **BRIEF))
        assert out_of_memory(raised.value) is raised.value
    assert list(florence.predict_many([IMAGE], **BRIEF)) == wanted and florence.engine.pages_held == 0


def test_a_bad_image_is_still_one_in_a_retry_or_by_its_name(florence):
    try:
        raise MemoryError
    except MemoryError:
        results = list(florence.predict_many(["out of memory.png", b"no image"], **BRIEF))
    assert all(result.error for result in results)


@pytest.mark.parametrize("failure", FAILURES)
def test_the_command_line_says_it_in_one_line(capsys, failure):
    with mock.patch("visionkern.apps.run.main", side_effect=failure):
        assert cli.main(["run", "a.png"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "error: out of memory; try" in line
