"""What the annotations of a definition say of its tensors and its results."""

import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Operand:
    """More about a tensor parameter, given as `Annotated[Tensor, Operand(...)]`.

    A plain `Tensor` takes any rank. If it is floating-point, it has the dtype of the others and gets a gradient;
    integer and bool tensors pass as they are. With an `Operand` that has a gradient, it must be floating-point.

    Attributes:
        axes: The names of its axes, such as "N C H W". Any other rank is refused, unless the last name is "...".
            `bench` repeats the axis N or B.
        precise: It may be float32 beside half features, as coordinates are, and autocast never lowers it.
        dtype: The one dtype that it must have, such as `torch.int64`.
        gradient: With False it is a constant, even if it requires a gradient. With "refused" that is an error.
        fold: Joining several calls' tensors along this axis joins their results along the results' own. `vmap` then
            makes one call and not one for each example. A tensor without it is shared by the joined calls.
        permuted: The other order of its axes in memory that models produce, for the cases and for `ChannelsLast`.
    """

    axes: str | None = None
    precise: bool = False
    dtype: torch.dtype | None = None
    gradient: bool | Literal["refused"] = True
    fold: int | None = None
    permuted: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Result:
    """More about a result, given as `Annotated[Tensor, Result(...)]` in the return annotation.

    Attributes:
        name: Its name in messages and for `saved`. The default is a NamedTuple's field, or "output", or "output0" on.
        saved: A gradient function or a backward kernel that has a parameter of this name gets the result.
        auxiliary: It is saved, but the caller never sees it and it has no gradient, as with a tensor of sign bits.
        precise: It stays float32 beside half features.
        dtype: Its dtype, if the operator declares `shape` and this is not the features' dtype.
        fold: As for an operand. The default is the first operand's.
        optional: A call may go without this auxiliary result, which is then None. That is so where `shape` gives None
            for it, and may be so where no gradient is being recorded. Annotate it as `Tensor | None`.
    """

    name: str = ""
    saved: bool = False
    auxiliary: bool = False
    precise: bool = False
    dtype: torch.dtype | None = None
    fold: int | None = None
    optional: bool = False


class Slot(NamedTuple):
    """A tensor parameter as the frame knows it, or one tensor of a list."""

    name: str
    axes: tuple[str, ...] | None
    precise: bool
    dtype: torch.dtype | None
    gradient: bool
    floating: bool  # An integer tensor is refused.
    fold: int | None
    permuted: tuple[int, ...] | None
    optional: bool
    is_list: bool
    refuses_gradient: bool

    @property
    def integer(self) -> bool:
        return self.dtype is not None and not self.dtype.is_floating_point


class Hint(NamedTuple):
    """An annotation without its `Annotated` and its `| None`."""

    type: object
    optional: bool
    marks: tuple[object, ...]


def _mark(hint: Hint, kind: type[T]) -> T | None:
    return next((mark for mark in hint.marks if isinstance(mark, kind)), None)


def unwrapped(annotation: object) -> Hint:
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        hint = unwrapped(inner[0])
        return hint._replace(marks=(*inner[1:], *hint.marks))
    if origin in (Union, types.UnionType) and len(inner) == 2 and type(None) in inner:
        return unwrapped(inner[inner[0] is type(None)])._replace(optional=True)
    return Hint(annotation, optional=False, marks=())


def fields_of(kind: object) -> dict[str, object] | None:
    """The annotations of a NamedTuple, and None for any other type."""
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return get_type_hints(kind, include_extras=True)
    return None


def slot_of(name: str, hint: Hint) -> Slot | None:
    """None unless the parameter is a tensor, an optional one or a list of them."""
    inner = get_args(hint.type)
    is_list = get_origin(hint.type) in (list, tuple, Sequence) and inner in ((Tensor,), (Tensor, Ellipsis))
    if hint.type is not Tensor and not (is_list and not hint.optional):
        return None
    declared = _mark(hint, Operand)
    operand = declared or Operand()
    refuses_gradient = operand.gradient == "refused"
    may_be_floating = operand.dtype is None or operand.dtype.is_floating_point
    gradient = bool(operand.gradient) and not refuses_gradient and may_be_floating
    return Slot(
        name=name,
        axes=None if operand.axes is None else tuple(operand.axes.split()),
        precise=operand.precise,
        dtype=operand.dtype,
        gradient=gradient,
        floating=declared is not None and (gradient or refuses_gradient),
        fold=operand.fold,
        permuted=operand.permuted,
        optional=hint.optional,
        is_list=is_list,
        refuses_gradient=refuses_gradient,
    )


def results_of(annotation: object, fold: int | None) -> tuple[Result, ...] | None:
    """Each with its name and its fold. None unless the annotation is a tensor, or a tuple or a NamedTuple of them."""
    kind = unwrapped(annotation).type
    fields = fields_of(kind) or {}
    annotations = list(fields.values()) or (get_args(kind) if get_origin(kind) is tuple else [annotation])
    hints = [unwrapped(each) for each in annotations]
    marks = [_mark(hint, Result) or Result() for hint in hints]
    for hint, mark in zip(hints, marks, strict=True):
        if hint.type is not Tensor or hint.optional != mark.optional or (mark.optional and not mark.auxiliary):
            return None
    visible = [mark for mark in marks if not mark.auxiliary]
    if not visible:
        return None
    numbered = [
        "output" if len(visible) == 1 and not mark.auxiliary else f"output{index}" for index, mark in enumerate(marks)
    ]
    return tuple(
        Result(
            name=mark.name or name,
            saved=mark.saved or mark.auxiliary,
            auxiliary=mark.auxiliary,
            precise=mark.precise,
            dtype=mark.dtype,
            fold=fold if mark.fold is None else mark.fold,
            optional=mark.optional,
        )
        for mark, name in zip(marks, fields or numbered, strict=True)
    )
