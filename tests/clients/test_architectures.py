"""`assert_matches_cpu(by_layer=True)` on real architectures: none fails, and a fault in any layer is named."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from architectures import ARCHITECTURES
from faults import SIZES, plant

from accelops.testing import _layers, assert_matches_cpu
from accelops.testing._comparison import Comparison

PRECISIONS = {str(dtype).removeprefix("torch."): (dtype, False) for dtype in SIZES}
PRECISIONS |= {"autocast-float16": (torch.float16, True), "autocast-bfloat16": (torch.bfloat16, True)}
pytestmark = [pytest.mark.parametrize("precision", PRECISIONS), pytest.mark.parametrize("name", ARCHITECTURES)]


def built(name, precision):
    torch.manual_seed(0)
    dtype, autocast = PRECISIONS[precision]
    return (
        *ARCHITECTURES[name](),
        None if autocast else dtype,
        torch.autocast("cpu", dtype) if autocast else nullcontext(),
    )


def test_a_correct_model_passes(name, precision):
    model, inputs, dtype, context = built(name, precision)
    with context:
        assert_matches_cpu(model, kwargs=inputs, device="cpu", dtype=dtype, by_layer=True)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_fault_in_any_layer_is_named(name, precision, direction, record_property):
    """Every layer has a fault at once. Each is judged on its own inputs, so this finds what single faults would."""
    model, inputs, dtype, context = built(name, precision)
    narrow = PRECISIONS[precision][0]
    hooked = set()
    for key, layer in model.named_modules():
        plant(layer, **{direction: SIZES[narrow]}, seen=partial(hooked.add, key))
    comparison = Comparison(model, (), inputs, device=torch.device("cpu"), backend=None, dtype=dtype)
    with context:
        recording, exact = _layers._both_sides(comparison)
        points = [faulty[0].point for faulty in _layers._unexplained(comparison, recording, exact.suspects)]
    planted = hooked & layers_with_a_change(recording, direction, smallest=torch.finfo(narrow).smallest_normal)
    record_property("faults", len(planted))
    assert len(planted) > 10
    assert sorted(planted - {point.call.path[-1][0] for point in points if point.path[-1][0] == "the end"}) == []


def layers_with_a_change(recording, direction, smallest):
    """A share of zero is no change, and nor is a share of a value that underflows."""
    return {
        path[-2][0]
        for path, record in recording.records.items()
        if len(path) > 1 and path[-1][0] == "the end"
        for tensor in (record.gradients.values() if direction == "backward" else list(record.values.values())[:1])
        if tensor.numel() and tensor.abs().max() >= smallest
    }
