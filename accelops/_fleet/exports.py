"""The verdicts for programs: JSON, lists of bad hosts, and Prometheus' text format."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime, timezone

from . import hosts
from .nodes import Fleet, Node, count_cases
from .record import STATUSES, VERDICTS_FORMAT, Record, dumps
from .render import printable

_VERSION = 1
_LONGEST_REASON = 200  # `sinfo` and a metric's label have room for no more.
_METRICS = {
    "fleet_ok": "1 if `accelops report` exited with 0.",
    "fleet_problems": "The number of problems that belong to no one node.",
    "fleet_nodes": "The number of nodes with each verdict.",
    "node_bad": "1 if the node should be taken out of service.",
    "node_info": "The node's verdict with its reason, and its hardware and versions.",
    "node_last_run_timestamp_seconds": "When the node's latest verify started.",
    "node_accelerators": "The number of accelerators that were checked.",
    "node_cases": "The number of cases with each status.",
    "node_slowdown_ratio": "The time of the node's slowest device over that of like devices.",
    "node_changes": "The number of changes of each kind since the baseline.",
}


def as_json(fleet: Fleet) -> str:
    content = {
        "format": VERDICTS_FORMAT,
        "version": _VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "status": fleet.status,
        "counts": fleet.counts,
        "bad_hosts": list(_bad(fleet)),
        "problems": fleet.problems,
        "departed": fleet.departed if fleet.has_baseline else None,
        "nodes": [_node(node, fleet.has_baseline) for node in fleet.nodes],
    }
    return dumps(content)


def _node(node: Node, has_baseline: bool) -> Record:
    slowdowns = {each.timing.identity: each.factor for each in sorted(node.slowdowns, key=lambda each: each.factor)}
    devices = [
        {
            "device": device.device,
            "id": device.identity,
            "name": device.hardware.name or None,
            "cases": _by_status(count_cases(c for c in node.standing.checks if c.identity == device.identity)),
            "slowdown": slowdowns.get(device.identity),
        }
        for device in node.standing.devices
    ]
    return {
        "name": node.name,
        "host": node.host or None,
        "verdict": node.verdict,
        "bad": node.bad,
        "reason": printable(node.reason),
        "findings": [finding._asdict() for finding in node.findings],
        "started": node.started and node.started.isoformat(timespec="seconds"),
        "superseded": node.standing.superseded,
        "processor": node.processor or None,
        "devices": devices,
        "driver": node.driver or None,
        "torch": node.torch or None,
        "accelops": node.accelops or None,
        "cases": _by_status(node.cases),
        "slowdown": node.slowdown,
        "changes": [change._asdict() for change in node.changes] if has_baseline else None,
    }


def _by_status(cases: Counter[str]) -> dict[str, int]:
    return {status: cases[status] for status in STATUSES}


def _bad(fleet: Fleet) -> dict[str, Node]:
    """Each name comes once, with its worst node. A name that a shell or `scontrol` could misread is left out."""
    found: dict[str, Node] = {}
    for node in fleet.nodes:
        if node.bad and hosts.is_plain(node.scheduler_name):
            found.setdefault(node.scheduler_name, node)
    return {name: found[name] for name in sorted(found, key=hosts.in_order)}


def left_out(fleet: Fleet) -> Iterator[str]:
    """What is wrong, and cannot be told by a list of hosts."""
    yield from fleet.problems
    for node in fleet.nodes:
        if node.bad and not hosts.is_plain(node.scheduler_name):
            yield f"{node.name!r} is left out, as it is no plain host name: {node.reason}"


def as_hosts(fleet: Fleet) -> str:
    names = _bad(fleet)
    return ",".join(names) + "\n" if names else ""


def as_reasons(fleet: Fleet) -> str:
    return "".join(f"{name} {node.verdict}: {_brief(node.reason)}\n" for name, node in _bad(fleet).items())


def _brief(reason: str) -> str:
    text = printable(reason)
    return text if len(text) <= _LONGEST_REASON else text[: _LONGEST_REASON - 3] + "..."


def as_prometheus(fleet: Fleet) -> str:
    """The samples of a metric stand together. None has a time of its own, which the textfile collector refuses."""
    samples: dict[str, dict[str, float]] = {name: {} for name in _METRICS}
    for name, labels, value in _samples(fleet):
        pairs = ",".join(f'{key}="{_label(text)}"' for key, text in labels.items())
        samples[name].setdefault(f"{{{pairs}}}" if pairs else "", value)
    lines = []
    for name, series in samples.items():
        if series:
            lines += [f"# HELP accelops_{name} {_METRICS[name]}", f"# TYPE accelops_{name} gauge"]
            lines += [f"accelops_{name}{labels} {value}" for labels, value in series.items()]
    return "\n".join(lines) + "\n"


def _samples(fleet: Fleet) -> Iterator[tuple[str, dict[str, str], float]]:
    yield "fleet_ok", {}, int(fleet.status == "pass")
    yield "fleet_problems", {}, len(fleet.problems)
    for verdict, count in fleet.counts.items():
        yield "fleet_nodes", {"verdict": verdict}, count
    for node in fleet.nodes:
        own = {"node": node.name}
        facts = {"devices": node.accelerators or node.processor, "driver": node.driver, "torch": node.torch}
        yield "node_bad", own, int(node.bad)
        yield "node_info", own | {"verdict": node.verdict, "reason": _brief(node.reason)} | facts, 1
        if node.started:
            yield "node_last_run_timestamp_seconds", own, int(node.started.timestamp())
            yield "node_accelerators", own, len(node.standing.devices)
            for status, count in _by_status(node.cases).items():
                yield "node_cases", own | {"status": status}, count
        if node.slowdown is not None:
            yield "node_slowdown_ratio", own, round(node.slowdown, 3)
        for what, count in Counter(change.what for change in node.changes).items():
            yield "node_changes", own | {"what": what}, count
    for name in fleet.departed:
        yield "node_changes", {"node": name, "what": "node"}, 1


def _label(text: str) -> str:
    return printable(text).replace("\\", r"\\").replace('"', r"\"")
