"""What happens to a call that our operator refuses, where it stands for a program's own function."""

from collections.abc import Callable
from typing import TypeVar

from .._core.warning import report_fault

R = TypeVar("R")


def ours_or_theirs(
    name: str, ours: Callable[..., R], theirs: Callable[..., R], /, *args: object, **kwargs: object
) -> R:
    """Their code may take more, such as integers or a filter that is trained. Otherwise it raises its own error."""
    try:
        return ours(*args, **kwargs)
    except (TypeError, ValueError) as refusal:
        result = theirs(*args, **kwargs)
        report_fault(f"only the original's code takes this call of {name}: {refusal}")
        return result
