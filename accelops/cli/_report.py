"""The versioned JSON reports, as `docs/commands.md` describes them, and the facts about the node that they hold."""

import json
import math
import os
import platform
import sys
import tempfile
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from .. import __version__, _backend
from .._backend import Backend
from ..testing._tolerance import tf32

FORMAT_VERSION = 1
_BACKEND_FACTS = "device_name", "driver", "library", "library_sha256", "isa"


def node() -> dict[str, Any]:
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
    }


def describe(backend: Backend, device: torch.device) -> dict[str, Any]:
    """This loads the backend's library, and raises if that fails."""
    facts = {"name": backend.name, "device": str(device), "execution": backend.execution}
    return facts | dict.fromkeys(_BACKEND_FACTS) | backend.describe(device)


def headline(facts: dict[str, Any]) -> str:
    return "accelops {accelops} on {host}: torch {torch}, Python {python}, {threads} threads".format(**facts)


def summary(facts: dict[str, Any]) -> str:
    details = [facts[key] for key in ("execution", "device_name", "driver", "isa") if facts[key]]
    return f"on {facts['device']} ({', '.join(details)})"


def begin(
    command: str, targets: Sequence[tuple[Backend, torch.device]], seed: int, path: Path | None
) -> dict[str, Any]:
    """Print where the command runs, and start its report. A path that cannot be written fails now, not at the end."""
    if path is not None:
        if path.is_dir():
            raise ValueError(f"--json {str(path)!r} is a directory; name a file")
        writable_directory("--json", path.parent)
    report: dict[str, Any] = {
        "format": f"accelops-{command}",
        "version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "node": node() | {"seed": seed},
        "backends": [describe(*target) for target in targets],
        "unavailable": _backend.UNAVAILABLE,
    }
    print(f"{headline(node())}, seed {seed}")
    for facts in report["backends"]:
        print(f"backend {facts['name']} {summary(facts)}")
    for name, reason in _backend.UNAVAILABLE.items():
        print(f"backend {name} SKIPPED: {reason}")
    sys.stdout.flush()
    return report


def writable_directory(flag: str, directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ValueError(
            f"{flag}: cannot write in {str(directory)!r} ({error.strerror}); choose another place"
        ) from None


def save(report: dict[str, Any], path: Path | None) -> None:
    """A reader never sees half a file."""
    if path is None:
        return
    text = json.dumps(_strict(report), indent=1, allow_nan=False) + "\n"
    if path.exists() and not path.is_file():  # a pipe or a device is written to, not replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{platform.node()}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; Python's `float` reads these strings back."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
