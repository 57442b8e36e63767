"""What an emulator counts of a launch. `docs/counts.md` defines each count."""

from collections.abc import Iterable
from typing import NamedTuple

SECTOR_BYTES = 32
PASS_BYTES = 128


class Counts(NamedTuple):
    """The last three are the distinct bytes that were touched, which is the least that had to move."""

    sectors_read: int = 0
    sectors_written: int = 0
    atomic_bytes: int = 0
    global_passes: int = 0
    shared_passes: int = 0
    bank_conflicts: int = 0
    shuffles: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    bytes_updated: int = 0

    @property
    def passes(self) -> int:
        """The cache, shared memory and shuffles all go through one path of a multiprocessor."""
        return self.global_passes + self.shared_passes + self.shuffles


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int  # These are the dynamic ones.
    arguments: bytes  # They lie as the host had them.
    counts: Counts


def total(launches: Iterable[Launch]) -> Counts:
    return Counts(*map(sum, zip(*(launch.counts for launch in launches), strict=True)))
