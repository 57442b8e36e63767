"""Every private name of torch that accelops uses. A torch that lacks one loses speed, or a feature that says so."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, reduce
from importlib import import_module
from operator import or_
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

#: Each name that was looked for, as "module:attribute", with what is lost without it.
NAMES: dict[str, str] = {}
MISSING: list[str] = []
Operator = Any  # This is one overload of an operator, whose class is private.


def _find(name: str, loses: str = "speed") -> Any:
    NAMES[name] = loses
    module, _, attributes = name.partition(":")
    try:
        return reduce(getattr, attributes.split("."), import_module(module))
    except (ImportError, AttributeError):
        MISSING.append(name)
        return None


def _has(feature: str) -> bool:
    return all(NAMES[name] != feature for name in MISSING)


def refuse(feature: str) -> NoReturn:
    names = ", ".join(name.replace(":", ".") for name in MISSING if NAMES[name] == feature)
    raise NotImplementedError(
        f"accelops has no {feature} with torch {torch.__version__}, which lacks {names}; "
        "upgrade accelops, or use a torch that it supports"
    )


def _needed_by(feature: str, name: str) -> Any:
    return _find(name, feature) or (lambda *args, **kwargs: refuse(feature))


tree_map = _needed_by("assert_matches_cpu", "torch.utils._pytree:tree_map")
tree_leaves_with_path = _needed_by("assert_matches_cpu", "torch.utils._pytree:tree_leaves_with_path")
keystr = _needed_by("assert_matches_cpu", "torch.utils._pytree:keystr")
destroy_library = _needed_by("redefinition of an operator", "torch.library:Library._destroy")
_WATCHING = "by_layer, nor a check for random definitions"
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", _WATCHING)


def dispatching(
    handle: Callable[[Operator, Sequence[object], dict[str, object]], object],
) -> AbstractContextManager[object]:
    """Inside it, `handle(operator, args, kwargs)` stands in for each operator, below autograd."""
    if DispatchMode is None:
        refuse(_WATCHING)
    mode = _mode_class()()
    mode.handle = handle
    return mode  # type: ignore[no-any-return]


@cache
def _mode_class() -> Any:
    def dispatch(mode: Any, operator: Operator, types: object, args: Any = (), kwargs: Any = None) -> object:
        return mode.handle(operator, args, kwargs or {})

    return type("Mode", (DispatchMode,), {"__torch_dispatch__": dispatch})


def namespace(function: object) -> str | None:
    """That of an operator in `torch.ops`. Another function has none."""
    name: str | None = getattr(getattr(function, "overloadpacket", function), "_qualified_op_name", None)
    return name and name.partition("::")[0]


def mutates(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def version(tensor: Tensor) -> int:
    """This grows with each change in place. It is 0 for a tensor that does not count them."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def keeping_saved_tensors() -> AbstractContextManager[object]:
    """A compiled backward pass may otherwise reuse their memory, and then refuses `retain_graph`."""
    try:
        changed: AbstractContextManager[object] = import_module("torch._functorch.config").patch(donated_buffer=False)
    except (ImportError, AttributeError):
        return nullcontext()
    return changed


def is_compiled(module: torch.nn.Module) -> bool:
    return hasattr(module, "_orig_mod")


# Skipping the dispatcher.

_DispatchKey = _find("torch._C:DispatchKey")
_DispatchKeySet = _find("torch._C:DispatchKeySet")
_keys_of = _find("torch._C:_dispatch_keys")
_included_keys = _find("torch._C:_dispatch_tls_local_include_set")
_excluded_keys = _find("torch._C:_dispatch_tls_local_exclude_set")
_find("torch._C:DispatchKeySet.raw_repr")
_find("torch.autograd.forward_ad:_current_level")
_find("torch.autograd.profiler:_is_profiler_enabled")
for _key in "CPU", "CUDA", "Dense", "AutogradCPU", "ADInplaceOrView", "BackendSelect":
    _find(f"torch._C:DispatchKey.{_key}")
_CAN_SKIP = _has("speed")
_has_torch_function = torch.overrides.has_torch_function


def _bits(*keys: str) -> int:
    return reduce(or_, (_DispatchKeySet(getattr(_DispatchKey, key)).raw_repr() for key in keys)) if _CAN_SKIP else 0


_DEVICES = _bits("CPU"), _bits("CUDA")
_DEVICE_BITS = _bits("CPU", "CUDA") & ~_bits("Dense")  # Excluding a key never takes these away.
_IDLE = _bits("AutogradCPU", "ADInplaceOrView", "BackendSelect") & ~_DEVICE_BITS


