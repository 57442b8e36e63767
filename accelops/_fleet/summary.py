"""The summary of a `verify` report, which is all that a merge needs of its results.

The results of a thousand nodes are tens of gigabytes. So `verify` writes their summary ahead of them, with a seal, and
a merge stops reading there. The seal holds the summary's checksum and the number of bytes that follow it. If it is
absent or does not fit, as in a file that was cut short or saved again, the merge reads the results themselves.
"""

import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._core.execution import DEFINITION
from .record import FAILED, Record, dumps

_LAYOUT = 1  # Raise this when the summary changes, so that no release trusts a summary that it would misread.
_EXAMPLES = 5  # This many failures of each device keep their messages.
_EXAMPLE_KEYS = "status", "op", "dtype", "case", "message", "repeat"


def worst_share(results: Iterable[Record]) -> float | None:
    shares = (float(t["tolerance_share"]) for r in results if r["rule"] != "exact" for t in r["tensors"])
    return max((math.inf if math.isnan(share) else share for share in shares), default=None)


def paths(results: Iterable[Record]) -> list[str]:
    """What ran: a "kernel" of the backend's own, one of its named paths, the "portable" kernel or the "definition"."""
    found = set()
    for asked, kernel in {(result["backend"], kernel) for result in results for kernel in result.get("kernels", ())}:
        backend, _, name = kernel.partition(":")
        if name.startswith(DEFINITION):
            found.add("definition")
        elif "/" in name:
            found.add(name.partition("/")[0].removeprefix("vendor_"))
        elif name != "empty":
            found.add("kernel" if backend == asked else backend)
    return kernel_first(found)


def kernel_first(paths: Iterable[str]) -> list[str]:
    return sorted(set(paths), key=lambda path: (path != "kernel", path))


def summarize(results: Sequence[Record]) -> Record:
    """Each device gets a tally for each operator, dtype and status. A tally points to its list in `cases`."""
    groups = defaultdict(list)
    for result in results:
        groups[result["backend"], result["device"], result["op"], result["dtype"], result["status"]].append(result)
    lists: dict[tuple[str, ...], int] = {}
    checks: dict[tuple[str, str], Record] = {}
    for (backend, device, op, dtype, status), group in groups.items():
        empty = {"backend": backend, "device": device, "tallies": [], "examples": []}
        check = checks.setdefault((backend, device), empty)
        cases = lists.setdefault(tuple(result["case"] for result in group), len(lists))
        share = worst_share(group)
        rounded = None if share is None else float(f"{share:.4g}")
        check["tallies"].append([op, dtype, status, cases, rounded, paths(group)])
        if status in FAILED and len(check["examples"]) < _EXAMPLES:
            check["examples"].append({key: group[0][key] for key in _EXAMPLE_KEYS})
    return {"cases": list(lists), "checks": list(checks.values())}


def sealed(report: Record) -> str:
    """The text of a `verify` report, in which the summary and its seal have a line each, just before the results."""
    facts = {key: value for key, value in report.items() if key != "results"}
    head = dumps(facts).removesuffix("\n}\n")
    summary = f' "summary": {dumps(summarize(report["results"]), indent=None).strip()},\n'
    rest = dumps({"results": report["results"]}).removeprefix("{\n")
    return f"{head},\n{summary}{_seal(summary.encode(), size=len(rest))}{rest}"


def without_results(path: Path) -> bytes | None:
    """The file's JSON with an empty list of results, if its seal fits."""
    if not path.is_file():  # A pipe can be read only once.
        return None
    with path.open("rb") as file:
        if file.read(2) != b"{\n":
            return None
        head = [b"{\n"]
        for line in file:
            head.append(line)
            if line.startswith((b' "summary": ', b' "results": ', b' "reports": ')):
                break
        seal = file.readline()
        if seal != _seal(head[-1], size=path.stat().st_size - file.tell()).encode():
            return None
    return b"".join([*head, b'"results": []}'])


def _seal(summary: bytes, size: int) -> str:
    return f' "seal": {json.dumps([_LAYOUT, zlib.crc32(summary), size])},\n'
