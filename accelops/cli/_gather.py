"""Bringing the reports of torchrun's ranks to rank 0.

Each rank meets rank 0 in a gloo group of two, since one group of all would fail with any of them. No rank exits before
the table is printed, because torchrun ends a node's other ranks when one fails.
"""

import argparse
import json
import os
import signal
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from .._fleet.record import UNKNOWN_HOST, Record, dumps
from . import _checks, _report, _watched
from ._rank import place

_dist: Any = torch.distributed
_GRACE = 30.0  # These seconds are for a rank that starts later than another, and for each exchange.
_POLL = 0.1


class _Meeting:
    def __init__(self, timeout: float) -> None:
        self.grace = min(timeout, _GRACE)
        self.deadline = time.monotonic() + timeout + self.grace
        signal.signal(signal.SIGTERM, self._hurry)
        store, self.rank, self.ranks = next(_dist.rendezvous("env://", timeout=timedelta(seconds=self.grace)))
        self.store = _dist.PrefixStore(f"accelops/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        self.store.set(f"node/{self.rank}", json.dumps(_report.node()))

    def _hurry(self, *_: object) -> None:
        """torchrun kills us 30 s after it has asked."""
        self.deadline = min(self.deadline, time.monotonic() + 5)

    def arrives(self, key: str, extra: float) -> bool:
        while not self.store.check([key]):
            if time.monotonic() > self.deadline + extra:
                return False
            time.sleep(_POLL)
        return True

    def pair(self, peer: int) -> Any:
        store = _dist.PrefixStore(f"pair/{peer}", self.store)
        return _dist.ProcessGroupGloo(store, int(self.rank > 0), 2, timedelta(seconds=self.grace))

    def hand_in(self, report: Record) -> int:
        """Gives the exit code of the whole job."""
        packed = bytearray(zlib.compress(dumps(report, indent=None).encode()))
        self.store.set(f"size/{self.rank}", str(len(packed)))
        if self.arrives(f"called/{self.rank}", self.grace / 2):
            self.pair(self.rank).send([torch.frombuffer(packed, dtype=torch.uint8)], 0, 0).wait()
        if not self.arrives("verdict", self.grace / 2):
            raise RuntimeError("it did not answer in time")
        code = int(self.store.get("verdict"))
        self.store.set(f"leaving/{self.rank}", "")
        return code

    def receive(self, peer: int) -> Record:
        packed = torch.empty(int(self.store.get(f"size/{peer}")), dtype=torch.uint8)
        self.store.set(f"called/{peer}", "")
        self.pair(peer).recv([packed], 1, 0).wait()
        return dict(json.loads(zlib.decompress(packed.numpy().tobytes())))

    def collect(self, args: argparse.Namespace, started: str) -> dict[int, Record]:
        """A rank that is lost gets a report that says so, with the time at which this one `started`."""
        nodes: dict[int, Record] = {}
        reports: dict[int, Record] = {}

        def lost(peer: int, reason: str) -> Record:
            unknown = {"host": f"{UNKNOWN_HOST}{peer}", "rank": peer, "node_index": peer, "torch": "unknown"}
            node = nodes.get(peer) or _report.node() | unknown
            return _checks.assemble(args, [{"created": started, "node": node, "problems": [reason]}])

        waiting = set(range(1, self.ranks))
        with suppress(RuntimeError):  # The store may have gone with its node.
            while waiting and time.monotonic() < self.deadline:
                for peer in sorted(waiting):
                    if peer not in nodes and self.store.check([f"node/{peer}"]):
                        nodes[peer] = json.loads(self.store.get(f"node/{peer}"))
                    if self.store.check([f"size/{peer}"]):
                        waiting.remove(peer)
                        try:
                            reports[peer] = self.receive(peer)
                        except RuntimeError as error:
                            reports[peer] = lost(peer, f"gloo failed ({error}); check GLOO_SOCKET_IFNAME")
                time.sleep(_POLL)
        return reports | {peer: lost(peer, "it sent no report in time: it died or hangs") for peer in waiting}

    def dismiss(self, code: int, peers: Sequence[int]) -> None:
        """The store may end with this process."""
        with suppress(RuntimeError):
            self.store.set("verdict", str(code))
            self.deadline = time.monotonic()
            for peer in peers:
                self.arrives(f"leaving/{peer}", 2)


def gather(
    args: argparse.Namespace, check: Callable[[], Record], conclude: Callable[[Sequence[Record], Sequence[str]], int]
) -> int:
    """A rank that cannot reach rank 0 concludes on its own report."""
    try:
        meeting = _Meeting(_watched.timeout(args))
    except RuntimeError as error:
        return conclude([check()], [f"rank {place().rank} could not meet the others: {error}"])
    report = check()
    if meeting.rank > 0:
        try:
            return meeting.hand_in(report)
        except RuntimeError as error:
            return conclude([report], [f"rank {meeting.rank} lost rank 0: {error}"])
    print(f"rank 0 waits for {meeting.ranks - 1} more", file=sys.stderr, flush=True)
    reports = meeting.collect(args, started=report["created"])
    code = conclude([report, *(reports[peer] for peer in sorted(reports))], [])
    meeting.dismiss(code, list(reports))
    return code
