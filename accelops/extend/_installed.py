"""The operators of accelops, and of the packages in the entry-point group `accelops.operators`."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple

from ._operator import OPERATORS, Operator


class Installed(NamedTuple):
    operators: dict[str, Operator[object]]
    failures: dict[str, str]  # Each entry point that failed has its message.


@cache
def installed() -> Installed:
    """`import accelops` does not ask for these. One package's failure takes no other's operators with it."""
    found = Installed({name: operator for name, operator in whole_operators().items() if "::" not in name}, {})
    for entry in sorted(entry_points(group="accelops.operators"), key=lambda entry: entry.name):
        try:
            found.operators.update(_load(entry))
        except (Exception, SystemExit) as error:
            found.failures[entry.name] = (
                f"the operators of {entry.name} ({entry.value}) failed to load: {type(error).__name__}: {error}; "
                f"repair or uninstall {entry.dist.name if entry.dist else 'that package'}"
            )
    return found


def whole_operators() -> dict[str, Operator[object]]:
    """Those that are no part of another, in the order of their names."""
    parts = {part.name for operator in OPERATORS.values() for part in operator.parts}
    return {name: OPERATORS[name] for name in sorted(OPERATORS) if name not in parts}


def _load(entry: EntryPoint) -> dict[str, Operator[object]]:
    """Its operators are those that its import defines, and those of its package that were defined earlier."""
    earlier = set(OPERATORS)
    entry.load()
    package = entry.module.partition(".")[0]
    own = {
        name: operator
        for name, operator in whole_operators().items()
        if name not in earlier or operator.function.__module__.partition(".")[0] == package
    }
    if not own:
        raise LookupError("it defines no operator")
    for operator in own.values():
        _ = operator.kernels, operator.suite.cases  # These import modules of their own.
    return own
