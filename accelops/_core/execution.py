"""The end of every call on real tensors: the choice of a kernel, and that kernel."""

import math

from . import audit, backends
from .protocol import Backend, Plan, Route
from .signature import Tensors

DEFINITION = "definition_of_"  # This starts the name of a call that had no kernel.


def execute(plan: Plan, inputs: Tensors) -> Tensors:
    """The results of a forward call, or the gradients of a backward call with None for those that are not needed."""
    backend = backends.serving(plan, _is_tuned)
    _, kernel, supported = _route(plan, backend)
    if not (kernel or supported or plan.empty) and backend and backend.name != backends.PORTABLE:
        backend = _next_best(plan, backend)
        _, kernel, supported = _route(plan, backend)
    if kernel is not None:
        outputs, name = kernel.run(plan, inputs, backend)
    elif supported and backend is not None:
        outputs, name = backend.run(plan, inputs)
    elif plan.empty:
        outputs, name = _without_elements(plan, inputs), "empty"
    else:
        outputs, name = plan.by_definition(inputs), f"{DEFINITION}{plan.kernel}"
    if (record := audit.current.get()) is not None:
        record.plans.append(plan)
        by_parts = plan.operator.parts and kernel and not kernel.backends and name == plan.kernel
        if name and not by_parts:  # The parts have said what ran.
            record.kernels.append(f"{backend.name if backend else plan.device.type}:{name}")
    return outputs


def _next_best(plan: Plan, lacking: Backend) -> Backend:
    """An operator that has no kernel anywhere stays on its backend, which then runs the definition."""
    if (spare := backends.spare_for(plan)) is not None:
        return spare
    if not _is_tuned(plan):
        return lacking
    return backends.fall_back(plan.device, f"backend {lacking.name!r} has no kernel for {plan.kernel}")


def path(plan: Plan, backend: Backend) -> str:
    """The way that `execute` would take on this backend: "kernel", "portable", "definition", or a backend's path."""
    _, kernel, supported = _route(plan, backend)
    if kernel or supported:
        return "kernel" if kernel else backend.path(plan)
    if (spare := backends.spare_for(plan)) is not None:
        return spare.name
    portable = backends.AVAILABLE.get(backends.PORTABLE)
    return "portable" if portable is not None and portable.supports(plan) else "definition"


def runs_parts(plan: Plan, backend: Backend) -> bool:
    """Whether the call would run a kernel in Python that may call the operator's parts."""
    return bool(plan.operator.parts and _route(plan, backend).kernel)


def _route(plan: Plan, backend: Backend | None) -> Route:
    """The operator's kernel for this backend comes before the backend's own."""
    if (known := plan.routes.get(id(backend))) is not None:
        return known
    if backend is not None and plan.dtype not in backend.dtypes:
        served = " or ".join(map(str, backend.dtypes))
        raise TypeError(f"backend {backend.name!r} does not serve {plan.dtype}; convert the inputs to {served}")
    name = backend.name if backend is not None and backend.name not in backend.looks_up else None
    kernel = None if plan.empty else plan.operator.kernel_for(plan, name)
    if kernel and backend and not kernel.backends and any(map(plan.operator.declares, backend.looks_up)):
        kernel = None  # It serves every backend, but this one may find a better one, and else finds the same.
    if kernel and backend and not kernel.backends and plan.operator.parts and backend.supports(plan):
        kernel = None  # The backend has fused the parts.
    supported = not (kernel or plan.empty) and backend is not None and backend.supports(plan)
    plan.routes[id(backend)] = route = Route(backend, kernel, supported)
    return route


def _is_tuned(plan: Plan) -> bool:
    """Whether only some backends have a kernel. If none has one or all have, then no call is missing anything."""
    kernels = [kernel for kernel in plan.operator.kernels if plan.backward in kernel.backward]
    if any(not kernel.backends and kernel.when is None for kernel in kernels):
        return False
    return bool(plan.operator.vendor or plan.operator.sources or any(kernel.backends for kernel in kernels))


def _without_elements(plan: Plan, inputs: Tensors) -> Tensors:
    """Even an empty sum may go on to something that is not zero, so the definition decides where it has a say."""
    results = plan.operator.signature.parts(plan.inputs)[0] if plan.backward else plan.outputs
    has_a_say = all(any(spec and math.prod(spec.shape) for spec in specs) for specs in (results, plan.outputs))
    return plan.by_definition(inputs) if has_a_say else plan.zeros()
