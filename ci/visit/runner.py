"""Running the steps. Each has a share of the time that is left, so what one does not use goes to the later ones."""

import math
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence

from .plan import Job, Step
from .results import Results

_SAVE_EVERY = 5
_GRACE = 5  # A job has this many seconds to end once it is told to. None is started with less than twice as many.
# These lines of `verify`, compute-sanitizer and pytest fail a job even if it is cut off later.
_ALARM = re.compile(r"^(MISMATCH |ERROR |========= (Invalid|Error|Program hit)|\S+::\S+.* (FAILED|ERROR)\b).*", re.M)


class _Process:
    def __init__(self, job: Job, seconds: float, threads: int, results: Results) -> None:
        """`timeout` ends the job's children too, and does so even if the visit itself has been killed."""
        command = list(job.command)
        if "verify" in command and "--json" in command:
            # With a limit of its own, it reports the cases that it has finished. That starts only after its imports.
            command += ["--timeout", f"{seconds - _GRACE:.1f}"]
            seconds += 2 * _GRACE
        command = ["timeout", f"--kill-after={_GRACE}", f"{seconds:.1f}", *command]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"} | job.environment
        self.job, self.limit, self.started = job, seconds, time.monotonic()
        self.log = results.work / f"{job.name}.log"
        with self.log.open("w") as log:
            self.child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        job.status = "running"

    def finish(self, interrupted: bool = False) -> None:
        job, code = self.job, self.child.wait()
        job.seconds = time.monotonic() - self.started
        log = self.log.read_text(errors="replace").strip()
        last_line = log.rpartition("\n")[2]
        if code == 0:
            job.status = "passed"
            job.note = last_line if "verify" in job.command or "pytest" in job.command else ""
        elif alarm := _ALARM.search(log):
            job.status, job.note = "FAILED", alarm[0]
        elif interrupted or job.seconds > self.limit - 0.1 or "passed its --timeout" in log:
            job.status, job.note = "cut off", last_line
        else:
            job.status, job.note = "FAILED", last_line
        print(f"{job.name}: {job.status}, after {job.seconds:.0f} s", flush=True)


def run_steps(steps: Sequence[Step], deadline: float, at_once: int, results: Results) -> None:
    """Time that is left goes first to the jobs that did not finish, and only then to the optional ones."""
    required = [step for step in steps if step.share]
    for place, step in enumerate(required):
        _run_step(step, _part(deadline, step.share, sum(each.share for each in required[place:])), at_once, results)
    for step in [*required, *(step for step in steps if not step.share)]:
        _run_step(step, deadline, at_once, results)


def _run_step(step: Step, deadline: float, at_once: int, results: Results) -> None:
    jobs = [job for job in step.jobs if job.status in ("not run", "cut off")]
    if not step.alone:
        return run_jobs(jobs, deadline, at_once, results)
    for index, job in enumerate(jobs):
        # A job may take time from the less valuable ones after it, but not all of theirs.
        others = sum(each.weight for each in jobs[index + 1 :])
        run_jobs([job], _part(deadline, 2 * job.weight, 2 * job.weight + others), 1, results)


def _part(deadline: float, share: int, shares: int) -> float:
    """When this share of the time that is left will have passed. It is long enough to start a job, if any is."""
    now = time.monotonic()
    return min(now + max((deadline - now) * share / shares, 3 * _GRACE), deadline)


def run_jobs(jobs: Sequence[Job], deadline: float, at_once: int, results: Results) -> None:
    threads = max(len(os.sched_getaffinity(0)) // max(min(at_once, len(jobs)), 1), 1)
    waiting = list(jobs)
    running: list[_Process] = []
    saved = -math.inf
    try:
        while True:
            while waiting and len(running) < at_once and (seconds := deadline - time.monotonic()) > 2 * _GRACE:
                job = waiting.pop(0)
                if seconds > 1.5 * (job.seconds + _GRACE):  # A second try replaces the first's results.
                    running.append(_Process(job, seconds, threads, results))
            if not running:
                return
            if time.monotonic() > saved + _SAVE_EVERY:
                results.save()
                saved = time.monotonic()
            time.sleep(0.1)
            for process in [process for process in running if process.child.poll() is not None]:
                running.remove(process)
                process.finish()
    finally:
        for process in running:
            process.child.send_signal(signal.SIGTERM)
        for process in running:
            process.finish(interrupted=True)
