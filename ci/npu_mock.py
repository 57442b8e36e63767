"""A mock of an Ascend NPU and of torch-npu: CPU tensors behind the real PrivateUse1 key.

It notes every ATen call that an NPU would refuse or send to the host. It notes rather than raises, since an exception
in this device's backward pass aborts the process. Import it before accelops, in a process of its own.

    python ci/npu_mock.py verify --backend npu     # with TORCH_NPU_WHEEL at an unpacked torch-npu wheel

That takes the portable kernels, and the deformable convolution of `npu_deformable.py`. With `ci/mock_vendor` on
PYTHONPATH the vendor's fused attention is installed, and with TRITON_INTERPRET=1 and any Triton on PYTHONPATH the
Triton kernels run.
"""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import npu_deformable
import npu_views
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

KEYS, aten = torch._C.DispatchKey, torch.ops.aten
refusals: list[str] = []
ASCEND_910A, ASCEND_910B, ASCEND_A3, ASCEND_950 = 101, 220, 250, 260
state = SimpleNamespace(
    soc=ASCEND_910B,
    bfloat16=True,
    saturates=False,
    internal_formats=False,
    precision_mode=None,
    in_kernel=0,
    capturing=False,
    formats_convolved=set(),
)


def _listed() -> set[str]:
    text = Path(os.environ["TORCH_NPU_WHEEL"], "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    supported = re.split(r"^\w+:$", text.partition("\nsupported:")[2], flags=re.MULTILINE)[0]
    return set(re.findall(r"^(?:[- ] func:|-) ([\w.]+)(?:\(|$)", supported, re.MULTILINE))


LISTED = _listed()
# From torch-npu's source and its table of supported calls: listed, but run on the host or marked as unsupported.
ON_THE_HOST = {"unfold_backward", "scatter_reduce", "_embedding_bag_per_sample_weights_backward"}
UNSUPPORTED = {"_embedding_bag", "_embedding_bag_forward_only"}
FLOATS = dict.fromkeys(
    ["bmm", "mm", "matmul", "gather", "index_add", "flip", "col2im", "ceil"], (torch.float16, torch.float32)
)
FLOATS["as_strided"] = (torch.float32,)
# From CANN's ops-math, `IsAiCoreSupport` in `bitwiseand.cpp`: its AI core has no such kernel.
ON_THE_AI_CPU = {"bitwise_and": {torch.uint8, torch.int8}}
MAX_RANK = {"matmul": 6, "where": 7}


class Npu(Tensor):
    inner: Tensor
    npu_format: int
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner: Tensor, npu_format: int = 2) -> "Npu":
        where = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "device": "npu:0"}
        self = Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, **where)
        self.inner, self.npu_format = inner, npu_format
        return self

    def __repr__(self) -> str:
        return f"npu {self.inner}"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(op, *args, **kwargs or {})


