"""Benchmarks of whole steps, whose cost lies around the kernels as much as in them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import conv2d_gradfix, dcnv3, dcnv4
from ..extend import Case, Operator
from ..nn import DynamicconvLayer
from ..ops import _bias_act, _dcnv4, _filtered_lrelu, _upfirdn2d
from ..testing._sample import draw
from .measure import Work


class Step(NamedTuple):
    op: str
    name: str
    peer: str
    #: `(dtype, device)` gives our work and the peer's, which return the same values.
    build: Callable[[torch.dtype, torch.device], tuple[Work, Work]]


def _decoding(
    batch: int, channels: int, heads: int, taps: int, dtype: torch.dtype, device: torch.device
) -> tuple[Work, Work]:
    layer = DynamicconvLayer(channels, taps, weight_softmax=True, num_heads=heads).to(device, dtype).eval()
    layer.requires_grad_(False)
    prompt, state = torch.randn(taps, batch, channels, dtype=dtype, device=device), dict[str, object]()
    layer(prompt[:-1], state)
    x, past = prompt[-1:], prompt[:-1].permute(1, 2, 0).contiguous()

    def cat_and_bmm() -> Tensor:
        nonlocal past
        window = torch.cat([past, x[0, :, :, None]], 2)
        past = window[:, :, 1:]
        weight = layer.weight_linear(x).view(-1, taps).softmax(1)
        return torch.bmm(window.view(batch * heads, -1, taps), weight[:, :, None]).view(x.shape)

    return lambda: layer(x, state), cat_and_bmm


def _discriminator(
    size: int,
    layers: Sequence[tuple[int, int, int, int]],
    activation: Callable[[Tensor], Tensor],
    penalty: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Work, Work]:
    """A stack of 3x3 layers. With `penalty` it is an R1 step, and otherwise a step of first-order training."""
    images = torch.randn(4, layers[0][0], size, size, dtype=dtype, device=device)
    stack = torch.nn.ModuleList(torch.nn.Conv2d(i, o, 3, stride, 1, 1, groups) for i, o, stride, groups in layers)
    stack.to(device, dtype)
    parameters = list(stack.parameters())
    arguments = [(each.weight, each.bias, each.stride, 1, 1, each.groups) for each in stack]

    def step(conv2d: Callable[..., Tensor], skipping: Callable[[], AbstractContextManager[object]]) -> object:
        for parameter in parameters:
            parameter.grad = None
        features = inputs = images.detach().requires_grad_(penalty)
        for each in arguments:
            features = activation(conv2d(features, *each))
        loss = features.sum()
        if penalty:
            with skipping():
                (grad,) = torch.autograd.grad(loss, inputs, create_graph=True)
            loss = grad.square().sum()
        loss.backward()
        return [parameter.grad for parameter in parameters]

    return (
        partial(step, conv2d_gradfix.conv2d, conv2d_gradfix.no_weight_gradients),
        partial(step, F.conv2d, nullcontext),
    )


def _packing(row: Case, backward: bool, dtype: torch.dtype, device: torch.device) -> tuple[Work, Work]:
    """DCNv4, and DCNv3 on the same numbers."""
    grad, input, packed = (tensor.to(device) for tensor in draw(_dcnv4.op, row, dtype, 0).tensors)
    groups, parts = row.options.groups, _dcnv4.unpacked(packed, row.options)

    def work(function: Callable[..., Tensor], *tensors: Tensor) -> Work:
        leaves = [tensor.clone().requires_grad_(backward) for tensor in tensors]
        if backward:
            return lambda: torch.autograd.grad(function(*leaves, groups=groups), leaves, grad)[:1]
        return lambda: (function(*leaves, groups=groups),)

    return work(dcnv4, input, packed), work(dcnv3, input, *parts)


def second_order(operator: Operator[object], row: Case, dtype: torch.dtype, device: torch.device) -> tuple[Work, Work]:
    """An operator's part in a gradient penalty: forward, the gradient of `x`, and that one's gradient."""
    sample = draw(operator, row, dtype, 0).on(device)
    x = sample.operands["x"].requires_grad_()
    seed = sample.grads["output"].requires_grad_()

    def step(function: Callable[..., object]) -> object:
        output = sample.arguments().apply(function)
        assert isinstance(output, Tensor)
        (grad,) = torch.autograd.grad(output, x, seed, create_graph=True)
        return torch.autograd.grad(grad, seed, x.detach())

    return partial(step, operator.suite.timed or operator), partial(step, operator.suite.peers[0].run)


_LEAKY = partial(F.leaky_relu, negative_slope=0.2)
_BLOCKS = [(32, 32, 1, 1), (32, 64, 2, 1), (64, 64, 1, 1), (64, 128, 2, 1)]  # two of StyleGAN's
_Stack = tuple[int, list[tuple[int, int, int, int]], Callable[[Tensor], Tensor]]
_STACKS: dict[str, _Stack] = {  # the images' side; each layer's inputs, outputs, stride and groups; the activation
    "depthwise": (32, [(128, 128, 1, 128)] * 2, _LEAKY),
    "depthwise-smooth": (32, [(128, 128, 1, 128)] * 2, F.silu),
    "dense": (128, _BLOCKS, _LEAKY),
    "dense-smooth": (128, _BLOCKS, F.silu),  # whose second derivative is not zero
    "grouped": (32, [(128, 128, 1, 4)] * 2, _LEAKY),
}


def steps() -> list[Step]:
    return [
        Step("dynamic_conv1d", "decode-k31", "cat and bmm", partial(_decoding, 56, 1024, 16, 31)),
        Step("dynamic_conv1d", "decode-k7", "cat and bmm", partial(_decoding, 56, 1024, 16, 7)),
        Step("dynamic_conv1d", "decode-one-beam", "cat and bmm", partial(_decoding, 1, 512, 8, 7)),
        *(
            Step("conv2d_gradfix", f"{kind}-{name}", "PyTorch", partial(_discriminator, *stack, kind == "r1"))
            for kind in ("r1", "train")
            for name, stack in _STACKS.items()
        ),
        *(
            Step("dcnv4", f"packed-{row.name}{'-backward' * backward}", "our DCNv3", partial(_packing, row, backward))
            for row in _dcnv4.op.suite.rows
            for backward in (False, True)
            if row.on_cpu
        ),
        *(
            Step(op.name, f"second-order-{row.name}", op.suite.peers[0].name, partial(second_order, op, row))
            for op in (_upfirdn2d.op, _bias_act.op, _filtered_lrelu.op)
            for row in op.suite.rows[:1]
        ),
    ]
