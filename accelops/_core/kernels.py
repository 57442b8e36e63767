"""Making a function with the definition's arguments into a kernel."""

from collections.abc import Callable
from contextvars import ContextVar

import torch

from .protocol import Backend, Plan
from .signature import Call, Tensors, parameter_names

short_of_memory = ContextVar("accelops_short_of_memory", default=False)  # `chunks` then keeps to its usual bound.


def with_a_second_try(
    run: Callable[..., tuple[Tensors, str]], plan: Plan, inputs: Tensors, backend: Backend | None
) -> tuple[Tensors, str]:
    """A kernel that runs out of memory is run again, in small chunks."""
    try:
        return run(plan, inputs, backend)
    except RuntimeError as error:
        # MPS raises a plain RuntimeError.
        if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)) or short_of_memory.get():
            raise
    token = short_of_memory.set(True)  # Only now that the error is gone are the first try's temporaries free.
    try:
        return run(plan, inputs, backend)
    finally:
        short_of_memory.reset(token)


def run_function(
    function: Callable[..., object], plan: Plan, inputs: Tensors, backend: Backend | None
) -> tuple[Tensors, str]:
    """A function with a parameter `out` fills the outputs that it is given there. Any other returns its own."""
    operator = plan.operator
    signature = operator.signature
    fills = "out" in parameter_names(function) and "out" not in signature.names
    outputs = plan.allocate() if fills else []
    out: object
    with torch.no_grad(), plan.without_autocast():
        if plan.backward:
            out = signature.nested(outputs, plan.lengths) if fills else None
            call = Call(inputs, plan.options, plan.lengths, plan.needs)
            results = operator.call_backward(function, call, plan.precision, out=out)
        else:
            arguments = signature.arguments(inputs, plan.options, plan.lengths)
            out = outputs[0] if len(outputs) == 1 else outputs
            returned = arguments.apply(function, precision=plan.precision, out=out)
            results = [] if fills else operator.checked_results(returned)
        if plan.backward and not (fills or results):
            raise TypeError(f"the kernel of {plan.kernel} returned None; return the gradients, or fill `out`")
        return outputs if fills else plan.settled(results, inputs), plan.kernel
