"""Judging each node: by its own reports, by what was expected of it, and against the nodes that are like it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from . import hosts, latest, speed
from .launches import Launch, launches
from .nodes import VERDICTS, Finding, Fleet, Node, count_cases, counted, some
from .record import UNKNOWN_HOST, rank_in_a_job
from .reports import SAYS_MISMATCH, Check, Report

_BAD = "mismatch", "error", "missing"
_WORDS = {"mismatch": "gave wrong results in", "error": "could not run"}


@dataclass(frozen=True)
class Policy:
    """What the operator expects, and what counts against a node."""

    nodes: int = 0
    hosts: Mapping[str, int | None] = field(default_factory=dict)  # Each may have its own number of devices.
    devices: int | None = None
    fail_slow: bool = False
    every_run: bool = False


def judge(reports: Sequence[Report], problems: Sequence[str], policy: Policy) -> Fleet:
    """The `problems` are those that the caller knows of, such as files that cannot be read."""
    started = launches(report for report in reports if report.command == "verify")
    nodes = _nodes(reports, started, policy)
    slowdowns = speed.slowdowns({node.name: node.timings for node in nodes})
    usual_counts = _usual_counts(nodes)
    failing = (*_BAD, "slow") if policy.fail_slow else _BAD
    for node in nodes:
        node.slowdowns = slowdowns[node.name]
        findings = [
            *_failures(node),
            *_problems(node, policy),
            *_absence(node, policy),
            *_shortage(node, policy, usual=usual_counts.get(node.name, 0)),
            *_slowness(node),
        ]
        distinct: dict[str, Finding] = {}
        for finding in findings:  # Several ranks may say the same.
            distinct.setdefault(finding.text, finding)
        node.findings = sorted(distinct.values(), key=lambda finding: VERDICTS.index(finding.verdict))
        node.bad = any(finding.verdict in failing for finding in findings)
    nodes.sort(key=lambda node: (VERDICTS.index(node.verdict), hosts.in_order(node.name)))

    of_a_node = {problem for report in reports if report.command == "unreadable" for problem in report.problems}
    fleet = Fleet(nodes, problems=[problem for problem in problems if problem not in of_a_node])
    _add_losses(fleet, started, policy)
    if not started:  # Only placeholders are left, if anything is.
        for report in reports:
            if report.host.startswith(UNKNOWN_HOST):
                fleet.problems += [f"{report.host}: {problem}" for problem in report.problems]
    return fleet


def _nodes(reports: Sequence[Report], started: Sequence[Launch], policy: Policy) -> list[Node]:
    """A host is one node, however many ranks and runs it had, unless one launch took it for several."""
    reports = [report for report in reports if not report.host.startswith(UNKNOWN_HOST)]
    names = hosts.names(((report.host, report.slurm_name) for report in reports), expected=policy.hosts)
    several = set()
    for launch in started:
        places = Counter(name for name, _ in {(names[report.host], report.node_index) for report in launch.reports})
        several |= {name for name, count in places.items() if count > 1}
    nodes: dict[str, Node] = {}

    def node_of(report: Report) -> Node:
        name = names[report.host]
        label = f"{name} (node {report.node_index})" if name in several else name
        return nodes.setdefault(label, Node(name=label, scheduler_name=name, host=report.host))

    runs: dict[str, dict[Launch, list[Report]]] = defaultdict(lambda: defaultdict(list))
    for launch in started:
        for report in launch.reports:
            runs[node_of(report).name][launch].append(report)
    for report in sorted(reports, key=lambda report: report.started, reverse=True):
        if report.command != "verify":
            node_of(report).others.append(report)
    for node in nodes.values():
        node.standing = latest.standing(runs[node.name].values(), every_run=policy.every_run)
        benched = (check for report in node.others for check in report.checks)
        node.timings = speed.timings(node.standing.timed, (c for c in benched if c.identity not in node.standing.gone))
    # With nothing at all to read, the path is more likely wrong than every node dead.
    absent = policy.hosts.keys() - names.values() if reports else ()
    return [*nodes.values(), *(Node(name=name, scheduler_name=name) for name in absent)]


def _failures(node: Node) -> Iterator[Finding]:
    """One finding for each backend and status, which names the devices and the operators."""
    groups: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in node.standing.checks:
        for status in dict.fromkeys(tally.status for tally in check.failures):
            groups[check.backend, status].append(check)
    for (backend, status), checks in groups.items():
        where = some(_device_name(node, check.identity, check.device) for check in checks)
        ops = some(tally.op for check in checks for tally in check.tallies if tally.status == status)
        cases = counted(count_cases(checks)[status], "case")
        text = f"{backend} ({where}) {_WORDS[status]} {cases} of {ops}"
        is_old = all(check.started < latest.started(node.standing.latest) for check in checks)
        yield Finding(status, text + _since(checks[0]) if is_old else text)


def _device_name(node: Node, identity: str, device: str) -> str:
    """The name that torch gave it, unless that would point to another device too."""
    if identity in node.standing.gone:
        return f"{identity}, which is gone"
    is_shared = any(check.device == device and check.identity != identity for check in node.standing.checks)
    return identity if is_shared else device


def _since(earlier: Check | Report) -> str:
    return f" (at {earlier.started:%Y-%m-%dT%H:%M}, and no later run has repeated it)"


def _problems(node: Node, policy: Policy) -> Iterator[Finding]:
    for report in node.standing.troubled:
        ending = "" if report in node.standing.latest or policy.every_run else _since(report)
        rank = rank_in_a_job(rank=report.rank, ranks=report.ranks)
        for problem in report.problems:
            yield Finding("mismatch" if problem == SAYS_MISMATCH else "error", problem + ending, rank)
    for report in node.others:
        if report.problems and (policy.every_run or not _is_outdated(report, node)):
            yield from (Finding("error", problem) for problem in report.problems)


def _is_outdated(report: Report, node: Node) -> bool:
    """A later run of the same command looked for the same problems, and so did a `verify` of all backends."""
    rivals = [other for other in node.others if other.command == report.command]
    rivals += [
        each for each in node.standing.reports if each.finished and not {"backend", "device"} & {*each.scope.only}
    ]
    return any(rival.started > report.started for rival in rivals)


def _absence(node: Node, policy: Policy) -> Iterator[Finding]:
    if node.scheduler_name in policy.hosts and not node.standing.latest and not _has_unreadable(node):
        yield Finding("missing", "it has no verify report; see whether it is up, and whether the job started there")


def _has_unreadable(node: Node) -> bool:
    return any(report.command == "unreadable" for report in node.others)


def _shortage(node: Node, policy: Policy, usual: int) -> Iterator[Finding]:
    if not node.standing.checks:
        return
    count = len(node.standing.devices)
    own = policy.hosts.get(node.scheduler_name)
    wanted = policy.devices if own is None else own
    visible = max((check.visible for check in node.standing.devices), default=0)
    has = f"it has {counted(count, 'accelerator')}"
    if visible > count:
        has = f"only {count} of its {visible} accelerators were checked (`verify --json DIR/` checks them all)"
    if wanted is not None:
        if count < wanted:
            yield Finding("error", f"{has}, and must have {wanted}")
    elif node.standing.gone:
        yield Finding("short", f"{has}, and an earlier run had more")
    elif max(count, visible) < usual:
        yield Finding("short", f"{has}, and nodes like it have {usual}")


def _usual_counts(nodes: Sequence[Node]) -> dict[str, int]:
    """For each node that has fewer accelerators than its like, the number that most of those have.

    Like nodes have the same model of accelerator and of processor. A node with no accelerator goes by its processor and
    by its name up to the first digit, which keeps login nodes apart.
    """
    groups: dict[tuple[str, ...], Counter[int]] = defaultdict(Counter)
    places = {}
    for node in nodes:
        if node.standing.checks:
            devices = node.standing.devices
            count = latest.device_count(devices)
            stem = re.match(r"\D*(?=\d)", node.name)
            by_name = "name", node.processor, stem[0] if stem else ""
            by_model = "model", node.processor, *sorted({check.hardware.name for check in devices})
            groups[by_name][count] += 1
            groups[by_model][count] += 1
            places[node.name] = count, groups[by_model if devices else by_name]
    usual = {}
    for name, (count, group) in places.items():
        most = next((other for other, _ in group.most_common() if other > count), 0)
        # Several nodes with a half or a quarter of the devices are a smaller kind of node.
        is_a_kind = count > 0 and most % count == 0 and group[count] >= max(2, group.total() / 20)
        usual[name] = 0 if is_a_kind else most
    return usual


def _slowness(node: Node) -> Iterator[Finding]:
    if slow := [each for each in node.slowdowns if each.factor >= speed.SLOW]:
        worst = max(slow, key=lambda each: each.factor)
        where = some(_device_name(node, each.timing.identity, each.timing.device) for each in slow)
        others = f"other {worst.timing.hardware.name} devices"
        text = f"{where}: {worst.work} takes {worst.factor:.1f} times as long as on {others}"
        yield Finding("slow", f"{text}; look for throttling, or for another process")


def _add_losses(fleet: Fleet, started: Sequence[Launch], policy: Policy) -> None:
    """Add the nodes and ranks that are missing and have no name."""
    counting = {report for node in fleet.nodes for report in node.standing.reports}
    verified = sum(bool(node.standing.latest) for node in fleet.nodes)
    unverified = sum(node.bad and not node.standing.latest for node in fleet.nodes)
    is_complete = bool(policy.nodes or policy.hosts) and verified >= policy.nodes and not unverified
    lost = 0
    for launch in started:
        if counting.isdisjoint(launch.reports):
            continue
        fleet.problems += [problem for report in launch.reports for problem in report.job_problems]
        may_be_made_up = is_complete and not policy.every_run
        if launch.ranks_lost and not (may_be_made_up and _was_made_up(launch, fleet)):
            fleet.problems.append(launch.loss())
            lost = max(lost, launch.nodes_lost)
    if verified < policy.nodes:
        fleet.problems.append(f"--expect {policy.nodes}, but only {verified} nodes have a verify report")
    fleet.problems = list(dict.fromkeys(fleet.problems))
    fleet.unnamed = max(max(lost, policy.nodes - verified) - unverified, 0)


def _was_made_up(launch: Launch, fleet: Fleet) -> bool:
    """Whether as many nodes as the launch may have lost have been checked since."""
    ended = max(report.started for report in launch.reports)
    since = sum(node.started is not None and node.started > ended for node in fleet.nodes)
    return since >= max(launch.nodes_lost, 1)
