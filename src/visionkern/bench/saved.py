"""A run as JSON: the machine, and a row for each timing."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..data.fields import listed, name, number, numbered_lines, parse_json, read_text, required, whole
from .calls import Called
from .machine import DTYPES, Machine
from .measure import Timing


@dataclass(frozen=True)
class Run:
    machine: Machine
    timings: list[Timing]
    untimed: list[Called] = field(default_factory=list)  # a model's calls that have no timed case

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)


def read_run(path: Path) -> Run:
    """Of `--out`, `--json` or `--jsonl`."""
    text = read_text(path)
    try:
        saved = _parsed(text)
        machine, rows = _machine(required(saved, "machine")), listed(required(saved, "timings"), "timings")
        timings = []
        for place, row in enumerate(rows, 1):
            try:
                timings.append(_timing(row))
            except ValueError as error:
                raise ValueError(f"timing {place}: {error}") from None
        if not timings:
            raise ValueError("it has no timings")
    except ValueError as error:
        raise ValueError(f"{path}: {error}. `visionkern bench --out FILE.json` writes such a file") from None
    return Run(machine, timings)


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        try:
            machine, *timings = (parse_json(line) for _, line in numbered_lines(text))
        except ValueError:
            raise error from None
        return {"machine": machine, "timings": timings}


def _machine(saved: Any) -> Machine:
    texts: dict[str, Any] = {
        key: name(required(saved, key), key) for key in ("architecture", "backend", "device")
    }
    texts |= {key: str(saved.get(key) or "") for key in ("torch", "visionkern", "processor", "system")}
    read: dict[str, Any] = {
        "threads": whole(required(saved, "threads"), "threads"),
        "gflops": {key: _positive(rate, "gflops") for key, rate in _mapping(saved, "gflops").items()},
        "gb_per_s": _positive(required(saved, "gb_per_s"), "gb_per_s"),
        "cores": whole(saved.get("cores") or 0, "cores"),
        "memory_gb": number(saved.get("memory_gb") or 0, "memory_gb"),
        "versions": {key: str(value) for key, value in _mapping(saved, "versions").items()},
    }
    return Machine(**{**read, **texts})


def _timing(row: Any) -> Timing:
    """The first release saved only medians, each of which then counts as one turn."""
    read: dict[str, Any] = {key: name(required(row, key), key) for key in ("op", "shape", "dtype", "peer")}
    if read["dtype"] not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {read['dtype']!r}")
    read |= {key: _positive(required(row, key), key) for key in ("ours_ms", "peer_ms")}
    read["turns_ms"] = _turns(row.get("turns_ms") or [read["ours_ms"]], "turns_ms")
    peers = _mapping(row, "peer_turns_ms") or {read["peer"]: [read["peer_ms"]]}
    read["peer_turns_ms"] = {peer: _turns(turns, "peer_turns_ms") for peer, turns in peers.items()}
    for key, convert in ("calls", whole), ("share", number):
        read[key] = None if row.get(key) is None else convert(row[key], key)
    others = (each.name for each in fields(Timing) if each.name not in read)
    return Timing(**read, **{key: number(row.get(key) or 0, key) for key in others})  # type: ignore[arg-type]


def _mapping(record: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(found := record.get(key) or {}, dict):
        raise ValueError(f"{key} must be an object, not {found!r:.60}")
    return found


def _turns(values: Any, what: str) -> list[float]:
    if not listed(values, what):
        raise ValueError(f"{what} is empty")
    return [_positive(each, f"each of {what}") for each in values]


def _positive(value: Any, what: str) -> float:
    if (found := number(value, what)) <= 0:
        raise ValueError(f"{what} must be above 0, not {value!r:.60}")
    return found
