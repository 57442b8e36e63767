"""What a merge keeps of each report. It is small, and nodes that gave the same results share their tallies."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from . import saved
from .record import FAILED, Record, in_utc, rank_in_a_job

T = TypeVar("T")
SAYS_MISMATCH = "its report has the status 'mismatch', and no result that says why; run `accelops verify` again"
_UNDATED = datetime.max.replace(tzinfo=timezone.utc)  # A report with no time is never superseded.
# Reports of the first release lack `finished`, and say it in one of these ways.
_CUT_SHORT = "it did not finish", "it was ended", "it exited", "it passed its --timeout", "it sent no report"


class Tally(NamedTuple):
    """The cases of one operator and dtype that ended with one status."""

    op: str
    dtype: str
    status: str
    cases: tuple[str, ...]
    share: float | None  # This is the worst share of a tolerance, or None if every case was exact.
    paths: tuple[str, ...]


class Example(NamedTuple):
    status: str
    op: str
    dtype: str
    case: str
    message: str
    repeat: str


class Hardware(NamedTuple):
    """Devices that agree in all of this should be equally fast."""

    backend: str
    name: str
    isa: str
    threads: int  # This is 0 for an accelerator.
    tf32: bool


@dataclass(frozen=True, slots=True)
class Check:
    """One backend on one device, in one report."""

    hardware: Hardware
    device: str  # This is what its process called it. A scheduler may show each process another GPU as cuda:0.
    identity: str  # This tells it from the node's other devices.
    visible: int  # Its process saw this many devices of its kind, or the report does not say and this is 0.
    emulated: bool
    driver: str
    rank: int | None  # This is None for the only process of a job.
    seed: int
    started: datetime
    finished: bool
    tallies: tuple[Tally, ...]
    examples: tuple[Example, ...]
    seconds: Mapping[str, float]  # These are the times of `verify`'s probes, or of `bench`'s rows.
    advice: tuple[tuple[str, str], ...]  # Each of these operators has what would make it faster.

    @property
    def backend(self) -> str:
        return self.hardware.backend

    @property
    def kind(self) -> str:
        return self.device.partition(":")[0]

    @property
    def on_accelerator(self) -> bool:
        return self.kind != "cpu" and not self.emulated

    @property
    def failures(self) -> list[Tally]:
        return [tally for tally in self.tallies if tally.status in FAILED]


class Scope(NamedTuple):
    """What a run was asked to check."""

    only: Mapping[str, list[str]] = {}  # These options narrow a run.
    also: frozenset[str] = frozenset()  # These options add to it.


class SpeedUp(NamedTuple):
    """A line of `bench`. The mean of a family has no peer and no time."""

    names: tuple[str, ...]
    ratio: float
    peer: str = ""
    seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Report:
    command: str  # This is "verify", "bench" or "doctor", or "unreadable" for a file that only has a host in its name.
    host: str
    problems: tuple[str, ...]
    started: datetime = _UNDATED
    slurm_name: str = ""
    torch: str = ""
    accelops: str = ""
    job: str = ""
    rank: int = 0
    ranks: int = 1
    node_index: int = 0
    finished: bool = True
    scope: Scope = field(default_factory=Scope)
    unavailable: frozenset[str] = frozenset()
    job_problems: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    speed_ups: tuple[SpeedUp, ...] = ()


def read(files: Iterable[Path]) -> tuple[list[Report], list[str]]:
    """The files' reports, and what is wrong with each file that cannot be read. One file is in memory at a time."""
    reports: list[Report] = []
    problems = []
    for file in files:
        try:
            reports += map(reduced, saved.load(file))
        except ValueError as error:  # The other nodes still have something to say.
            problems.append(str(error))
            if (named := re.fullmatch(r"verify-(.+)-rank\d+\.json", file.name)) and file.exists():
                reports.append(Report(command="unreadable", host=unquote(named[1]), problems=(str(error),)))
    return reports, problems


def reduced(record: Record) -> Report:
    """The record of a `verify` report must have its `summary`."""
    command = record["format"].removeprefix("accelops-")
    node = record["node"]
    problems = tuple(record.get("problems", ()))
    facts = {"command": command, "host": node["host"], "slurm_name": node.get("slurm_name") or ""}
    if "created" in record:
        facts["started"] = in_utc(record["created"])
    if command == "doctor":
        return Report(**facts, problems=problems)
    finished = bool(record.get("finished", True)) and not any(each.startswith(_CUT_SHORT) for each in problems)
    checks = tuple(_checks(record, finished))
    return Report(
        **facts,
        problems=problems or (_unexplained(record["status"], checks) if command == "verify" else ()),
        torch=node["torch"],
        accelops=node.get("accelops") or "",
        job=node.get("job") or "",
        rank=node.get("rank", 0),
        ranks=node.get("ranks", 1),
        node_index=node.get("node_index", 0),
        finished=finished,
        scope=_scope(record, checks),
        unavailable=_shared(frozenset(record.get("unavailable", ()))),
        job_problems=tuple(record.get("job_problems", ())),
        checks=checks,
        speed_ups=tuple(_speed_ups(record)) if command == "bench" else (),
    )


