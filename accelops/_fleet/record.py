"""What every report has in common: its version, its status, its time and its spelling in JSON."""

import json
import math
from collections.abc import Iterable, Sequence
from datetime import datetime, timezone
from typing import Any

Record = dict[str, Any]
FORMAT_VERSION = 1
EXIT_CODES = {"pass": 0, "mismatch": 1, "error": 2}
STATUSES = "mismatch", "error", "pass", "skip"  # These are a case's, and the worst comes first.
FAILED = "mismatch", "error"
UNKNOWN_HOST = "the host of rank "  # Rank 0 writes this for a rank that never gave its name.
VERDICTS_FORMAT = "accelops-verdicts"


def status(reports: Sequence[Record], problems: Sequence[str] = ()) -> str:
    """Of `verify` reports: the worst that any of them says or holds."""
    seen = {each.get("status") for report in reports for each in (report, *report["results"])}
    if "mismatch" in seen:
        return "mismatch"
    return "error" if "error" in seen or problems or any(report["problems"] for report in reports) else "pass"


def worst_status(statuses: Iterable[str]) -> str:
    return min(statuses, key=STATUSES.index)


def rank_in_a_job(rank: int, ranks: int) -> int | None:
    """None for the only process of a job, whose rank is not shown."""
    return rank if rank or ranks > 1 else None


def in_utc(created: str) -> datetime:
    """A time with no offset is taken to be in UTC already."""
    time = datetime.fromisoformat(created.replace("Z", "+00:00"))
    return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)


def dumps(report: Record, indent: int | None = 1) -> str:
    return json.dumps(_strict(report), indent=indent, allow_nan=False) + "\n"


def _strict(value: object) -> object:
    """JSON has no NaN or infinity; Python's `float` reads these strings back."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
