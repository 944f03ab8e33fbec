"""torch's own layers that a scope would keep from a faster or a different path."""

from typing import Any

from .adapter import Adapter


class _Encoder(Adapter):
    def exemption(self, /, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *_: Any, **__: Any) -> str:
        if src_key_padding_mask is not None and self.use_nested_tensor and not self.training:
            return "torch skips its padding, and gives zeros there"
        return super().exemption()


ADAPTERS: dict[str, type[Adapter]] = {"torch.nn.modules.transformer.TransformerEncoder": _Encoder}
