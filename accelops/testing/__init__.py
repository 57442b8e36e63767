"""Holding code to the CPU: anyone's with `assert_matches_cpu`, and our operators with the parity suite."""

from ._matches import assert_matches_cpu

__all__ = ["assert_matches_cpu"]
