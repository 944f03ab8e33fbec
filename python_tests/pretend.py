"""Counts what a call would ask of a GPU, while the CPU runs it.

A storage is on the pretend device if it holds weights, was uploaded, or was written by an op that read one.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from visionkern.engine.stepper import Stepper
from visionkern.runtime import device, graph, recorder, replay

_READS = {"cpu", "item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}


@dataclass
class Counts:
    launches: Counter = field(default_factory=Counter)  # kernels and copies, by name, outside any graph
    graphs: int = 0  # launched, apart from decode steps
    steps: int = 0
    step_launches: int = 0
    captures: int = 0
    waits: Counter = field(default_factory=Counter)
    downloaded: int = 0  # bytes
    peak: int = 0  # bytes that are allocated on the device at once, outside graphs


def _tensors(*values):
    return [x for x in recorder.leaves(values) if isinstance(x, torch.Tensor)]


class Pretend:
    def __init__(self, module):
        self.counts, self._inside, self._stepping = Counts(), 0, False
        self._resident, self._host = {}, {}  # by storage: its bytes; or the ops that made it
        self._played, self._replaying = set(), False
        for x in *module.parameters(), *module.buffers():
            self.put(x)

    def put(self, x, nbytes=None):
        storage = x.untyped_storage()
        self._resident.setdefault(StorageWeakRef(storage), storage.nbytes() if nbytes is None else nbytes)
        return x

    def has(self, x):
        return StorageWeakRef(x.untyped_storage()) in self._resident

    def launch(self, name):
        if self._stepping:
            self.counts.step_launches += 1
        else:
            self.counts.launches[name] += 1

    def saw(self, op, args, result):
        given, made = _tensors(args), _tensors(result)
        known = {StorageWeakRef(x.untyped_storage()) for x in given}
        fresh = [x for x in made if StorageWeakRef(x.untyped_storage()) not in known]
        traits, name = recorder._traits(op), op.name()
        works = not (traits.allocates or traits.reshapes) and bool(fresh or traits.mutated)
        if self._inside:
            for x in (*fresh, *given) if any(map(self.has, given)) else ():
                self.put(x, 0)
        elif not any(map(self.has, given)):
            # Until an op on the device reads it, nothing tells where it was meant to be.
            before = {step for key in known for step in self._host.get(key, ())}
            for x in (*fresh, *(given[:1] if traits.mutated else ())):
                self._host[StorageWeakRef(x.untyped_storage())] = before | (
                    {(name, object())} if works else {None}
                )
        else:
            for x in (x for x in given if x.ndim and not self.has(x)):
                if (steps := self._host.pop(StorageWeakRef(x.untyped_storage()), None)) is None:
                    self.counts.waits[f"a blocking upload for {name}"] += 1
                for step in filter(None, steps or ()):
                    self.launch(step[0])
                self.put(x)
            for x in fresh:
                self.put(x)
            if works:
                self.launch(name)
            if traits.opaque and not (name == "aten::index.Tensor" and given[-1].dtype != torch.bool):
                self.counts.waits[name] += 1
            self._resident = {key: size for key, size in self._resident.items() if not key.expired()}
            self.counts.peak = max(self.counts.peak, sum(self._resident.values()))

    @contextmanager
    def _hidden(self):
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1

    @contextmanager
    def counting(self):
        pretend, self.counts = self, Counts()
        real = {"play": replay.Program.__call__, "step": Stepper.__call__, "upload": device.upload}
        real |= {"download": device.Download.__init__, "record": graph.record}

        class Ops(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                result = op(*args, **kwargs or {})
                if not (pretend._inside and pretend._replaying):
                    pretend.saw(op, [args, list((kwargs or {}).values())], result)
                return result

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if (
                    getattr(function, "__name__", "") in _READS
                    and not pretend._inside
                    and pretend.has(args[0])
                ):
                    pretend.counts.waits[function.__name__] += 1
                    with pretend._hidden():
                        return function(*args, **kwargs or {})
                return function(*args, **kwargs or {})

        def play(program):
            self._replaying = program in self._played
            self.counts.captures += not self._replaying
            self._played.add(program)
            self.counts.step_launches += self._stepping
            self.counts.graphs += not self._stepping
            with self._hidden():
                outputs = real["play"](program)
            for x in _tensors(outputs):
                self.put(x, 0)
            return outputs

        def record(*args):
            self.counts.captures += 1
            return real["record"](*args)

        def step(stepper, samplers):
            self.counts.steps, self._stepping = self.counts.steps + 1, True
            real["step"](stepper, samplers)
            self._stepping = False

        def upload(values, _, out=None, **options):
            self.launch("upload")
            with self._hidden():
                host = torch.as_tensor(values)
                return self.put(host.clone() if out is None else out.copy_(host.clone()))

        def download(made, tensors):
            self.counts.downloaded += sum(x.nbytes for x in tensors)
            self.counts.launches["download"] += len(tensors)
            self.counts.waits["download"] += 1
            with self._hidden():
                real["download"](made, tensors)
            for x in made._copies:
                self._resident.pop(StorageWeakRef(x.untyped_storage()), None)

        with ExitStack() as stack:
            for home, name, stand_in in (
                (replay.Program, "__call__", play),
                (Stepper, "__call__", step),
                (device.Download, "__init__", download),
                (graph, "record", record),
                (graph, "is_watched", lambda: False),
                *((module, "upload", upload) for module in _users_of(real["upload"])),
            ):
                stack.enter_context(mock.patch.object(home, name, stand_in))
            with Reads(), Ops():
                yield self.counts


def _users_of(function):
    ours = (module for name, module in list(sys.modules.items()) if name.startswith("visionkern."))
    return [module for module in ours if vars(module).get(function.__name__) is function]
