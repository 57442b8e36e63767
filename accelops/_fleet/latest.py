"""What still counts of one node's runs.

The runs are taken from the latest back. A result counts unless a later run repeated that case on that device, so runs
of different operators add up, and a narrow pass hides no other failure. Runs of the same second all count.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from .record import FAILED
from .reports import Check, Report, Scope, indexed

Run = Sequence[Report]  # These are the reports of one node's ranks in one launch.


class _Subject(NamedTuple):
    """A case is repeated only by a run that agrees in all of this."""

    backend: str
    identity: str
    isa: str  # Another instruction set runs other kernels on the same processor.
    seed: int
    op: str
    dtype: str


@dataclass
class Standing:
    """What counts, with the latest first."""

    reports: list[Report] = field(default_factory=list)  # Something of each of these counts.
    troubled: list[Report] = field(default_factory=list)  # The problems of these count.
    checks: list[Check] = field(default_factory=list)
    timed: list[list[Check]] = field(default_factory=list)  # These are each run's checks of devices that remain.
    gone: set[str] = field(default_factory=set)  # Only an earlier run had these devices.
    latest: list[Report] = field(default_factory=list)
    superseded: int = 0  # Nothing counts of this many runs.

    @property
    def devices(self) -> list[Check]:
        """The latest check of each accelerator that the node has now."""
        found: dict[str, Check] = {}
        for check in self.checks:
            is_named = check.identity in found and found[check.identity].hardware.name  # `portable` names no device.
            if check.on_accelerator and check.identity not in self.gone and not is_named:
                found[check.identity] = check
        return list(found.values())


def started(run: Run) -> datetime:
    return min(report.started for report in run)


def standing(runs: Iterable[Run], every_run: bool = False) -> Standing:
    moments = defaultdict(list)
    for run in runs:
        moments[started(run)].append(run)
    result = Standing()
    later = _Later()
    for time in sorted(moments, reverse=True):
        given = [report for run in moments[time] for report in run]
        checks = [check for report in given for check in report.checks]
        successors = later.successors(checks)
        renamed = {
            report: [replace(check, identity=successors.get(check.identity, check.identity)) for check in report.checks]
            for report in given
        }
        for run in moments[time]:
            counts = [_keep(report, renamed[report], later, result) for report in run]
            result.superseded += not any(counts)
        result.latest = result.latest or given
        # The times of a device that was replaced say nothing of its successor.
        result.timed.append([check for check in checks if check.identity not in successors and not later.lacks(check)])
        if not every_run and time != min(moments):
            later.add(renamed, unfinished=[report for report in result.troubled if not report.finished])
    return result


def _keep(report: Report, checks: list[Check], later: "_Later", result: Standing) -> bool:
    """Add what counts of a report to the result, and say whether anything does."""
    is_troubled = bool(report.problems) and not later.repeated(report, checks)
    # A later run that set out to repeat this one and died leaves its passes in doubt.
    in_doubt = any(_includes(each.scope, report.scope) for each in later.unfinished)
    counts = is_troubled
    for check in checks:
        is_gone = later.lacks(check)
        if is_gone:
            result.gone.add(check.identity)
        rest = later.remainder(check, only_failures=is_gone or in_doubt)
        is_unfinished = (is_troubled and not report.finished) or (in_doubt and not is_gone)
        is_the_latest = not is_gone and (check.backend, check.identity) not in later.checked
        if rest.tallies or is_troubled or is_the_latest:
            result.checks.append(replace(rest, finished=not is_unfinished))
        counts = counts or bool(rest.tallies)
    if counts:
        result.reports.append(report)
    if is_troubled:
        result.troubled.append(report)
    return counts


def _includes(wide: Scope, narrow: Scope) -> bool:
    """Whether a run's options leave out nothing that another's selected."""
    return all(set(narrow.only.get(option) or ["*"]) <= set(values) for option, values in wide.only.items())


class _Later:
    """What the runs that came after the one at hand have shown."""

    def __init__(self) -> None:
        self.cases: dict[_Subject, set[str]] = defaultdict(set)
        self.listed: set[_Subject] = set()  # These ran or were skipped.
        self.checked: set[tuple[str, str]] = set()  # These are pairs of a backend and a device.
        self.scopes: list[Scope] = []
        self.unfinished: list[Report] = []
        self.unavailable: set[str] = set()
        self.present: dict[str, Check] = {}  # These are the accelerators that the node still has.
        self.surveyed: set[str] = set()  # A run has checked every device of these kinds.

    def add(self, reports: dict[Report, list[Check]], unfinished: list[Report]) -> None:
        checks = [check for each in reports.values() for check in each]
        for check in checks:
            if check.on_accelerator and not self.lacks(check):
                self.present.setdefault(check.identity, check)
            for tally in check.tallies:
                subject = _subject(check, tally.op, tally.dtype)
                self.listed.add(subject)
                if tally.status != "skip":
                    self.cases[subject].update(tally.cases)
        self.checked |= {(check.backend, check.identity) for check in checks}
        self.surveyed |= {kind for kind, group in _by_kind(checks).items() if _is_a_survey(group)}
        self.unavailable |= {name for report in reports for name in report.unavailable}
        self.unavailable -= {backend for backend, _ in self.checked}
        self.unfinished = unfinished
        # A run meets a requirement by checking that backend, with the option or without it.
        met = {f"--require {check.backend}" for check in checks}
        met |= {"--require accelerator" for check in checks if check.on_accelerator}
        self.scopes += [report.scope._replace(also=report.scope.also | met) for report in reports]

    def lacks(self, check: Check) -> bool:
        is_known = check.kind in self.surveyed or check.backend in self.unavailable
        return check.on_accelerator and is_known and check.identity not in self.present

    def remainder(self, check: Check, only_failures: bool) -> Check:
        """The check without the cases that were repeated."""
        if not self.scopes:
            return check
        tallies = []
        for tally in check.failures if only_failures else check.tallies:
            subject = _subject(check, tally.op, tally.dtype)
            repeated = self.cases.get(subject, set())
            if tally.status == "skip" and subject in self.listed:
                continue  # A skip says nothing, and would otherwise be counted once for each run.
            if repeated.isdisjoint(tally.cases):
                tallies.append(tally)
            elif rest := tuple(case for case in tally.cases if case not in repeated):
                tallies.append(tally._replace(cases=rest))
        failing = {(each.op, each.dtype, case) for each in tallies if each.status in FAILED for case in each.cases}
        examples = tuple(each for each in check.examples if (each.op, each.dtype, each.case) in failing)
        return replace(check, tallies=tuple(tallies), examples=examples)

    def repeated(self, report: Report, checks: list[Check]) -> bool:
        """Whether a later run was asked for all that this report was, and reached all that it reached."""
        was_asked = any(_includes(scope, report.scope) and report.scope.also <= scope.also for scope in self.scopes)
        reached = {(each.backend, each.identity, each.op, each.dtype) for each in self.cases}
        ran = {(c.backend, c.identity, t.op, t.dtype) for c in checks for t in c.tallies if t.status != "skip"}
        return was_asked and {(check.backend, check.identity) for check in checks} <= self.checked and ran <= reached

    def successors(self, checks: Sequence[Check]) -> dict[str, str]:
        """The identity of the device that took each one's place, as after a repair. A node that shrank has none."""
        found: dict[str, str] = {}
        for kind, before in _by_kind(checks).items():
            now = [check for check in self.present.values() if check.kind == kind]
            if device_count(now) < device_count(before) or not (kind in self.surveyed or _is_a_survey(before)):
                continue
            left = [check for check in before if check.identity not in self.present]
            came = [check for check in now if check.identity not in {each.identity for each in before}]
            if kind in self.surveyed and len(left) == len(came):
                found |= {old.identity: new.identity for old, new in zip(left, came, strict=True)}
                continue
            for new in came:
                there = [old for old in left if indexed(old.device) == indexed(new.device)]
                if len(there) == 1:
                    found[there[0].identity] = new.identity
        return found


def _subject(check: Check, op: str, dtype: str) -> _Subject:
    isa = check.hardware.isa if check.kind == "cpu" else ""
    return _Subject(backend=check.backend, identity=check.identity, isa=isa, seed=check.seed, op=op, dtype=dtype)


def _by_kind(checks: Iterable[Check]) -> dict[str, list[Check]]:
    """One check of each accelerator."""
    kinds = defaultdict(list)
    for check in {check.identity: check for check in checks if check.on_accelerator}.values():
        kinds[check.kind].append(check)
    return kinds


def device_count(devices: Sequence[Check]) -> int:
    """With those that were seen and not checked."""
    return max([len(devices), *(check.visible for check in devices)])


def _is_a_survey(devices: Sequence[Check]) -> bool:
    """Whether these are all the devices of their kind that the run could see."""
    return len(devices) == device_count(devices)
