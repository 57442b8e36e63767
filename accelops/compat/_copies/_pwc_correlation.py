"""The `correlation.py` of sniklaus' PWC-Net, which the splatting interpolators copy. `_without_cupy.py` has run it."""

from types import ModuleType

from torch import Tensor

from ...extend import converted, sum_dtype
from ...ops._correlation import correlation
from .. import _native
from ._autograd_functions import hand_over


def amend(module: ModuleType, node: str) -> None:
    hand_over(module, vars(module)[node], _mean_products)


def _mean_products(one: Tensor, two: Tensor) -> Tensor:
    """They are widened, since a sum may overflow a half type where its mean does not."""
    with _native.without_autocast(one):
        first, second = converted((one, two), sum_dtype(one.dtype))
        sums = correlation(first, second, max_displacement=4).flatten(1, 2)
    return (sums / one.shape[1]).to(one.dtype).contiguous()
