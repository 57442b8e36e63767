"""A fleet as a document for people. The worst comes first, and in a large fleet like nodes share a line."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from . import hosts
from .nodes import VERDICTS, Change, Finding, Fleet, Node, count_cases, counted
from .record import FAILED, worst_status
from .render import Cell, Document, Note, Notes, Table
from .reports import Check, Example, SpeedUp, Tally
from .summary import kernel_first

T = TypeVar("T")
_FEW = 8  # In a fleet of up to this many nodes, each has rows of its own.
_MOST_LINES = 15  # This is the limit for each verdict in a list or a table, and for each kind of change.
_MOST_KINDS = 24  # This many kinds of device get rows in the tables of operators and of speed.
_LONGEST_MESSAGE = 600
_REST = "`--format json` lists every node"


def overview(fleet: Fleet) -> Document:
    sections = _findings, _nodes, _backends, _changes, _failing_cases, _other_paths
    return Document(_banner(fleet), [section(fleet) for section in sections])


def in_full(fleet: Fleet, wide: bool) -> Document:
    """A `wide` document has room for every operator side by side."""
    document = overview(fleet)
    return document._replace(sections=[*document.sections, _grid(fleet, wide), *_speed(fleet)])


def _banner(fleet: Fleet) -> Cell:
    counts = {verdict: count for verdict, count in fleet.counts.items() if count}
    if fleet.status == "pass" and not any(node.standing.latest for node in fleet.nodes):
        examined = [node.name for node in fleet.nodes if any(report.command == "doctor" for report in node.others)]
        given = f"doctor found no problem on {hosts.fold(examined)}" if examined else "these are timings only"
        slow = f"; {counts['slow']} of {counted(len(fleet.nodes), 'node')} slow" if "slow" in counts else ""
        return Cell(f"No verify report was given: {given}{slow}", "slow" if slow else "")
    nodes = counted(sum(counts.values()), "node")
    if counts.keys() - {"pass"}:
        names = {"short": "short of devices"}
        nodes += f" ({', '.join(f'{count} {names.get(verdict, verdict)}' for verdict, count in counts.items())})"
    cases = count_cases(check for node in fleet.nodes for check in node.standing.checks)
    text = f"{fleet.status.upper()}: {nodes}; cases: {cases['pass']} agree, {cases['mismatch']} mismatch, "
    text += f"{cases['error']} could not run, {cases['skip']} skipped"
    if fleet.superseded:
        text += f"; {counted(fleet.superseded, 'earlier run')} superseded"
    has_warnings = fleet.status == "pass" and counts.keys() & {"short", "slow"}
    return Cell(text, "slow" if has_warnings else fleet.status)


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _named(nodes: Iterable[Node]) -> str:
    names = {node.name for node in nodes}
    return hosts.fold(names) + (f" ({len(names)} nodes)" if len(names) > 1 else "")


def _verdict(word: str) -> Cell:
    return Cell(word if word in ("pass", "unchecked") else word.upper(), word)


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "..."


def _gist(text: str) -> str:
    """A text without the devices, counts and factors that differ between nodes that have the same fault."""
    return re.sub(r"[\da-f-]{32,}|(?<=\w):\d+|\d+ cases?|[\d.]+ times", "", text)


def _findings(fleet: Fleet) -> Notes:
    def likeness(pair: tuple[Node, Finding]) -> Hashable:
        return pair[1].text if len(fleet.nodes) <= _FEW else _gist(pair[1].text)

    notes = []
    for verdict in VERDICTS:
        pairs = [(node, finding) for node in fleet.nodes for finding in node.findings if finding.verdict == verdict]
        groups = sorted(_grouped(pairs, likeness), key=len, reverse=True)
        for group in groups[:_MOST_LINES]:
            first, finding = group[0]
            who = _named(node for node, _ in group)
            if len(group) == 1 and finding.rank is not None:
                who += f" rank {finding.rank}"
            which = f"for example on {first.name}, " if any(each.text != finding.text for _, each in group) else ""
            notes.append(Note(_verdict(verdict), who, which + _cut(finding.text)))
        if rest := [node for group in groups[_MOST_LINES:] for node, _ in group]:
            notes.append(Note(_verdict(verdict), _named(rest), f"other reasons; {_REST}"))
        if verdict == "error":
            notes += [Note(_verdict(verdict), "", _cut(problem)) for problem in fleet.problems[:_MOST_LINES]]
            if len(fleet.problems) > _MOST_LINES:
                more = f"and {len(fleet.problems) - _MOST_LINES} more problems, which `--format json` lists"
                notes.append(Note(_verdict(verdict), "", more))
    return Notes("What needs attention", notes)


def _label(check: Check) -> str:
    """The backend's name, which says so if no such device ran it."""
    return f"{check.backend} (emulated)" if check.emulated and "emulated" not in check.backend else check.backend


