"""Reading saved reports. What is not a whole report of a format that we know is refused by name."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from types import NoneType

from . import summary
from .record import EXIT_CODES, FORMAT_VERSION, STATUSES, VERDICTS_FORMAT, Record, in_utc, status

# This is what a merge reads. A list has one kind of element, a set holds the allowed values, and a tuple holds the
# allowed types. A key with ? may be absent, and the key * stands for every key.
_TEXT = str, NoneType
_NODE = {
    "host": str,
    "torch": str,
    **dict.fromkeys(("rank?", "ranks?", "node_index?", "threads?", "seed?"), int),
    **dict.fromkeys(("job?", "accelops?", "slurm_name?"), _TEXT),
}
_BACKEND = {
    **dict.fromkeys(("name", "device", "execution"), str),
    **dict.fromkeys(("device_name?", "driver?", "isa?", "device_id?"), _TEXT),
    "visible?": (int, NoneType),
    "advice?": {"*": str},
}
_SHARED = {"created": datetime, "node": _NODE, "backends": [_BACKEND], "unavailable?": {}}
_RESULT = {
    **dict.fromkeys(("backend", "device", "op", "dtype", "case", "rule", "message", "repeat"), str),
    "status": set(STATUSES),
    "kernels?": [str],
    "tensors": [{"tolerance_share": float}],
}
_TIMED = dict.fromkeys(("dtype", "layout", "pass"), str)
_SHAPES: dict[str, object] = {
    "accelops-verify": {
        **_SHARED,
        "status": set(EXIT_CODES),
        "problems": [str],
        "scope?": {"only": {"*": [str]}, "also": [str]},
        "speed?": {"*": {"*": float}},
        "results": [_RESULT],
    },
    "accelops-bench": {
        **_SHARED,
        "problems?": [str],
        "means": [{**_TIMED, "family": str, "ratio": float}],
        "results": [{**_TIMED, "row": str, "seconds": float, "peers": [{"name": str, "ratio?": float}]}],
        "steps": [{"row": str, "dtype": str, "peer": str, "seconds": float, "ratio": float}],
    },
    "accelops-doctor": {"created?": datetime, "node": {"host": str, "slurm_name?": _TEXT}, "problems": [str]},
    "accelops-fleet": {"status": set(EXIT_CODES), "problems?": [str], "reports": [{}]},
}


class _Misfit(ValueError):
    def __init__(self, value: object) -> None:
        self.value = value
        self.where = ""

    def __str__(self) -> str:
        return f"is damaged: `{self.where.lstrip('.')}` is {self.value!r:.40}; write it again"


def files(path: Path) -> list[Path]:
    """A folder stands for the reports anywhere in it. Names with a leading dot are unfinished, or an archiver's."""
    if not path.is_dir():
        return [path]
    if not (found := sorted(path.rglob("[!.]*.json"))):
        raise ValueError(f"{path} holds no .json file; write some with `accelops verify --json {path}/`")
    return found


def load(path: Path) -> list[Record]:
    """The reports in a file. A `verify` report comes with a `summary` that can be trusted, and may lack its results."""
    try:
        if head := summary.without_results(path):
            return _reports(json.loads(head), is_sealed=True)
        with _no_collection():
            return _reports(json.loads(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated, or is not JSON ({error}); write or copy it again") from None
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None


@contextmanager
def _no_collection() -> Iterator[None]:
    """JSON has no cycles, and looking for them would take a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _reports(content: object, is_sealed: bool = False) -> list[Record]:
    if not isinstance(content, dict) or content.get("format") not in [*_SHAPES, VERDICTS_FORMAT]:
        raise ValueError("is not a report of accelops; leave it out")
    if content["format"] == VERDICTS_FORMAT:  # An earlier merge wrote this.
        return []
    _check(content, {"version": int})
    if content["version"] > FORMAT_VERSION:
        raise ValueError(f"has format version {content['version']}, and this accelops reads {FORMAT_VERSION}; upgrade")
    _check(content, _SHAPES[content["format"]])
    if content["format"] == "accelops-fleet":
        return _unpacked(content)
    if content["format"] == "accelops-verify" and not is_sealed:
        content["summary"] = summary.summarize(content["results"])
    if content["format"] == "accelops-bench" and len(content["backends"]) != 1:
        raise ValueError("is damaged: `backends` is not one backend; write it again")
    return [content]


def _unpacked(fleet: Record) -> list[Record]:
    """The ranks' reports. Each carries the problems that belong to no rank, so they count for as long as it does."""
    reports = [report for each in fleet["reports"] for report in _reports(each)]
    checks = [report for report in reports if report["format"] == "accelops-verify"]
    problems = fleet.get("problems", [])
    if not checks:
        raise ValueError("holds no rank's report; run `accelops verify` again")
    if fleet["status"] != "pass" and status(checks, problems) == "pass":
        ending = f"ended with the status {fleet['status']!r}; its output says why"
        problems.append(f"the job of {checks[0]['node']['host']} {ending}")
    return [report | {"job_problems": problems} for report in reports]


def _check(value: object, shape: object) -> None:
    """The place of a misfit is spelled out only on the way back, since a report has a million values that fit."""
    step: str | int = ""
    try:
        if isinstance(shape, dict) and isinstance(value, dict):
            for key, inner in (dict.fromkeys(value, shape["*"]) if "*" in shape else shape).items():
                if inner is str and isinstance(value.get(key), str):  # Most values are settled here.
                    continue
                step = key.rstrip("?")
                if step == key or step in value:
                    _check(value.get(step), inner)
            return
        if isinstance(shape, list) and isinstance(value, list):
            for step in range(len(value)):
                _check(value[step], shape[0])
            return
    except _Misfit as misfit:
        misfit.where = (f".{step}" if isinstance(step, str) else f"[{step}]") + misfit.where
        raise
    if not _fits(value, shape):
        raise _Misfit(value)


def _fits(value: object, shape: object) -> bool:
    if shape is float:
        return (isinstance(value, (int, float)) and value >= 0) or value in ("nan", "inf")
    if shape is datetime:
        try:
            return isinstance(value, str) and bool(in_utc(value))
        except (ValueError, OverflowError):
            return False
    if isinstance(shape, tuple):
        return type(value) in shape
    return value in list(shape) if isinstance(shape, set) else type(value) is shape
