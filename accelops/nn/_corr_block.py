"""RAFT's `CorrBlock`, without its all-pairs volume."""

import torch
from torch import Tensor

from .._core.definition import DTYPES
from ..extend import check_tensor
from ..ops import _flow_lookup, _pyramid_lookup


class CorrBlock:
    """`accelops.flow_lookup` for many `coords`, with the pyramid prepared once. It has no parameters.

    Gradients reach both maps through every lookup. They are summed in float32, also for half maps. The block may share
    the maps' memory, so do not edit them in place while it is in use.

    >>> block = accelops.nn.CorrBlock(torch.ones(1, 16, 8, 12), torch.ones(1, 16, 8, 12), num_levels=4, radius=4)
    >>> block(torch.zeros(1, 2, 8, 12)).shape
    torch.Size([1, 324, 8, 12])
    """

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        fmap1, fmap2 = _as_the_operator_takes("fmap1", fmap1), _as_the_operator_takes("fmap2", fmap2)
        if fmap2.dtype != fmap1.dtype:
            raise TypeError(f"fmap2 has dtype {fmap2.dtype} but fmap1 has {fmap1.dtype}; convert it to {fmap1.dtype}")
        if fmap2.device != fmap1.device:
            raise ValueError(f"fmap2 is on {fmap2.device} but fmap1 is on {fmap1.device}; move them to one device")
        options = _flow_lookup.op.parse(num_levels, radius)
        _flow_lookup.output_shape(fmap1.shape, fmap2.shape, (fmap1.shape[0], 2, *fmap1.shape[2:]), options)
        self.num_levels, self.radius = options
        self._dtype = fmap1.dtype
        self._features = _pyramid_lookup.prepared(fmap1, fmap2, self.num_levels)
        self._options = tuple(options.of_lookup(fmap1.shape[1]))

    def __call__(self, coords: Tensor) -> Tensor:
        """`coords` is `(N, 2, H, W)`, as (x, y). The result is `(N, num_levels*(2*radius + 1)**2, H, W)`."""
        check_tensor("coords", coords)
        queries = self._features[0]
        if coords.device != queries.device:
            raise ValueError(f"coords is on {coords.device} but fmap1 is on {queries.device}; move them to one device")
        if coords.dtype in (torch.float16, torch.bfloat16):
            coords = coords.to(queries.dtype)
        if coords.dtype != queries.dtype:
            raise TypeError(
                f"coords has dtype {coords.dtype} but fmap1 has {self._dtype}; convert it to {queries.dtype}"
            )
        return _pyramid_lookup.op(*self._features, coords, self._options).to(self._dtype)


def _as_the_operator_takes(name: str, fmap: Tensor) -> Tensor:
    check_tensor(name, fmap)
    if fmap.dtype not in DTYPES:
        raise TypeError(f"{name} has dtype {fmap.dtype}; convert it to float64, float32, float16 or bfloat16")
    if fmap.dim() != 4:
        raise ValueError(f"{name} has shape {tuple(fmap.shape)}; pass (N, C, H, W)")
    device = fmap.device.type
    if device != "meta" and fmap.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return fmap.to(torch.get_autocast_dtype(device))
    return fmap
