"""A checkpoint's generation settings."""

from typing import Any

from ...data.checkpoint import Checkpoint
from ...engine.settings import SearchSettings
from ..config import from_keys, refuse_unapplied
from .config import Florence2Config

_RELEASED = {"num_beams": 3, "no_repeat_ngram_size": 3, "early_stopping": True}
_UNSET_MAX_LENGTH = 20  # transformers 4 wrote its own default into every config
# The rest of what changes the tokens of transformers' `generate`.
_UNAPPLIED: dict[str, Any] = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **{name: [] for name in ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")},
    **{name: [] for name in ("force_words_ids", "forced_decoder_ids", "constraints", "stop_strings")},
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("renormalize_logits", "token_healing"), False),
    "encoder_no_repeat_ngram_size": 0,
    "penalty_alpha": 0,
    "num_beam_groups": 1,
    "max_time": None,
}
_UNAPPLIED_SAMPLING = {"typical_p": 1, "min_p": 0, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def read_search(checkpoint: Checkpoint) -> tuple[SearchSettings, dict[str, Any]]:
    """The released defaults, under what the checkpoint sets. Microsoft's code reads only `text_config`.

    Also gives the settings that would go unapplied if a call turned sampling on.
    """
    config = checkpoint.config
    text, microsoft = Florence2Config.from_json(config).text, "dim_embed" in config["vision_config"]
    own = None if microsoft else checkpoint.json("generation_config.json")
    file, stored = ("generation_config.json", own) if own else ("config.json", config["text_config"])
    # A null turns a forced token off, and leaves any other setting as released.
    stored = {name: x for name, x in stored.items() if x is not None or name.startswith("forced_")}
    if isinstance(ends := stored.get("eos_token_id"), list) and len(ends) == 1:
        stored["eos_token_id"] = ends[0]
    ids = {name: getattr(text, name) for name in ("decoder_start_token_id", "bos_token_id", "eos_token_id")}
    refuse_unapplied(
        checkpoint, file, stored, _UNAPPLIED | (_UNAPPLIED_SAMPLING if stored.get("do_sample") else {})
    )

    # These two lengths count the start token.
    length = stored.get("max_length", _UNSET_MAX_LENGTH)
    most = min(1024 if length == _UNSET_MAX_LENGTH else length - 1, text.max_position_embeddings)
    lengths = {"max_new_tokens": most, "min_new_tokens": max(stored.get("min_length", 0) - 1, 0)}
    forced = {"forced_bos_token_id": text.bos_token_id, "forced_eos_token_id": text.eos_token_id}
    search = from_keys(SearchSettings, _RELEASED | lengths | forced | stored | ids)
    for token in *ids.values(), search.forced_bos_token_id, search.forced_eos_token_id:
        if token is not None and token not in range(text.vocab_size):
            raise ValueError(f"the token id {token} is outside its vocabulary of {text.vocab_size}")
    for name in "decoder_start_token_id", "eos_token_id":
        if stored.get(name, ids[name]) != ids[name]:
            raise checkpoint.error(
                f"its {file} sets {name} to {stored[name]!r:.60}, and its text_config to {ids[name]}; "
                "load a copy in which they agree"
            )
    idle = _UNAPPLIED_SAMPLING
    return search, {name: stored[name] for name in idle if stored.get(name) not in (None, idle[name])}
