"""Whether code for AMD's CDNA issues its global loads together, or waits for each before it issues the next.

Memory instructions finish in order there, and `s_waitcnt vmcnt(N)` waits until at most N are under way. A batch is the
loads that share one round trip to memory: all that have been issued when the code first waits for one of them.
"""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

_EVENT = re.compile(r"^\t(?:global|flat|buffer)_(load|store|atomic)_(\w+)|^\ts_waitcnt.*vmcnt\((\d+)\)", re.MULTILINE)
_BYTES = {"byte": 1, "short": 2, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}


class Batch(NamedTuple):
    loads: int
    widest: int  # in bytes

    def __str__(self) -> str:
        return f"{self.loads}x{self.widest}"


def _in_running_order(assembly: str) -> str:
    """Each block before those that it leads to, loops apart. The compiler often puts a loop's end before its start."""
    blocks = re.split(r"^(?=\.LBB\w+:|; %bb\.\d+:)", assembly, flags=re.MULTILINE)
    places = {block.partition(":")[0]: place for place, block in enumerate(blocks)}
    seen = set()
    finished = []

    def visit(place: int) -> None:
        if place in seen or place == len(blocks):
            return
        seen.add(place)
        for label in re.findall(r"^\ts_c?branch\w* (\.LBB\w+)", blocks[place], re.MULTILINE):
            visit(places[label])
        if not re.search(r"^\ts_(branch|endpgm)", blocks[place], re.MULTILINE):
            visit(place + 1)
        finished.append(blocks[place])

    visit(0)
    return "".join(reversed(finished))


def batches(assembly: str) -> list[Batch]:
    """With each loop taken once, and both sides of each branch."""
    found = []
    widths: list[int] = []
    under_way = 0  # from the batch's first load on
    for kind, shape, allowed in _EVENT.findall(_in_running_order(assembly)):
        if kind == "load":
            widths.append(next((size for word, size in _BYTES.items() if word in shape), 4))
        if kind and widths:
            under_way += 1
        elif widths and int(allowed) < under_way:
            found.append(Batch(len(widths), max(widths)))
            widths = []
            under_way = 0
    return found


def serial(found: Sequence[Batch]) -> int:
    """The most round trips in a row that each fetch one lone vector, of one width."""
    runs = [len(list(run)) for batch, run in groupby(found) if batch.loads == 1 and batch.widest >= 8]
    return max(runs, default=0)
