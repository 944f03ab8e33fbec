"""A stage's records as a table that fits the end of a terminal. The JSON Lines file has all of them."""

from collections import Counter

MOST_ROWS, MOST_CHARACTERS = 95, 11_500
BAD = "FAILED", "LATE"


def table(records):
    ends = [each for each in records if "outcome" in each]
    width = max(len(end["job"]) for end in ends)
    rows = [row for end in ends for row in _rows(end, records, width)]
    # If there are too many, the last of those that passed go first.
    ranked = sorted(range(len(rows)), key=lambda i: (rows[i][0] not in BAD, rows[i][0] != "skipped"))
    mark, kept = "rehearsal " * records[0]["rehearsal"], sorted(ranked[:MOST_ROWS])
    lines = [f"{mark}{rows[i][1]}"[: min(180, MOST_CHARACTERS // len(kept))] for i in kept]
    counts = Counter(end["outcome"] for end in ends)
    verdicts = Counter(x["figures"]["verdict"] for x in records if "verdict" in x.get("figures", ()))
    total = mark + ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    total += f"; targets: {verdicts['met']} met, {verdicts['missed']} missed" * bool(verdicts)
    return "\n".join([*lines, total + f"; {len(rows) - len(kept)} rows not shown" * (len(rows) > len(kept))])


def _rows(end, records, width):
    """The outcome and text of a job and of its figures. The first of those stands in for its last words."""
    found = [each["figures"] for each in records if each["job"] == end["job"] and "figures" in each]
    note = _described(found.pop(0)) if found and end["outcome"] not in BAD else end["note"]
    yield end["outcome"], f"{end['job']:<{width}} {end['outcome']:<7} {end['seconds']:3.0f} s  {note}"
    for figures in found:
        yield figures.get("outcome"), f"  {_described(figures)}"


def _described(figures):
    """Texts speak for themselves, and numbers get their names."""
    words = []
    for name, value in figures.items():
        if isinstance(value, str):
            words.append(value)
        elif isinstance(value, int | float):
            words.append(f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}")
    return " ".join(words)
