"""What a visit has found so far. It is saved in only three files, so that they are easy to fetch."""

import io
import json
import re
import zipfile
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from .plan import Job, Step, selected

_NOTE_COLUMNS = 100


class Results:
    """The jobs write their logs and reports in `work`."""

    def __init__(self, work: Path, out: Path) -> None:
        self.work, self.out = work, out
        self.steps: list[Step] = []
        self.planned: list[Job] = []  # These are all that could have been selected. The install comes before them.

    def plan(self, steps: Sequence[Step], patterns: Sequence[str]) -> list[Step]:
        """It adds and returns the steps that are selected."""
        chosen = selected(steps, patterns)
        self.steps += chosen
        self.planned = [job for step in steps for job in step.jobs]
        return chosen

    def jobs(self, optional: bool = True) -> list[Job]:
        return [job for step in self.steps if optional or step.share for job in step.jobs]

    def exit_code(self) -> int:
        if any(job.status == "FAILED" for job in self.jobs()):
            return 1
        finished = all(job.status in ("passed", "SKIPPED") for job in self.jobs(optional=False))
        return 0 if self.planned and finished else 2

    def summary(self) -> str:
        lines = [
            f"{job.name:34} {job.status:8} {job.seconds:4.0f} s  {job.note[:_NOTE_COLUMNS]}".rstrip()
            for job in self.jobs()
            if job.status != "not run"
        ]
        lines += ["", ("PASSED", "FAILED", "UNFINISHED")[self.exit_code()]]
        left = [job.name for job in self.jobs() if job.status in ("not run", "running", "cut off")]
        if left and self.planned:
            lines.append(f"To go on, set VISIT_JOBS='{' '.join(_shortened(left, self.planned))}'")
        return "\n".join(lines) + "\n"

    def save(self) -> None:
        """Each file is replaced whole."""
        reports = [self.work / f"{job.name}.json" for job in self.jobs() if "bench" in job.command]
        files = {
            "summary.txt": self.summary().encode(),
            "bench.txt": _bench_tables([path for path in reports if path.exists()]).encode(),
            "reports.zip": _zipped([path for path in self.work.iterdir() if path.suffix in (".log", ".json", ".xml")]),
        }
        for name, content in files.items():
            (self.out / f"{name}.new").write_bytes(content)
            (self.out / f"{name}.new").replace(self.out / name)


def _zipped(paths: Sequence[Path]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
        for path in paths:
            with suppress(FileNotFoundError):  # `verify` removes its file as it starts.
                zipped.writestr(path.name, path.read_bytes())
    return archive.getvalue()


def _shortened(names: Sequence[str], jobs: Sequence[Job]) -> list[str]:
    """With a wildcard for each kind of job of which all are named."""
    kinds = {name: re.sub(r"(?<=[-_]).*", "*", name) for name in names}
    others = [job.name for job in jobs if job.name not in names]
    whole = [kind for kind in kinds.values() if not any(fnmatchcase(other, kind) for other in others)]
    return list(dict.fromkeys(kind if kind in whole else name for name, kind in kinds.items()))


def _bench_tables(paths: Sequence[Path]) -> str:
    """From the reports, since a job that is cut off prints no table."""
    if not paths:
        return ""
    from accelops.cli._bench_tables import print_counts, print_tables

    with redirect_stdout(io.StringIO()) as text:
        for path in paths:
            report = json.loads(path.read_text())
            print(f"\n== {path.stem}", *report["problems"], sep="\n")
            if "counts" in report:
                print_counts(report["counts"])
            else:
                print_tables(report)
    return text.getvalue()
