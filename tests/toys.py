"""Operators of every kind that the frame takes, as a user would write them. Each is right."""

import enum
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import accelops
from accelops.extend import Case, Operand, Result, operator


@operator("toys::squash")
def squash(x: Tensor) -> Tensor:
    return x.tanh()


squash.cases([Case("matrix", x=(5, 7)), Case("scalar", x=()), Case("rank-8", x=(2, 1, 2, 1, 2, 1, 2, 3))])


@operator("toys::soft_gate", tolerance="pointwise")
def soft_gate(x: Tensor, bias: Tensor | None = None, *, slope: float = 0.2) -> Tensor:
    """A leaky ReLU after a bias."""
    return F.leaky_relu(x if bias is None else x + bias[:, None, None], slope)


@soft_gate.cases
def _():
    yield Case("ragged", x=(2, 5, 7, 9), bias=(5,), slope=0.1)
    yield Case("no-bias", x=(3, 4))
    yield Case("empty", x=(0, 5, 2, 2), bias=(5,))


@soft_gate.kernel("cpu", "portable")
def _(x, bias=None, *, slope=0.2):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide = wide if bias is None else wide + bias[:, None, None]
    return torch.where(wide > 0, wide, wide * slope)


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


@operator("toys::everything")
def everything(
    scale: float | None,
    before: Tensor | None,
    maps: list[Tensor],
    index: Tensor,
    window: Annotated[Tensor, Operand(gradient=False, precise=True)],
    last: Tensor,
    axis: int = -1,
    *,
    activation: Literal["sin", "exp"] = "sin",
    mode: Mode = Mode.SUM,
    label: str = "a b",
    crop: tuple[int, int] = (0, -1),
    gains: list[float] | None = None,
    negate: bool = False,
) -> Tensor:
    """Options and tensors take turns, and the optional and gradient-free ones are not last."""
    total = sum(
        each.index_select(axis, index) * gain for each, gain in zip(maps, gains or [1] * len(maps), strict=True)
    )
    total = getattr(torch, activation)(total * window * (scale or 1)) * last * len(label)
    total = (total if before is None else total * before)[..., crop[0] : crop[1]]
    return (-1 if negate else 1) * (total.sum(0) if mode is Mode.SUM else total.mean(0))


@everything.cases
def _():
    tensors = {"maps": [(3, 6), (3, 5)], "index": lambda random: random.indices([4], 5), "window": (4,), "last": (1,)}
    yield Case("usual", scale=None, before=(3, 1), **tensors)
    options = {"activation": "exp", "mode": Mode.MEAN, "label": "c", "crop": (1, 3), "gains": [0.5, -2], "negate": True}
    yield Case("unusual", scale=0.5, before=None, **tensors, **options)


class Peak(NamedTuple):
    value: Tensor
    place: Tensor
    spread: Tensor


@operator("toys::peak")
def peak(x: Tensor) -> Peak:
    return Peak(*x.max(-1), x.logsumexp(0))


peak.cases([Case("rows", x=lambda: torch.randperm(24).view(4, 6) / 8)])


def _from_the_results(grad, x, gain, *, output, positive, needs):
    slope = grad * (1 - output * output) * positive
    return slope * gain, (slope * x).sum() if needs[1] else None


@operator("toys::saving", gradient=_from_the_results)
def saving(
    x: Tensor, gain: Tensor
) -> tuple[Annotated[Tensor, Result(saved=True)], Annotated[Tensor, Result("positive", auxiliary=True)]]:
    return (x.relu() * gain).tanh(), x > 0


saving.cases([Case("matrix", x=(6, 7), gain=())])


@saving.kernel("cpu", "portable", backward=True)
def _(grad, x, gain, *, output, positive, out):
    slope = grad.double() * (1 - output.double() ** 2) * positive
    for target, result in zip(out, (slope * gain, (slope * x).sum()), strict=True):
        if target is not None:
            target.copy_(result)


Rows = Annotated[Tensor, Operand("N W", fold=0)]


@operator("toys::blur", gradient="linear", tolerance="sum_of_products")
def blur(x: Rows, taps: Annotated[Tensor, Operand("K", gradient=False)], padding: int = 0) -> Tensor:
    """A negative padding crops."""
    return (F.pad(x, (padding, padding)).unfold(1, len(taps), 1) * taps).sum(2)


blur.cases([Case("padded", x=(3, 9), taps=(4,), padding=2), Case("cropped", x=(2, 9), taps=(3,), padding=-1)])


@operator("toys::pyramid", gradient="bilinear", tolerance="sum_of_products")
def pyramid(query: Rows, levels: list[Tensor], bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    products = torch.cat([query @ level.T for level in levels], 1)
    return products if bias is None else products + bias, products.sum(1)


pyramid.cases([Case("three", query=(4, 5), levels=[(3, 5), (2, 5), (1, 5)], bias=(6,))])


@operator("toys::many")
def many(xs: list[Tensor]) -> Tensor:
    return torch.stack(xs).cos().prod(0)


many.cases([Case("eleven", xs=[(3,)] * 11)])


@operator("toys::cancelling")
def cancelling(x: Tensor) -> Tensor:
    """Its result and its gradient are far smaller than their terms."""
    return x.softmax(0).sum() + (x - x.mean()).sum()


cancelling.cases([Case("long", x=(999,))])


@operator("toys::logarithm")
def logarithm(x: Tensor) -> Tensor:
    """It is NaN for half of its case."""
    return x.log()


logarithm.cases([Case("signed", x=(40,))])


@operator("toys::composed")
def composed(first: Tensor, second: Tensor) -> Tensor:
    """It is made of other operators."""
    return squash(accelops.correlation(first, second))


composed.cases([Case("maps", first=(1, 2, 3, 4), second=(1, 2, 3, 4))])

TOYS = [composed, squash, soft_gate, everything, peak, saving, blur, pyramid, many, cancelling, logarithm]