def only_the_device_is_left(keyset: Any) -> bool:
    """Whether these dispatch keys lead straight to the device's kernel, once autograd has done its part."""
    return _CAN_SKIP and keyset.raw_repr() & ~_IDLE in _DEVICES


def dispatch_state(tensors: Sequence[object], but_for_the_profiler: bool = False) -> int | None:
    """The keys that this thread adds to a call. It is None where something observes the call from outside them."""
    if (
        torch.compiler.is_dynamo_compiling()
        or not _CAN_SKIP
        or _has_torch_function(tensors)
        or forward_ad._current_level >= 0
        or (profiler._is_profiler_enabled and not but_for_the_profiler)
    ):
        return None
    keys: int = _included_keys().raw_repr()
    return keys


def unobserved(tensors: Sequence[object], but_for_the_profiler: bool = False) -> bool:
    """Whether no compiler, mode, subclass, transform, profiler or tangent has a part in a call on these tensors.

    The dispatcher then has nothing to add, and passing through it takes as long as all the rest of a tiny call.
    """
    keys = dispatch_state(tensors, but_for_the_profiler)
    if keys is None:
        return False
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            keys |= _keys_of(tensor).raw_repr()
        elif tensor is not None:
            return False
    return keys & ~(_IDLE | _excluded_keys().raw_repr() & ~_DEVICE_BITS) in _DEVICES


_TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards")
empty_on_the_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu")  # It takes a shape, strides and a dtype.
make_wrapper = _find("torch:Tensor._make_wrapper_subclass")  # It takes a class and a shape, and allocates nothing.


