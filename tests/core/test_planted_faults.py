"""The suite can fail: each of these backends is wrong in one small way."""

from functools import cache
from unittest.mock import patch

import pytest
import torch
from samples import EACH_DTYPE, OPERATORS, Altered, faulty_kernels, floating, named, plan_of

from accelops._core.checks import forget_plans
from accelops.extend import converted
from accelops.testing._parity import Trial


@cache
def ordinary(operator):
    """The first case that reaches the backend's own kernels."""
    for case in operator.suite.cases:
        result, _ = Trial(operator, case, torch.float32, 0).run(Altered("sound"), torch.device("cpu"))
        if result.rule != "vendor" and "sound:empty" not in result.kernels:
            # A clamp would hide some of the faults below, and a power of 2 as the gain would hide a rounding.
            return case.replace(options=case.options._replace(clamp=None, gain=1.5)) if operator.tangent else case


def with_inputs(run, plan, inputs):
    return run(plan_of(plan.operator, inputs, plan.options, plan.needs if plan.backward else None), inputs)


def dropped_edge_tap(run, plan, inputs):
    """One channel of one corner pixel is never read. A splat's very corner may leave the map anyway."""
    first, *others = inputs
    if not plan.backward:
        first = first.clone()
        pixel = first.movedim(1, -1) if plan.operator.operands[0].axes[1] in ("C", "...") else first
        corner = (-1, -3, -3) if plan.operator.name == "softsplat" else (-1,) * (pixel.dim() - 1)
        pixel = pixel[corner]
        pixel[pixel.abs().argmax()] = 0
    return run(plan, [first, *others])


def swapped_x_and_y(run, plan, inputs):
    """The first two values along the second operand's last axis change places."""
    if plan.backward:
        return run(plan, inputs)
    first, second, *others = inputs
    return run(plan, [first, torch.cat([second[..., :2].flip(-1), second[..., 2:]], -1), *others])


def half_accumulation(run, plan, inputs):
    """The sum is taken in two parts, and the first is rounded to half precision on the way."""
    if plan.backward:
        return run(plan, inputs)
    if plan.operator.tangent:  # It is not linear, so what is rounded on the way is its input with the bias.
        return rounded_bias(run, plan, inputs)
    bias = [place for place, slot in enumerate(plan.operator.operands) if slot.name == "bias"]
    chosen = {i: torch.rand(inputs[i].shape) < 0.5 for i in [0, *bias]}  # Every operator is linear in those together.
    parts = [
        run(plan, [t * (chosen[i] == keep) if i in chosen else t for i, t in enumerate(inputs)])[0]
        for keep in (True, False)
    ]
    return [parts[0].to(plan.dtype if plan.dtype.itemsize == 2 else torch.float16) + parts[1]]


def rounded_bias(run, plan, inputs):
    place = [slot.name for slot in plan.operator.operands].index("b")
    low = plan.dtype if plan.dtype.itemsize == 2 else torch.float16
    biased = (inputs[0] + inputs[place][:, None, None]).to(low).to(plan.dtype)
    return run(plan, [biased, *inputs[1:place], torch.zeros_like(inputs[place]), *inputs[place + 1 :]])


def unwritten_element(run, plan, inputs):
    outputs = plan.allocate()
    for output, right in zip(outputs, run(plan, inputs), strict=True):
        if output is not None:
            output.view(-1)[1:] = right.view(-1)[1:]
    return outputs


def wrong_gradient(which, run, plan, inputs):
    outputs = run(plan, inputs)
    if plan.backward:
        grads = floating(outputs)
        grads[which % len(grads)].mul_(1 + 2**-6)
    return outputs


def overrun(run, plan, inputs):
    right, *others = run(plan, inputs)
    first = plan.allocate()[0].copy_(right)
    first.as_strided([first.numel() + 1], [1])[-1] = 0
    return [first, *others]


def changed_input(run, plan, inputs):
    outputs = run(plan, inputs)
    if plan.backward:
        inputs[1 if plan.reads[1] else 0].data.view(-1)[5] += 1
    return outputs


def truncation(run, plan, inputs):
    """Rounds toward zero instead of to nearest."""
    if plan.backward:
        return run(plan, inputs)
    wide, *signs = with_inputs(run, plan, converted(inputs, torch.float32))
    return [(wide.view(torch.int32) >> 16 << 16).view(torch.float32).to(plan.dtype), *signs]


FAULTS = {
    "dropped edge tap": (dropped_edge_tap, "output["),
    "swapped x and y": (swapped_x_and_y, "output["),
    "unwritten element": (unwritten_element, "is nan"),
    "wrong first gradient": (lambda *args: wrong_gradient(0, *args), "grad_"),
    "wrong second gradient": (lambda *args: wrong_gradient(1, *args), "grad_"),
    "wrong last gradient": (lambda *args: wrong_gradient(-1, *args), "grad_"),
    "overrun": (overrun, "outside its output"),
    "changed input": (changed_input, "changed its input"),
}


def verdict(fault, operator, dtype, exact=False):
    """A backend sees only the parts of an operator that has some, so the fault then goes into the operator's kernel."""
    case = ordinary(operator).replace(exact=exact)
    if exact and operator.name == "softsplat":
        case = case.replace(options=case.options._replace(mode="sum"))
    trial = Trial(operator, case, dtype, seed=0)
    if not operator.parts:
        return trial.run(Altered("faulty", fault), torch.device("cpu"))[0]
    forget_plans()
    with patch.object(operator, "kernels", faulty_kernels(operator, fault)):
        result, _ = trial.run(Altered("sound"), torch.device("cpu"))
    forget_plans()
    return result


@pytest.mark.parametrize(**EACH_DTYPE)
@pytest.mark.parametrize("exact", [False, True], ids=["bounded", "exact"])
@pytest.mark.parametrize("name", FAULTS)
def test_each_tier_catches_the_fault(operator, name, exact, dtype):
    fault, symptom = FAULTS[name]
    result = verdict(fault, operator, dtype, exact)
    assert result.status == "mismatch", result.message
    assert symptom in result.message


@pytest.mark.parametrize(**EACH_DTYPE)
def test_half_precision_accumulation_is_caught(operator, dtype):
    result = verdict(half_accumulation, operator, dtype)
    assert result.status == "mismatch"
    assert "times its tolerance" in result.message
    assert result.tensors[0].max_abs_error < 0.1  # It is a rounding, and no blunder.


def test_truncation_to_bfloat16_is_caught(operator):
    result = verdict(truncation, operator, torch.bfloat16)
    assert result.status == "mismatch"
    assert result.tensors[0].tolerance_share < 2


@pytest.mark.parametrize(**EACH_DTYPE)
@pytest.mark.parametrize("fault", [dropped_edge_tap, swapped_x_and_y, unwritten_element])
def test_the_vendors_rule_catches_the_fault(fault, dtype):
    operator = OPERATORS["conv2d_gradfix"]
    library = Altered("faulty", convolve=lambda library, plan, inputs: fault(library, plan, inputs))
    result, _ = Trial(operator, named(operator, "plain"), dtype, 0).run(library, torch.device("cpu"))
    assert (result.rule, result.status) == ("vendor", "mismatch"), result.message


@pytest.mark.parametrize(**EACH_DTYPE)
def test_the_same_backend_without_a_fault_passes(operator, dtype):
    assert verdict(with_inputs, operator, dtype).status == "pass"
