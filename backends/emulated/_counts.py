"""What an emulator counts of a launch. `docs/counts.md` defines each count."""

from typing import NamedTuple


class Counts(NamedTuple):
    """The last three are the distinct bytes that were touched, which is the least that had to move."""

    sectors_read: int = 0
    sectors_written: int = 0
    atomic_bytes: int = 0
    global_passes: int = 0
    shared_passes: int = 0
    bank_conflicts: int = 0
    shuffles: int = 0
    passes: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    bytes_updated: int = 0


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int  # These are the dynamic ones.
    arguments: bytes  # They lie as the host had them.
    counts: Counts
