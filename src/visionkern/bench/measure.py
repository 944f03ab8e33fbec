"""Times a case beside its fastest peer and its roofline bound."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from ..data.errors import first_line
from ..models.load import read_device
from ..ops import backend
from ..ops.cases import Peers, Timed
from .choose import case_named
from .machine import DTYPES, Machine, measure_machine
from .room import expect_room
from .timer import expect_seconds, time_calls

_HOPELESS = 3  # a peer that takes so many times as long as another is timed no further


@dataclass(frozen=True)
class Timing:
    """A row of `visionkern bench`.

    Attributes:
        peer: the fastest one.
        ours_ms: our median.
        peer_ms: the peer's.
        ratio: `peer_ms / ours_ms`.
        floor_ms: the roofline bound, which is the longer of the FLOPs and the bytes, each at its peak.
        ceiling_share: the fraction of peak, which is that bound over our time.
        spread: the interquartile range of our calls, over their median.
        peer_spread: the peer's.
        turns_ms: the median of each of our turns.
        peer_turns_ms: the same for each peer that was timed, by its name.
        calls: with `--model`, how often one prediction makes this call.
        share: with `--model`, those calls' fraction of its time in ops.
    """

    op: str
    shape: str
    dtype: str
    peer: str
    ours_ms: float
    peer_ms: float
    ratio: float
    floor_ms: float
    ceiling_share: float
    spread: float
    peer_spread: float
    flops: float
    bytes: float
    turns_ms: list[float]
    peer_turns_ms: dict[str, list[float]]
    calls: int | None = None
    share: float | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.shape, self.dtype


def time_op(
    op: str,
    shape: str | tuple[int, ...],
    dtype: str | torch.dtype = "float32",
    *,
    device: str | torch.device | None = None,
    compiled: bool = False,
    seconds: float = 0.5,
) -> Timing:
    """As `visionkern bench OP --shape SHAPE`. The first call also measures the machine's peak rates.

    Args:
        op: one of `visionkern bench --list`.
        shape: such as `"56x56x3x32,window=7"` or `(56, 56, 3, 32)`.
        dtype: float32, bfloat16 or float16.
        device: by default cuda where there is one, and otherwise cpu.
        compiled: whether torch.compile is a peer too.
        seconds: spent on each side.
    """
    expect_seconds(seconds)
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype}")
    example, where = case_named(op), usable_device(device)
    case = example.at(shape if isinstance(shape, str) else "x".join(map(str, shape)))
    expect_room(case, DTYPES[name], where, example)
    machine = _machine(where, name, torch.get_num_threads(), backend.current())
    return time_case(case, name, machine, compiled=compiled, seconds=seconds)


def usable_device(name: str | torch.device | None) -> torch.device:
    device = read_device(name)
    try:
        backend.processor_for(device) if device.type == "cpu" else backend.open_gpu(device)
    except (ImportError, RuntimeError) as error:
        raise ValueError(f"the kernels cannot run on {device}: {error}; 'cpu' always works") from None
    return device


def time_case(
    case: Timed, dtype: str, machine: Machine, *, compiled: bool = False, seconds: float = 0.5
) -> Timing:
    """With `compiled`, torch.compile is a peer too."""
    device = torch.device(machine.device)
    with _conditions(device):
        with device:
            work = case.make(DTYPES[dtype])
        work.ours()
        peers = {} if case.must_compile else dict(work.peers)
        if (compiled and case.may_compile) or case.must_compile:
            torch.compiler.reset()  # cases share code, and a second shape would be compiled as dynamic
            name, first = next(iter(work.peers.items()))
            peers[f"{name}, compiled"] = torch.compile(first)
        graph = device.type == "cuda" and not work.waits
        times = time_calls({"": work.ours} | _contenders(peers, graph), seconds=seconds, cuda_graph=graph)
    ours = times.pop("")
    peer = min(times, key=lambda name: times[name].ms)
    bound = machine.roofline_seconds(work.flops, dtype, work.bytes) * 1e3
    return Timing(
        op=case.op,
        shape=case.shape,
        dtype=dtype,
        peer=peer,
        ours_ms=ours.ms,
        peer_ms=times[peer].ms,
        ratio=times[peer].ms / ours.ms,
        floor_ms=bound,
        ceiling_share=bound / ours.ms,
        spread=ours.spread,
        peer_spread=times[peer].spread,
        flops=work.flops,
        bytes=work.bytes,
        turns_ms=ours.turns_ms,
        peer_turns_ms={name: each.turns_ms for name, each in times.items()},
    )


@contextmanager
def _conditions(device: torch.device) -> Iterator[None]:
    """Every run draws the same inputs, on which the time of NMS depends, and the caller's draws stay."""
    gpus = [device] if device.type == "cuda" else []
    with torch.no_grad(), torch.random.fork_rng(gpus), ExitStack() as stack:
        torch.default_generator.manual_seed(0)
        stack.callback(setattr, backend, "strict", backend.strict)
        backend.strict = True  # a fallback would be timed as the kernel
        if gpus:
            stack.enter_context(torch.cuda.device(device))
            torch.cuda.manual_seed(0)
            # TF32 would give the peer's float32 convolutions a lower precision than ours.
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False))
        yield


def _contenders(peers: Peers, graph: bool) -> Peers:
    """Those that run, and that a short heat does not rule out."""
    if len(peers) == 1:
        return peers
    best: dict[str, float] = {}
    for name, call in peers.items():
        try:
            best[name] = min(time_calls({name: call}, rounds=2, repeats=1, cuda_graph=graph)[name].turns_ms)
        except Exception as error:
            if not best and name == next(reversed(peers)):
                raise
            warnings.warn(f"the peer {name} is left out: {first_line(error)}", stacklevel=2)
    return {name: peers[name] for name in best if best[name] <= _HOPELESS * min(best.values())}


@cache
def _machine(device: torch.device, dtype: str, *_settings: object) -> Machine:
    return measure_machine(device, [dtype])