def _folded(fleet: Fleet, cells: Mapping[str, tuple[Cell, ...]]) -> Iterator[tuple[list[Node], Sequence[Cell]]]:
    """The nodes of each row, with its cells. A node without cells has no row."""

    def likeness(node: Node) -> Hashable:
        return node.name if len(fleet.nodes) <= _FEW else cells[node.name]

    for verdict in VERDICTS:
        groups = _grouped((node for node in fleet.nodes if node.verdict == verdict and node.name in cells), likeness)
        groups.sort(key=len, reverse=True)
        yield from ((group, cells[group[0].name]) for group in groups[:_MOST_LINES])
        if rest := [node for group in groups[_MOST_LINES:] for node in group]:
            yield rest, [Cell("various")] * len(cells[rest[0].name])


def _nodes(fleet: Fleet) -> Table:
    facts = {
        node.name: (
            Cell(node.accelerators or node.processor or "-", "wrapped"),
            Cell(node.driver or "-", "wrapped"),
            Cell(node.torch or "-"),
        )
        for node in fleet.nodes
    }
    rows = []
    for nodes, cells in _folded(fleet, facts):
        times = [node.started for node in nodes if node.started]
        started = Cell(f"{min(times):%Y-%m-%dT%H:%M}" if times else "-")
        rows.append([Cell(_named(nodes), "hosts"), _verdict(nodes[0].verdict), *cells, started])
    if fleet.unnamed:
        rows.append([Cell(f"{counted(fleet.unnamed, 'node')} of unknown name"), _verdict("missing"), *[Cell("-")] * 4])
        rows.sort(key=lambda row: VERDICTS.index(row[1].kind))
    return Table("Nodes", ("node", "result", "device", "driver", "torch", "started (UTC)"), rows, text_columns=6)


def _backends(fleet: Fleet) -> Table:
    names = sorted({_label(check) for node in fleet.nodes for check in node.standing.checks})
    outcomes = {
        node.name: tuple(_outcome([each for each in node.standing.checks if _label(each) == name]) for name in names)
        for node in fleet.nodes
        if node.standing.checks
    }
    rows = [[Cell(_named(nodes), "hosts"), *cells] for nodes, cells in _folded(fleet, outcomes)]
    return Table("Cases on each backend", ("node", *names), rows, text_columns=1)


def _outcome(checks: Sequence[Check]) -> Cell:
    """A failing cell counts the failures."""
    if not checks:
        return Cell("-")
    counts = count_cases(checks)
    ran = counts.total() - counts["skip"]
    for status in FAILED:
        if counts[status]:
            return Cell(f"{status.upper()} {counts[status]} of {ran}", status)
    if not all(check.finished for check in checks):
        return Cell(f"UNFINISHED after {ran}", "error")
    if not ran:
        return Cell("no case ran", "skip")
    skipped = f", {counts['skip']} skipped" if counts["skip"] else ""
    return Cell(f"pass {ran}/{ran}{skipped}", "pass")


