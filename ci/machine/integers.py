"""What the instructions on integers, bits and predicates do."""

import numpy as np
from numpy import ndarray as Array

from .opcodes import Modifiers, chosen, does
from .threads import WORD, Threads, is_predicate

COMPARISONS = {"LT": np.less, "LE": np.less_equal, "GT": np.greater, "GE": np.greater_equal}
COMPARISONS |= {"EQ": np.equal, "NE": np.not_equal}
LOGIC = {"AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor}


def integer(t: Threads, modifiers: Modifiers, operand: str) -> Array:
    return t.unsigned(operand) if "U32" in modifiers else t.signed(operand)


def _with_carries(t: Threads, operands: tuple[str, ...]) -> tuple[list[str], list[str], Array | int]:
    """The predicates that take carries, the terms, and the sum of the carries that come in after the terms."""
    terms = [each for each in operands if not is_predicate(each)]
    first = operands.index(terms[0])
    return list(operands[:first]), terms, sum(t.predicate(each) for each in operands[first + len(terms) :])


def _write_sum(t: Threads, result: str, carries: list[str], total: Array) -> None:
    t.write(result, total)
    for place, carry in enumerate(carries):
        t.write(carry, total >> 32 > place)


@does("MOV UMOV S2R S2UR R2UR")
def _move(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    t.write(result, t.bits(source))


@does("CS2R")
def _move_pair(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    (t.write if "32" in modifiers else t.write_wide)(result, t.wide(source))


@does("IADD3 UIADD3 VIADD")
def _add(t: Threads, modifiers: Modifiers, result: str, *operands: str) -> None:
    carries, terms, carried = _with_carries(t, operands)
    _write_sum(t, result, carries, sum(map(t.unsigned, terms), carried))


@does("IMAD UIMAD")
def _multiply_add(t: Threads, modifiers: Modifiers, result: str, *operands: str) -> None:
    carries, (a, b, c), carried = _with_carries(t, operands)
    if "WIDE" not in modifiers and "HI" not in modifiers:
        t.write(result, t.unsigned(a) * t.unsigned(b) + t.unsigned(c) + carried)
        return
    product = (integer(t, modifiers, a) * integer(t, modifiers, b) + carried).view(np.uint64)
    total = product + t.wide(c)
    if "HI" in modifiers:
        t.write(result, total >> 32)
    else:
        t.write_wide(result, total)
    for carry in carries:
        t.write(carry, total < product)


@does("IDP")
def _dot(t: Threads, modifiers: Modifiers, result: str, a: str, b: str, c: str) -> None:
    """Of four bytes with four, or of two halves with the low or the high two."""
    kinds = [{"U8": "u1", "S8": "i1", "U16": "u2", "S16": "i2"}[each] for each in modifiers[-2:]]
    left, right = (t.bits(each)[:, None].view(kind).astype(np.int64) for each, kind in zip((a, b), kinds, strict=True))
    right = right[:, 2:] if "HI" in modifiers else right[:, : left.shape[1]]
    t.write(result, (left * right).sum(1) + t.unsigned(c))


@does("LEA ULEA")
def _shift_add(t: Threads, modifiers: Modifiers, result: str, *operands: str) -> None:
    carries, (a, b, *high, shift), carried = _with_carries(t, operands)
    low = t.bits(a).astype(np.int32 if "SX32" in modifiers else np.uint32).astype(np.int64)
    shifted = (low | t.bits(high[0]).astype(np.int64) << 32 if high else low) << int(shift, 0)
    word = (shifted >> 32 if "HI" in modifiers else shifted) & WORD
    _write_sum(t, result, carries, t.with_signs(a, word) + t.unsigned(b) + carried)


@does("SHF USHF")
def _funnel_shift(t: Threads, modifiers: Modifiers, result: str, low: str, shift: str, high: str) -> None:
    kind, most = chosen(modifiers, {"U32": ("u8", 32), "S32": ("i8", 32), "U64": ("u8", 64), "S64": ("i8", 64)})
    pair = (t.unsigned(low) | t.unsigned(high) << 32).view(kind)
    steps = (t.bits(shift) % most if "W" in modifiers else np.minimum(t.bits(shift), most)).astype(kind)
    shifted = pair << steps if "L" in modifiers else pair >> steps
    t.write(result, shifted >> 32 if "HI" in modifiers else shifted)


def _by_table(table: str, a: Array, b: Array, c: Array) -> Array:
    total = np.zeros_like(a)
    for row in range(8):
        if int(table, 0) >> row & 1:
            total = total | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return total


@does("LOP3 ULOP3")
def _logic(t: Threads, modifiers: Modifiers, *operands: str) -> None:
    *flags, result, a, b, c, table, also = operands
    value = _by_table(table, t.bits(a), t.bits(b), t.bits(c))
    t.write(result, value)
    for flag in flags:
        t.write(flag, (value != 0) | t.predicate(also))


@does("PLOP3 UPLOP3")
def _predicate_logic(t: Threads, modifiers: Modifiers, first: str, second: str, *operands: str) -> None:
    inputs = [t.predicate(each) for each in operands[:3]]
    for result, table in zip((first, second), operands[3:], strict=True):
        t.write(result, _by_table(table, *inputs))


def write_comparison(t: Threads, modifiers: Modifiers, true: str, false: str, holds: Array, also: str) -> None:
    combine, other = chosen(modifiers, LOGIC), t.predicate(also)
    t.write(true, combine(holds, other))
    t.write(false, combine(~holds, other))


@does("ISETP UISETP")
def _compare(t: Threads, modifiers: Modifiers, true: str, false: str, a: str, b: str, also: str, low: str = "") -> None:
    left, right = integer(t, modifiers, a), integer(t, modifiers, b)
    holds = chosen(modifiers, COMPARISONS)(left, right)
    if low:  # These are high words, and where they are equal the low words have decided.
        holds = np.where(left == right, t.predicate(low), holds)
    write_comparison(t, modifiers, true, false, holds, also)


@does("SEL USEL")
def _select(t: Threads, modifiers: Modifiers, result: str, a: str, b: str, first: str) -> None:
    t.write(result, np.where(t.predicate(first), t.bits(a), t.bits(b)))


@does("VIMNMX VIADDMNMX")
def _extreme(t: Threads, modifiers: Modifiers, result: str, *operands: str) -> None:
    *terms, last, least = operands
    left = sum(map(t.unsigned, terms)).astype(np.uint32 if "U32" in modifiers else np.int32)
    right = integer(t, modifiers, last)
    value = np.where(t.predicate(least), np.minimum(left, right), np.maximum(left, right))
    t.write(result, np.maximum(value, 0) if "RELU" in modifiers else value)


@does("IABS")
def _magnitude(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    t.write(result, abs(t.signed(source)))


@does("SGXT USGXT")
def _extend(t: Threads, modifiers: Modifiers, result: str, source: str, width: str) -> None:
    spare = 32 - np.minimum(t.unsigned(width), 32)
    t.write(result, (t.unsigned(source) << spare).astype(np.uint32 if "U32" in modifiers else np.int32) >> spare)


@does("POPC UPOPC")
def _count_ones(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    t.write(result, (t.unsigned(source)[:, None] >> np.arange(32) & 1).sum(1))


@does("BREV UBREV")
def _reverse(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    t.write(result, ((t.unsigned(source)[:, None] >> np.arange(32) & 1) << np.arange(32)[::-1]).sum(1))


@does("FLO UFLO")
def _leading_one(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    place = np.frexp(t.unsigned(source))[1] - 1
    t.write(result, np.where(place < 0, -1, 31 - place) if "SH" in modifiers else place)


@does("PRMT UPRMT")
def _permute(t: Threads, modifiers: Modifiers, result: str, low: str, selector: str, high: str) -> None:
    pair = t.unsigned(low) | t.unsigned(high) << 32
    total = 0
    for place in range(4):
        choice = t.unsigned(selector) >> 4 * place
        byte = pair >> 8 * (choice & 7) & 0xFF
        total = total | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    t.write(result, total)


@does("P2R")
def _save_predicates(t: Threads, modifiers: Modifiers, result: str, _: str, rest: str, mask: str) -> None:
    shift = chosen(modifiers, {"B1": 8, "B2": 16, "B3": 24}, 0)
    packed = sum(t.predicate(f"P{place}") << place for place in range(7))
    t.write(result, t.unsigned(rest) & ~(int(mask, 0) << shift) | (packed & int(mask, 0)) << shift)


@does("R2P")
def _restore_predicates(t: Threads, modifiers: Modifiers, _: str, source: str, mask: str) -> None:
    packed = t.bits(source) >> chosen(source.split("."), {"B1": 8, "B2": 16, "B3": 24}, 0)
    for place in range(7):
        if int(mask, 0) >> place & 1:
            t.write(f"P{place}", packed >> place & 1 == 1)
