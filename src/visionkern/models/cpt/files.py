"""A saved CPT: its settings in config.json, and the scorer and detector in folders beside it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_model, save_model
from torch import nn

from ...data.checkpoint import Checkpoint
from ...data.saving import write_config
from ..load import load
from ..predictor import Predictor
from . import MODEL_TYPE
from .florence2 import Florence2Scorer
from .regions import Detector
from .scorer import Scorer, TokenScorer
from .settings import Settings
from .vilt import ViltScorer

_SUPPLIED: dict[str, Any] = {scorer.kind: scorer for scorer in (ViltScorer, Florence2Scorer)}
_OWN_WEIGHTS = "scorer.safetensors"


def write(
    folder: Path, settings: Settings, scorer: Scorer, detector: Detector | None, asked: dict[str, Any]
) -> None:
    """`asked` holds the detector's prompt and options."""
    supplied = scorer if isinstance(scorer, TokenScorer) and type(scorer) in _SUPPLIED.values() else None
    config: dict[str, Any] = {"model_type": MODEL_TYPE, "settings": asdict(settings)}
    if supplied is not None:
        config["scorer"] = {"kind": supplied.kind, "image_size": supplied.image_size}
    else:
        config["scorer"] = {"kind": "module" if isinstance(scorer, nn.Module) else "function"}
    if isinstance(detector, Predictor):
        config["detector"] = asked
    try:
        write_config(folder, config)
    except TypeError as error:
        raise TypeError(f"detector_options can be saved only if they are JSON values: {error}") from None
    if supplied is not None:
        supplied.save(folder / "scorer")
    elif isinstance(scorer, nn.Module):
        save_model(scorer, str(folder / _OWN_WEIGHTS))
    if isinstance(detector, Predictor):
        detector.save(folder / "detector")


def read(
    checkpoint: Checkpoint,
    device: str | torch.device | None,
    dtype: torch.dtype,
    scorer: Scorer | None = None,
    detector: Detector | None = None,
) -> dict[str, Any]:
    """The arguments of `CPT`."""
    config = checkpoint.config
    whole = all(isinstance(config.get(name), dict) for name in ("settings", "scorer"))
    if config.get("model_type") != MODEL_TYPE or not whole:
        raise checkpoint.error("this is not a folder that CPT.save wrote; a scorer's own goes to its class")
    arguments = config["settings"] | {"detector": detector}
    arguments["scorer"] = _read_scorer(checkpoint, device, dtype, scorer)
    if detector is None and (stored := config.get("detector")):
        arguments["detector"] = load(checkpoint.path("detector"), device=device, dtype=dtype)
        arguments |= {"detector_prompt": stored.get("prompt"), "detector_options": stored.get("options")}
    return arguments


def _read_scorer(
    checkpoint: Checkpoint, device: str | torch.device | None, dtype: torch.dtype, given: Scorer | None
) -> Scorer:
    stored = checkpoint.config["scorer"]
    if (kind := stored.get("kind")) in _SUPPLIED:
        if given is not None:
            raise checkpoint.error(f"it holds its own {_SUPPLIED[kind].__name__}; leave scorer= out")
        folder = checkpoint.path("scorer")
        return _SUPPLIED[kind](folder, device=device, dtype=dtype, image_size=stored.get("image_size"))
    if given is None or (kind == "module" and not isinstance(given, nn.Module)):
        raise checkpoint.error(f"its scorer is your own {kind}; give one to vk.cpt.CPT.load as scorer=")
    if kind == "module" and isinstance(given, nn.Module):
        try:
            load_model(given, checkpoint.path(_OWN_WEIGHTS))
        except (OSError, RuntimeError, SafetensorError) as error:
            cause = " ".join(str(error).split())
            raise checkpoint.error(f"{_OWN_WEIGHTS} does not load into this scorer: {cause:.300}") from None
    return given
