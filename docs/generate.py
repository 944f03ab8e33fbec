"""MkDocs hooks: the pages that come from the repository's root, and each command's `--help`."""

import io
import os
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from mkdocs.structure.files import File, Files

from visionkern.apps.cli import main

ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: object) -> None:
    for page, source in {"index.md": "README.md", "CHANGELOG.md": "CHANGELOG.md"}.items():
        text = re.sub(r'(?<=[("])docs/', "", (ROOT / source).read_text("utf-8"))
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown: str, **_: object) -> str:
    if "<!-- help -->" not in markdown:
        return markdown
    commands = re.findall(r"\{(.*?)\}", _help())[0].split(",")
    sections = (f"## {command}\n\n```text\n{_help(command)}```\n" for command in commands)
    return markdown.replace("<!-- help -->", "\n".join(sections))


def _help(*command: str) -> str:
    printed = io.StringIO()
    with mock.patch.dict(os.environ, COLUMNS="100", NO_COLOR="1"), redirect_stdout(printed):
        with suppress(SystemExit):
            main([*command, "--help"])
        return printed.getvalue()
