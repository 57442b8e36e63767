"""The command line. Every command exits with 0 if all is well, 1 for a mismatch, and 2 if it could not run."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from .. import __version__
from .._core import backends
from . import _bench, _build, _doctor, _merge, _run, _verify

_COMMANDS = {"verify": _verify, "doctor": _doctor, "bench": _bench, "build": _build, "report": _merge, "run": _run}


def main(argv: Sequence[str] | None = None) -> int:
    backends.settle()
    parser = argparse.ArgumentParser(prog="accelops", description="Build, check and time accelops on your nodes.")
    parser.add_argument("--version", action="version", version=f"accelops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return int(_COMMANDS[args.command].run(args))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"accelops {args.command}: {error}", file=sys.stderr)
    except Exception:  # Python's own exit code would be 1, which means a mismatch.
        traceback.print_exc()
    return 2