def _changes(fleet: Fleet) -> Table | Notes:
    title = "Changes since the baseline"
    pairs = [(node, change) for node in fleet.nodes for change in node.changes]
    pairs += [(Node(name, name), Change("node", "present", "absent")) for name in fleet.departed]
    if not pairs:
        return Notes(title, [Note(Cell(""), "", "Nothing has changed.")] if fleet.has_baseline else [])

    def likeness(pair: tuple[Node, Change]) -> Hashable:
        change = pair[1]
        return _gist(change.before + change.after) if change.what == "speed" and len(fleet.nodes) > _FEW else change

    rows = []
    for what in "node", "verdict", "results", "devices", "speed", "driver", "torch", "accelops":
        groups = sorted(_grouped((pair for pair in pairs if pair[1].what == what), likeness), key=len, reverse=True)
        for group in groups[:_MOST_LINES]:
            _, before, after = first = group[0][1]
            if any(change != first for _, change in group):
                after += f", for example on {group[0][0].name}"
            who = _named(node for node, _ in group)
            rows.append([Cell(what), Cell(who, "hosts"), Cell(before, "wrapped"), Cell(after, "wrapped")])
        if rest := [node for group in groups[_MOST_LINES:] for node, _ in group]:
            rows.append([Cell(what), Cell(_named(rest), "hosts"), Cell("various"), Cell(_REST)])
    return Table(title, ("what", "node", "before", "now"), rows, text_columns=4)


def _examples(fleet: Fleet) -> Iterator[tuple[Node, Check, Example]]:
    for node in fleet.nodes:
        for check in node.standing.checks:
            yield from ((node, check, example) for example in check.examples)


def _failing_cases(fleet: Fleet) -> Notes:
    def likeness(found: tuple[Node, Check, Example]) -> Hashable:
        _, check, example = found
        return check.backend, example.status, example.op, example.dtype, example.case

    groups = _grouped(_examples(fleet), likeness)
    # The first example of every device comes before the second of any, so that one fault does not fill the list.
    groups.sort(key=lambda group: (group[0][1].examples.index(group[0][2]), -len(group)))
    notes = []
    for group in groups[:_MOST_LINES]:
        first, check, example = group[0]
        who = _named(node for node, _, _ in group)
        if len(group) == 1 and check.rank is not None:
            who += f" rank {check.rank}"
        which = f"for example on {first.name}, " if any(node is not first for node, _, _ in group) else ""
        case = f"{check.backend} ({check.device}) {example.op} {example.dtype} {example.case}"
        notes.append(Note(_verdict(example.status), who, f"{which}{case}: {_cut(example.message)}", example.repeat))
    cases = count_cases(check for node in fleet.nodes for check in node.standing.checks if check.failures)
    if more := cases["mismatch"] + cases["error"] - sum(map(len, groups[:_MOST_LINES])):
        notes.append(Note(Cell(""), "", f"The nodes' own reports list {counted(more, 'more failing case')}."))
    return Notes("Failing cases", notes)


def _kinds(fleet: Fleet, checks: Callable[[Node], Iterable[Check]]) -> list[list[tuple[Node, Check]]]:
    """The checks that share a row: one node's, or in a large fleet those of like devices that all failed or passed."""

    def likeness(pair: tuple[Node, Check]) -> Hashable:
        node, check = pair
        if len(fleet.nodes) <= _FEW:
            return node.name, _label(check)
        return _label(check), check.hardware.name, bool(check.failures)

    groups = _grouped(((node, check) for node in fleet.nodes for check in checks(node)), likeness)
    if len(fleet.nodes) <= _FEW:
        return groups
    return sorted(groups, key=lambda group: (not group[0][1].failures, -len(group)))


def _tallies(fleet: Fleet) -> Iterator[tuple[list[Cell], list[Tally], list[Check]]]:
    """The first cells of each row, with its distinct tallies and its checks."""
    groups = _kinds(fleet, lambda node: (check for check in node.standing.checks if check.tallies))
    for group in groups if len(fleet.nodes) <= _FEW else groups[:_MOST_KINDS]:
        names = [Cell(_named(node for node, _ in group), "hosts"), Cell(_label(group[0][1]))]
        checks = [check for _, check in group]
        # Like nodes share their tallies, and an object's id is much quicker to hash than its cases.
        yield names, list({id(tally): tally for check in checks for tally in check.tallies}.values()), checks


