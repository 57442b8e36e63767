"""What the instructions do that reach memory or other lanes."""

from functools import partial

import numpy as np
from numpy import ndarray as Array

from .integers import LOGIC
from .opcodes import EFFECTS, Modifiers, chosen, does
from .threads import LOCAL_BYTES, SHARED_BYTES, SHARED_WINDOW, WARP, WORD, Threads, after, is_predicate

_SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "S64": 8, "F64": 8, "128": 16}
_UPDATES = LOGIC | {"ADD": np.add, "MIN": np.minimum, "MAX": np.maximum, "EXCH": lambda old, new: new}


def _cells(t: Threads, space: str, operand: str, size: int, who: Array) -> tuple[Array, Array]:
    addresses = t.each(t.address(operand))[who]
    if space == "shared" or (space == "generic" and addresses[0] >> 32 & WORD == SHARED_WINDOW):
        return t.shared.cells((addresses & WORD) % 2**24 + t.block[who] * SHARED_BYTES, size)
    if space == "local":
        return t.local.cells((addresses & WORD) + t.index[who] * LOCAL_BYTES, size)
    return t.memory.cells(addresses, size)


def _words(t: Threads, first: str, size: int) -> Array:
    return np.stack([t.each(t.bits(after(first, step))) for step in range(max(size // 4, 1))], 1)


def _write_words(t: Threads, modifiers: Modifiers, first: str, values: Array) -> None:
    """There is a row of values for each active thread."""
    words = np.zeros((values.shape[1], len(t.index)), np.uint32)
    words[:, t.active] = values.T.astype(chosen(modifiers, {"S8": "i1", "S16": "i2"}, "u4"), copy=False)
    for step, word in enumerate(words):
        t.write(after(first, step), word)


def _load(space: str, t: Threads, modifiers: Modifiers, result: str, address: str) -> None:
    cells, rows = _cells(t, space, address, chosen(modifiers, _SIZES, 4), t.active)
    _write_words(t, modifiers, result, cells.take(rows, 0))


def _store(space: str, t: Threads, modifiers: Modifiers, address: str, source: str) -> None:
    size = chosen(modifiers, _SIZES, 4)
    cells, rows = _cells(t, space, address, size, t.active)
    cells[rows] = _words(t, source, size)[t.active]


def _atomic(space: str, t: Threads, modifiers: Modifiers, *operands: str) -> None:
    place = next(place for place, each in enumerate(operands) if "[" in each)
    size = chosen(modifiers, _SIZES, 4)
    kind = chosen(modifiers, {"F32": "f4", "F64": "f8", "S32": "i4", "S64": "i8"}, f"u{size}")
    cells, rows = _cells(t, space, operands[place], size, t.active)
    cells = cells.view(kind)[:, 0]
    given = [_words(t, each, size)[t.active].view(kind)[:, 0] for each in operands[place + 1 :]] or [rows * 0 + 1]
    swaps = len(given) == 2
    update = (lambda old, expected, new: np.where(old == expected, new, old)) if swaps else None
    update = update or chosen(modifiers, _UPDATES | {"INC": np.add} if "POPC" in modifiers else _UPDATES)
    old = np.zeros(len(rows), kind)
    waiting = np.arange(len(rows))
    while len(waiting):  # Threads that share an address take turns.
        firsts = np.unique(rows[waiting], return_index=True)[1]
        turn = waiting[firsts]
        old[turn] = cells[rows[turn]]
        cells[rows[turn]] = update(old[turn], *(each[turn] for each in given))
        waiting = np.delete(waiting, firsts)
    if "CAST" in modifiers:  # It tells whether it has stored.
        stored = np.zeros_like(t.active)
        stored[t.active] = old == given[0]
        t.write(operands[place - 1], stored)
    else:
        _write_words(t, (), operands[place - 1], old[:, None].view(np.uint32))


for _suffix, _space in {"G": "global", "S": "shared", "L": "local", "": "generic"}.items():
    EFFECTS[f"LD{_suffix}"] = partial(_load, _space)
    EFFECTS[f"ST{_suffix}"] = partial(_store, _space)
    EFFECTS[f"ATOM{_suffix}"] = partial(_atomic, _space)


@does("LDC ULDC")
def _load_constant(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    size = chosen(modifiers, _SIZES, 4)
    value = t.constant(source, size).astype(chosen(modifiers, {"S8": "i1", "S16": "i2"}, f"u{size}"))
    (t.write_wide if size == 8 else t.write)(result, value)


@does("LDGSTS")
def _copy_to_shared(t: Threads, modifiers: Modifiers, target: str, source: str, reads: str = "PT") -> None:
    size = chosen(modifiers, _SIZES, 4)
    shared, places = _cells(t, "shared", target, size, t.active)
    shared[places] = 0
    if (reading := t.active & t.predicate(reads)).any():
        cells, rows = _cells(t, "global", source, size, reading)
        shared[places[reading[t.active]]] = cells[rows]


@does("LDSM")
def _load_matrices(t: Threads, modifiers: Modifiers, result: str, address: str) -> None:
    """Each eight lanes give the rows of one 8 by 8 tile."""
    count = chosen(modifiers, {"2": 2, "4": 4}, 1)
    cells, rows = _cells(t, "shared", address, 16, t.active & (t.lane < 8 * count))
    tiles = cells[rows].view(np.uint16).reshape(-1, count, 8, 8)
    tiles = tiles.swapaxes(2, 3).copy() if "MT88" in modifiers else tiles
    _write_words(t, (), result, tiles.view(np.uint32).reshape(-1, count, WARP).swapaxes(1, 2).reshape(-1, count))


@does("SHFL")
def _shuffle(t: Threads, modifiers: Modifiers, inside: str, result: str, source: str, step: str, bounds: str) -> None:
    offset, segment = t.unsigned(step) % WARP, t.unsigned(bounds) >> 8 & 31
    limit = t.lane & segment | t.unsigned(bounds) & 31 & ~segment
    moved = {"UP": t.lane - offset, "DOWN": t.lane + offset, "BFLY": t.lane ^ offset}
    lane = chosen(modifiers, moved | {"IDX": t.lane & segment | offset & ~segment})
    valid = lane >= limit if "UP" in modifiers else lane <= limit
    t.write(result, t.each(t.bits(source))[np.where(valid, t.index - t.lane + lane, t.index)])
    t.write(inside, valid)


@does("VOTE VOTEU")
def _vote(t: Threads, modifiers: Modifiers, *operands: str) -> None:
    ballot = t.by_warp((t.active & t.predicate(operands[-1])) << t.lane).sum(1).repeat(WARP)
    voters = t.by_warp(t.active << t.lane).sum(1).repeat(WARP)
    verdict = chosen(modifiers, {"ANY": ballot != 0, "ALL": ballot == voters})
    for result in operands[:-1]:
        t.write(result, verdict if is_predicate(result) else ballot)


def vote_at_barrier(t: Threads, modifiers: Modifiers, operand: str) -> None:
    if "RED" in modifiers:
        decisive = chosen(modifiers, {"OR": True, "AND": False})
        decided = (t.active & (t.predicate(operand) == decisive)).reshape(-1, t.per_block).any(1)
        t.write("P_BARRIER", decided[t.block] == decisive)


@does("B2R")
def _barriers_vote(t: Threads, modifiers: Modifiers, count: str, result: str) -> None:
    t.write(result, t.predicates["P_BARRIER"])


@does("MATCH")
def _match(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    values = t.by_warp(t.wide(source) if "U64" in modifiers else t.bits(source))
    alike = (values[:, :, None] == values[:, None]) & t.by_warp(t.active)[:, None]
    t.write(result, (alike << np.arange(WARP)).sum(2).ravel())


@does("REDUX")
def _reduce(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    values = t.by_warp(t.signed(source) if "S32" in modifiers else t.unsigned(source))
    combine = chosen(modifiers, _UPDATES | {"SUM": np.add}, np.bitwise_and)
    neutral = chosen(modifiers, {"SUM": 0, "OR": 0, "XOR": 0, "MAX": -WORD}, WORD)
    t.write(result, combine.reduce(values, 1, where=t.by_warp(t.active), initial=neutral).repeat(WARP))


@does("NOP YIELD WARPSYNC DEPBAR LDGDEPBAR MEMBAR ERRBAR CGAERRBAR CCTL REDG")
def _nothing(t: Threads, modifiers: Modifiers, *operands: str) -> None:
    """Every access is over before the next instruction starts, and no kernel reads back what it adds with REDG."""
