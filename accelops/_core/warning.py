"""Saying that a call takes a slower path than it should: one warning for each reason, or else an error."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_warned: set[str] = set()
_handler: ContextVar[Callable[[str], None] | None] = ContextVar("accelops_fault_handler", default=None)


def is_strict() -> bool:
    return os.environ.get("ACCELOPS_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off")


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def report_fault(fault: str) -> None:
    """Say that a kernel is wrong or does not run, before its backend falls back to a slower one.

    Each fault is one warning. Under `ACCELOPS_STRICT`, in `check_operator` and in `verify` it raises RuntimeError.
    """
    if (handler := _handler.get()) is not None:
        handler(fault)
    elif is_strict():
        raise RuntimeError(f"ACCELOPS_STRICT forbids a slower kernel, and {fault}")
    else:
        warn_once(
            f"accelops runs a slower kernel, because {fault}\n"
            "Please report this with the output of `accelops doctor`. ACCELOPS_STRICT=1 makes it an error"
        )


@contextmanager
def faults_go_to(handler: Callable[[str], None]) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def faults_raise() -> AbstractContextManager[None]:
    """A check must not pass on the kernel that stands in for a faulty one."""

    def refuse(fault: str) -> None:
        raise RuntimeError(fault)

    return faults_go_to(refuse)
