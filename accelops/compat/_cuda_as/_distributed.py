"""NCCL becomes gloo on the loopback interface, and the parallel wrappers keep their module on the CPU."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..._core import torch_private
from ._device import is_cuda, real
from ._patch import Function, answer, around, refuse
from ._tensors import is_on_host


def install() -> None:
    around(nn.DataParallel, "__init__", _data_parallel)
    around(nn.DataParallel, "forward", _with_inputs_moved)
    around(nn.parallel, "data_parallel", _call_in_parallel)
    if not dist.is_available():
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    for module in dist, dist.distributed_c10d:
        answer(module, "is_nccl_available", lambda: True)
        for name in "init_process_group", "new_group", "barrier":
            around(module, name, _with_gloo)
        around(module, "all_reduce", _all_reduce)
    for module in dist, dist.device_mesh:
        around(module, "init_device_mesh", _mesh)
    around(nn.parallel.DistributedDataParallel, "__init__", _distributed_data_parallel)
    around(nn.parallel.DistributedDataParallel, "forward", _with_inputs_moved)
    around(nn.SyncBatchNorm, "forward", _normalise)


def _use_one(device_ids: Sequence[object] | None) -> None:
    if device_ids is not None and len(device_ids) > 1:
        refuse(f"several devices in one process (device_ids={device_ids})", "pass one device")
    for device in device_ids or ():
        real(device)


def _data_parallel(
    original: Function, wrapper: object, module: nn.Module, device_ids: Any = None, *args: object, **kwargs: object
) -> None:
    """torch finds no GPU, and so calls the module as it is."""
    _use_one(device_ids)
    original(wrapper, module.cuda(), device_ids, *args, **kwargs)


def _with_inputs_moved(function: Function, /, *args: object, **kwargs: object) -> object:
    def moved(value: object) -> object:
        return value.cuda() if isinstance(value, Tensor) and is_on_host(value) else value

    args, kwargs = torch_private.tree_map(moved, (args, kwargs))
    return function(*args, **kwargs)


def _call_in_parallel(
    original: Function,
    module: nn.Module,
    inputs: object,
    device_ids: Sequence[object] | None = None,
    output_device: object = None,
    dim: int = 0,
    module_kwargs: dict[str, object] | None = None,
) -> object:
    _use_one(device_ids)
    return _with_inputs_moved(module, *inputs if isinstance(inputs, tuple) else [inputs], **module_kwargs or {})


def _with_gloo(original: Function, *args: object, **kwargs: object) -> object:
    call = inspect.signature(original).bind(*args, **kwargs)
    backend = call.arguments.get("backend")
    by_default = backend is None and original.__name__ == "init_process_group"  # A CUDA build of torch chooses NCCL.
    if by_default or "nccl" in str(backend).lower():
        call.arguments["backend"] = "gloo"
        call.arguments.pop("pg_options", None)
    real(call.arguments.pop("device_id", None))
    call.arguments.pop("device_ids", None)
    return original(*call.args, **call.kwargs)


def _all_reduce(
    original: Function, tensor: Tensor, op: Any = None, group: Any = None, async_op: bool = False
) -> object:
    """torch 2.7's gloo has no average."""
    if op is not None and op == dist.ReduceOp.AVG and dist.get_rank(group) >= 0:
        tensor.detach().div_(dist.get_world_size(group))
        op = None
    return original(tensor, dist.ReduceOp.SUM if op is None else op, group, async_op)


def _mesh(original: Function, device_type: str, *args: object, **kwargs: object) -> object:
    return original("cpu" if is_cuda(device_type) else device_type, *args, **kwargs)


def _distributed_data_parallel(original: Function, *args: object, **kwargs: object) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    _use_one(call.arguments.pop("device_ids", None))
    call.arguments.pop("output_device", None)
    # It refuses a SyncBatchNorm on the CPU, and looks the class up under this name.
    vars(nn.modules)["SyncBatchNorm"] = type("Hidden", (), {})
    try:
        original(*call.args, **call.kwargs)
    finally:
        vars(nn.modules)["SyncBatchNorm"] = nn.SyncBatchNorm


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(grad, ctx.group), None


_sum_over_ranks: Function = _SumOverRanks.apply


def _normalise(original: Function, layer: Any, input: Tensor) -> Tensor:
    """SyncBatchNorm, whose own kernels exist only for GPUs."""
    group = layer.process_group
    if not (layer.training and dist.is_initialized() and dist.get_world_size(group) > 1):
        alone: Tensor = original(layer, input)
        return alone
    if input.dim() < 2 or input.shape[1] != layer.num_features:
        raise ValueError(f"input has shape {tuple(input.shape)}; pass (N, {layer.num_features}, ...)")
    values = input.movedim(1, -1).double()
    rows = values.reshape(-1, layer.num_features)
    local = torch.stack([rows.sum(0), rows.square().sum(0), rows.new_full([layer.num_features], len(rows))])
    total, squares, count = _sum_over_ranks(local, group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            weight = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), weight)
    output = (values - mean) * (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        output = output * layer.weight
    if layer.bias is not None:
        output = output + layer.bias
    normalised: Tensor = torch.empty_like(input).copy_(output.movedim(-1, 1))
    return normalised
