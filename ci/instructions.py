"""Count the sm_90 instructions that the launches of a benchmark row execute. These are counts, and no times.

The emulator runs the row, and before each launch `ci/machine` runs a few of its blocks from nvcc's machine code.
"""

import argparse
import fnmatch
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import torch

from accelops._benchmark import costs
from accelops._benchmark.rows import Bench, laid_out
from accelops._core import backends
from accelops._fleet.record import Record
from accelops.extend._installed import installed
from accelops_backends.emulated._counts import Launch
from backends.builder import _build
from ci import resources
from ci.machine import execution, reports, sass


def cubins_in(folder: Path) -> list[Path]:
    """Those for sm_90. Their names say so only in a build for several architectures."""
    sources = [path for path in sorted(folder.glob("*.ptx")) if ".target sm_90\n" in path.read_text()]
    return [cubin for source in sources for cubin in folder.glob(f"{source.stem}.*cubin")]


class Build:
    """Our kernels in some cubins for sm_90. A cubin is asked for only when those before it lack a kernel."""

    def __init__(self, cubins: Iterable[Path]) -> None:
        self._cubins = iter(cubins)
        self._kernels: dict[str, tuple[Path, str]] = {}

    @classmethod
    def in_folder(cls, folder: Path) -> "Build":
        """That of `ci/resources.py cuda`, with 9.0 among its architectures."""
        return cls(cubins_in(folder))

    @classmethod
    def for_operator(cls, name: str) -> "Build":
        """It compiles the operator's own sources, and then others as it needs them."""

        def distance(source: Path) -> tuple[bool, ...]:
            folder = source.parent.name
            return folder != name, folder[:-1] != name[:-1], folder != "csrc_cuda"  # DCNv4 has DCNv3's kernels.

        folders = (resources.device_code("sm_90", source) for source in sorted(_build.gpu_sources(), key=distance))
        return cls(cubin for folder in folders for cubin in folder.glob("*.cubin"))

    def program(self, kernel: str) -> sass.Program:
        """The emulator knows our kernels by the type of their one argument."""
        while (parameters := kernel.removeprefix("void ")) not in self._kernels:
            if not (cubin := next(self._cubins, None)):
                raise RuntimeError(f"no cubin for sm_90 has {kernel}; build these sources with 9.0")
            symbols = list(reports.code_sizes(cubin))
            for symbol, name in zip(symbols, reports.demangled(symbols), strict=True):
                self._kernels[re.sub(r".*(?=\(accelops::Job<)", "", name)] = cubin, symbol
        cubin, symbol = self._kernels[parameters]
        return sass.parse(sass.listings(cubin)[symbol])


def count(bench: Bench, backend: costs.Counting, build: Build, listings: Path | None = None) -> list[Record]:
    """The records of `costs.count`, in which each pass and each of its launches also has `warp_instructions`.

    Each launch has `thread_instructions` too, which is the length of its average warp's path. A memset has none.
    """
    outcomes: list[execution.Executed | BaseException] = []

    def execute(launch: Launch) -> None:
        try:
            outcomes.append(execution.executed(build.program(launch.kernel), launch))
        except BaseException as error:  # The emulator's C++ is the caller, and would lose it.
            outcomes.append(error)

    with backend.counting(bench.operator) as control:
        usual, control.before_counting = control.before_counting, execute
        try:
            records = costs.count(bench, backend)
        finally:
            control.before_counting = usual

    launches = [launch for record in records for launch in record["launches"]]
    for launch in launches:
        launch |= {"warp_instructions": 0, "thread_instructions": 0}
    launches = [launch for launch in launches if not launch["kernel"].startswith("cudaMem")]
    for place, (launch, outcome) in enumerate(zip(launches, outcomes, strict=True)):
        if isinstance(outcome, BaseException):
            raise outcome
        launch |= {"warp_instructions": outcome.warp_instructions, "thread_instructions": round(outcome.per_thread)}
        if listings:
            name = "-".join([*bench.key.values(), str(place)])
            (listings / f"{name}.txt").write_text(f"{launch['kernel']}\n{outcome.listing()}")
    for record in records:
        record["warp_instructions"] = sum(launch["warp_instructions"] for launch in record["launches"])
    return records


def _lines(record: Record) -> Iterator[str]:
    title = " ".join(record[key] for key in ("op", "row", "dtype", "layout", "pass"))
    yield f"{title}, batch {record['batch']}: {record['warp_instructions']:,} warp instructions"
    for each in record["launches"]:
        figures = f"{each['warp_instructions']:14,} {each['thread_instructions']:8,} a thread"
        yield f"{figures}  {each['kernel']} <<<{each['grid']}, {each['block']}>>>"


def main() -> None:
    operators = installed().operators
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", choices=operators)
    parser.add_argument("--row", default="*", help="row names, with * as a wildcard")
    parser.add_argument("--dtype", nargs="+", choices=["float32", "float16", "bfloat16"], default=["float32"])
    parser.add_argument("--layout", choices=["usual", "other"], default="usual")
    parser.add_argument("--flip", nargs="+", default=[], help="choices to flip")
    parser.add_argument("--build", type=Path, help="the folder of `ci/resources.py cuda` (default: compile as needed)")
    parser.add_argument("--listings", type=Path, help="a folder for each launch's code, with how often each line ran")
    args = parser.parse_args()

    operator = operators[args.op]
    if not (rows := [row for row in operator.suite.rows if fnmatch.fnmatch(row.name, args.row)]):
        parser.error(f"no row is named {args.row}; choose from {', '.join(row.name for row in operator.suite.rows)}")
    if args.listings:
        args.listings.mkdir(parents=True, exist_ok=True)
    build = Build.in_folder(args.build) if args.build else Build.for_operator(args.op)
    backend = backends.KNOWN["cuda-emulated"]
    with backends.using(backend), backend.choosing(*args.flip):
        for row in rows:
            case = laid_out(operator, row, args.layout)
            for dtype in args.dtype:
                bench = Bench(operator, case, getattr(torch, dtype), backend.device, seed=0)
                for record in count(bench, backend, build, args.listings):
                    print(*_lines(record), sep="\n", flush=True)


if __name__ == "__main__":
    main()
