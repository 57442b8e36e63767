"""Optical flows for the cases and the benchmarks. Each is `(N, 2, H, W)`, with dx before dy."""

from collections.abc import Callable

import numpy as np

from accelops.extend import Array, Extent, Random

_CELL = 16  # A smooth flow is drawn at every so many pixels.


def pixels(extent: Extent) -> Array:
    """Each pixel's own (x, y), as `(2, H, W)`."""
    return np.indices((extent.height, extent.width), dtype=np.float64)[::-1]


def smooth(extent: Extent, random: Random, sigma: float = 8.0) -> Array:
    """Normal numbers on a coarse grid, interpolated."""
    flow = random.normal((extent.batch, 2, extent.height // _CELL + 2, extent.width // _CELL + 2), sigma)
    for side in extent.width, extent.height:  # Each turn fills the last axis, and makes it the one before.
        cell, step = np.divmod(np.arange(side), _CELL)
        flow = (flow[..., cell] * (1 - step / _CELL) + flow[..., cell + 1] * (step / _CELL)).swapaxes(2, 3)
    return np.ascontiguousarray(flow)


def rough(extent: Extent, random: Random, sigma: float = 2.0) -> Array:
    """Each pixel goes its own way."""
    return random.normal((extent.batch, 2, extent.height, extent.width), sigma)


def towards(positions: Callable[[int], list[float]], extent: Extent, random: Random) -> Array:
    """It sends each coordinate to one of `positions(side)`."""
    targets = []
    for side in extent.width, extent.height:
        choices = np.array(positions(side))
        targets.append(choices[random.indices((extent.batch, extent.height, extent.width), len(choices))])
    return np.asarray(np.stack(targets, 1) - pixels(extent))
