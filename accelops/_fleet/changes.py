"""What has changed on each node since an earlier check of the fleet."""

import math
from collections.abc import Iterator

from . import speed
from .nodes import Change, Fleet, Node, some
from .record import FAILED

_NOTICEABLE = 1.5  # A time that changes by a smaller factor may be noise.


def compare(fleet: Fleet, baseline: Fleet) -> None:
    """Give each node of the fleet its changes."""
    earlier = {node.name: node for node in baseline.nodes if node.verdict != "missing"}
    for node in fleet.nodes:
        if node.name in earlier:
            node.changes = list(_changes(earlier.pop(node.name), node))
        elif node.verdict != "missing":
            node.changes = [Change("node", "absent", node.verdict)]
    fleet.departed = list(earlier)
    fleet.has_baseline = True


def _changes(old: Node, new: Node) -> Iterator[Change]:
    if old.verdict != new.verdict:
        yield Change("verdict", old.verdict, new.verdict)
    yield from _results(old, new)
    yield from _speed(old, new)
    if old.standing.checks and new.standing.checks:
        yield from _devices(old, new)
    for what, before, after in (
        ("driver", old.driver, new.driver),
        ("torch", old.torch, new.torch),
        ("accelops", old.accelops, new.accelops),
    ):
        if before and after and before != after:
            yield Change(what, before, after)


def _results(old: Node, new: Node) -> Iterator[Change]:
    """The operators with a case that has another status now. An operator that only one side ran has not changed."""
    before = _failing(old)
    after = _failing(new)
    if before == after:
        return
    ran_before = _ran(old)
    ran_after = _ran(new)
    moves: dict[tuple[str, str, str], list[str]] = {}
    for key in sorted(before.keys() | after.keys()):
        backend, op, dtype, case = key
        were_both_run = all(case in ran.get((backend, op, dtype), ()) for ran in (ran_before, ran_after))
        if were_both_run and before.get(key) != after.get(key):
            moves.setdefault((backend, before.get(key, "pass"), after.get(key, "pass")), []).append(op)
    for (backend, was, now), ops in moves.items():
        yield Change("results", f"{some(ops)} on {backend}: {was}", now)


def _failing(node: Node) -> dict[tuple[str, str, str, str], str]:
    return {
        (check.backend, tally.op, tally.dtype, case): status
        for status in reversed(FAILED)  # A mismatch on one device outweighs an error on another.
        for check in node.standing.checks
        for tally in check.tallies
        if tally.status == status
        for case in tally.cases
    }


def _ran(node: Node) -> dict[tuple[str, str, str], tuple[str, ...]]:
    cases: dict[tuple[str, str, str], tuple[str, ...]] = {}
    for backend, tally in {(check.backend, tally) for check in node.standing.checks for tally in check.tallies}:
        if tally.status != "skip":
            key = backend, tally.op, tally.dtype
            cases[key] = cases.get(key, ()) + tally.cases
    return cases


def _speed(old: Node, new: Node) -> Iterator[Change]:
    """Each device is held to itself, or else to the one that had its name. The largest change stands for the node."""
    earlier = {(each.hardware, key): each for each in old.timings for key in (each.device, each.identity)}
    found = []
    for timing in new.timings:
        if before := earlier.get((timing.hardware, timing.identity)) or earlier.get((timing.hardware, timing.device)):
            found += speed.against(timing, before.probes | before.rows)
    if noticeable := [each for each in found if not 1 / _NOTICEABLE < each.factor < _NOTICEABLE]:
        most = max(noticeable, key=lambda each: abs(math.log(each.factor)))
        change = f"{most.factor:.1f} times slower" if most.factor > 1 else f"{1 / most.factor:.1f} times faster"
        yield Change("speed", f"{most.work} on {most.timing.device}", change)


def _devices(old: Node, new: Node) -> Iterator[Change]:
    if old.accelerators != new.accelerators:
        yield Change("devices", old.accelerators or "none", new.accelerators or "none")
        return
    before = _ids(old)
    after = _ids(new)
    if before - after and after - before:
        yield Change("devices", some(sorted(before - after)), some(sorted(after - before)))


def _ids(node: Node) -> set[str]:
    """A device with no ID has only its place, such as cuda:3, for an identity."""
    return {check.identity for check in node.standing.devices if not check.identity.startswith(f"{check.kind}:")}
