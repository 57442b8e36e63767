"""The command line. Every command exits with 0 if all is well, 1 for a mismatch, and 2 if it could not run."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from .. import __version__
from . import _bench, _doctor, _verify


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="accelops", description="Check and time accelops on this node.")
    parser.add_argument("--version", action="version", version=f"accelops {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in {"verify": _verify, "doctor": _doctor, "bench": _bench}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"accelops {args.command}: {error}", file=sys.stderr)
    except Exception:  # Python's own exit code would be 1, which means a mismatch
        traceback.print_exc()
    return 2
