"""Compiling every launch of the benchmark's rows for one target. Nothing runs."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from accelops.extend import Case, Operator

from . import launches

Figures = dict[str, int]


@dataclass
class Builds:
    target: GPUTarget
    figures: Callable[[CompiledKernel], Figures]
    faults: Callable[[CompiledKernel, Figures], Iterable[str]]
    folder: Path  # This gets each kernel's code, under the name in the report.
    kept: Sequence[str]  # These are the stages of the code that it gets.

    def __post_init__(self) -> None:
        self.built: dict[str, Figures] = {}

    def check(self, operator: Operator[object], cases: Sequence[Case], dtypes: Sequence[torch.dtype]) -> Iterator[str]:
        for row in cases:
            yield from self._check_row(operator, row, dtypes)

    def _check_row(self, operator: Operator[object], row: Case, dtypes: Sequence[torch.dtype]) -> Iterator[str]:
        for variant, sample in launches.samples(operator, row, dtypes):
            for name, recorded in launches.passes(sample, self.target):
                title = f"{operator.name}/{row.name} {variant} {name}"
                if not recorded and name != "deterministic":  # A kernel that needs atomics declines that pass.
                    yield f"{title} launches no kernel"
                for launch in recorded:
                    yield from (f"{title}: {launch.kernel.__name__} {fault}" for fault in self._build(launch, title))

    def _build(self, launch: launches.Launch, title: str) -> Iterator[str]:
        """A kernel that several launches share is reported once."""
        try:
            kernel = launch.compiled()
        except Exception as error:  # The other kernels still have something to say.
            yield f"does not compile: {explained(error)}"
            return
        name = f"{launch.kernel.__name__}-{kernel.hash[:8]}"
        if name in self.built:
            return
        needs = self.built[name] = self.figures(kernel)
        print(f"{title}: {name}", *(f"{key}={value}" for key, value in needs.items()), flush=True)
        for stage in self.kept:
            code = kernel.asm[stage]
            (self.folder / f"{name}.{stage}").write_text(code if isinstance(code, str) else code.decode())
        yield from self.faults(kernel, needs)

    def summary(self) -> str:
        names = next(iter(self.built.values()), {})
        most = [f"{name}={max(needs[name] for needs in self.built.values())}" for name in names]
        return f"{len(self.built)} kernels, compiled only; at most {' '.join(most)}"


def explained(error: BaseException) -> str:
    """Triton wraps an error in another for each function that was being compiled, and the innermost says most."""
    while error.__cause__ is not None and hasattr(error.__cause__, "src"):
        error = error.__cause__
    text = f"{type(error).__name__}: {error}"
    return "; ".join(re.findall(r"(?:: error:|\[NOTE\]) (.*)", text))[-2000:] or text[-2000:]
