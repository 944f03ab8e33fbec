"""Makes a kernel a torch op, with its shape function, reference and gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..reference.capture import exporting, transforming, untraced
from . import backend
from .kernel import Kernel, as_tuple
from .memory import recycled
from .processors import Cpu, Gpu
from .selfcheck import trusted

# Gradients of the tensor arguments by name, from the outputs' gradients and the arguments in order.
Gradient = Callable[[Sequence[Tensor], dict[str, Any]], dict[str, Tensor | None]]

KERNELS: dict[str, Kernel] = {}  # of the ops that have one on some device

_library = torch.library.Library("visionkern", "DEF")


def define(
    schema: str,
    outputs: Callable[..., tuple[Tensor, ...]],
    reference: Callable[..., Any],
    gradient: Gradient | None = None,
    *,
    devices: Sequence[str] = ("cpu", "cuda"),
    strided: Sequence[str] = (),
    traceable: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Registers `torch.ops.visionkern.<name>` and returns a function that calls it.

    `outputs` checks the arguments and allocates the results; it serves real and fake tensors alike.
    `reference` takes the arguments by their names in the schema. It runs wherever `devices` lists no
    kernel. The kernels are `_C.<name>` and `_cuda.<name>`. They get each tensor with a dense last axis,
    except those named in `strided`.

    Exporters and tracers get the reference, so that their programs need only torch; or `traceable`, for one
    that branches on values. `torch.func` gets the reference of an op with a gradient, and any other's kernel.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.visionkern, name).default
    kernel = Kernel(op, outputs, reference, devices, strided)
    if devices:
        KERNELS[name] = kernel

    def run(*args: Any) -> Any:
        results = kernel.allocate(args)
        if not devices or (processor := processor_of(kernel, args)) is None:
            for result, value in zip(results, kernel.reference(args), strict=True):
                result.copy_(value)
        elif not results or results[0].numel():
            if not isinstance(processor, Gpu):
                results = tuple(map(recycled, results))
            kernel.launch(processor, args, results)
        return _unwrap(results)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: _unwrap(kernel.allocate(args)), lib=_library)
    if gradient is not None:
        _register_gradient(op, kernel.names, kernel.tensors, gradient)
    torch.library.register_vmap(op, partial(_looped, op, kernel), lib=_library)

    def call(*args: Any, **named: Any) -> Any:
        if not (exporting() or transforming()):
            return op(*args, **named)
        args = *args, *(named[name] for name in kernel.names[len(args) :])
        if exporting() or gradient is not None:
            return _unwrap(_in_plain_torch(kernel, traceable or reference, args))
        read = [i for i in kernel.tensors if i not in kernel.mutated and args[i] is not None]
        return op(*(x.detach() if i in read else x for i, x in enumerate(args)))

    return call


def names_on(kind: str) -> list[str]:
    """The ops that have a kernel for "cpu", or for "cuda"."""
    return [name for name, kernel in KERNELS.items() if kind in kernel.devices]


def processor_of(kernel: Kernel, args: Sequence[Any]) -> Cpu | Gpu | None:
    """Who runs this call. None leaves it to the reference."""
    processor = backend.processor_for(args[0].device)
    if processor is None or processor.kind not in kernel.devices:
        return None
    return None if isinstance(processor, Gpu) and not trusted(kernel, processor, args[0].dtype) else processor


def lacks_kernel(op: Any, args: Sequence[Any]) -> bool:
    """Whether it is an op of ours that its reference would run."""
    if op.namespace != "visionkern":
        return False
    return op._opname not in KERNELS or processor_of(KERNELS[op._opname], args) is None


def bound_kernel(op: Any, args: Sequence[Any], results: Sequence[Tensor]) -> Callable[[], object] | None:
    """The bare kernel of a call that was checked before, if it is one of ours and needs no copy."""
    kernel = KERNELS.get(op._opname) if op.namespace == "visionkern" else None
    if kernel is None or not kernel.can_bind(args) or (results and not results[0].numel()):
        return None
    processor = processor_of(kernel, args)
    return None if processor is None else kernel.bind(processor, args, results)


def recomputed(reference: Callable[..., Any]) -> Gradient:
    """The gradient of a reference whose memory is linear in its inputs, by running it again."""

    def gradient(grads: Sequence[Tensor], args: dict[str, Any]) -> dict[str, Tensor | None]:
        higher_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep apart the gradients of one tensor that is passed as several arguments.
            wanted = {
                name: x.view_as(x) for name, x in args.items() if isinstance(x, Tensor) and x.requires_grad
            }
            pairs = zip(as_tuple(reference(**args | wanted)), grads, strict=True)
            results, used = zip(
                *((result, grad) for result, grad in pairs if result.requires_grad), strict=True
            )
            found = torch.autograd.grad(results, list(wanted.values()), used, create_graph=higher_order)
        return dict(zip(wanted, found, strict=True))

    return gradient


def _in_plain_torch(kernel: Kernel, function: Callable[..., Any], args: Sequence[Any]) -> tuple[Tensor, ...]:
    """With the op's own checks, dtypes and layout."""
    dtypes = [result.dtype for result in untraced(kernel.allocate, args)]
    values = as_tuple(function(**dict(zip(kernel.names, args, strict=True))))
    return tuple(value.to(dtype).contiguous() for value, dtype in zip(values, dtypes, strict=True))


def _looped(op: Any, kernel: Kernel, info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    """The rule for `vmap`: one call for each of its elements."""
    if shared := [kernel.names[i] for i in kernel.mutated if axes[i] is None]:
        raise ValueError(f"{kernel.name} writes into {shared[0]}, so vmap must map over that too")
    calls = [
        as_tuple(op(*(x if axis is None else x.select(axis, i) for x, axis in zip(args, axes, strict=True))))
        for i in range(info.batch_size)
    ]
    results = tuple(map(torch.stack, zip(*calls, strict=True)))
    return _unwrap(results), 0 if results else None


def _register_gradient(op: Any, names: list[str], tensors: list[int], gradient: Gradient) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(inputs[i] for i in tensors))
        ctx.others = {name: inputs[i] for i, name in enumerate(names) if i not in tensors}

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = {names[i]: tensor for i, tensor in zip(tensors, ctx.saved_tensors, strict=True)}
        found = gradient(grads, {name: saved[name] if name in saved else ctx.others[name] for name in names})
        return tuple(
            found.get(name) if need else None for name, need in zip(names, ctx.needs_input_grad, strict=True)
        )

    torch.library.register_autograd(op, backward, setup_context=save, lib=_library)


def _unwrap(results: tuple[Tensor, ...]) -> Any:
    return results[0] if len(results) == 1 else results or None
