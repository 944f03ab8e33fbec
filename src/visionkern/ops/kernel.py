"""One op's two ways to fill its results: its compiled kernel and its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .processors import Cpu, Gpu


class Kernel:
    def __init__(
        self,
        op: Any,
        outputs: Callable[..., tuple[Tensor, ...]],
        reference: Callable[..., Any],
        devices: Sequence[str],
        strided: Sequence[str],
    ) -> None:
        arguments = op._schema.arguments
        self.name = op._schema.name.partition("::")[2]
        self.names = [argument.name for argument in arguments]
        self.tensors = [i for i, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
        self._dense = [i for i in self.tensors if self.names[i] not in strided]
        self.mutated = [i for i in self.tensors if arguments[i].alias_info]
        self._outputs, self._reference, self.devices = outputs, reference, devices

    def allocate(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        device = args[0].device
        for i in self.tensors:
            if args[i] is not None and args[i].device != device:
                raise ValueError(
                    f"{self.name} needs its tensors on one device, but {self.names[0]} is on {device} "
                    f"and {self.names[i]} is on {args[i].device}"
                )
        return self._outputs(*args)

    def reference(self, args: Sequence[Any]) -> tuple[Tensor, ...]:
        return as_tuple(self._reference(**dict(zip(self.names, args, strict=True))))

    def launch(self, processor: Cpu | Gpu, args: Sequence[Any], results: Sequence[Tensor]) -> None:
        dense = list(args)
        for i in self._dense:
            if (x := args[i]) is not None and not _has_dense_rows(x):
                dense[i] = x.contiguous()
        self.bind(processor, dense, results)()
        for i in self.mutated:
            torch.autograd.graph.increment_version(args[i])

    def can_bind(self, args: Sequence[Any]) -> bool:
        return all(args[i] is None or _has_dense_rows(args[i]) for i in self._dense)

    def bind(
        self, processor: Cpu | Gpu, args: Sequence[Any], results: Sequence[Tensor]
    ) -> Callable[[], object]:
        """A call that runs the kernel on whatever these tensors then hold."""
        passed = list(args)
        for i in self.tensors:
            if args[i] is not None:
                passed[i] = to_dlpack(args[i])
        return processor.bind(self.name, results, passed)


def _has_dense_rows(x: Tensor) -> bool:
    return x.stride()[-1] == 1 or x.shape[-1] == 1


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    return () if results is None else results if isinstance(results, tuple) else (results,)
