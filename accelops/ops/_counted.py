"""The parts of a benchmark's row that an emulator counts, for the operators of which one whole sample is too much."""

from accelops.extend import Case, Extent

_PLANES = 4
_CORNER_HEIGHT, _CORNER_WIDTH = 48, 96


def a_few_planes(row: Case) -> Extent:
    """For kernels that take each channel of NCHW alone, so that further channels only repeat the same counts."""
    if row.layout != "contiguous":
        return row.extent
    return row.extent._replace(channels=min(row.extent.channels, _PLANES))


def a_corner(row: Case) -> Extent:
    """A whole map would take minutes, and a corner of it has the same kinds of tile."""
    _, _, height, width = row.extent
    return row.extent._replace(height=min(height // 2, _CORNER_HEIGHT), width=min(width // 2, _CORNER_WIDTH))
