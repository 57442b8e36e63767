"""What the floating-point instructions do. A last bit may differ from a GPU's, which is too little to move a count."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy import ndarray as Array

from .integers import COMPARISONS, write_comparison
from .opcodes import EFFECTS, Modifiers, chosen, does
from .threads import Threads, after, is_number, number

_ARITHMETIC = {"ADD": np.add, "MUL": np.multiply, "FMA": lambda a, b, c: a.astype(np.float64) * b + c}
_ROUNDINGS = {"FLOOR": np.floor, "CEIL": np.ceil, "TRUNC": np.trunc}
_INTEGERS = {f"{sign}{bits}": f"{kind}{bits // 8}" for sign, kind in ("Si", "Uu") for bits in (8, 16, 32, 64)}
_FUNCTIONS = {"RCP": np.reciprocal, "RSQ": lambda x: x**-0.5, "SQRT": np.sqrt, "EX2": np.exp2, "LG2": np.log2}


def widened(modifiers: Modifiers, bits: Array) -> Array:
    """The half in the low 16 bits, as a float32."""
    if "BF16" in modifiers or "BF16_V2" in modifiers:
        return (bits << 16).view(np.float32)
    return bits.astype(np.uint16).view(np.float16).astype(np.float32)


def _narrowed(modifiers: Modifiers, value: Array) -> Array:
    if "BF16" in modifiers or "BF16_V2" in modifiers:
        bits = value.astype(np.float32).view(np.uint32)
        return np.where(np.isnan(value), np.uint32(0x7FFF), bits + 0x7FFF + (bits >> 16 & 1) >> 16)
    return value.astype(np.float16).view(np.uint16).astype(np.uint32)


def _halves(t: Threads, modifiers: Modifiers, operands: Sequence[str]) -> Iterator[Array]:
    """Each operand as a row of high halves and a row of low ones. A literal takes two operands."""
    remaining = iter(operands)
    for operand in remaining:
        if is_number(operand):
            yield np.array([[number(operand)], [number(next(remaining))]], np.float32)
            continue
        shifts = chosen(operand.strip("|").split("."), {"H0_H0": (0, 0), "H1_H1": (16, 16)}, (16, 0))
        pair = np.stack([widened(modifiers, t.bits(operand) >> shift) for shift in shifts])
        pair = abs(pair) if "|" in operand else pair
        yield -pair if operand[0] == "-" else pair


def _write(t: Threads, result: str, value: Array, size: int) -> None:
    (t.write_wide if size == 8 else t.write)(result, value.astype(f"f{size}", copy=False))


def _compute(size: int, formula: Callable[..., Array], t: Threads, modifiers: Modifiers, *operands: str) -> None:
    value = formula(*(t.real(each, size) for each in operands[1:]))
    if modifiers:
        value = value * chosen(modifiers, {"D2": 0.5, "D4": 0.25, "D8": 0.125, "M2": 2, "M4": 4, "M8": 8}, 1)
    _write(t, operands[0], np.clip(value, 0, 1) if "SAT" in modifiers else value, size)


def _compute_halves(formula: Callable[..., Array], t: Threads, modifiers: Modifiers, *operands: str) -> None:
    high, low = formula(*_halves(t, modifiers, operands[1:]))
    if "F32" in modifiers:
        _write(t, operands[0], low, 4)
    else:
        t.write(operands[0], _narrowed(modifiers, high) << 16 | _narrowed(modifiers, low))


def _holds(modifiers: Modifiers, a: Array, b: Array) -> Array:
    """A comparison that ends in U is true where an operand is NaN, and any other is false there."""
    name = next(each for each in modifiers if each[:2] in COMPARISONS or each in ("NAN", "NUM"))
    unordered = np.isnan(a) | np.isnan(b)
    if name in ("NAN", "NUM"):
        return unordered == (name == "NAN")
    return np.where(unordered, name.endswith("U"), COMPARISONS[name[:2]](a, b))


def _compare(size: int, t: Threads, modifiers: Modifiers, true: str, false: str, a: str, b: str, also: str) -> None:
    write_comparison(t, modifiers, true, false, _holds(modifiers, t.real(a, size), t.real(b, size)), also)


for _name, _formula in _ARITHMETIC.items():
    EFFECTS[f"F{_name}"] = partial(_compute, 4, _formula)
    EFFECTS[f"D{_name}"] = partial(_compute, 8, _formula)
    EFFECTS[f"H{_name}2"] = partial(_compute_halves, _formula)
EFFECTS["FSETP"] = partial(_compare, 4)
EFFECTS["DSETP"] = partial(_compare, 8)


@does("HSETP2")
def _compare_halves(t: Threads, modifiers: Modifiers, of_low: str, of_high: str, *operands: str) -> None:
    high, low = _holds(modifiers, *_halves(t, modifiers, operands[:-1]))
    write_comparison(t, modifiers, of_high, "PT", high, operands[-1])
    write_comparison(t, modifiers, of_low, "PT", low & high if "H_AND" in modifiers else low, operands[-1])


@does("FSEL")
def _select(t: Threads, modifiers: Modifiers, result: str, a: str, b: str, first: str) -> None:
    t.write(result, np.where(t.predicate(first), t.real(a), t.real(b)))


@does("FMNMX")
def _extreme(t: Threads, modifiers: Modifiers, result: str, a: str, b: str, least: str) -> None:
    t.write(result, np.where(t.predicate(least), np.fmin(t.real(a), t.real(b)), np.fmax(t.real(a), t.real(b))))


@does("MUFU")
def _function(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    t.write(result, chosen(modifiers, _FUNCTIONS)(t.real(source)))


@does("FCHK")
def _needs_slow_division(t: Threads, modifiers: Modifiers, result: str, a: str, b: str) -> None:
    """The hardware's bounds are not published. These catch zeros, infinities and NaN, as it does."""
    a_is_plain, b_is_plain = (abs(np.log2(abs(t.real(each)))) < 100 for each in (a, b))
    t.write(result, ~(a_is_plain & b_is_plain))


