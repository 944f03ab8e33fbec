"""Ultralytics' YOLO-World. Its layers have the names that ours do, so they borrow our `write` methods."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import csp, glue, text_guided
from ..nn.scratch import Scratch
from ..ops import detection
from .adapter import Adapter, is_eager, is_named, is_simple

_ACTIVATIONS = {"SiLU": "silu", "ReLU": "relu", "Identity": "none"}


class _Writer(Adapter):
    """Takes over inference on a CPU. On a GPU and in training, convolutions stay with the vendors."""

    def fits(self) -> bool:
        """Whether this layer and all inside it are built as our `write` expects."""
        raise NotImplementedError

    def handles(self, x: Tensor, *others: Any) -> bool:
        return glue.inferring_on_cpu(x) and x.ndim == 4 and self.fits()

    def run(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        return self.write(x, x.new_empty(self.shape_for(x)), Scratch(x)).movedim(3, 1)


def _channels_last(x: Tensor) -> Tensor:
    x = x.movedim(1, 3)
    return x if x.stride(3) == 1 else x.contiguous()


def _all(kind: type[_Writer], *layers: Any) -> bool:
    """Whether these may be written without being called."""
    return all(isinstance(x, kind) and _is_unhooked(x) and x.fits() for x in layers)


def _is_unhooked(layer: nn.Module) -> bool:
    own = vars(layer).get("forward")
    return glue.is_unhooked(layer) and (own is None or getattr(own, "__func__", None) is _Conv.forward_fuse)


def _is_frozen(norm: Any) -> bool:
    return is_named(norm, "BatchNorm2d") and not norm.training and norm.affine and norm.track_running_stats


class _Conv(_Writer):
    write: Callable[..., Tensor] = csp.ConvNorm.write
    shape_for: Callable[..., tuple[int, ...]] = csp.ConvNorm.shape_for

    @property
    def activation(self) -> str:
        return _ACTIVATIONS[type(self.act).__name__]

    def fits(self) -> bool:
        conv = self.conv
        return (
            is_named(conv, "Conv2d")
            and is_simple(conv)
            and 2 * conv.padding[0] + 1 == conv.kernel_size[0]
            and is_named(self.act, *_ACTIVATIONS)
            and ("bn" not in self._modules or _is_frozen(self.bn))
        )

    def run(self, x: Tensor) -> Tensor:
        x = _channels_last(x)
        return self.write(x, x.new_empty(self.shape_for(x))).movedim(3, 1)

    def forward_fuse(self, x: Tensor) -> Tensor:
        """What `fuse` makes `forward`, when it has removed the batch norm."""
        if is_eager(x) and "bn" not in self._modules and self.handles(x):
            return self.run(x)
        return self.host.forward_fuse(self, x)

    def _epilogue(self) -> tuple[Tensor | None, Tensor | None]:
        return csp.epilogue(self.conv, self.bn if "bn" in self._modules else None)


class _Bottleneck(_Writer):
    write: Callable[..., Tensor] = csp.Bottleneck.write

    @property
    def residual(self) -> bool:
        return self.add

    def fits(self) -> bool:
        return _all(_Conv, self.cv1, self.cv2)

    def shape_for(self, x: Tensor) -> tuple[int, ...]:
        return self.cv2.shape_for(x)


class _Split(_Writer):
    write: Callable[..., Tensor] = csp.CSPLayer.write
    write_parts: Callable[..., Tensor] = csp.SplitLayer.write_parts
    shape_for: Callable[..., tuple[int, ...]] = csp.SplitLayer.shape_for

    @property
    def half_width(self) -> int:
        return self.c

    def fits(self) -> bool:
        return _all(_Conv, self.cv1, self.cv2) and _all(_Bottleneck, *self.m)


class _Pooling(_Writer):
    write: Callable[..., Tensor] = csp.PyramidPooling.write
    shape_for: Callable[..., tuple[int, ...]] = csp.PyramidPooling.shape_for

    def fits(self) -> bool:
        return (
            _all(_Conv, self.cv1, self.cv2)
            and is_named(self.m, "MaxPool2d")
            and (self.m.kernel_size, self.m.stride, self.m.padding) == (5, 1, 2)
            and (getattr(self, "n", 3), getattr(self, "add", False)) == (3, False)
        )


class _Gate(Adapter):
    """Max-sigmoid attention, in training too: the pixels' products with every text are never stored."""

    def handles(self, x: Tensor, texts: Tensor) -> bool:
        return self.ec is None and texts.ndim == 3 and self.hc <= 256

    def gate(self, x: Tensor, texts: Tensor) -> Tensor:
        """[batch, height, width, heads, 1]."""
        features, guide = (each.unflatten(-1, (self.nh, self.hc)) for each in (x, self.gl(texts)))
        gate = detection.max_sigmoid_attention(features, guide, self.bias)
        return (gate.movedim(3, 1) * self.scale).movedim(1, 3)[..., None]

    def run(self, x: Tensor, texts: Tensor) -> Tensor:
        gate = self.gate(_channels_last(x), texts).movedim(3, 1)[:, :, None, ..., 0]
        return (self.proj_conv(x).unflatten(1, (self.nh, -1)) * gate).flatten(1, 2)


class _GuidedSplit(_Split):
    def handles(self, x: Tensor, *texts: Any) -> bool:
        gate = self.attn
        return (
            super().handles(x)
            and isinstance(gate, _Gate)
            and _is_unhooked(gate)
            and gate.handles(x, *texts)
            and _all(_Conv, gate.proj_conv)
        )

    def run(self, x: Tensor, texts: Tensor) -> Tensor:  # type: ignore[override]
        x = _channels_last(x)
        joined = self.write_parts(x, Scratch(x))
        *_, last, attended = joined.split(self.c, 3)
        heads = self.attn.proj_conv.write(last, attended).unflatten(3, (self.attn.nh, -1))
        heads.mul_(self.attn.gate(last, texts))
        return self.cv2.write(joined, x.new_empty(self.shape_for(x))).movedim(3, 1)


class _NormedContrast(Adapter):
    """The batch norm moves to the texts, which are far fewer than the pixels."""

    def handles(self, x: Tensor, texts: Tensor) -> bool:
        return glue.inferring(x) and x.dtype == torch.float32 and _is_frozen(self._modules.get("norm"))

    def run(self, x: Tensor, texts: Tensor) -> Tensor:
        scale, shift = csp.affine(self.norm)
        texts = text_guided.batched_texts(texts, len(x), x.shape[1])
        texts = F.normalize(texts, dim=2) * self.logit_scale.exp()
        weights, biases = (texts * scale).expand(len(x), -1, -1), (texts @ shift + self.bias)[..., None]
        return torch.baddbmm(biases, weights, x.flatten(2)).unflatten(2, x.shape[2:])


ADAPTERS: dict[str, type[Adapter]] = {
    "ultralytics.nn.modules.conv.Conv": _Conv,
    "ultralytics.nn.modules.block.Bottleneck": _Bottleneck,
    "ultralytics.nn.modules.block.C2f": _Split,
    "ultralytics.nn.modules.block.SPPF": _Pooling,
    "ultralytics.nn.modules.block.MaxSigmoidAttnBlock": _Gate,
    "ultralytics.nn.modules.block.C2fAttn": _GuidedSplit,
    "ultralytics.nn.modules.block.BNContrastiveHead": _NormedContrast,
}
