"""Check the Triton kernels without a device: python -m ci.fused. `ci/toolchains triton` installs what it needs."""

import argparse
import faulthandler
import multiprocessing
import os
import sys
from importlib import import_module
from multiprocessing.connection import wait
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
    parser.add_argument("--jobs", type=int, default=1, help="how many steps run at once (default: 1)")
    args = parser.parse_args()
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    return args


def run_step(step: str, args: argparse.Namespace) -> None:
    sys.path.insert(0, str(TOOLCHAINS / TRITONS[step]))
    os.environ["TRITON_INTERPRET"] = str(int(step == "interpreter"))
    os.environ["ACCELOPS_STRICT"] = "1"
    os.environ.setdefault("TRITON_CACHE_DIR", str(ROOT / "build/cache/triton"))
    faulthandler.enable()  # A kernel that divides by zero ends the process.
    from . import steps

    faults = 0
    for fault in steps.run(step, args):
        print(f"FAULT {step} {fault}", flush=True)
        faults += 1
    print(f"== {step}: {faults} faults, in {sum(os.times()[:4]):.0f} CPU-seconds", flush=True)
    sys.exit(bool(faults))


def main() -> int:
    args = parse()
    for step in args.step:
        if not (TOOLCHAINS / TRITONS[step] / "triton").is_dir():
            raise SystemExit(f"step {step} needs {TOOLCHAINS / TRITONS[step]}; run `ci/toolchains triton`")
    import_module("torch")  # The steps then share one import.
    started = []
    for step in args.step:
        while len(running := multiprocessing.active_children()) >= args.jobs:
            wait([process.sentinel for process in running])
        started.append(multiprocessing.get_context("fork").Process(target=run_step, args=(step, args), name=step))
        started[-1].start()
    for process in started:
        process.join()
    failed = [process.name for process in started if process.exitcode]
    print(f"failed: {', '.join(failed)}" if failed else f"passed: {', '.join(args.step)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
