"""A fleet and its nodes, as every format shows them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from .latest import Standing, started
from .reports import Check, Report
from .speed import Slowdown, Timing

VERDICTS = "mismatch", "error", "missing", "short", "slow", "unchecked", "pass"  # The worst comes first.


class Finding(NamedTuple):
    """One thing that is wrong with a node. Its text names no node, so that like findings can be folded."""

    verdict: str
    text: str
    rank: int | None = None


class Change(NamedTuple):
    what: str
    before: str
    after: str


@dataclass
class Node:
    name: str  # This is what the tables call it.
    scheduler_name: str  # This differs from `name` only where one job took a host for several nodes.
    host: str = ""
    standing: Standing = field(default_factory=Standing)
    others: list[Report] = field(default_factory=list)  # These are not from `verify`, and the latest comes first.
    timings: list[Timing] = field(default_factory=list)
    slowdowns: list[Slowdown] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # The worst comes first.
    bad: bool = False  # It fails the command, and should be taken out of service.
    changes: list[Change] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        if self.findings:
            return self.findings[0].verdict
        return "pass" if self.standing.latest else "unchecked"

    @property
    def reason(self) -> str:
        if not self.findings:
            return "" if self.standing.latest else "it has no verify report"
        more = len(self.findings) - 1
        return self.findings[0].text + (f" (and {more} more)" if more else "")

    @property
    def started(self) -> datetime | None:
        return started(self.standing.latest) if self.standing.latest else None

    @property
    def cases(self) -> Counter[str]:
        return count_cases(self.standing.checks)

    @property
    def processor(self) -> str:
        names = (check.hardware.name for check in self._checks if check.kind == "cpu" and not check.emulated)
        return next(filter(None, names), "")

    @property
    def accelerators(self) -> str:
        """As in "8 x NVIDIA H100"."""
        counts = Counter(check.hardware.name or check.kind for check in self.standing.devices)
        return ", ".join(f"{count} x {name}" for name, count in sorted(counts.items()))

    @property
    def driver(self) -> str:
        """A driver serves all devices of a kind, so the latest check of any of them names it."""
        drivers = {check.kind: check.driver for check in reversed(self._checks) if check.driver}
        return _listed(drivers.values())

    @property
    def torch(self) -> str:
        return _listed(report.torch for report in self.standing.reports or self.others[:1])

    @property
    def accelops(self) -> str:
        return _listed(report.accelops for report in self.standing.reports or self.others[:1])

    @property
    def slowdown(self) -> float | None:
        return max((each.factor for each in self.slowdowns), default=None)

    @property
    def _checks(self) -> list[Check]:
        current = [check for check in self.standing.checks if check.identity not in self.standing.gone]
        return current or [check for report in self.others for check in report.checks]


@dataclass
class Fleet:
    nodes: list[Node]  # The worst comes first.
    problems: list[str]  # These belong to no one node.
    unnamed: int = 0  # This many more nodes are missing, and no name is known for them.
    has_baseline: bool = False
    departed: list[str] = field(default_factory=list)  # Only the baseline has these nodes.

    @property
    def status(self) -> str:
        if any(node.verdict == "mismatch" for node in self.nodes):
            return "mismatch"
        return "error" if self.problems or any(node.bad for node in self.nodes) else "pass"

    @property
    def counts(self) -> dict[str, int]:
        found = Counter(node.verdict for node in self.nodes)
        found["missing"] += self.unnamed
        return {verdict: found[verdict] for verdict in VERDICTS}

    @property
    def superseded(self) -> int:
        return sum(node.standing.superseded for node in self.nodes)


def count_cases(checks: Iterable[Check]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for check in checks:
        for tally in check.tallies:
            counts[tally.status] += len(tally.cases)
    return counts


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def some(names: Iterable[str], most: int = 3) -> str:
    """The first few, and how many more there are."""
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _listed(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values) - {""}))
