"""What a visit runs, the most valuable first."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple

ACCELOPS = sys.executable, "-m", "accelops"
_WITH_KERNELS = (
    *("dcnv4", "correlation", "ms_deform_attn", "dcnv3", "depthwise_conv2d", "dynamic_conv1d"),
    *("flow_lookup", "deform_conv2d", "softsplat", "filtered_lrelu", "upfirdn2d", "bias_act"),
)
_TESTS = (
    "backends/test_gpu",
    "backends/test_choices",
    "core/test_gradients",
    "ops/test_large",
    "ops/test_golden",
    "ops/test_fir_kernels",
    "ops/test_ms_deform_attn",
    "ops/test_flow_lookup",
    "ops/test_deform_conv2d",
    "ops/test_softsplat",
)


@dataclass
class Job:
    name: str
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    weight: int = 1  # Jobs that run one at a time divide their step's time by this.
    status: Literal["not run", "running", "passed", "FAILED", "cut off", "SKIPPED"] = "not run"
    note: str = ""
    seconds: float = 0


class Step(NamedTuple):
    share: int  # of the time. A step without one is optional, and gets only what is left.
    jobs: Sequence[Job]
    alone: bool = False  # Its jobs run one at a time.


class Plan:
    """What to run. It reads the operators from the install."""

    def __init__(self, backend: str, work: Path) -> None:
        from accelops.extend._installed import installed

        self.backend, self.work = backend, work
        operators = installed().operators
        self.suites = {name: operators[name].suite for name in dict.fromkeys([*_WITH_KERNELS, *operators])}

    def steps(self) -> list[Step]:
        emulated = self.backend.endswith("-emulated")
        return [
            Step(3, list(self._verdict())),
            Step(3, list(self._sanitizer())),
            Step(14, list(self._bench("bench", "--no-compile", "--choices")), alone=True),
            Step(2, list(self._tests())),
            Step(0 if emulated else 3, list(self._large())),
            Step(0, [] if emulated else list(self._triton()), alone=True),
            Step(0, list(self._bench("other-layout", "--no-compile", "--layout", "other")), alone=True),
            Step(0, [] if emulated else [self._whole_steps(), *self._bench("compiled")], alone=True),
        ]

    def _accelops(self, name: str, command: str, *arguments: str, backend: str | None = None) -> Job:
        report = str(self.work / f"{name}.json")
        return Job(name, [*ACCELOPS, command, "--backend", backend or self.backend, *arguments, "--json", report])

    def _verdict(self) -> Iterator[Job]:
        for op in self.suites:
            yield self._accelops(f"verdict-{op}-half", "verify", "--op", op, "--dtype", "float16", "bfloat16")
            yield self._accelops(f"verdict-{op}-wide", "verify", "--op", op, "--dtype", "float32", "float64")

    def _large(self) -> Iterator[Job]:
        for dtype in "float16", "float32", "bfloat16", "float64":
            for op, suite in self.suites.items():
                if cases := [case.name for case in suite.cases if case.large]:
                    yield self._accelops(
                        f"large-{op}-{dtype}", "verify", "--op", op, "--dtype", dtype, "--case", *cases
                    )

    def _sanitizer(self) -> Iterator[Job]:
        folders = [f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin", *os.get_exec_path()]
        sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
        for tool in "memcheck", "racecheck":
            if self.backend != "cuda" or not sanitizer:
                reason = "it is not installed" if self.backend == "cuda" else "it is only for NVIDIA's GPUs"
                yield Job(tool, [], status="SKIPPED", note=f"no compute-sanitizer ran, as {reason}")
                continue
            command = [sanitizer, "--tool", tool, "--kernel-name", "kns=accelops", "--report-api-errors", "no"]
            command += ["--error-exitcode", "1", *ACCELOPS, "verify", "--backend", "cuda", "--case", "*-exact"]
            # Without torch's cache each tensor is an allocation of its own, whose ends memcheck knows.
            uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
            for op in _WITH_KERNELS:
                yield Job(f"{tool}-{op}", [*command, "--op", op, "--dtype", "float16", "float32"], uncached)

    def _triton(self) -> Iterator[Job]:
        """The Triton kernels' verdict, and their times beside those of the portable kernels that they come before."""
        from accelops._core.backends import UNAVAILABLE

        if "triton" in UNAVAILABLE:
            yield Job("triton", [], status="SKIPPED", note=UNAVAILABLE["triton"])
            return
        fused = [op for op, suite in self.suites.items() if suite.operator.declares("triton")]
        for op in fused:
            selection = "--op", op, "--dtype", "float32", "bfloat16", "--case", "*-exact"
            yield self._accelops(f"triton-verdict-{op}", "verify", *selection, backend="triton")
        device = "npu" if self.backend == "npu" else "cuda"
        for op, backend in product(fused, ["triton", "portable"]):
            selection = "--op", op, "--device", device, "--dtype", "float16", "--no-compile"
            yield self._accelops(f"{backend}-bench-{op}", "bench", *selection, backend=backend)

    def _bench(self, kind: str, *options: str) -> Iterator[Job]:
        for op, suite in self.suites.items():
            rows = [row.name for row in suite.rows]
            selection = "--op", op, "--dtype", "float32", "float16", "--row", *rows
            job = self._accelops(f"{kind}-{op}", "bench", *options, *selection)
            job.weight = len(rows) + 1  # Starting takes about as long as a row.
            yield job

    def _whole_steps(self) -> Job:
        from accelops._benchmark.steps import steps

        return self._accelops("whole-steps", "bench", "--row", *(step.name for step in steps()))

    def _tests(self) -> Iterator[Job]:
        for path in ["backends/test_npu"] if self.backend == "npu" else _TESTS:
            name = path.rpartition("/")[2]
            options = "-v", "--accel-device", self.backend, "--junitxml", str(self.work / f"{name}.xml")
            yield Job(name, [sys.executable, "-m", "pytest", *options, f"tests/{path}.py"])


def selected(steps: Sequence[Step], patterns: Sequence[str]) -> list[Step]:
    """The jobs that these name, of which none is then optional. With no patterns it gives all."""
    if not patterns:
        return list(steps)
    names = [job.name for step in steps for job in step.jobs]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise SystemExit(f"VISIT_JOBS has {pattern!r}, which matches nothing; choose from {' '.join(names)}")
    narrowed = []
    for step in steps:
        if jobs := [job for job in step.jobs if any(fnmatchcase(job.name, pattern) for pattern in patterns)]:
            narrowed.append(step._replace(share=step.share or 3, jobs=jobs))
    return narrowed