def guard_of(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A quick test of whether other tensors have these ones' types, dtypes, devices, shapes, strides and dispatch keys.

    Compiled graphs are guarded with it. It also fails for one tensor in two places.
    """
    if _TensorGuards is None:
        return None
    shapes, strides = [list(each.shape) for each in tensors], [list(each.stride()) for each in tensors]
    guard: Callable[..., bool] = _TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
    return guard


# What surrounds a call.

_transforms_active = _find("torch._C:_are_functorch_transforms_active")
_is_wrapped = _find("torch._C._functorch:is_functorch_wrapped_tensor")
_is_batched = _find("torch._C._functorch:is_legacy_batchedtensor")
_dispatch_mode = _find("torch._C:_get_dispatch_mode")
_TRACING_MODES = [_find(f"torch._C:_TorchDispatchModeKey.{name}") for name in ("FAKE", "PROXY")]
_will_execute = _find("torch._C:_will_engine_execute_node")
_runs_whole_graph = _find("torch.autograd:_is_checkpoint_valid")
unpack_dual = _find("torch:_unpack_dual") or (lambda tensor, level: forward_ad.unpack_dual(tensor, level=level))
_ExcludeKeys = _find("torch._C:_ExcludeDispatchKeyGuard")
_AUTOCAST_KEYS = {
    device: _find(f"torch._C:DispatchKey.Autocast{key}")
    for device, key in {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}.items()
}


def transforms_active() -> bool:
    if _transforms_active is not None:
        return bool(_transforms_active())
    try:
        torch.empty(0).requires_grad_()  # Every transform refuses this.
    except RuntimeError:
        return True
    return False


def is_wrapped(tensor: Tensor) -> bool:
    """Whether a transform has wrapped the tensor. That transform may have ended."""
    return bool(_is_wrapped(tensor)) if _is_wrapped else torch.func.debug_unwrap(tensor) is not tensor


_UNDER_MODES = "gradient of a definition under a dispatch mode"
_SetExcluded = _find("torch._C:_SetExcludeDispatchKeyGuard", _UNDER_MODES)
_VIEWS = _find("torch._C:DispatchKey.ADInplaceOrView", _UNDER_MODES)


def tracking_views() -> AbstractContextManager[object]:
    """A dispatch mode turns this off for the kernels below it, where autograd would then miss a write to a view."""
    if _has(_UNDER_MODES):
        guard: AbstractContextManager[object] = _SetExcluded(_VIEWS, False)
        return guard
    base = torch.zeros(1, device="cpu")
    view = base.view(1)
    base.mul_(torch.ones(1, device="cpu", requires_grad=True))
    return nullcontext() if view.requires_grad else refuse(_UNDER_MODES)


def may_be_transformed() -> bool:
    """Whether `torch.func` or forward mode may be at work."""
    return getattr(forward_ad, "_current_level", 0) >= 0 or transforms_active()


def may_be_batched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether `torch.autograd.grad(is_grads_batched=True)` may have wrapped one of them."""
    return _is_batched is None or any(tensor is not None and _is_batched(tensor) for tensor in tensors)


def tracing() -> bool:
    """Whether this call goes into a graph that will run later."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if _dispatch_mode is None or None in _TRACING_MODES:
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # This is slow to import.

        return get_proxy_mode() is not None or type(torch.empty(0)) is not Tensor
    return any(_dispatch_mode(kind) is not None for kind in _TRACING_MODES)


def may_leave_out_nodes() -> bool:
    """Whether the running backward pass may be for some inputs only, as that of `torch.autograd.grad` is."""
    return _runs_whole_graph is None or not _runs_whole_graph()


def is_asked_for(node: object) -> bool:
    """Whether the running backward pass has a use for the gradient that flows into this node."""
    try:
        return _will_execute is None or bool(_will_execute(node))
    except RuntimeError:  # That is its answer for a leaf whose gradient `torch.autograd.grad` returns.
        return True


def without_autocast(device: str) -> AbstractContextManager[object]:
    """`torch.autocast` would do, but it is slow and leaves a region of its own in an exported graph."""
    key = _AUTOCAST_KEYS.get(device)
    if key is None or _ExcludeKeys is None or _DispatchKeySet is None or torch.compiler.is_dynamo_compiling():
        return torch.autocast(device, enabled=False)
    guard: AbstractContextManager[object] = _ExcludeKeys(_DispatchKeySet(key))
    return guard


# An autograd node that takes part in torch.func, as the node of a built-in operator does.

_TRANSFORMS = "torch.func"
_SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction", _TRANSFORMS)
_allow_single_level = _find("torch._functorch.utils:enable_single_level_autograd_function", _TRANSFORMS)
_set_forward_mode = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled", _TRANSFORMS)
_is_forward_mode = _find("torch._C:_is_fwd_grad_enabled", _TRANSFORMS)
_BelowAutograd = _find("torch._C:_AutoDispatchBelowAutograd", _TRANSFORMS)
_KEYS_AFTER_AUTOGRAD = _find("torch._C:_after_autograd_keyset", _TRANSFORMS)
_CAN_TRANSFORM = _has(_TRANSFORMS)
Function: Any = _SingleLevelFunction if _CAN_TRANSFORM else torch.autograd.Function


def check_transforms() -> None:
    if not _CAN_TRANSFORM and transforms_active():
        refuse(_TRANSFORMS)


@contextmanager
def recording() -> Iterator[bool]:
    """Goes around `Function.apply`, and gives whether forward mode is on."""
    if not _CAN_TRANSFORM:
        yield True
        return
    with _allow_single_level():
        yield _is_forward_mode()


@contextmanager
def modes_restored(forward_mode: bool) -> Iterator[None]:
    """`Function.apply` turns both modes of differentiation off, but the transforms below its level still need them."""
    if not _CAN_TRANSFORM:
        yield
        return
    with torch.enable_grad(), _set_forward_mode(forward_mode):
        yield


def below_autograd(
    op: Any, keyset: object, arguments: Callable[[], Sequence[object]], shortcut: Callable[[], object]
) -> Any:
    """Go on with a call that has reached the Autograd key. `shortcut` runs the device's kernel."""
    if _BelowAutograd is None or _KEYS_AFTER_AUTOGRAD is None:
        with torch.inference_mode():  # This is the public way past autograd, whose results must be copied.
            results = op(*arguments())
        return results.clone() if isinstance(results, Tensor) else type(results)(each.clone() for each in results)
    with _BelowAutograd():
        if only_the_device_is_left(keyset):
            return shortcut()
        return op.redispatch(keyset & _KEYS_AFTER_AUTOGRAD, *arguments())


def compiled_autograd_key(ctx: Any) -> tuple[int]:
    """Compiled autograd asks a node for this. `torch.autograd.Function` has it, and its base does not."""
    return (ctx._autograd_function_id,)


# What `accelops run --cuda-as` changes in torch. These are looked for only under that option.


@cache
def _for_cuda_as(name: str) -> Any:
    return _find(name, "--cuda-as") or refuse("--cuda-as")


def device_context() -> Any:
    """The class of the mode behind `with torch.device` and `torch.set_default_device`."""
    return _for_cuda_as("torch.utils._device:DeviceContext")


def function_modes() -> Sequence[Any]:
    """This thread's, the innermost last."""
    return list(_for_cuda_as("torch.overrides:_get_current_function_mode_stack")())


def script_as(wrapper: object, original: object) -> None:
    """TorchScript knows a function of torch by its identity, so it has to be told of a wrapper."""
    if name := _for_cuda_as("torch.jit._builtins:_find_builtin")(original):
        _for_cuda_as("torch.jit._builtins:_register_builtin")(wrapper, name)


def on_starting_cuda(call: Callable[[], None]) -> None:
    """torch calls this, also from C++, before it first uses a CUDA device."""
    vars(torch.cuda)["_lazy_init"] = call
