"""Swapping our layers into a model. A module keeps its identity and all that it holds."""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from functools import cache, partial, update_wrapper
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

from .._core.capture import has_proxy, is_tracing
from ..nn._depthwise_conv2d import redirect
from . import _callees, _raft, _transformers
from ._layers import Known, recognise
from ._rebinding import rebound
from ._trial import agree, random_source, random_twin

_log = logging.getLogger("accelops")
_NOTHING = (
    "accelops.accelerate swapped 0 layers of %s, which runs as it did before. "
    'logging.basicConfig(level="INFO") shows the reason for each layer that was recognised but left alone'
)
Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Run the layers that accelops knows on its kernels, in place, and return the model.

    Parameters, `state_dict` keys, hooks and training mode stay as they were, so an optimizer keeps working. The logger
    `accelops` says at level INFO what was swapped, and why a layer was left alone. If no layer is swapped, now or
    earlier, it says so at level WARNING, which is printed by default. Call it before DDP, FSDP or compile.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(8, 8, 7, groups=8), torch.nn.ReLU())
    >>> accelops.accelerate(model) is model
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    swapped = earlier = 0
    verdicts: dict[object, bool] = {}
    for path, module in list(model.named_modules()):
        is_joined = type(module).__module__ == __name__
        ways = [] if is_joined else list(recognise(module))
        if is_joined or any(isinstance(module, known.ours) for known, _ in ways):
            earlier += 1
        elif ways:
            swapped += _try_to_swap(module, f"{path or 'the model'} ({type(module).__name__})", ways, verdicts)
    if swapped or earlier:
        _log.info("swapped %d layers of %s", swapped, type(model).__name__)
    else:
        _log.warning(_NOTHING, type(model).__name__)
    return model


def _try_to_swap(
    module: nn.Module, name: str, ways: Sequence[tuple[Known, type]], verdicts: dict[object, bool]
) -> bool:
    reasons = []
    for known, base in ways:
        if reason := _refusal(module, known, base, verdicts):
            reasons.append(reason)
            continue
        if known.ours is _callees.CallsOperators:
            passed = [callee for callee, verdict in _callees.called(base).items() if verdict]
            _log.info("swapped %s in %s for accelops'", " and ".join(passed), name)
        else:
            _log.info("swapped %s for accelops' %s", name, known.ours.__name__)
        _swap(module, known)
        return True
    _log.info("left %s alone: %s", name, "; ".join(dict.fromkeys(reasons)))
    return False


def _refusal(module: nn.Module, known: Known, base: Any, verdicts: dict[object, bool]) -> str | None:
    if "forward" in vars(module) or type(module).forward is not base.forward:
        return "it has a forward of its own"
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "it is parametrized, and torch keeps that in its class"
    if reason := known.refusal(module):
        return reason
    if known.examples is None:
        return None
    settings = _settings(module)
    if settings not in verdicts:
        verdicts[settings] = _agrees(module, known)
    return None if verdicts[settings] else "it gives other values than the layer of that name which accelops knows"


def _settings(module: nn.Module) -> object:
    """Layers that are alike in these share one trial."""
    plain = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str | tuple | list)}
    return repr(plain), tuple(map(type, module.modules()))


def _agrees(module: nn.Module, known: Known) -> bool:
    assert known.examples
    device = next((each.device for each in module.parameters() if not each.is_meta), torch.device("cpu"))
    random = random_source(device)
    # The twins are made inside `agree`, since a layer that cannot be copied is one that cannot be tried.
    theirs = cache(lambda: random_twin(module, random))

    @cache
    def ours() -> nn.Module:
        twin = copy.deepcopy(theirs())
        _swap(twin, known)
        return twin

    def call(layer: Callable[[], nn.Module], inputs: Sequence[object]) -> Any:
        return layer()(*inputs)

    examples = known.examples(module, random)
    return all(agree(partial(call, theirs, inputs), partial(call, ours, inputs)) for inputs in examples)


def _swap(module: nn.Module, known: Known) -> None:
    if isinstance(module, nn.Conv2d):
        redirect(module)
        return
    vars(module).update(known.extras(module))
    classes: Any = known.ours, type(module)
    module.__class__ = _joined(*classes)


@cache
def _joined(ours: Any, theirs: Any) -> Any:
    """A subclass of both. It is still one of theirs, for the code that asks, and is initialised their way."""

    def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (ours, theirs), module.__getstate__()

    kept = {name: getattr(theirs, name) for name in ("reset_parameters", "_reset_parameters") if hasattr(theirs, name)}
    always_trace_ours = ours is not _callees.CallsOperators and _calls_an_extension(theirs.forward)
    for name, fast in _methods(ours, theirs).items():
        kept[name] = _theirs_for_graphs(fast, getattr(theirs, name), always_trace_ours)
    kept["__jit_unused_properties__"] = [*getattr(theirs, "__jit_unused_properties__", ()), "filters", "corr_pyramid"]
    return type(theirs.__name__, (ours, theirs), {**kept, "__reduce_ex__": reduce, "__module__": __name__})


def _methods(ours: type, theirs: Any) -> dict[str, Callable[..., object]]:
    """What takes the place of each of their methods."""
    if ours is _callees.CallsOperators:
        return _callees.methods(theirs)
    if ours is _transformers.CallsDeformableAttention:
        return {"forward": rebound(theirs.forward, _transformers.substitute)}
    names = _raft.METHODS if ours is _raft.PyramidLookup else ("forward", "reorder_incremental_state")
    return {name: getattr(ours, name) for name in names if hasattr(theirs, name) and hasattr(ours, name)}


def _calls_an_extension(forward: FunctionType) -> bool:
    """Through the `apply` of an `autograd.Function`, with which a trace cannot be saved."""
    return "apply" in inspect.unwrap(forward).__code__.co_names


def _theirs_for_graphs(ours: Callable[..., object], theirs: FunctionType, always_trace_ours: bool) -> object:
    """A method that is ours, but theirs for `torch.fx`, `torch.jit.script` and, if it can be saved, a trace."""

    def choose(args: tuple[object, ...], kwargs: dict[str, object]) -> Callable[..., object]:
        captured = has_proxy([*args, *kwargs.values()]) or (is_tracing() and not always_trace_ours)
        return theirs if captured else ours

    def method(self: nn.Module, *args: object, **kwargs: object) -> object:
        return choose(args, kwargs)(self, *args, **kwargs)

    # TorchScript reads the source behind `__wrapped__`, but looks its names up in the outer function's globals.
    outer = FunctionType(method.__code__.replace(), inspect.unwrap(theirs).__globals__, closure=method.__closure__)
    return update_wrapper(outer, theirs)


def _blank(ours: object, theirs: object) -> object:
    """Pickled models refer to this function: keep its name and its module."""
    return object.__new__(_joined(ours, theirs))
