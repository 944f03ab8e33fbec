"""Loads the encoders that we borrow from transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..data.checkpoint import Checkpoint
from ..data.errors import first_line
from ..extras import needs_extra


@contextmanager
def borrowing(checkpoint: Checkpoint) -> Iterator[Any]:
    """Gives the transformers package, without its progress bars. A failure inside names the checkpoint."""
    with needs_extra("text", checkpoint.source):
        import transformers
    logging = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # neither the hub's errors nor the tokenizers' share a base
        raise checkpoint.error(f"transformers cannot load it: {first_line(error)}") from error
    finally:
        if shown:
            logging.enable_progress_bar()
