"""Each op in plain PyTorch: its definition. Names and signatures are those of `visionkern.ops`.

These also take float64 and any device. They spend memory freely and check only indices.
"""

from importlib import import_module
from pkgutil import iter_modules

# Each module lists its public ops in its own `__all__`. Type checkers read `__init__.pyi`.
_modules = [import_module(f".{module.name}", __name__) for module in iter_modules(__path__)]
_public = {name: getattr(module, name) for module in _modules for name in getattr(module, "__all__", ())}
globals().update(_public)
__all__ = sorted(_public)
