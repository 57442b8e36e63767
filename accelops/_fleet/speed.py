"""How much longer each device takes than others of the same hardware."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .reports import Check, Hardware

SLOW = 2.0  # A device that takes this many times as long as its like is slow.


@dataclass
class Timing:
    """The latest times of one device."""

    hardware: Hardware
    device: str
    identity: str
    probes: dict[str, float] = field(default_factory=dict)  # These are from `verify`.
    rows: dict[str, float] = field(default_factory=dict)  # These are from `bench`.


class Slowdown(NamedTuple):
    factor: float
    work: str  # This is a probe's name, or "bench".
    timing: Timing


def timings(verified: Iterable[Iterable[Check]], benched: Iterable[Check]) -> list[Timing]:
    """The runs come with the latest first. Where several ranks of a run timed one device, the best time counts."""
    found: dict[tuple[Hardware, str], Timing] = {}

    def of(check: Check) -> Timing:
        return found.setdefault((check.hardware, check.identity), Timing(check.hardware, check.device, check.identity))

    for run in verified:
        timed_later = {(hardware.backend, identity) for hardware, identity in found}
        for check in run:
            if check.seconds and (check.backend, check.identity) not in timed_later:
                probes = of(check).probes
                probes |= {name: min(time, probes.get(name, time)) for name, time in check.seconds.items()}
    for check in benched:
        if check.seconds:
            of(check).rows = dict(check.seconds) | of(check).rows
    return list(found.values())


def slowdowns(nodes: Mapping[str, Sequence[Timing]]) -> dict[str, list[Slowdown]]:
    """Each node's devices that have a like, against the lower quartile of the times of that hardware.

    Unlike the median, that is a healthy device's time even among two nodes, or when most of a rack is slow.
    """
    samples = defaultdict(list)
    for timing in (timing for each in nodes.values() for timing in each):
        for name, time in (timing.probes | timing.rows).items():
            samples[timing.hardware, name].append(time)
    usual: dict[Hardware, dict[str, float]] = defaultdict(dict)
    for (hardware, name), times in samples.items():
        if len(times) > 1:
            usual[hardware][name] = sorted(times)[(len(times) - 1) // 4]
    return {
        name: [max(found, key=lambda each: each.factor) for t in each if (found := against(t, usual[t.hardware]))]
        for name, each in nodes.items()
    }


def against(timing: Timing, others: Mapping[str, float]) -> list[Slowdown]:
    """Each probe tests another part of a device. The rows of `bench` give their median, since one row may be noise."""
    found = [Slowdown(time / others[name], name, timing) for name, time in timing.probes.items() if name in others]
    if ratios := [time / others[name] for name, time in timing.rows.items() if name in others]:
        found.append(Slowdown(statistics.median(ratios), "bench", timing))
    return found
