"""Check the Triton kernels without a device: python -m ci.fused. `ci/toolchains triton` installs what it needs."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAINS = ROOT / "build/toolchains"
#: Each step's Triton, as a folder there. One process cannot import both.
TRITONS = {
    "interpreter": "triton-gpu",
    "sm_90": "triton-gpu",
    "gfx942": "triton-gpu",
    "hivm": "triton-ascend",
    "linalg": "triton-ascend",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m ci.fused", description=__doc__)

    def add_list(flag: str, default: list[str], help: str) -> None:
        parser.add_argument(flag, nargs="+", default=default, metavar="NAME", help=f"{help} (default: %(default)s)")

    parser.add_argument("--step", nargs="+", choices=TRITONS, default=list(TRITONS))
    add_list("--op", ["*"], "operators that have Triton kernels")
    add_list("--row", ["*"], "the benchmark's rows to compile, as NAME or OPERATOR/NAME")
    add_list("--case", ["*"], "the cases to run, in the same way")
    add_list("--dtype", ["*"], "dtypes, of which Ascend's steps leave out float64")
    add_list("--load", [], "modules that define further operators")
    parser.add_argument("--out", type=Path, default=ROOT / "build/triton", help="a folder for each kernel's code")
    return parser.parse_args()


def run_step(step: str, args: argparse.Namespace) -> None:
    sys.path.insert(0, str(TOOLCHAINS / TRITONS[step]))
    os.environ["TRITON_INTERPRET"] = str(int(step == "interpreter"))
    os.environ["ACCELOPS_STRICT"] = "1"
    os.environ.setdefault("TRITON_CACHE_DIR", str(ROOT / "build/cache/triton"))
    from . import steps

    faulthandler.enable()  # A kernel that divides by zero ends the process.
    faults = 0
    for fault in steps.run(step, args):
        print(f"FAULT {fault}", flush=True)
        faults += 1
    sys.exit(bool(faults))


def processor_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main() -> int:
    args = parse()
    for step in args.step:
        if not (TOOLCHAINS / TRITONS[step] / "triton").is_dir():
            raise SystemExit(f"step {step} needs {TOOLCHAINS / TRITONS[step]}; run `ci/toolchains triton`")
    import_module("torch")  # The steps then share one import.
    failed = False
    for step in args.step:
        before = processor_seconds()
        process = multiprocessing.get_context("fork").Process(target=run_step, args=(step, args))
        process.start()
        process.join()
        failed |= process.exitcode != 0
        verdict = "failed" if process.exitcode else "passed"
        print(f"== {step} {verdict}, in {processor_seconds() - before:.0f} CPU-seconds", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
