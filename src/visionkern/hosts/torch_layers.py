"""torch's own layers that a scope would keep from a faster or a different path."""

from typing import Any

import torch

from ..nn.multihead import try_attending
from ..runtime import gate
from ..runtime.scope import bare, note
from .adapter import Adapter


class _Attention(Adapter):
    def forward(self, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.host.forward(self, *inputs, **named)
        return bare(self._attend, *inputs, **named)

    def _attend(self, *inputs: Any, **named: Any) -> Any:
        out = try_attending(self, *inputs, **named) if gate.has_own_forward(self.host) else "it is patched"
        note(self, "multi-head attention", out if isinstance(out, str) else "")
        return self.host.forward(self, *inputs, **named) if isinstance(out, str) else (out, None)


class _Encoder(Adapter):
    def exemption(
        self, /, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *_: Any, **__: Any
    ) -> str:
        if src_key_padding_mask is not None and self.use_nested_tensor and not self.training:
            return "torch skips its padding, and gives zeros there"
        return super().exemption()


ADAPTERS: dict[str, type[Adapter]] = {
    "torch.nn.modules.activation.MultiheadAttention": _Attention,
    "torch.nn.modules.transformer.TransformerEncoder": _Encoder,
}
