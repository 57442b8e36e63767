"""Running the checks in a second process, so that a crash or a hang there still leaves a report."""

import argparse
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from typing import IO

from .._fleet.record import Record, dumps
from . import _checks

# The worker ends with its parent, and on Ctrl-C without a word, even while it imports torch. Then it takes the parent's
# search path, since `-c` puts the working directory first, where a checkout could hide the install.
_START = """
import sys
parent, *sys.path[:] = sys.argv[1:]
import ctypes, os, signal
PR_SET_PDEATHSIG = 1
signal.signal(signal.SIGINT, signal.SIG_DFL)
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
if os.getppid() == int(parent):
    from accelops.cli._watched import _work
    _work()
"""


def timeout(args: argparse.Namespace) -> float:
    return float(args.timeout or (3600 if args.full else 900))


def check(args: argparse.Namespace, share: tuple[int, int] | None) -> Record:
    """`share` is that of `_checks.entries`."""
    command = [sys.executable, "-c", _START, str(os.getpid()), *sys.path]
    with tempfile.TemporaryFile() as orders, tempfile.TemporaryFile() as journal:
        pickle.dump((args, share, journal.fileno()), orders)
        orders.seek(0)
        child = subprocess.Popen(command, stdin=orders, pass_fds=[journal.fileno()])
        try:
            code = child.wait(timeout(args))
            fate = (
                f"it was ended by signal {-code}, {signal.strsignal(-code)}," if code < 0 else f"it exited with {code}"
            )
        except subprocess.TimeoutExpired:
            fate = f"it passed its --timeout of {timeout(args):g} s"
        finally:
            child.kill()  # and no wait: a process that is stuck in a driver may never end
        journal.seek(0)
        entries = [json.loads(line) for line in journal if line.endswith(b"\n")]
    if not entries or entries[-1]:
        running = next((entry["running"] for entry in reversed(entries) if "running" in entry), "its start")
        entries.append({"problems": [f"{fate} during {running}"]})
    return _checks.assemble(args, entries)


def _work() -> None:
    args, share, descriptor = pickle.load(sys.stdin.buffer)
    with open(descriptor, "w", encoding="utf-8") as journal:
        try:
            for entry in _checks.entries(args, share):
                _note(journal, entry)
        except (ValueError, RuntimeError, OSError) as error:
            _note(journal, {"problems": [str(error)]})
        _note(journal, {})  # the end


def _note(journal: IO[str], entry: Record) -> None:
    print(dumps(entry, indent=None), end="", file=journal, flush=True)