def _scope(record: Record, checks: Iterable[Check]) -> Scope:
    """A report of the first release does not say, and is taken to have been asked for the operators that it ran."""
    if record["format"] == "accelops-verify" and "scope" in record:
        return Scope(only=record["scope"]["only"], also=frozenset(record["scope"]["also"]))
    ops = sorted({tally.op for check in checks for tally in check.tallies})
    return Scope(only={"op": ops} if ops else {})


def _unexplained(status: str, checks: Iterable[Check]) -> tuple[str, ...]:
    """A report that names no problem still does not pass if nothing ran, or if its own status says otherwise."""
    seen = {tally.status for check in checks for tally in check.tallies}
    if status == "mismatch" and status not in seen:
        return (SAYS_MISMATCH,)
    if status == "error" and seen.isdisjoint(FAILED):
        return ("its report has the status 'error', and no result that says why; run `accelops verify` again",)
    return ("no case ran; run `accelops verify` again",) if seen <= {"skip"} else ()


def _checks(record: Record, finished: bool) -> Iterator[Check]:
    node = record["node"]
    summary = record["summary"] if record["format"] == "accelops-verify" else {"cases": [], "checks": []}
    lists = [_shared(tuple(names)) for names in summary["cases"]]
    results = {(each["backend"], each["device"]): each for each in summary["checks"]}
    described = {(facts["name"], facts["device"]): facts for facts in record["backends"]}
    identities = _identities(record["backends"])
    for backend, device in described | results:
        facts = described.get((backend, device), {})
        found = results.get((backend, device), {"tallies": [], "examples": []})
        on_cpu = device.startswith("cpu")
        emulated = facts.get("execution", "hardware") != "hardware"
        hardware = Hardware(
            backend=backend,
            name=facts.get("device_name") or "",
            isa=facts.get("isa") or "",
            threads=node.get("threads", 0) if on_cpu else 0,
            tf32=not on_cpu and isinstance(node.get("tf32"), dict) and bool(node["tf32"].get("matmul")),
        )
        yield Check(
            hardware=_shared(hardware),
            device=device,
            identity="cpu" if on_cpu else identities.get(device) or indexed(device),
            visible=facts.get("visible") or 0,
            emulated=emulated,
            driver=facts.get("driver") or "",
            rank=rank_in_a_job(rank=node.get("rank", 0), ranks=node.get("ranks", 1)),
            seed=node.get("seed", 0),
            started=in_utc(record["created"]),
            finished=finished,
            tallies=tuple(
                _tally(op, dtype, status, lists[index], share, *paths)
                for op, dtype, status, index, share, paths in found["tallies"]
            ),
            examples=tuple(Example(**example) for example in found["examples"]),
            seconds=_seconds(record, device) if hardware.name and not emulated else {},
            advice=_shared(tuple(facts.get("advice", {}).items())),
        )


def indexed(device: str) -> str:
    return device if ":" in device or device == "cpu" else f"{device}:0"


def _identities(backends: Iterable[Record]) -> dict[str, str]:
    """A driver that gives several devices one ID, as for the partitions of a card, does not tell them apart."""
    found = {facts["device"]: facts["device_id"] for facts in backends if facts.get("device_id")}
    return found if len(set(found.values())) == len(set(map(indexed, found))) else {}


def _seconds(record: Record, device: str) -> dict[str, float]:
    if record["format"] == "accelops-verify":
        times = record.get("speed", {}).get(device, {})
    else:
        times = {" ".join(_row(each)): each["seconds"] for each in (*record["results"], *record["steps"])}
    return {_shared(name): float(time) for name, time in times.items() if 0 < float(time) < math.inf}


def _row(line: Record) -> tuple[str, ...]:
    return line["row"], line["dtype"], str(line.get("layout", "")), str(line.get("pass", "step"))


def _speed_ups(record: Record) -> Iterator[SpeedUp]:
    for mean in record["means"]:
        names = mean["family"], mean["dtype"], mean["layout"], mean["pass"]
        yield SpeedUp(names=_shared(names), ratio=float(mean["ratio"]))
    timed = [(step, step["peer"], step["ratio"]) for step in record["steps"]]
    for result in record["results"]:
        if peers := [peer for peer in result["peers"] if "ratio" in peer]:
            best = min(peers, key=lambda peer: float(peer["ratio"]))
            timed.append((result, best["name"], best["ratio"]))
    for line, peer, ratio in timed:
        yield SpeedUp(names=_shared(_row(line)), ratio=float(ratio), peer=peer, seconds=float(line["seconds"]))


@lru_cache(maxsize=2**16)
def _tally(op: str, dtype: str, status: str, cases: tuple[str, ...], share: float | str | None, *paths: str) -> Tally:
    return Tally(op, dtype, status, cases, share=None if share is None else float(share), paths=paths)


def _shared(value: T) -> T:
    """An equal value that was seen before, so that a thousand nodes hold one copy."""
    return _first_seen(value)  # type: ignore[return-value]


@lru_cache(maxsize=2**12, typed=True)
def _first_seen(value: object) -> object:
    return value
