"""Faults to plant in a model's layers. Each acts in every dtype but float64, and so only on the device's side."""

import torch

SIZES = {torch.float32: 0.01, torch.float16: 0.01, torch.bfloat16: 0.1}


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, forward, backward):
        ctx.backward_gain = backward
        return tensor * forward

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.backward_gain, None, None


def first_tensor(output):
    found = output[0] if type(output) is tuple and output else output
    return found if isinstance(found, torch.Tensor) and found.is_floating_point() else None


def plant(layer, forward=0.0, backward=0.0, seen=None):
    """Its first output, or the gradient that comes back through that, is too large by a share."""

    def spoil(layer, inputs, output):
        tensor = first_tensor(output)
        if tensor is None or tensor.dtype == torch.float64:
            return output
        if seen:
            seen()
        spoiled = Scaled.apply(tensor, 1 + forward, 1 + backward)
        return (spoiled, *output[1:]) if type(output) is tuple else spoiled

    return layer.register_forward_hook(spoil)
