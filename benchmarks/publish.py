"""Shows the stored figures in the pages, each table between its two comments.

A column whose name ends in × holds ratios, and one whose name ends in % holds fractions.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

from benchmarks import chart

DOCS = Path(__file__).parents[1] / "docs"
FIGURES, PAGES = DOCS / "figures.json", (DOCS / "performance.md", DOCS / "kernel_figures.md")


def stored():
    return json.loads(FIGURES.read_text("utf-8")) if FIGURES.exists() else {}


def store(name, table):
    def rounded(value):
        return float(f"{value:.4g}") if isinstance(value, float) else value

    rows = [{column: rounded(value) for column, value in row.items()} for row in table["rows"]]
    text = json.dumps(stored() | {name: table | {"rows": rows}}, ensure_ascii=False, indent=1)
    # A line for each row, and not for each value.
    FIGURES.write_text(
        re.sub(r"\{\n[^{}]*\}", lambda found: " ".join(found[0].split()), text) + "\n", "utf-8"
    )


def cell(column, value):
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or isinstance(value, str):
        return value or ""
    if column.endswith("%"):
        return f"{value:.0%}"
    number = f"{value:.3g}" if value < 100 else f"{value:.0f}"
    return f"{number}×" if column.endswith("×") else number


def markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [[column.rstrip(" ×%") for column in columns], ["---"] * len(columns)]
    lines += [[cell(column, row.get(column)) for column in columns] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def conditions(figures):
    """A paragraph for each machine and set of versions that the tables come from."""
    groups = defaultdict(dict)
    for name, table in figures.items():
        versions = ", ".join(f"{package} {number}" for package, number in table["versions"].items())
        groups[table["machine"], versions][name] = table
    paragraphs = []
    for (machine, versions), tables in groups.items():
        rates = {
            unit: [table["peaks"][unit] for table in tables.values()]
            for unit in ("float32", "bfloat16", "memory")
        }
        low, high, memory = (f"{min(each)}–{max(each)}" for each in rates.values())
        which = "Every table" if len(groups) == 1 else ", ".join(f"`{name}`" for name in tables)
        paragraphs.append(
            f"{which}: {machine}; {versions}; last measured on {max(t['date'] for t in tables.values())}. "
            f"The peak rates were {low} GFLOP/s in float32, {high} in bfloat16, and {memory} GB/s.\n"
        )
    return "\n".join(paragraphs)


def filled(page, figures):
    def fill(found):
        body = conditions(figures) if found[1] == "conditions" else markdown(figures[found[1]]["rows"])
        return f"<!-- {found[1]} -->\n{body}<!-- end -->"

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", fill, page, flags=re.S)


def rewrite():
    figures = stored()
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), figures), "utf-8")
    (DOCS / "speed.svg").write_text(chart.drawn(figures), "utf-8")
