"""Which reports were started together, and which ranks of such a launch left none."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice

from .record import UNKNOWN_HOST
from .reports import Report

_NAMELESS = "", "none"  # torchrun calls a job "none" unless it is given a name.
_LONGEST_PAUSE = timedelta(minutes=10)  # The ranks of a nameless job start no further apart than this.
_RANKS_NAMED = 20


@dataclass(frozen=True, eq=False)
class Launch:
    """One start of `verify`, by hand or by a launcher, with a report for each rank that left one."""

    reports: list[Report]

    @property
    def started(self) -> datetime:
        return min(report.started for report in self.reports)

    @property
    def ranks_lost(self) -> int:
        ranks = self.reports[0].ranks
        return ranks - sum(0 <= report.rank < ranks for report in self.reports) if ranks > 1 else 0

    @property
    def nodes_lost(self) -> int:
        """It lost at least this many whole nodes, if none had more ranks than those that reported."""
        ranks_of_a_node = Counter((report.host, report.node_index) for report in self.reports)
        return self.ranks_lost // max(ranks_of_a_node.values())

    def loss(self) -> str:
        first = self.reports[0]
        seen = {report.rank for report in self.reports}
        absent = islice((rank for rank in range(first.ranks) if rank not in seen), _RANKS_NAMED)
        more = f" and {self.ranks_lost - _RANKS_NAMED} more" if self.ranks_lost > _RANKS_NAMED else ""
        listed = ", ".join(map(str, absent))
        return f"job {first.job!r} had {first.ranks} ranks, and there is no report of rank {listed}{more}"


def launches(reports: Iterable[Report]) -> list[Launch]:
    """A job's name may be used again, so a rank that appears twice belongs to an earlier launch."""
    jobs: dict[tuple[str, int], list[dict[int, Report]]] = defaultdict(list)
    for report in sorted(reports, key=lambda report: report.started, reverse=True):
        if report.host.startswith(UNKNOWN_HOST):  # This only says that the rank is missing.
            continue
        found = jobs[report.job, report.ranks]
        fitting = (ranks for ranks in found if _belongs(report, ranks)) if report.ranks > 1 else iter(())
        if (ranks := next(fitting, None)) is not None:
            ranks[report.rank] = report
        else:
            found.append({report.rank: report})
    return [Launch(sorted(ranks.values(), key=lambda report: report.rank)) for job in jobs.values() for ranks in job]


def _belongs(report: Report, ranks: dict[int, Report]) -> bool:
    earliest = next(reversed(ranks.values()))
    is_near = report.job not in _NAMELESS or earliest.started - report.started <= _LONGEST_PAUSE
    return is_near and report.rank not in ranks
