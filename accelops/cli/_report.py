"""The versioned JSON reports, as `docs/reports.md` describes them, and the facts about the node that they hold."""

import json
import math
import platform
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

import torch

from .. import __version__
from .._core import backends
from ..extend import Backend
from ..testing._tolerance import tf32
from ._rank import place

Record = dict[str, Any]
Target = tuple[Backend, torch.device]
FORMAT_VERSION = 1
EXIT_CODES = {"pass": 0, "mismatch": 1, "error": 2}
_BACKEND_FACTS = "device_name", "driver", "library", "library_sha256", "isa"


def node() -> Record:
    return {
        "host": platform.node(),
        "platform": platform.platform(),
        "python": platform.python_version(),
        "accelops": __version__,
        "torch": str(torch.__version__),
        "torch_cuda": torch.version.cuda,
        "torch_hip": torch.version.hip,
        "threads": torch.get_num_threads(),
        "tf32": tf32(),
        **place()._asdict(),
    }


def describe(backend: Backend, device: torch.device) -> Record:
    """This loads the backend's library, and raises if that fails."""
    facts = {"name": backend.name, "device": str(device), "execution": backend.execution}
    return facts | dict.fromkeys(_BACKEND_FACTS) | backend.describe(device)


def headline(facts: Record) -> str:
    return "accelops {accelops} on {host}: torch {torch}, Python {python}, {threads} threads".format(**facts)


def summary(facts: Record) -> str:
    details = [facts[key] for key in ("execution", "device_name", "driver", "isa") if facts[key]]
    return f"on {facts['device']} ({', '.join(details)})"


def begin(command: str, targets: Sequence[Target] = (), **facts: object) -> Record:
    return {
        "format": f"accelops-{command}",
        "version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "node": node() | facts,
        "backends": [describe(*target) for target in targets],
        "unavailable": backends.UNAVAILABLE,
    }


def announce(report: Record) -> None:
    lines = [f"{headline(report['node'])}, seed {report['node']['seed']}"]
    lines += [f"backend {facts['name']} {summary(facts)}" for facts in report["backends"]]
    lines += [f"backend {name} SKIPPED: {reason}" for name, reason in report["unavailable"].items()]
    print(*lines, sep="\n", flush=True)


def status(reports: Sequence[Record], problems: Sequence[str] = ()) -> str:
    """Of `verify` reports: the worst that any of them says or holds."""
    seen = {each.get("status") for report in reports for each in (report, *report["results"])}
    troubled = "error" in seen or problems or any(report["problems"] for report in reports)
    return "mismatch" if "mismatch" in seen else "error" if troubled else "pass"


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
