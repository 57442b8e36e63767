"""The versioned JSON reports, as `docs/reports.md` describes them, and the facts about the node that they hold."""

import json
import math
import os
import platform
import tempfile
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch

from .. import __version__, _backend
from .._backend import Backend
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


def begin(command: str, targets: Sequence[Target] = (), **facts: Any) -> Record:
    return {
        "format": f"accelops-{command}",
        "version": FORMAT_VERSION,
        "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "node": node() | facts,
        "backends": [describe(*target) for target in targets],
        "unavailable": _backend.UNAVAILABLE,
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


def names_a_folder(text: str | None) -> bool:
    return text is not None and (text.endswith("/") or Path(text).is_dir())


def destination(flag: str, text: str | None, command: str, suffix: str = ".json") -> Path | None:
    """In a folder, each host and rank has a file of its own. A place that cannot be written fails now."""
    if text is None:
        return None
    path = Path(text).expanduser()
    if names_a_folder(text):
        path /= f"{command}-{quote(platform.node(), safe='')}-rank{place().rank}{suffix}"
    if not _is_a_stream(path):
        writable_directory(flag, path.parent)
    return path


def writable_directory(flag: str, directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ValueError(
            f"{flag}: cannot write in {str(directory)!r} ({error.strerror}); choose another place"
        ) from None


def dumps(report: Record, indent: int | None = 1) -> str:
    return json.dumps(_strict(report), indent=indent, allow_nan=False) + "\n"


def write(text: str, path: Path | None) -> None:
    """A reader never sees half a file."""
    if path is None:
        return
    if _is_a_stream(path):
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{quote(platform.node(), safe='')}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _is_a_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; Python's `float` reads these strings back."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
