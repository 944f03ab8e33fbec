"""Does some code touch tensors only through torch's Python functions, which a scope sees?

TorchScript and C++ extensions do not, and neither may whatever is not on the lists here. Such code is opaque.
"""

import dis
import functools
import inspect
import sys
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as every_module

# Their functions are taken on trust, and the methods of their layers are read. A scope sees one thread.
_PACKAGES = {"torch", "torchvision", "timm", "transformers", "numpy", "visionkern", *sys.stdlib_module_names}
_PACKAGES -= {"_thread", "_ctypes", "concurrent", "ctypes", "multiprocessing", "queue", "threading"}
# These take a tensor without telling torch's modes. So does `Tensor(x)`.
_UNSEEN = {
    "FloatTensor",
    "Parameter",
    "Variable",
    "compile",
    "fork",
    "func",
    "nested",
    "script",
    "set_",
    "to_dlpack",
}
_GLOBAL_HOOKS = every_module._global_forward_hooks, every_module._global_forward_pre_hooks


def has_opaque_code(module: nn.Module) -> bool:
    """In its `forward`, or in the methods and functions that this names."""
    cls: Any = type(module)
    return isinstance(module, torch.jit.ScriptModule) or _is_opaque(cls, cls.forward)


def has_opaque_parts(module: nn.Module) -> bool:
    """Among its hooks, and the functions that it holds."""
    hooks = module._forward_hooks, module._forward_pre_hooks, *_GLOBAL_HOOKS
    if any(hooks) and any(_reaches(hook, set()) for table in hooks for hook in table.values()):
        return True
    own = vars(module).values()
    return any(map(callable, own)) and any(_reaches(x, set()) for x in own if callable(x))


@functools.lru_cache(4096)
def _is_opaque(cls: type, forward: Any) -> bool:
    """`forward` is part of the key, since people patch it."""
    if cls.__module__.startswith("torch._dynamo"):
        return True
    pending, named, visited = ["forward", "__call__"], set[str](), set[int]()
    for name in pending:
        for base in cls.__mro__:
            method = vars(base).get(name)
            method = getattr(method, "__func__", None) or getattr(method, "fget", method)
            if not callable(method) or _home(method).startswith(("torch.nn.modules.", "visionkern.")):
                continue
            inner = inspect.unwrap(method)
            if _reaches(method, visited) or (
                isinstance(inner, FunctionType) and _uses_opaque(inner, visited)
            ):
                return True
            pending += (found := _names(getattr(inner, "__code__", None)) - named)
            named |= found
    return False


def _reaches(value: Any, visited: set[int], names: frozenset[str] = frozenset()) -> bool:
    """Whether a use of it may lead to opaque code. Of a Python module, only `names` are used."""
    if isinstance(value, ModuleType):
        used = (name for name in names if name in vars(value))
        return not _is_listed(value.__name__) and (
            "__getattr__" in vars(value) or any(_reaches(vars(value)[x], visited, names - {x}) for x in used)
        )
    if type(value) in (list, tuple, dict):
        members = value.values() if type(value) is dict else value
        return any(_reaches(x, visited) for x in islice(members, 1000) if callable(x))
    if not callable(value) or isinstance(value, nn.Module) or id(value) in visited:
        return False
    if isinstance(value, functools.partial):
        return any(_reaches(x, visited) for x in (value.func, *value.args, *value.keywords.values()))
    if isinstance(value, MethodType):
        return _reaches(value.__func__, visited)
    if isinstance(value, torch.jit.ScriptFunction) or _home(value).startswith("torch._dynamo"):
        return True
    if _is_listed(_home(value)):
        return False
    visited.add(id(value))
    if isinstance(value, FunctionType):
        return _uses_opaque(value, visited)
    cls = value if isinstance(value, type) else type(value)
    parts = (getattr(x, "__func__", x) for x in vars(cls).values())
    methods = [x for x in parts if isinstance(x, FunctionType)]
    # A layer is judged where it is called. With no method in Python, an object is a compiled one.
    return not issubclass(cls, nn.Module) and (not methods or any(_reaches(x, visited) for x in methods))


def _uses_opaque(function: FunctionType, visited: set[int]) -> bool:
    names = _names(function.__code__)
    if names & _UNSEEN or ("Tensor" in names and "isinstance" not in names):
        return True
    if not _is_listed(_home(function)) and (_imports_others(function) or _writes_through_views(function)):
        return True
    held = [function.__globals__[name] for name in names if name in function.__globals__]
    held += [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
    return any(_reaches(x, visited, names) for x in held)


def _imports_others(function: FunctionType) -> bool:
    return any(x.opname == "IMPORT_NAME" and not _is_listed(x.argval) for x in dis.get_instructions(function))


def _writes_through_views(function: FunctionType) -> bool:
    """Whether these copy follows from a map's layout, so a write to their result might miss the map."""
    names = _names(function.__code__)
    return bool(names & {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}) and (
        any(name.endswith("_") and not name.endswith("__") for name in names)
        or any(
            x.opname.startswith(("STORE_SUBSCR", "STORE_SLICE", "INPLACE_"))
            or (x.opname == "BINARY_OP" and x.argrepr.endswith("="))
            for x in dis.get_instructions(function)
        )
    )


def _is_filled(cell: Any) -> bool:
    return bool(cell > CellType())  # an empty cell is the least, and no contents are compared


@functools.lru_cache(4096)
def _names(code: CodeType | None) -> frozenset[str]:
    if code is None:
        return frozenset()
    return frozenset(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _home(value: Any) -> str:
    """`functools.wraps` copies a function's `__module__`."""
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return str(getattr(value, "__module__", None) or type(value).__module__)


def _is_listed(module: str) -> bool:
    return module.partition(".")[0] in _PACKAGES
