"""Hold the counts of every benchmark row's GPU kernels to the budgets in `ci/budgets.csv`.

The emulator counts the requests to memory, and `ci/instructions.py` the instructions of sm_90. None is a time.
"""

import argparse
import csv
import fnmatch
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import torch

from accelops._benchmark import measure
from accelops._benchmark.costs import PASS_BYTES
from accelops._benchmark.rows import Bench, laid_out
from accelops._core import backends
from accelops._fleet.record import Record, dumps
from accelops.extend._installed import installed
from ci import instructions

Key = tuple[str, ...]
Figures = dict[str, float]

BUDGETS = Path(__file__).with_name("budgets.csv")
_KEYS = "op", "row", "dtype", "layout", "pass"
_FIGURES = "launches", "copies", "reads", "stores", "atomics", "passes", "instructions"
# Another compiler, or another order of a block's atomics, moves a count a little. A budget far above it holds nothing.
_SLACK, _STALE = 1.03, 0.85
_LAST_DIGIT = 0.01


def _is_among(patterns: Sequence[str], op: str, row: str) -> bool:
    return any(fnmatch.fnmatch(f"{op}/{row}", pattern) for pattern in patterns)


def benches(patterns: Sequence[str]) -> Iterator[Bench]:
    """Each row in float32 and float16, and in channels last where mixed-precision models pass that."""
    for name, operator in installed().operators.items():
        variants = [(torch.float32, "usual"), (torch.float16, "usual")]
        if name in ("correlation", "depthwise_conv2d", "upfirdn2d"):
            variants.append((torch.float16, "other"))
        for row in operator.suite.rows:
            if _is_among(patterns, op=name, row=row.name):
                for dtype, layout in variants:
                    yield Bench(operator, laid_out(operator, row, layout), dtype, torch.device("cpu"), seed=0)


def figures(record: Record) -> Figures:
    """As `accelops bench` gives them, and a warp's instructions for each 128 compulsory bytes."""
    executed = record["warp_instructions"] * PASS_BYTES / sum(record["compulsory"].values())
    found = {"launches": len(record["launches"]), "copies": record["copies"], **record["ratios"]}
    return {name: round(value, 2) for name, value in (found | {"instructions": executed}).items()}


def faults(found: Mapping[Key, Figures], budgets: Mapping[Key, Figures]) -> Iterator[str]:
    for key in sorted(found.keys() | budgets.keys()):
        title = " ".join(key)
        if key not in budgets or key not in found:
            yield f"{title} has {'no budget' if key in found else 'a budget, but launched no kernel'}"
            continue
        for name, budget in budgets[key].items():
            if found[key][name] > budget * _SLACK + _LAST_DIGIT:
                yield f"{title}: {name} is {found[key][name]:g}, over its budget of {budget:g}"
            elif found[key][name] < budget * _STALE - _LAST_DIGIT:
                yield f"{title}: {name} is {found[key][name]:g}, so its budget of {budget:g} should come down"


def read_budgets() -> dict[Key, Figures]:
    with BUDGETS.open(newline="") as file:
        lines = list(csv.DictReader(file))
    return {tuple(line[key] for key in _KEYS): {name: float(line[name]) for name in _FIGURES} for line in lines}


def write_budgets(budgets: Mapping[Key, Figures]) -> None:
    with BUDGETS.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*_KEYS, *_FIGURES])
        writer.writerows([*key, *(f"{budgets[key][name]:g}" for name in _FIGURES)] for key in sorted(budgets))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the report")
    parser.add_argument("--row", nargs="+", default=["*"], help="patterns such as 'dcnv4/*' (default: all)")
    parser.add_argument("--build", type=Path, help="the folder of `ci/resources.py cuda` (default: compile as needed)")
    parser.add_argument("--update", action="store_true", help="make the counts the new budgets")
    args = parser.parse_args()
    if not (selected := list(benches(args.row))):
        parser.error(f"--row {' '.join(args.row)} matches nothing; write OPERATOR/ROW, with * as a wildcard")

    measure.prepare()
    backend = backends.KNOWN["cuda-emulated"]
    build = instructions.Build.in_folder(args.build) if args.build else instructions.Build.for_operator("")
    records = []
    with backends.using(backend):
        for bench in selected:
            print(*bench.key.values(), flush=True)
            records += [record for record in instructions.count(bench, backend, build) if record["launches"]]
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "counts.json").write_text(dumps({"counts": records}))

    found = {tuple(record[key] for key in _KEYS): figures(record) for record in records}
    budgets = read_budgets()
    own = {key: budgets.pop(key) for key in list(budgets) if _is_among(args.row, op=key[0], row=key[1])}
    if args.update:
        write_budgets(budgets | found)
        return 0
    problems = list(faults(found, own))
    print(*problems, f"{len(found)} passes counted, {len(problems)} faults; see {args.out / 'counts.json'}", sep="\n")
    if problems:
        print(f"If the change is meant, run `python ci/cost.py {args.out} --update`, and say why in the commit.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
