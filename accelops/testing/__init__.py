"""Holding code to the CPU: an operator with `check_operator`, and any function or module with `assert_matches_cpu`."""

from ._check import check_operator
from ._first_use import fault_of
from ._matches import assert_matches_cpu

__all__ = ["assert_matches_cpu", "check_operator", "fault_of"]
