"""Runs pytest, with the arguments given, on the tests that are marked `gpu`, and prints a tally as JSON."""

import json
import os
import re
import sys
from collections import Counter

import pytest

from .runner import SKIPPED

OPTIONS = "-q", "-m", "gpu and not hub", "-p", "hypothesispytest", "-p", "no:cacheprovider", "--tb=short"


class Tally:
    def __init__(self):
        self.files, self.passed, self.skipped, self.lacking = Counter(), 0, Counter(), {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        """Files of other tests import the server's packages and the like, which no GPU test needs."""
        report = yield
        lacked = report.failed and re.search(r"No module named '(\w+)'\s*$", report.longreprtext)
        if lacked and lacked[1] not in ("visionkern", "python_tests", "benchmarks"):
            self.lacking[collector.nodeid] = lacked[1]
            report.outcome, report.longrepr = "skipped", (collector.nodeid, 0, lacked[0])
            # pytest keeps the half-run module, and a file that imports from it would fail with another error.
            sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
        return report

    def pytest_collection_finish(self, session):
        self.files.update(item.nodeid.partition("::")[0] for item in session.items)

    def pytest_runtest_logreport(self, report):
        self.passed += report.passed and report.when == "call"
        if report.skipped:
            self.skipped[report.longrepr[2].removeprefix("Skipped: ")] += 1


def main(arguments):
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # another machine's plugins may change what passes
    tally, listing = Tally(), "--collect-only" in arguments
    status = pytest.main([*OPTIONS, *arguments], [tally])
    rows = [{"outcome": "skipped", "tests": count, "why": why} for why, count in tally.skipped.items()]
    if tally.lacking:
        why = f"need {', '.join(sorted(set(tally.lacking.values())))}"
        rows.append(
            {"outcome": "skipped", "unread files": len(tally.lacking), "why": why, "of": tally.lacking}
        )
    found = {"tests": tally.files.total(), "files": tally.files} if listing else {"tests": tally.passed}
    for row in [found] * (listing or not status) + rows:
        print(json.dumps(row))
    return status or (0 if listing or tally.passed else SKIPPED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
