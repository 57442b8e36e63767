"""Comparing a model with the CPU one layer at a time. `docs/models.md` describes the method."""

import math
from collections import Counter
from collections.abc import Iterator

from ..._core import torch_private
from .. import _nearness
from .._comparison import Comparison, Verdict
from ._difference import Difference
from ._recording import Recording
from ._replay import Exact, Rounded
from ._walk import Path

_MOST_RUNS = 64  # A tensor differs if this many runs with random roundings do not explain its error.
_FIRST_RUNS = 8  # All suspects share these. The later runs stop at the first suspect, which is likely to be a fault.


def verdict(comparison: Comparison) -> Verdict:
    recording, exact = _both_sides(comparison)
    if faulty := next(_unexplained(comparison, recording, exact.suspects), None):
        shown = [each for each in faulty if not each.is_a_gradient] or faulty  # A wrong value has a wrong gradient.
        shown.sort(key=lambda each: -each.deviation.tolerance_share)
        return Verdict(
            dtype=shown[0].dtype,
            faults=[str(each.fault()) for each in shown],
            where=shown[0].point.where,
            deviations=[each.deviation for each in shown],
        )
    if exact.misshapen:
        point, faults = exact.misshapen
        return Verdict(dtype=point.call.dtype, faults=faults, where=point.where)
    worst = max([exact.worst, *(each.located() for each in exact.suspects)], key=lambda each: each.tolerance_share)
    faults = _nearness.unequal(recording.side.constants, exact.side.constants)
    return Verdict(dtype=exact.calls[0].dtype, faults=faults, deviations=[worst])


def _both_sides(comparison: Comparison) -> tuple[Recording, Exact]:
    """If the device calls a layer that the CPU does not, both run again with that call as its caller's own code."""
    left_out: set[Path] = set()
    while True:
        recording = Recording(comparison.on_the_device(), comparison.device, left_out)
        with comparison.on_its_backend(), torch_private.keeping_saved_tensors():
            recording.run()
        exact = Exact(comparison, recording)
        exact.run()
        if exact.misshapen or recording.followed == exact.followed:
            return recording, exact
        left_out |= recording.followed - exact.followed


def _unexplained(
    comparison: Comparison, recording: Recording, suspects: list[Difference]
) -> Iterator[list[Difference]]:
    """For each point in turn, the tensors whose difference roundings cannot explain."""
    runs: Counter[Path] = Counter()
    while suspects := [each for each in suspects if each.fault()]:
        path = suspects[0].point.path
        first = [each for each in suspects if each.point.path == path]
        not_finite = any(each.deviation.max_abs_error == math.inf for each in first)
        evident = runs[path] >= _FIRST_RUNS and any(each.is_evident() for each in first)
        if not_finite or evident or runs[path] >= _MOST_RUNS:
            yield first
            suspects = suspects[len(first) :]
            continue
        chosen = suspects if runs[path] < _FIRST_RUNS else first
        Rounded(comparison, recording, chosen, run=runs[path]).run()
        runs.update({each.point.path for each in chosen})
