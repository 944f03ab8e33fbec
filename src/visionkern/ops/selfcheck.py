"""Tries a kernel against its reference. It may be meeting its first GPU of this kind."""

from typing import Any

import torch
from torch import Tensor

from . import backend
from .checks import FLOATS
from .kernel import Kernel
from .processors import Cpu, Gpu


def trusted(kernel: Kernel, gpu: Gpu, dtype: torch.dtype) -> bool:
    """Whether the kernel passed its first check. A check synchronises, so none is made during a capture."""
    key = kernel.name, dtype
    if key not in gpu.verdicts:
        if gpu.is_capturing():
            return True
        if fault := find_fault(kernel, gpu, dtype):
            backend.fall_back(
                f"visionkern's {kernel.name} fails its check on {gpu.name} in {dtype}: {fault}; "
                "please report this with the output of `visionkern doctor`"
            )
        gpu.verdicts[key] = not fault
    return gpu.verdicts[key]


@torch.no_grad()
def find_fault(kernel: Kernel, processor: Cpu | Gpu, dtype: torch.dtype) -> str | None:
    """What is wrong with the kernel on its samples, if anything. The reference runs on the CPU."""
    from .cases import all_cases  # `import visionkern` does not wait for them

    cases = all_cases()[kernel.name]
    for sample in cases.samples(dtype):
        try:
            ours = [x.to(processor.device, copy=True) if isinstance(x, Tensor) else x for x in sample]
            results = kernel.allocate(ours)
            kernel.launch(processor, ours, results)
            got = [x.cpu() for x in (*results, *(ours[i] for i in kernel.mutated))]
        except torch.OutOfMemoryError:
            raise  # no fault of the kernel
        except RuntimeError as error:
            return str(error).partition("\n")[0]
        # In float32, the caller's choice of matmul precision would reach the reference.
        exact = [_widened(x) for x in sample] if cases.dtypes == FLOATS else sample
        for result, wanted in zip(
            got, (*kernel.reference(exact), *(exact[i] for i in kernel.mutated)), strict=True
        ):
            if wrong := _count_wrong(result, wanted, dtype):
                return f"{wrong} of {result.numel()} values differ from the reference's"
    return None


def _widened(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x


def _count_wrong(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> int:
    """Rounding stays far inside this tolerance, and a misplaced element far outside."""
    if not (got.is_floating_point() and dtype.is_floating_point and got.numel()):
        return int((got != wanted).sum())
    peak = float(wanted.nan_to_num(0, 0, 0).abs().max())
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps) * peak
    return got.numel() - int(got.float().isclose(wanted.float(), rtol=0, atol=tolerance).sum())
