"""Reading saved reports. What is not a whole report of a format that we know is refused by name."""

import json
from datetime import datetime
from pathlib import Path

from ._report import FORMAT_VERSION, Record, in_utc, status

# What the tables read. A list has one kind of element, a set holds the allowed values, and a key with ? may be absent.
_NODE = {"host": str, "torch": str, "rank?": int, "ranks?": int, "node_index?": int, "job?": str}
_BACKEND = {"name": str, "device": str, "execution": str}
_SHARED = {"created": datetime, "node": _NODE, "backends": [_BACKEND]}
_RESULT = dict.fromkeys(("backend", "device", "op", "dtype", "case", "rule", "message", "repeat"), str)
_VERDICTS = {"pass", "mismatch", "error"}
_TIMED = dict.fromkeys(("dtype", "layout", "pass"), str)
_SHAPES: dict[str, object] = {
    "accelops-verify": {
        **_SHARED,
        "status": _VERDICTS,
        "problems": [str],
        "results": [
            {
                **_RESULT,
                "status": {"pass", "mismatch", "error", "skip"},
                "kernels?": [str],
                "tensors": [{"tolerance_share": float}],
            }
        ],
    },
    "accelops-bench": {
        **_SHARED,
        "problems?": [str],
        "means": [{**_TIMED, "family": str, "ratio": float}],
        "results": [{**_TIMED, "row": str, "seconds": float, "peers": [{"name": str, "ratio?": float}]}],
        "steps": [{"row": str, "dtype": str, "peer": str, "seconds": float, "ratio": float}],
    },
    "accelops-doctor": {"node": {"host": str}, "problems": [str]},
    "accelops-fleet": {"status": _VERDICTS, "problems?": [str], "reports": [{}]},
}


def files(path: Path) -> list[Path]:
    """A folder stands for the reports anywhere in it. Names with a leading dot are unfinished, or an archiver's."""
    if not path.is_dir():
        return [path]
    if not (found := sorted(path.rglob("[!.]*.json"))):
        raise ValueError(f"{path} holds no .json file; write some with `accelops verify --json {path}/`")
    return found


def load(path: Path) -> list[Record]:
    try:
        return _reports(json.loads(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is truncated, or is not JSON ({error}); write or copy it again") from None
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None


def _reports(content: object) -> list[Record]:
    if not isinstance(content, dict) or content.get("format") not in list(_SHAPES):
        raise ValueError("is not a report of accelops; leave it out")
    _check(content, {"version": int}, "")
    if content["version"] > FORMAT_VERSION:
        raise ValueError(f"has format version {content['version']}, and this accelops reads {FORMAT_VERSION}; upgrade")
    _check(content, _SHAPES[content["format"]], "")
    if content["format"] == "accelops-fleet":
        return _unpacked(content)
    if content["format"] == "accelops-verify" and status([content]) == "pass" and not _ran(content):
        content["problems"].append("no case ran; run `accelops verify` again")
    if content["format"] == "accelops-bench" and len(content["backends"]) != 1:
        raise ValueError("is damaged: `backends` is not one backend; write it again")
    return [content]


def _ran(report: Record) -> bool:
    return any(result["status"] != "skip" for result in report["results"])


def _unpacked(fleet: Record) -> list[Record]:
    """The fleet's own record, with the problems that belong to no rank, and then the ranks' reports."""
    reports = [report for each in fleet["reports"] for report in _reports(each)]
    checks = [report for report in reports if report["format"] == "accelops-verify"]
    problems = fleet.setdefault("problems", [])
    if not checks:
        raise ValueError("holds no rank's report; run `accelops verify` again")
    if fleet["status"] != "pass" and status(checks, problems) == "pass":
        ending = f"ended with the status {fleet['status']!r}; its output says why"
        problems.append(f"the job of {checks[0]['node']['host']} {ending}")
    return [fleet, *reports]


def _check(value: object, shape: object, where: str) -> None:
    if isinstance(shape, dict) and isinstance(value, dict):
        for key, inner in shape.items():
            if (name := key.rstrip("?")) in value or name == key:
                _check(value.get(name), inner, f"{where}.{name}".lstrip("."))
    elif isinstance(shape, list) and isinstance(value, list):
        for index, item in enumerate(value):
            _check(item, shape[0], f"{where}[{index}]")
    elif not _fits(value, shape):
        raise ValueError(f"is damaged: `{where}` is {value!r:.40}; write it again")


def _fits(value: object, shape: object) -> bool:
    if shape is datetime:
        try:
            return isinstance(value, str) and bool(in_utc(value))
        except (ValueError, OverflowError):
            return False
    if shape is float:
        return (isinstance(value, (int, float)) and value >= 0) or value in ("nan", "inf")
    return value in list(shape) if isinstance(shape, set) else type(value) is shape
