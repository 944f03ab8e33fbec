"""What a job asks of its pictures, and all that decides the answers."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ..data.checkpoint import Checkpoint, stamp
from ..labelling.selection import Rules
from ..models.families import option_names
from ..models.source import Source, identify, resolved_name
from .journal import digest

_CHANGEABLE = "batch_size", "device", "memory"  # they change the speed, and answers only by rounding


@dataclass(frozen=True)
class Job:
    """Its paths are absolute, since a worker may have another working folder."""

    models: list[str]  # several vote on captions
    finding: dict[str, Any]  # the keywords of `identify`
    loading: dict[str, Any]  # of `build`
    options: dict[str, Any]  # and of `predict`
    task: str | None
    prompt: list[str] | None
    dpi: float
    rules: Rules | None  # of a job on captions
    clip: str | None
    previews: Path | None
    overwrite: bool
    captions: str | None = None
    phrase: str = ""  # of a caption, on which each model is tried first
    stills: Path | None = None  # where pages and frames are kept, for a format that names an image file
    commits: dict[str, str] | None = None  # of the hub's models, by hub id
    of_first_release: bool = False

    def on(self, device: str) -> "Job":
        return replace(self, loading=self.loading | {"device": device})

    def sources(self) -> list[Source]:
        return [identify(model, **self.finding, commits=self.commits) for model in self.models]

    def settings(self, sources: list[Source]) -> dict[str, Any]:
        """A job resumes only with these. Another name for the same model does not change them."""
        options = self.finding | self.loading | self.options | {"clip": self.clip}
        revision = options.pop("revision", None)
        aids = map(options.get, (*option_names("load_options", "predict_options", kind="model"), "clip"))
        files = [x.files for x in sources] + [
            Checkpoint(x) for x in aids if isinstance(x, str) and os.path.isdir(x)
        ]
        local = (x for x in files if isinstance(x, Checkpoint) or str(x) in self.models)
        return {
            "file of captions": self.captions,
            "model": " and ".join(resolved_name(model, revision) for model in self.models),
            "digest of weights and settings": digest(
                x.stamps() if isinstance(x, Checkpoint) else stamp(x) for x in local
            ),
            "task": self.task,
            "prompt": self.prompt,
            "previews": self.previews and str(self.previews),
            "dpi": self.dpi,
            **{name: value for name, value in options.items() if name not in _CHANGEABLE},
            **(asdict(self.rules) if self.rules else {}),
        }
