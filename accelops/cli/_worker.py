"""Calling a function in a new process, which does not outlive this one."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import IO

# The worker ends with its parent, and on Ctrl-C without a word, even while it imports torch. Then it takes the parent's
# search path, since `-c` puts the working directory first, where a checkout could hide the install.
_START = """
import sys
parent, descriptor, *sys.path[:] = sys.argv[1:]
import ctypes, os, pickle, signal
PR_SET_PDEATHSIG = 1
signal.signal(signal.SIGINT, signal.SIG_DFL)
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
if os.getppid() == int(parent):
    work = pickle.load(sys.stdin.buffer)
    with open(int(descriptor), "wb") as output:
        work(output)
"""


def start(
    work: Callable[[IO[bytes]], None], output: IO[bytes], environment: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """`work` is pickled, and is called there with `output`, which is a file or a pipe."""
    command = [sys.executable, "-c", _START, str(os.getpid()), str(output.fileno()), *sys.path]
    with tempfile.TemporaryFile() as orders:
        pickle.dump(work, orders)
        orders.seek(0)
        return subprocess.Popen(command, stdin=orders, pass_fds=[output.fileno()], env=environment)


def fate(code: int) -> str:
    """What its exit code means, as the start of a sentence."""
    if code < 0:
        return f"it was ended by signal {-code}, {signal.strsignal(-code)},"
    return f"it exited with {code}"
