"""Counting the sm_90 instructions that a launch executes, by running some of its blocks on the launch's own data.

The threads that are earliest in the code run next, all warps at once. An instruction counts once for each warp that
has a thread there, whatever its guard says, as in Nsight Compute's `inst_executed`. So a warp whose lanes part pays
for both ways. A compare-and-swap loop repeats for collisions within a warp, and never for those between warps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from . import floats, integers, sass, transfers  # noqa: F401  (They fill the table of effects.)
from .opcodes import EFFECTS
from .threads import WARP, Launch, Threads

_CONTROL = {"BRA", "BRX", "BRXU", "CALL", "RET", "EXIT", "BSSY", "BREAK", "BSYNC", "BAR"}
_MEETINGS = {"BSYNC", "BAR"}
_MOST_THREADS = 4096  # Up to here, NumPy's time goes mostly to its calls.
_MOST_BLOCKS = 16
_MOST_STEPS = 5_000_000


class Executed(NamedTuple):
    program: sass.Program
    counts: Array  # how many warps of the whole launch execute each instruction
    warps: int

    @property
    def warp_instructions(self) -> int:
        return round(self.counts.sum())

    @property
    def per_thread(self) -> float:
        """The length of the average warp's path."""
        return self.warp_instructions / self.warps

    def listing(self) -> str:
        """Each instruction that ran, after the number of times that the average warp ran it."""
        lines = enumerate(zip(self.counts / self.warps, self.program.instructions, strict=True))
        return "".join(f"{times:9.2f}  {place * sass.BYTES:05x}  {line}\n" for place, (times, line) in lines if times)


class Blocks:
    def __init__(self, program: sass.Program, launch: Launch, blocks: Sequence[int]) -> None:
        self.program = program
        self.threads = Threads(launch, blocks, program.tables)
        self.counts = np.zeros(len(program.instructions))
        self.places = np.zeros_like(self.threads.index)
        self.waiting = np.zeros_like(self.threads.alive)
        self.members: dict[str, Array] = defaultdict(lambda: np.zeros_like(self.waiting))  # of each BSSY's region

        # A stretch runs without a choice of threads. A meeting is one of its own, since threads may wait there.
        starts = {len(program.instructions), *program.labels.values()}
        for place, instruction in enumerate(program.instructions):
            if instruction.opcode in _CONTROL:
                starts |= {place, place + 1} if instruction.opcode in _MEETINGS else {place + 1}
        self.starts = np.array(sorted(starts))

    def run(self) -> None:
        alive = self.threads.alive
        steps = 0
        with np.errstate(all="ignore"):
            while alive.any():
                if not (alive & ~self.waiting).any():
                    self.waiting[:] = False  # Those that they wait for may have left.
                start = self.places[alive & ~self.waiting].min()
                end = self.starts[self.starts.searchsorted(start, "right")]
                self._run_stretch(start, end, alive & (self.places == start))
                if (steps := steps + end - start) > _MOST_STEPS:
                    raise RuntimeError(f"the blocks have not ended after {_MOST_STEPS} instructions")

    def _run_stretch(self, start: int, end: int, here: Array) -> None:
        t = self.threads
        stretch = self.program.instructions[start:end]
        if stretch[0].opcode in _MEETINGS:
            here = self._released(stretch[0], here)
        if any("CAS" in each.modifiers or "CAST" in each.modifiers for each in stretch if "ATOM" in each.opcode):
            warp = t.index % t.per_block // WARP
            here = here & (warp == warp[here].min())
        self.counts[start:end] += t.by_warp(here).any(1).sum()
        self.places[here] = end
        all_here = np.array_equal(here, t.alive)
        for instruction in stretch:
            guarded = instruction.guard != "PT"
            t.active = here & t.predicate(instruction.guard) if guarded else here
            t.all_active = all_here and not guarded
            if not guarded or t.active.any():
                self._execute(instruction)

    def _released(self, meeting: sass.Instruction, here: Array) -> Array:
        """Those here whose whole block has come to a barrier, or whose warp has come to a region's end."""
        t = self.threads
        size, members = (t.per_block, t.alive) if meeting.opcode == "BAR" else (WARP, self.members[meeting.operands[0]])
        late = (members & t.alive & ~here).reshape(-1, size).any(1).repeat(size)
        self.waiting[here] = (late & t.predicate(meeting.guard))[here]
        return here & ~self.waiting

    def _execute(self, instruction: sass.Instruction) -> None:
        try:
            if instruction.opcode in _CONTROL:
                self._steer(instruction)
            else:
                EFFECTS[instruction.opcode](self.threads, instruction.modifiers, *instruction.operands)
        except (LookupError, NotImplementedError, OSError, TypeError, ValueError) as error:
            raise RuntimeError(f"ci/machine cannot execute `{instruction}`: {error!r}") from error

    def _steer(self, instruction: sass.Instruction) -> None:
        t = self.threads
        _, opcode, modifiers, operands = instruction
        if "DIV" in modifiers:  # This leads to the slow form of a shuffle, for lanes that have not come together.
            return
        conditional = opcode in ("BRA", "BREAK", "EXIT") and len(operands) > (opcode != "EXIT")
        who = t.active & t.predicate(operands[0]) if conditional else t.active
        if opcode in ("BRA", "CALL"):
            self.places[who] = self.program.labels[operands[-1].strip("`()")]
        elif opcode in ("BRX", "BRXU"):
            self.places[who] += (t.each(t.signed(operands[0]))[who] + int(operands[1], 0)) // sass.BYTES
        elif opcode == "RET":
            self.places[who] = t.each(t.bits(operands[0]))[who] // sass.BYTES
        elif opcode == "EXIT":
            t.alive[who] = False
        elif opcode == "BAR":
            transfers.vote_at_barrier(t, modifiers, operands[-1])
        else:
            self.members[operands[0 if opcode == "BSSY" else -1]][who] = opcode == "BSSY"


def sampled(launch: Launch) -> list[int]:
    """One block from each equal part of the grid. Steps of the golden ratio keep them off any one column of tiles."""
    blocks = math.prod(launch.grid)
    count = min(blocks, _MOST_BLOCKS, _MOST_THREADS // math.prod(launch.block))
    return [int((part + (0.5 + part * 0.618034) % 1) * blocks / count) for part in range(count)]


def executed(program: sass.Program, launch: Launch, blocks: Sequence[int] = ()) -> Executed:
    """Of the whole launch, scaled from these blocks or from a sample. Its memory must be as the launch will find it."""
    blocks = blocks or sampled(launch)
    running = Blocks(program, launch, blocks)
    running.run()
    grid = math.prod(launch.grid)
    return Executed(program, running.counts * grid / len(blocks), grid * running.threads.per_block // WARP)
