"""Comparing what a call returns and leaves, and its gradients, from end to end."""

from .._core import backends
from . import _nearness
from ._comparison import Comparison, Verdict
from ._sample import Named, directions
from ._tolerance import compare


def verdict(comparison: Comparison) -> Verdict:
    actual, expected = comparison.on_the_device(), comparison.in_float64()
    with comparison.defining(expected):
        expected.forward()
    with comparison.on_its_backend():
        actual.forward()
        outputs = [tensor.dtype for tensor in actual.outputs.values()]
        lowest = _nearness.lowest([*(tensor.dtype for tensor in actual.operands()), *outputs])
        factor = comparison.factor(lowest)
        # A narrow buffer rounds what is stored in it, but excuses no error in an output.
        for_state = comparison.factor(_nearness.lowest([*(tensor.dtype for tensor in actual.state.values()), *outputs]))
        faults = _faults(actual.outputs, expected.outputs, factor)
        faults += _nearness.unequal(actual.constants, expected.constants)
        faults += _faults(actual.state, expected.state, for_state, nan_may_stay=True)
        if not faults:
            seeds = directions({name: each for name, each in expected.outputs.items() if each.requires_grad}, label="")
            found = actual.backward(seeds)
            with backends.using(comparison.cpu):
                faults = _faults(found, expected.backward(seeds), factor)
    if faults and actual.layers():
        faults.append("Errors pile up in a deep model. Pass by_layer=True to find the layer that differs, if one does.")
    return Verdict(dtype=lowest, faults=faults)


def _faults(actual: Named, expected: Named, factor: float, nan_may_stay: bool = False) -> list[str]:
    """The worst first. A buffer that nothing has written yet may hold NaN on both sides."""
    if faults := _nearness.other_shapes(actual, expected):
        return faults
    values = {name: _nearness.real(tensor) for name, tensor in expected.items() if tensor.numel()}
    sizes = _nearness.sizes(values)
    deviations = []
    for name, value in values.items():
        found = _nearness.real(actual[name])
        if not (value.is_floating_point() and found.is_floating_point()):
            deviations.append(compare(name, found, value, None))
            continue
        allowed = _nearness.allowed(value, size=sizes[name], factor=factor, dtype=found.dtype)
        agreed = value.isinf() & (found == value)
        if nan_may_stay:
            agreed |= value.isnan() & found.isnan()
        deviations.append(compare(name, found.masked_fill(agreed, 0), value.masked_fill(agreed, 0), allowed))
    deviations.sort(key=lambda each: -each.tolerance_share)
    return [str(each) for each in deviations if each.mismatches]