@does("FRND")
def _round(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    size = 8 if "F64" in modifiers else 4
    _write(t, result, chosen(modifiers, _ROUNDINGS, np.rint)(t.real(source, size)), size)


@does("F2I")
def _to_integer(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    kind = np.iinfo(chosen(modifiers, _INTEGERS, "i4"))
    whole = chosen(modifiers, _ROUNDINGS, np.rint)(t.real(source, 8 if "F64" in modifiers else 4))
    value = np.clip(np.nan_to_num(whole.astype(np.float64)), kind.min, kind.max).astype(kind.dtype)
    (t.write_wide if kind.bits == 64 else t.write)(result, value)


@does("I2F I2FP")
def _from_integer(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    kind = chosen(modifiers, _INTEGERS, "i4")
    shift = chosen(source.split("."), {"B1": 8, "B2": 16, "B3": 24, "H1": 16}, 0)
    exact = (t.wide(source) if kind[1] == "8" else t.bits(source) >> shift).astype(kind)
    value = exact.astype(np.float64 if "F64" in modifiers else np.float32)
    if "RP" in modifiers:  # Integer division relies on this rounding up.
        value = np.where(value < exact, np.nextafter(value, np.inf), value)
    _write(t, result, value, value.itemsize)


@does("F2F")
def _convert(t: Threads, modifiers: Modifiers, result: str, source: str) -> None:
    to, start = (each for each in modifiers if each[-2:].isdigit())
    value = widened([start], t.bits(source)) if "16" in start else t.real(source, int(start[1:]) // 8)
    if "16" in to:
        t.write(result, _narrowed([to], value))
    else:
        _write(t, result, value, int(to[1:]) // 8)


@does("F2FP")
def _pack(t: Threads, modifiers: Modifiers, result: str, high: str, low: str) -> None:
    t.write(result, _narrowed(modifiers, t.real(high)) << 16 | _narrowed(modifiers, t.real(low)))


def _tiles(t: Threads, modifiers: Modifiers, first: str, count: int) -> list[Array]:
    """A register holds an 8 by 8 tile of halves for each warp: four lanes have a row, and each has two neighbours."""
    words = [t.each(t.bits(after(first, step))) for step in range(count)]
    return [widened(modifiers, np.stack([word, word >> 16], -1)).reshape(-1, 8, 8) for word in words]


@does("HMMA")
def _multiply_matrices(t: Threads, modifiers: Modifiers, result: str, a: str, b: str, c: str) -> None:
    steps = chosen(modifiers, {"1688": 1, "16816": 2})
    if "F32" not in modifiers or "TF32" in modifiers:
        raise NotImplementedError("only products of halves with float32 sums are known")
    left, right = _tiles(t, modifiers, a, 2 * steps), _tiles(t, modifiers, b, steps)
    sums = [t.real(after(c, place)) for place in range(4)]
    for half in range(2):
        product = sum(left[2 * step + half] @ right[step].swapaxes(1, 2) for step in range(steps)).reshape(-1, 2)
        for column in range(2):
            t.write(after(result, 2 * half + column), sums[2 * half + column] + product[:, column])
