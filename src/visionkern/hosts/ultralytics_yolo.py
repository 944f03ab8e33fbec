"""Ultralytics' YOLO-World. Its blocks have the names that ours do, so they run our `forward` methods."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import csp, fusion, kinds, norms, text_guided
from ..nn.concat import Concat
from ..ops import max_sigmoid_attention
from ..runtime import gate
from ..runtime.gate import Kind
from .adapter import Replacement

_ACTIVATIONS = {"silu": kinds.SILU, "relu": Kind(nn.ReLU, free=("inplace",)), "none": kinds.IDENTITY}
_POOL = Kind(
    nn.MaxPool2d, kernel_size=5, stride=1, padding=2, dilation=1, return_indices=False, ceil_mode=False
)


class _Block(Replacement, fusion.Fusing):
    """`fused` takes its channels last. On a GPU and in training, convolutions stay with the host."""

    def fits(self) -> bool:
        """Whether this block and those inside it are built as `fused` expects."""
        raise NotImplementedError

    def handles(self, x: Tensor, *others: Any) -> bool:
        return gate.allows(x, cpu=True) and x.ndim == 4 and self.fits()

    def run(self, x: Tensor, *others: Any) -> Tensor:
        return self.fused(x.movedim(1, 3), *others).movedim(3, 1)


def _fit(adapter: type[_Block], *layers: Any) -> bool:
    return all(isinstance(layer, adapter) and gate.matches(layer, _BLOCK) for layer in layers)


_BLOCK = Kind(_Block, check=lambda block: block.is_current() and block.fits())


class _Conv(_Block):
    fuses = csp.ConvNorm.fuses

    def _activation(self) -> str | None:
        return next((name for name, kind in _ACTIVATIONS.items() if gate.matches(self.act, kind)), None)

    def fits(self) -> bool:
        return self._activation() is not None and ("bn" in self._modules) != ("forward" in vars(self))

    def fused(self, x: Tensor, *, residual: Tensor | None = None, **options: Any) -> Tensor:
        norm, activation = self._modules.get("bn"), str(self._activation())
        return fusion.conv(self.conv, x, norm, activation, shortcut=residual, **options)

    @gate.equals_forward
    def forward_fuse(self, x: Tensor) -> Tensor:
        """What `fuse` makes `forward`, when it has removed the batch norm."""
        return (
            self.run(x) if "bn" not in self._modules and self.handles(x) else self.host.forward_fuse(self, x)
        )


class _Bottleneck(_Block):
    fuses = ("out",)
    fused: Callable[..., Tensor] = csp.Bottleneck.forward

    @property
    def residual(self) -> bool:
        return self.add

    def fits(self) -> bool:
        return _fit(_Conv, self.cv1, self.cv2)


class _Split(_Block):
    fused: Callable[..., Tensor] = csp.CSPLayer.forward
    chain: Callable[..., Any] = csp.SplitLayer.chain

    @property
    def half_width(self) -> int:
        return self.c

    def fits(self) -> bool:
        return _fit(_Conv, self.cv1, self.cv2) and _fit(_Bottleneck, *self.m)


class _Pooling(_Block):
    fused: Callable[..., Tensor] = csp.PyramidPooling.forward

    @property
    def half_width(self) -> int:
        return getattr(self.cv1.conv, "out_channels", 0)

    def fits(self) -> bool:
        settings = getattr(self, "n", 3), getattr(self, "add", False)
        return _fit(_Conv, self.cv1, self.cv2) and gate.matches(self.m, _POOL) and settings == (3, False)


class _Gate(_Block):
    """Max-sigmoid attention, in training too: the pixels' dot products with every text are never stored."""

    fuses = ("out",)

    def fits(self) -> bool:
        return self.ec is None and self.hc <= 256 and _fit(_Conv, self.proj_conv)

    def handles(self, x: Tensor, *texts: Any) -> bool:
        return self.ec is None and self.hc <= 256 and _are_texts(*texts)

    def run(self, x: Tensor, texts: Tensor) -> Tensor:
        gates = self._gates(x.movedim(1, 3), texts)
        return text_guided.gated(self.proj_conv(x).movedim(1, 3), gates, None).movedim(3, 1)

    def fused(self, x: Tensor, texts: Tensor, *, out: Concat | None = None) -> Tensor:
        return text_guided.gated(fusion.call(self.proj_conv, x, out=out), self._gates(x, texts), out)

    def _gates(self, x: Tensor, texts: Tensor) -> Tensor:
        features, guide = (each.unflatten(-1, (self.nh, self.hc)) for each in (x, self.gl(texts)))
        return (max_sigmoid_attention(features, guide, self.bias).movedim(3, 1) * self.scale).movedim(1, 3)


class _GuidedSplit(_Split):
    fused: Callable[..., Tensor] = text_guided.TextGuidedCSPLayer.attended

    def fits(self) -> bool:
        return super().fits() and _fit(_Gate, self.attn)

    def handles(self, x: Tensor, *texts: Any) -> bool:
        return _are_texts(*texts) and super().handles(x)


def _are_texts(*given: Any) -> bool:
    return len(given) == 1 and given[0].ndim == 3


class _NormedContrast(Replacement):
    """The batch norm moves to the texts, which are far fewer than the pixels."""

    def handles(self, x: Tensor, texts: Tensor) -> bool:
        return gate.allows(x, (self._modules.get("norm"), kinds.BATCH_NORM)) and x.dtype == torch.float32

    def run(self, x: Tensor, texts: Tensor) -> Tensor:
        scale, shift = norms.affine(self.norm)
        texts = text_guided.batched_texts(texts, len(x), x.shape[1])
        texts = F.normalize(texts, dim=2) * self.logit_scale.exp()
        weights, biases = (texts * scale).expand(len(x), -1, -1), (texts @ shift + self.bias)[..., None]
        return torch.baddbmm(biases, weights, x.flatten(2)).unflatten(2, x.shape[2:])


ADAPTERS: dict[str, type[Replacement]] = {
    "ultralytics.nn.modules.conv.Conv": _Conv,
    "ultralytics.nn.modules.block.Bottleneck": _Bottleneck,
    "ultralytics.nn.modules.block.C2f": _Split,
    "ultralytics.nn.modules.block.SPPF": _Pooling,
    "ultralytics.nn.modules.block.MaxSigmoidAttnBlock": _Gate,
    "ultralytics.nn.modules.block.C2fAttn": _GuidedSplit,
    "ultralytics.nn.modules.block.BNContrastiveHead": _NormedContrast,
}
