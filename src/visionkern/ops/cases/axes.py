"""A timed case's shape as text, such as "2x56x56x3x32,window=7".

The names come from the function that builds the case. After its dtype, its positional parameters are the
axes, and its keywords are the options. A first axis named `batch` may be left out, and is then 1.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

MAX_SIZE = 2**31 - 1

Values = dict[str, Any]
_SWITCHES = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


class Axes:
    def __init__(self, build: Callable[..., object]) -> None:
        _, *parameters = inspect.signature(build).parameters.values()
        self.names = [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]
        self.options = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
        self._batched = self.names[0] == "batch"

    def __str__(self) -> str:
        names = ("[batch x] " if self._batched else "") + " x ".join(self.names[self._batched :])
        return ", ".join([names, *(f"{name}={str(value).lower()}" for name, value in self.options.items())])

    def read(self, text: str, usual: Values | None = None) -> Values:
        """Every axis and option. Text that has only names changes those values of `usual`."""
        words = re.findall(r"[^\s,;()\[\]]+", re.sub(r"\s*=\s*", "=", text.lower()))
        sizes = [size for word in words if "=" not in word for size in re.split("[x×*]", word) if size]
        named = [word.partition("=") for word in words if "=" in word]
        if named and not sizes and usual:
            values = dict(usual)
        elif len(self.names) - self._batched <= len(sizes) <= len(self.names):
            padded = zip(self.names, ["1", *sizes][-len(self.names) :], strict=True)
            values = {name: self._value(name, size) for name, size in padded} | self.options
        else:
            raise ValueError(f"it has {len(sizes)} size{'s' * (len(sizes) != 1)}")
        for name, _, value in named:
            if name not in values:
                raise ValueError(f"there is no axis or option {name!r}")
            values[name] = self._value(name, value)
        return values

    def write(self, values: Values) -> str:
        """The shortest text of them, so that one shape has one name."""
        sizes = [values[name] for name in self.names if name != "batch" or values[name] != 1]
        changed = {name: values[name] for name, usual in self.options.items() if values[name] != usual}
        return shape(*sizes, **changed)

    def _value(self, name: str, text: str) -> Any:
        default = self.options.get(name, 1)
        if isinstance(default, str):
            return text
        if isinstance(default, bool):
            if text not in _SWITCHES:
                raise ValueError(f"{name} must be true or false, not {text!r}")
            return _SWITCHES[text]
        least = min(default, 1)
        if not (re.fullmatch("-?[0-9]{1,10}", text) and least <= int(text) <= MAX_SIZE):
            raise ValueError(f"{name} must be a whole number from {least} to {MAX_SIZE}, not {text!r:.40}")
        return int(text)


def shape(*sizes: int, **options: object) -> str:
    named = (f"{name}={str(value).lower()}" for name, value in options.items())
    return ",".join(["x".join(map(str, sizes)), *named])


def need(condition: object, rule: str) -> None:
    """For a case whose axes depend on each other."""
    if not condition:
        raise ValueError(rule)
