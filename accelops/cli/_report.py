"""The versioned JSON reports, as `docs/reports.md` describes them, and the facts about the node that they hold."""

import os
import platform
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timezone

import torch

from .. import __version__
from .._core import backends
from .._fleet.record import FORMAT_VERSION, Record
from ..extend import Backend
from ..extend._installed import installed
from ..testing._tolerance import tf32
from . import _probe
from ._rank import place

Target = tuple[Backend, torch.device]
_BACKEND_FACTS = "device_name", "driver", "library", "library_sha256", "isa", "device_id", "visible"


def node() -> Record:
    return {
        "host": platform.node(),
        "slurm_name": os.environ.get("SLURMD_NODENAME"),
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
    facts: Record = {"name": backend.name, "device": str(device), "execution": backend.execution}
    facts |= dict.fromkeys(_BACKEND_FACTS) | _probe.identity(device) | backend.describe(device)
    remedies = {name: backend.advice(operator) for name, operator in installed().operators.items()}
    return facts | {"advice": {name: " or ".join(each) for name, each in remedies.items() if each}}


def headline(facts: Record) -> str:
    return "accelops {accelops} on {host}: torch {torch}, Python {python}, {threads} threads".format(**facts)


def summary(facts: Record) -> str:
    details = [facts[key] for key in ("execution", "device_name", "driver", "isa") if facts[key]]
    return f"on {facts['device']} ({', '.join(details)})"


def advice(facts: Record) -> list[str]:
    """A sentence for each remedy of a described backend, with the operators that it would make faster."""
    operators = defaultdict(list)
    for name, remedy in facts.get("advice", {}).items():
        operators[remedy].append(name)
    return [f"For a faster {', '.join(names)} on {facts['name']}, {remedy}." for remedy, names in operators.items()]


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
    lines += dict.fromkeys(sentence for facts in report["backends"] for sentence in advice(facts))
    print(*lines, sep="\n", flush=True)
