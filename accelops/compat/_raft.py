"""RAFT's lookup for `accelerate`: the class that the original builds at each call, and torchvision's module.

Code that wants the all-pairs volume after all, as by reading `corr_pyramid`, gets it from the original at that moment.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from ..nn import CorrBlock
from ._trial import isolated, random_source, train_alike

#: It takes both maps, the coordinates, the number of levels and the radius.
_Lookup = Callable[..., Tensor]


def _ours(fmap1: Tensor, fmap2: Tensor, coords: Tensor, num_levels: int, radius: int) -> Tensor:
    return CorrBlock(fmap1, fmap2, num_levels, radius)(coords)


def _example(channels: int, num_levels: int) -> list[Tensor]:
    """The last level has 2 by 3 pixels, odd rows are dropped on the way, and many windows cross the border."""
    random = random_source(torch.device("cpu"))
    size = 2**num_levels + 1, 3 * 2 ** (num_levels - 1) + 1
    return [random(1, channels, *size), random(1, channels, *size), size[0] * (0.5 + random(1, 2, *size))]


def _looks_up_alike(theirs: _Lookup, ours: _Lookup, channels: int, num_levels: int, radius: int) -> bool:
    options = {"num_levels": num_levels, "radius": radius}
    return train_alike(partial(theirs, **options), partial(ours, **options), _example(channels, num_levels))


@cache
def for_block_class(theirs: Any) -> Any:
    """A subclass that runs on our kernel, or the class itself if it computes something else."""

    def look_up(fmap1: Tensor, fmap2: Tensor, coords: Tensor, num_levels: int, radius: int) -> Any:
        return theirs(fmap1, fmap2, num_levels, radius)(coords)

    def detached(fmap1: Tensor, fmap2: Tensor, coords: Tensor, num_levels: int, radius: int) -> Tensor:
        return _ours(fmap1, fmap2, coords.detach(), num_levels, radius)

    if list(signature(theirs.__init__).parameters)[1:5] != ["fmap1", "fmap2", "num_levels", "radius"]:
        return theirs
    for ours in _ours, detached:  # `AlternateCorrBlock` gives the coordinates no gradient.
        is_alike = partial(_looks_up_alike, look_up, ours)
        if is_alike(channels=32, num_levels=2, radius=3) and is_alike(channels=64, num_levels=4, radius=4):
            return _subclass(theirs, detaches=ours is detached, gives_float32=_gives_float32(look_up))
    return theirs


def _gives_float32(look_up: _Lookup) -> bool:
    """The original ends in `.float()`, and some copies do not."""
    with isolated(), suppress(Exception):
        return look_up(*(each.double() for each in _example(32, 1)), 1, 1).dtype == torch.float32
    return False


def _subclass(theirs: Any, detaches: bool, gives_float32: bool) -> type:
    defaults = signature(theirs.__init__).parameters

    def become_theirs(block: Any) -> None:
        arguments = block._accelops_arguments
        object.__setattr__(block, "_accelops_block", None)
        theirs.__init__(block, *arguments)

    class Block(theirs):  # type: ignore[misc]
        _accelops_block: CorrBlock | None = None

        def __init__(
            self,
            fmap1: Tensor,
            fmap2: Tensor,
            num_levels: int = defaults["num_levels"].default,
            radius: int = defaults["radius"].default,
            *more: object,
            **named: object,
        ) -> None:
            if not more and not named:
                with suppress(TypeError, ValueError):  # The original takes the call, or gives its own error.
                    block = CorrBlock(fmap1, fmap2, num_levels, radius)
                    object.__setattr__(self, "_accelops_arguments", (fmap1, fmap2, num_levels, radius))
                    object.__setattr__(self, "_accelops_block", block)
                    return
            theirs.__init__(self, fmap1, fmap2, num_levels, radius, *more, **named)

        def __call__(self, coords: Tensor, *more: object, **named: object) -> Any:
            if self._accelops_block is not None and not more and not named:
                with suppress(TypeError, ValueError):
                    result = self._accelops_block(coords.detach() if detaches else coords)
                    return result.to(torch.float32 if gives_float32 else _promoted(result, coords))
            if self._accelops_block is not None:
                become_theirs(self)
            return theirs.__call__(self, coords, *more, **named)

        def __getattr__(self, name: str) -> object:
            if self._accelops_block is not None and not name.startswith("__"):
                become_theirs(self)
            return object.__getattribute__(self, name)

        def __setattr__(self, name: str, value: object) -> None:
            if self._accelops_block is not None:
                become_theirs(self)
            object.__setattr__(self, name, value)

        def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
            """A model may keep its last block."""
            if self._accelops_block is not None:
                return theirs, self._accelops_arguments
            return object.__new__, (theirs,), vars(self)

    return Block


def _promoted(result: Tensor, coords: Tensor) -> torch.dtype:
    """The dtype that `grid_sample` gives under autocast."""
    return torch.promote_types(result.dtype, coords.dtype)


class PyramidLookup(nn.Module):
    """torchvision's `CorrBlock`. Pickled models refer to this class: keep its name."""

    num_levels: int
    radius: int
    _prepared: tuple[CorrBlock, Tensor, Tensor] | None = None
    __jit_ignored_attributes__ = ("_prepared",)

    def build_pyramid(self, fmap1: Tensor, fmap2: Tensor) -> None:
        if fmap1.shape != fmap2.shape or min(fmap1.shape[-2:]) < 2**self.num_levels:
            super().build_pyramid(fmap1, fmap2)  # type: ignore[misc]  # It has its own errors for these.
        else:
            self._prepared = CorrBlock(fmap1, fmap2, self.num_levels, self.radius), fmap1, fmap2

    def index_pyramid(self, centroids_coords: Tensor) -> Any:
        if self._prepared is None:
            return super().index_pyramid(centroids_coords)  # type: ignore[misc]
        result = self._prepared[0](centroids_coords)
        return result.to(_promoted(result, centroids_coords))

    @property
    def corr_pyramid(self) -> Any:
        if self._prepared is not None:
            super().build_pyramid(*self._prepared[1:])  # type: ignore[misc]
        return vars(self)["corr_pyramid"]

    @corr_pyramid.setter
    def corr_pyramid(self, volumes: list[Tensor]) -> None:
        vars(self).update(corr_pyramid=volumes, _prepared=None)


METHODS = "build_pyramid", "index_pyramid"


def module_refusal(module: Any) -> str | None:
    base = next(each for each in reversed(type(module).__mro__) if each.__name__ == "CorrBlock")
    for name in *METHODS, "_compute_corr_volume":
        if name in vars(module) or getattr(type(module), name, None) is not getattr(base, name, None):
            return f"it has a {name} of its own"
    if [*module.parameters(), *module.buffers(), *module.children()]:
        return "it has parameters, buffers or layers"

    def look_up(fmap1: Tensor, fmap2: Tensor, coords: Tensor, num_levels: int, radius: int) -> Any:
        twin = copy.copy(module)
        vars(twin).update(num_levels=num_levels, out_channels=num_levels * (2 * radius + 1) ** 2, corr_pyramid=[])
        twin.build_pyramid(fmap1, fmap2)
        return twin.index_pyramid(coords)

    is_same = _looks_up_alike(look_up, _ours, channels=8, num_levels=min(module.num_levels, 4), radius=module.radius)
    return None if is_same else "it gives other values than torchvision's CorrBlock"
