"""From the names that a user types to timed cases."""

from collections.abc import Sequence
from difflib import get_close_matches

from ..ops.cases import Timed, all_cases


def cases_by_op() -> dict[str, Timed]:
    """Each op's first case, whose axes are those of `--shape`."""
    first: dict[str, Timed] = {}
    for cases in all_cases().values():
        for case in cases.timed:
            first.setdefault(case.op, case)
    return first


def ops_named(name: str) -> list[str]:
    """Those whose names hold it, or that go by it."""
    cases, typed = cases_by_op(), _typed(name)
    if found := [op for op, case in cases.items() if typed in op or typed in case.aliases]:
        return found
    if typed in all_cases():
        raise ValueError(f"{typed} has no timed case; `visionkern bench --list` shows the ops that have")
    near = get_close_matches(typed, [*cases, *(alias for case in cases.values() for alias in case.aliases)])
    hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(cases)}"
    raise ValueError(f"no op is named {name!r}; {hint}")


def case_named(name: str) -> Timed:
    """Of the one op that is meant. A backward pass must be asked for."""
    cases, found, typed = cases_by_op(), ops_named(name), _typed(name)
    exact = [op for op in found if typed in (op, *cases[op].aliases)]
    meant = exact or [op for op in found if not op.endswith("_backward")] or found
    if len(meant) > 1:
        raise ValueError(f"a shape is for one op, but {name!r} could be {', '.join(meant)}")
    return cases[meant[0]]


def among(cases: Sequence[Timed], names: Sequence[str]) -> list[Timed]:
    """Those of the named ops, or all if none is named."""
    wanted = {op for name in names for op in ops_named(name)}
    return [case for case in cases if case.op in wanted or not names]


def _typed(name: str) -> str:
    return name.strip().lower().replace("-", "_").rpartition(".")[2]  # as in vk.ops.nms
