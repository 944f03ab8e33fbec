"""Falcon's sizes, under the names of its config.json."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from ...data.checkpoint import VERSION_KEY
from ..config import from_keys
from . import FAMILY

PATCH = 16
# Upstream keeps OCR v1.5's recipe in its code. Its config.json differs from v1's in max_seq_len alone.
_OCR_V15_POSITIONS = 16384
OCR_V15 = {
    "max_image_size": 1536,
    "max_pixels": 10_035_200,
    "max_new_tokens": 8192,
    "prompts_by_kind": False,
}


@dataclass(frozen=True)
class FalconConfig:
    dim: int = 1024
    n_layers: int = 28
    n_heads: int = 16
    n_kv_heads: int = 8
    head_dim: int = 128
    ffn_dim: int = 3072
    vocab_size: int = 65536
    max_seq_len: int = 8192
    rope_theta: float = 10000
    norm_eps: float = 1e-5  # of the last norm alone
    perception_heads: bool = True
    coord_enc_dim: int = 512
    coord_dec_dim: int = 8192
    coord_out_dim: int = 2048
    size_enc_dim: int = 512
    size_dec_dim: int = 8192
    size_out_dim: int = 2048
    do_segmentation: bool = True
    segm_out_dim: int = 256
    num_segm_layers: int = 3
    # The recipe: the defaults of the options image_size, max_pixels and max_new_tokens, and OCR's prompt.
    max_image_size: int = 1024
    max_pixels: int = 1_003_520
    max_new_tokens: int | None = None  # None is the variant's own
    prompts_by_kind: bool = True  # or else it always asks for text

    def __post_init__(self) -> None:
        if self.head_dim % 4 or not 4 <= self.head_dim <= 256:
            raise ValueError(f"head_dim is {self.head_dim}, but must be a multiple of 4 up to 256")
        if self.n_kv_heads < 1 or self.n_heads % self.n_kv_heads:
            raise ValueError(f"its {self.n_kv_heads} key heads do not divide its {self.n_heads} query heads")
        if not (1 <= self.max_seq_len <= 1 << 20 and self.rope_theta > 0 and self.norm_eps >= 0):
            raise ValueError("max_seq_len must be 1 to 2^20, rope_theta above 0, and norm_eps at least 0")
        if not 32 <= self.max_image_size <= 8192:
            raise ValueError(f"max_image_size must be 32 to 8192, not {self.max_image_size}")

    @classmethod
    def of(cls, stored: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "FalconConfig":
        """Sizes come from the weights, since upstream's loader never reads them from config.json."""

        def rows(name: str) -> int:
            return len(tensors[f"{name}.weight"])

        def count(prefix: str) -> int:
            rests = (name.removeprefix(prefix) for name in tensors if name.startswith(prefix))
            return len({rest.split(".")[0] for rest in rests})

        heads, quarter, _ = tensors["freqs_cis_golden"].shape
        sizes: dict[str, Any] = {
            "dim": rows("norm"),
            "n_layers": count("layers."),
            "n_heads": heads,
            "n_kv_heads": (rows("layers.0.attention.wqkv") // (4 * quarter) - heads) // 2,
            "head_dim": 4 * quarter,
            "ffn_dim": rows("layers.0.feed_forward.w13") // 2,
            "vocab_size": rows("output"),
            "perception_heads": bool(count("coord_decoder.")),
            "do_segmentation": bool(count("proj_segm.")),
        }
        for head in ("coord", "size") if sizes["perception_heads"] else ():
            sizes[f"{head}_enc_dim"] = 2 * rows(f"{head}_encoder.embed")
            sizes[f"{head}_dec_dim"] = rows(f"{head}_decoder.w1")
            sizes[f"{head}_out_dim"] = rows(f"{head}_decoder.w2")
        if sizes["do_segmentation"]:
            sizes |= {"segm_out_dim": rows("conv_segm"), "num_segm_layers": 1 + count("proj_segm.layers.")}
        config = from_keys(cls, {**stored, **sizes})
        # What we save states its recipe.
        if config.perception_heads or config.max_seq_len < _OCR_V15_POSITIONS or VERSION_KEY in stored:
            return config
        return from_keys(cls, {**OCR_V15, **stored, **sizes})

    def to_json(self) -> dict[str, Any]:
        kind = "falcon_perception" if self.perception_heads else "falcon_ocr"
        return {"model_type": kind, "architectures": [FAMILY.architectures[kind]]} | asdict(self)