def _other_paths(fleet: Fleet) -> Table:
    rows = []
    for names, tallies, checks in _tallies(fleet):
        advice = sorted({each for check in checks for each in check.advice})
        for group in _grouped(tallies, lambda tally: tally.op):
            ran = kernel_first(path for tally in group for path in tally.paths)
            if set(ran) - {"kernel"}:
                remedies = "; ".join(remedy for op, remedy in advice if op == group[0].op)
                rows.append([*names, Cell(group[0].op), Cell(", ".join(ran)), Cell(remedies or "-")])
    header = "node", "backend", "operator", "ran", "for a faster path"
    return Table("Operators that lack a kernel of the backend's own", header, rows, text_columns=5)


def _grid(fleet: Fleet, wide: bool) -> Table:
    """A page has room for every operator side by side; text has a line for each."""
    lines = []
    for names, tallies, _ in _tallies(fleet):
        for group in [tallies] if wide else _grouped(tallies, lambda tally: tally.op):
            cells = _grouped(group, lambda tally: (tally.op, tally.dtype))
            shares = {(each[0].op if wide else "", each[0].dtype): _share(each, wide) for each in cells}
            lines.append((names if wide else [*names, Cell(group[0].op)], shares))
    seen = [column for _, shares in lines for column in shares]
    ops = list(dict.fromkeys(op for op, _ in seen))
    dtypes = list(dict.fromkeys(dtype for _, dtype in seen))
    columns = sorted(set(seen), key=lambda column: (ops.index(column[0]), dtypes.index(column[1])))
    rows = [[*names, *(shares.get(column, Cell("-")) for column in columns)] for names, shares in lines]
    labels = ["node", "backend"] if wide else ["node", "backend", "operator"]
    header = [*labels, *(dtype.replace("float", "f") if wide else dtype for _, dtype in columns)]
    title = "Worst error as a share of its tolerance (above 1 fails; rounding to a half type alone reaches 0.99)"
    groups = [""] * len(labels) + [op for op, _ in columns]
    return Table(title, header, rows, text_columns=len(labels), groups=groups)


def _share(tallies: Sequence[Tally], wide: bool) -> Cell:
    word = worst_status(tally.status for tally in tallies)
    share = max((tally.share for tally in tallies if tally.share is not None), default=None)
    if word == "pass":
        return Cell("exact" if share is None else f"{share:.2f}", "share", share or 0)
    if word == "mismatch" and 1 < (share or 0) < math.inf:
        return Cell(f"{share:.3g}" if wide else f"MISMATCH {share:.3g}", word)
    return _verdict(word)


def _speed(fleet: Fleet) -> list[Table]:
    """A row that stands for several devices has their median."""
    lines_of = {
        id(report.checks[0]): report.speed_ups for node in fleet.nodes for report in node.others if report.checks
    }
    means = []
    rows = []
    for group in _kinds(fleet, lambda node: (check for report in node.others for check in report.checks))[:_MOST_KINDS]:
        where = Cell(_named(node for node, _ in group), "hosts"), Cell(group[0][1].backend)
        latest: dict[Hashable, SpeedUp] = {}
        for node, check in group:
            for line in lines_of[id(check)]:
                latest.setdefault((node.name, check.identity, line.names, bool(line.peer)), line)
        for lines in _grouped(latest.values(), lambda line: (line.names, bool(line.peer))):
            ratio = statistics.median(line.ratio for line in lines)
            names = [*where, *map(Cell, lines[0].names)]
            bar = Cell(f"{ratio:.2f}x", "bar", ratio)
            if lines[0].peer:
                peer = statistics.mode(line.peer for line in lines)
                milliseconds = statistics.median(line.seconds for line in lines) * 1e3
                rows.append([*names, Cell(peer), Cell(f"{milliseconds:.2f}"), bar])
            else:
                means.append([*names, bar])
    of_means = "node", "backend", "family", "dtype", "layout", "pass", "speed-up"
    of_rows = "node", "backend", "row", "dtype", "layout", "pass", "peer", "ms", "speed-up"
    return [
        Table("Mean speed-up over eager PyTorch", of_means, means, text_columns=6),
        Table("Speed-up over the best peer", of_rows, rows, text_columns=7),
    ]
