"""Runs each page's Python blocks and `visionkern` commands in order, as a reader would."""

import argparse
import glob
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import uvicorn
from accelerate.state import AcceleratorState
from fastapi.testclient import TestClient

from visionkern.apps.cli import main

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)
# Added to a command that has the word. They win over its own flags.
FLAGS = {
    "train": "--epochs 1 --batch-size 2 --image-size 64",
    "f1": "--max-new-tokens 8",
    "mask-f1": "--max-new-tokens 8",
    "more": "--threshold 0",
    "--track": "--every 5",
    "serve": "--port 0",
    "bench": "--seconds 0.01",
    "--captions": "--threshold 0 --image-threshold 0 --agree 1 --image-size 64",
}


class Block(NamedTuple):
    line: int
    runs: bool
    language: str
    code: str

    def commands(self):
        """Each line as its words, from `visionkern` on if it runs that."""
        for line in self.code.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            yield words[words.index("visionkern") :] if "visionkern" in words else words


def blocks_of(page):
    text = (ROOT / page).read_text("utf-8")
    return [Block(text.count("\n", 0, x.start(3)), not x[1], x[2], x[3]) for x in FENCE.finditer(text)]


def has_code(block):
    return block.language == "python" or (block.language == "sh" and "visionkern " in block.code)


EVERY_PAGE = [
    str(path.relative_to(ROOT)) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
]
PAGES = [page for page in EVERY_PAGE if any(map(has_code, blocks_of(page)))]


def parse(arguments):
    real = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args):
        real(parser, *args)
        sys.exit(0)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        with pytest.raises(SystemExit) as stopped:
            main(arguments)
        assert stopped.value.code == 0, arguments


def answer_one_request(server, _):
    with TestClient(server.config.app, "http://127.0.0.1") as client:
        image = {"image": Path("street.jpg").read_bytes()}
        assert client.post("/v1/predictions/upload", files=image).status_code == 200


def run(arguments):
    given = [path for word in arguments for path in (sorted(glob.glob(word)) if "*" in word else [word])]
    given += [flag for word in arguments for flag in FLAGS.get(word, "").split()]
    with mock.patch.object(uvicorn.Server, "run", answer_one_request), mock.patch("signal.signal"):
        try:
            assert main(given) == 0, arguments
        finally:
            AcceleratorState._reset_state(True)  # as in a new process


@pytest.fixture(scope="module")
def checked():
    """`doctor` reads no file, so one run serves every page."""
    return []


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs(page, hub, files, checked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    torch.set_num_threads(1)  # the models are too small for two to gain
    names = {}
    for block in blocks_of(page):
        if block.language == "python":
            code = compile("\n" * block.line + block.code, ROOT / page, "exec")  # tracebacks show the page
            if block.runs:
                exec(code, names)
        for program, *arguments in filter(None, block.commands() if block.language == "sh" else ()):
            if program == "visionkern" and block.runs and arguments not in checked:
                run(arguments)
                checked += [arguments] * (arguments[0] == "doctor")
            elif program == "visionkern":
                parse(arguments)
            elif arguments[:1] == ["examples/shapes.py"]:  # later lines read what it draws
                with mock.patch.object(sys, "argv", [*arguments, "--images", "1"]):
                    runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")


@pytest.mark.parametrize("page", EVERY_PAGE)
def test_no_block_escapes(page):
    """By an indent, or by another name for its language."""
    blocks = blocks_of(page)
    assert 2 * len(blocks) == (ROOT / page).read_text("utf-8").count("```")
    assert not {block.language for block in blocks} & {"", "py", "pycon", "bash", "shell", "console"}
