"""One short visit to a machine with an accelerator: the verdict, the sanitizer and the benchmarks, in that order.

python -m ci.visit BACKEND DIRECTORY installs this checkout, offline and beside the machine's own torch, and checks it.
VISIT_SECONDS limits the whole. VISIT_JOBS selects jobs by name, with * as a wildcard, as in "verdict-* bench-dcnv4".

The files in DIRECTORY are written again every few seconds, so a visit that is killed keeps what it had. The exit code
is 1 if a job failed, 2 if one that is not optional did not finish, and otherwise 0.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from .plan import ACCELOPS, Job, Plan, Step
from .results import Results
from .runner import run_jobs, run_steps

_SECONDS = 570  # This leaves a margin within ten minutes.


def _install(backend: str, deadline: float, results: Results) -> bool:
    """Nothing can run without it, so it may take all the time."""
    site = Path(f"build/site-{backend}").absolute()
    shutil.rmtree(site, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    vendor = backend if backend in ("cuda", "rocm") else "cpu"
    install = Job("install", [*pip, "--target", str(site), "."], {"ACCELOPS_BUILD": vendor})
    builds = [Job("build", [*ACCELOPS, "build", backend])] if backend.endswith("-emulated") else []
    doctor = Job("doctor", [*ACCELOPS, "doctor"])
    results.steps.append(Step(1, [install, *builds, doctor]))
    run_jobs([install], deadline, 1, results)
    if install.status != "passed":
        return False
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    run_jobs([*builds, doctor], deadline, 1, results)
    return True


def _processes(backend: str) -> int:
    """The expected values come from the CPU, so each core gets a job, unless the GPU takes only one process."""
    query = "nvidia-smi --query-gpu=compute_mode --format=csv,noheader"
    if backend == "cuda" and "Exclusive" in subprocess.getoutput(query):
        return 1
    return len(os.sched_getaffinity(0))


def main(backend: str, out: str) -> int:
    deadline = time.monotonic() + float(os.environ.get("VISIT_SECONDS", _SECONDS))
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", TORCH_NPU_FALLBACK_CPU_DISABLE="1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results(Path(f"build/visit-{backend}").absolute(), Path(out))
    shutil.rmtree(results.work, ignore_errors=True)
    results.work.mkdir(parents=True)
    results.out.mkdir(parents=True, exist_ok=True)
    try:
        if _install(backend, deadline, results):
            steps = results.plan(Plan(backend, results.work).steps(), os.environ.get("VISIT_JOBS", "").split())
            run_steps(steps, deadline, _processes(backend), results)
        else:
            for log in results.work.glob("install.log"):
                print(log.read_text(errors="replace")[-6000:])
    except KeyboardInterrupt:
        print("the visit was interrupted")
    finally:
        results.save()
    print(f"\n{results.summary()}See summary.txt, bench.txt and reports.zip in {out}")
    return results.exit_code()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    sys.exit(main(*sys.argv[1:]))
