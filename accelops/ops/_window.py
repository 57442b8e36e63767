"""The sliding window of a convolution, which correlation and the deformable convolutions have too."""

from typing import Protocol

from accelops.extend import Pair


class Window(Protocol):
    @property
    def stride(self) -> Pair: ...
    @property
    def padding(self) -> Pair: ...
    @property
    def dilation(self) -> Pair: ...


def window_output(height: int, width: int, kernel_size: Pair, options: Window) -> Pair:
    """The size of the output."""
    sizes = []
    for axis, (side, size) in enumerate((("height", height), ("width", width))):
        span = options.dilation[axis] * (kernel_size[axis] - 1) + 1
        padded = size + 2 * options.padding[axis]
        if padded < span:
            raise ValueError(
                f"the output has no {side}: kernel_size {kernel_size} at dilation {options.dilation} spans "
                f"{span} pixels, but {side} {size} with padding {options.padding} has {padded}; "
                "use more padding or a smaller kernel"
            )
        sizes.append((padded - span) // options.stride[axis] + 1)
    return sizes[0], sizes[1]
