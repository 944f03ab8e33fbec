"""Downloads from the Hugging Face hub."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .errors import CheckpointError, first_line

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def is_hub_id(source: str) -> bool:
    """A folder of that name comes first."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not os.path.exists(source)


def download(repository: str, patterns: Iterable[str], revision: str | None = None) -> Path:
    """Fetches the files that match, if any do. The folder that holds them is named after their commit."""
    from huggingface_hub import snapshot_download  # slow to import
    from huggingface_hub.utils.tqdm import tqdm

    class Patient(tqdm):
        """Shows no progress bar for files that are cached or come at once."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1})

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No files matched")

    log = logging.getLogger("huggingface_hub._snapshot_download")
    log.addFilter(is_news)
    try:
        wanted = list(patterns)
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=wanted, tqdm_class=Patient)
        )
    except Exception as error:  # the hub's errors share no base, and change with its HTTP client
        raise CheckpointError(f"{repository}: {_advice(error, repository, revision)}") from None
    finally:
        log.removeFilter(is_news)


def _advice(error: Exception, repository: str, revision: str | None) -> str:
    from huggingface_hub import errors

    for cause in error, error.__cause__:
        if isinstance(cause, errors.GatedRepoError):
            return f"it is gated; accept its terms at https://huggingface.co/{repository}, and {_LOG_IN}"
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"it has no branch, tag or commit {revision!r}"
        if isinstance(cause, errors.RepositoryNotFoundError):
            return f"not a local folder, and not on the hub; check the name or, if it is private, {_LOG_IN}"
    said, given = first_line(error.__cause__ or error), "name, the revision" if revision else "name"
    return (
        f"not a local folder, and the hub did not give it ({said}); check the {given} and the network, "
        "or pass the path of a copy"
    )
