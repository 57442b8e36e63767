"""The parity suite's cases, with each launch compiled for Ascend and its linalg run on the CPU."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from accelops.extend import Case, Operator
from accelops.testing._parity import Trial

from . import ascend, launches
from .builds import explained
from .linalg import Processor


class Parity:
    def __init__(self, folder: Path) -> None:
        self.processor = Processor(folder)
        self.outcomes: Counter[str] = Counter()
        self.launched: Counter[str] = Counter()

    def check(self, operator: Operator[object], cases: Sequence[Case], dtypes: Sequence[torch.dtype]) -> Iterator[str]:
        backend = launches.KernelsAlone()
        earlier = self.launched.total()
        for case, dtype in itertools.product(cases, dtypes):
            with launches.diverted(ascend.TARGET, self._run):
                result, _ = Trial(operator, case, dtype, seed=0).run(backend, backend.device)
            declined = f"{backend.name}:{launches.DECLINED}" in result.kernels
            outcome = "declined" if declined and result.status == "pass" else result.status
            self.outcomes[outcome] += 1
            title = f"{operator.name}/{case.name} {result.dtype}"
            print(f"{title}: {outcome}", flush=True)
            if result.status in ("mismatch", "error"):
                yield f"{title}: {result.message}"
        if self.launched.total() == earlier:
            yield f"{operator.name}/* launches no kernel in these cases"

    def _run(self, launch: launches.Launch) -> None:
        if launch.programs > ascend.MOST_PROGRAMS:
            raise RuntimeError(f"{launch.kernel.__name__} has {launch.programs} programs, which an NPU refuses")
        try:
            kernel = launch.compiled()
        except Exception as error:
            raise RuntimeError(f"{launch.kernel.__name__} does not compile: {explained(error)}") from None
        self.launched[launch.kernel.__name__] += 1
        self.processor.run(launch, kernel)

    def summary(self) -> str:
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in self.outcomes.items())
        launched = ", ".join(f"{name} {count}" for name, count in sorted(self.launched.items()))
        return f"{outcomes}; {len(self.processor.functions)} kernels, emulated; launches of {launched}"