def _has(op: Any, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _is_native(op: Any) -> bool:
    """An operator that torch generates from its `out` form runs wherever that does."""
    name = op.name().removeprefix("aten::")
    generated = _has(op, KEYS.CompositeExplicitAutogradNonFunctional)
    outs = (each for each in LISTED if each.startswith(name.partition(".")[0].rstrip("_") + ".") and "out" in each)
    return name in LISTED or (generated and any(outs))


def _composite_key(op: Any) -> Any:
    """That of torch's own kernel in terms of other operators, which any device gets. A view computes nothing."""
    if _has(op, KEYS.CompositeImplicitAutograd):
        return KEYS.CompositeImplicitAutograd
    if op is aten.select_backward.default:
        return KEYS.CompositeExplicitAutogradNonFunctional
    return KEYS.CompositeExplicitAutograd if _has(op, KEYS.CompositeExplicitAutograd) and not _is_view(op) else None


def _is_view(op: Any) -> bool:
    return op.is_view or op is aten._unsafe_view.default


def dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.namespace != "aten":
        with _in_kernel():
            return op.redispatch(torch._C.DispatchKeySet(KEYS.PrivateUse1), *args, **kwargs)
    if not _is_native(op) and (key := _composite_key(op)):
        return op._op_dk(key, *args, **kwargs)  # Its own calls come back here.
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    refusals.extend(f"{op}: {reason}" for reason in _reasons(op, args, kwargs, tensors))
    return _run(op, args, kwargs, tensors)


@contextmanager
def _in_kernel() -> Iterator[None]:
    state.in_kernel += 1
    try:
        yield
    finally:
        state.in_kernel -= 1


def _reasons(op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Iterator[str]:
    name = op._schema.name.removeprefix("aten::").rstrip("_")
    if not (_is_view(op) or _is_native(op)) or name in UNSUPPORTED:
        yield "torch-npu has no kernel for it"
    if name in ON_THE_HOST:
        yield "it runs on the host"
    dtypes = {each.dtype for each in tensors if isinstance(each, Npu)} | {kwargs.get("dtype")}
    floats = FLOATS.get(name, (torch.float16, torch.float32, *[torch.bfloat16] * state.bfloat16))
    if name in ("convolution", "convolution_backward") and any(each is True for each in args):  # transposed
        floats = FLOATS["bmm"]
    for dtype in dtypes - {None, *floats}:
        if dtype.is_floating_point and (name != "_to_copy" or dtype == torch.float64):
            yield f"it does not take {dtype}"
    if any(each.dim() > MAX_RANK.get(name, 8) for each in tensors):
        yield "the rank is too high"
    if kwargs.get("memory_format") == torch.channels_last:
        yield "it does not take a memory format"
    leaves = name in ("_local_scalar_dense", "nonzero", "equal") or str(kwargs.get("device")) == "cpu"
    arrives = any(not isinstance(each, Npu) and each.dim() for each in tensors)
    if state.in_kernel and (leaves or arrives) and (state.capturing or not _in_first_use_check()):
        yield "a kernel waits for the host"
    if state.in_kernel and dtypes & ON_THE_AI_CPU.get(name, set()):
        yield "this dtype runs on the AI CPU"
    if state.in_kernel:
        yield from npu_views.slow_writes(op, args, kwargs)


def _in_first_use_check() -> bool:
    return any(frame.f_code.co_name == "fault_of" for frame, _ in traceback.walk_stack(None))


def _run(op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    stays = torch.device(kwargs.get("device") or "npu").type == "npu"
    args, kwargs = tree_map_only(Npu, lambda each: each.inner, (args, kwargs))
    kwargs = kwargs | ({"device": "cpu"} if kwargs.get("device") else {})
    narrow = None
    if "convolution" in op.name():  # The cube unit sums in float32.
        narrow = tensors[0].dtype
        state.formats_convolved.add((tensors[0].npu_format, narrow))
        args = tree_map_only(Tensor, Tensor.float, args)
    if _multiplies_in_half(op):
        args = tree_map_only(Tensor, lambda each: each.half().to(each.dtype), args)
    with torch._C._DisableAutocast():
        results = op(*args, **kwargs)
    given = {id(getattr(each, "inner", each)): each for each in tensors}

    def wrap(result: Tensor) -> Tensor:
        if id(result) in given:
            return given[id(result)]
        if op is aten.detach.default:
            return Npu(result, tensors[0].npu_format)
        if not stays:
            return result
        return Npu(result.to(narrow).contiguous() if narrow else result)

    return tree_map_only(Tensor, wrap, results)


def _multiplies_in_half(op: Any) -> bool:
    if op.overloadpacket in (aten.mm, aten.bmm, aten.matmul):
        return state.soc < ASCEND_910B or getattr(torch_npu.npu.matmul.cube_math_type, "value", None) == 2
    return "convolution" in op.name() and state.soc < ASCEND_910B


def _option(name: str) -> bytes | None:
    internal_formats = b"enable" if state.internal_formats else b"disable"
    return {"ALLOW_INTERNAL_FORMAT": internal_formats, "ACL_PRECISION_MODE": state.precision_mode}[name]


def _format_cast(tensor: Npu, acl_format: int) -> Npu:
    return Npu(tensor.inner.clone(), acl_format if acl_format != 3 or state.internal_formats else 0)


class _Config:
    def __setattr__(self, name: str, value: bool) -> None:
        assert name == "allow_internal_format"
        state.internal_formats = value and state.soc != ASCEND_950


def _torch_npu() -> ModuleType:
    """Every name here is one that accelops may use: `tests/backends/test_npu.py` looks each up in the real package."""
    npu = _DummyBackendModule()
    vars(npu).update(
        is_bf16_supported=lambda: state.bfloat16,
        get_device_name=lambda device: "a mock on the CPU",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        device_count=lambda: 1,
        device=lambda device: nullcontext(),
        is_current_stream_capturing=lambda: state.capturing,
        conv=SimpleNamespace(allow_hf32=True),
        matmul=SimpleNamespace(allow_hf32=False, cube_math_type=None),
        utils=SimpleNamespace(is_support_inf_nan=lambda: not state.saturates),
        _backends=SimpleNamespace(get_soc_version=lambda: state.soc),
        config=_Config(),
    )
    module = ModuleType("torch_npu")
    vars(module).update(
        __spec__=ModuleSpec("torch_npu", None),
        __version__="mock",
        npu=npu,
        get_npu_format=lambda tensor: tensor.npu_format,
        npu_format_cast=_format_cast,
        npu_deformable_conv2d=npu_deformable.npu_deformable_conv2d,
        npu_deformable_conv2dbk=npu_deformable.npu_deformable_conv2dbk,
        _C=SimpleNamespace(_npu_getOption=_option),
    )
    return module


def _install() -> tuple[Any, ...]:
    sys.modules["torch_npu"] = module = _torch_npu()
    _setup_privateuseone_for_python_backend("npu", module.npu)
    factories = torch.library.Library("aten", "IMPL", "PrivateUse1")
    for op in aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start:
        factories.impl(op, partial(dispatch, op))
    factories.impl("_copy_from", lambda source, target, wait=False: dispatch(aten.copy_.default, target, source))
    autocast = torch.library.Library("_", "IMPL", "AutocastPrivateUse1")
    autocast.fallback(torch.library.fallthrough_kernel)
    return module, factories, autocast


def _give_the_interpreter_the_data() -> None:
    """Triton's interpreter then runs the kernels with Ascend's tiles, and the mock sees the calls around them."""
    from triton.runtime.interpreter import GridExecutor

    run = GridExecutor.__call__
    GridExecutor.__call__ = lambda self, **arguments: run(self, **tree_map_only(Npu, attrgetter("inner"), arguments))


torch_npu, *_registrations = _install()
if os.environ.get("TRITON_INTERPRET") == "1":
    _give_the_interpreter_the_data()


if __name__ == "__main__":
    from accelops._core.backends import find
    from accelops.cli._main import main

    find("npu").execution = "emulated"
    code = main(sys.argv[1:])
    print(*(f"REFUSED {each}" for each in dict.fromkeys(refusals)), f"{len(refusals)} calls refused", sep="\n")
    sys.exit(code or bool(refusals))
