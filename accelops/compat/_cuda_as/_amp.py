"""Mixed precision. CUDA's autocast becomes the CPU's, with CUDA's dtype and with the casts that only CUDA's makes."""

from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ._device import is_cuda
from ._patch import Function, around

#: The operators that CUDA's autocast runs in float32, in half precision, and in their widest argument's dtype.
_IN_FLOAT32 = """acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1 group_norm layer_norm log log10
    log1p log2 log_softmax logsumexp native_layer_norm norm linalg_vector_norm pdist pow prod reciprocal renorm rsqrt
    sinh softmax softplus sum tan upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d"""
_IN_HALF = "addmv addr einsum gru_cell linalg_multi_dot lstm_cell mv rnn_relu_cell rnn_tanh_cell"
_IN_THE_WIDEST = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot"
_CAST = torch.float16, torch.bfloat16, torch.float32
_libraries: list[torch.library.Library] = []  # A library's kernels last as long as it does.


def install() -> None:
    around(torch.autocast, "__init__", _create)
    around(torch.autocast, "__enter__", _enter)
    around(torch.autocast, "__exit__", _exit)
    around(torch.amp.GradScaler, "__init__", _scaler)
    around(torch.amp, "custom_fwd", _decorator)
    around(torch.amp, "custom_bwd", _decorator)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for names, choose in (_IN_FLOAT32, _float32), (_IN_HALF, _half), (_IN_THE_WIDEST, _widest):
        for name in names.split():
            packet = getattr(torch.ops.aten, name)
            for operator in (getattr(packet, overload) for overload in packet.overloads()):
                if _only_cuda_casts(operator):
                    library.impl(operator, partial(_cast_and_call, operator, choose), "AutocastCPU")


def _create(
    original: Function, region: object, device_type: str, dtype: torch.dtype | None = None, *args: Any, **kwargs: Any
) -> None:
    if is_cuda(device_type):
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    original(region, device_type, dtype, *args, **kwargs)


def _enter(original: Function, region: Any) -> object:
    """CUDA's state follows the CPU's, since that is what `torch.is_autocast_enabled()` and extensions read."""
    region.cuda_before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    entered = original(region)
    if region.device == "cpu":
        torch.set_autocast_enabled("cuda", torch.is_autocast_enabled("cpu"))
        if torch.is_autocast_enabled("cpu"):
            torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
    return entered


def _exit(original: Function, region: Any, *error: object) -> object:
    enabled, dtype = region.cuda_before
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)
    return original(region, *error)


def _scaler(original: Function, scaler: object, device: object = "cuda", *args: object, **kwargs: object) -> None:
    original(scaler, "cpu" if is_cuda(device) else device, *args, **kwargs)


def _decorator(original: Function, *args: object, device_type: str, **kwargs: object) -> object:
    return original(*args, device_type="cpu" if is_cuda(device_type) else device_type, **kwargs)


def _only_cuda_casts(operator: Any) -> bool:
    try:
        has_kernel = operator.has_kernel_for_dispatch_key
        return has_kernel(torch.DispatchKey.AutocastCUDA) and not has_kernel(torch.DispatchKey.AutocastCPU)
    except RuntimeError:  # This overload is TorchScript's alone.
        return False


def _float32(args: tuple[object, ...]) -> torch.dtype:
    return torch.float32


def _half(args: tuple[object, ...]) -> torch.dtype:
    return torch.get_autocast_dtype("cpu")


def _widest(args: tuple[object, ...]) -> torch.dtype:
    dtypes = [each.dtype for each in args if isinstance(each, Tensor) and each.dtype in _CAST]
    return reduce(torch.promote_types, dtypes, _half(args))


def _cast_and_call(operator: Function, choose: Function, *args: object, **kwargs: object) -> object:
    dtype = choose(args)

    def cast(value: object) -> object:
        if isinstance(value, list):
            return [cast(each) for each in value]
        return value.to(dtype) if isinstance(value, Tensor) and value.dtype in _CAST else value

    with torch_private.without_autocast("cpu"):
        return operator(*map(cast, args), **kwargs)
