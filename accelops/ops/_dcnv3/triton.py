"""DCNv3: where its taps are, for the Triton sampler."""

from torch import Tensor

from accelops.extend import Plan, Tensors

from .. import _triton_sampler
from . import Options, op


def sampling(options: Options, input: Tensor, *coordinates: Tensor) -> _triton_sampler.Sampling:
    height, width = options.kernel_size
    window = _triton_sampler.Window(
        kernel_height=height,
        left_out=height * width // 2 if options.remove_center else -1,
        stride_y=options.stride[0],
        stride_x=options.stride[1],
        anchor_y=options.centre(0) - options.padding[0],
        anchor_x=options.centre(1) - options.padding[1],
        dilation_y=options.dilation[0],
        dilation_x=options.dilation[1],
        centre_y=options.centre(0),
        centre_x=options.centre(1),
        scale=options.offset_scale,
    )
    return _triton_sampler.Sampling(options.by_group(input), coordinates, options.tap_count(), window=window)


def serves(plan: Plan) -> bool:
    features = plan.inputs[0]  # This is the input or the output's gradient, which have the same channels.
    assert features is not None
    return _triton_sampler.serves(plan, depth=features.shape[3] // plan.options.groups)


@op.kernel("triton", when=serves)
def forward(input: Tensor, offset: Tensor, mask: Tensor, options: Options, out: Tensor) -> None:
    _triton_sampler.sample(sampling(options, input, offset, mask), out)


@op.kernel("triton", backward=True, when=serves)
def backward(grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor, options: Options, out: Tensors) -> None:
    _triton_sampler.gradients(sampling(options, input, offset, mask), grad, out)
