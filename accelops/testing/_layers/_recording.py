"""The device's run, which keeps what it had at each point."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._sample import Named
from .._side import Side
from . import _choices, _graph
from ._graph import Source
from ._walk import Arguments, Path, Point, Walk, first_names, floating_in

_SCALES = 1.0, 2.0**-7  # A random gradient that overflows float16 is made smaller, as a loss scaler would make it.


@dataclass
class Record:
    """All of its tensors are on the CPU."""

    values: Named
    dtype: torch.dtype
    first_names: Mapping[str, str]
    gradients: Mapping[Source, Tensor] = field(default_factory=dict)
    scale: float = 1.0
    order: Tensor | None = None  # A sort has returned these indices.


class Recording(Walk):
    def __init__(self, side: Side, device: torch.device, left_out: Collection[Path]) -> None:
        super().__init__(side)
        self.records: dict[Path, Record] = {}
        self.followed: set[Path] = set()
        self._device = device.type
        self._left_out = left_out
        self._latest: dict[object, Tensor] = {}

    def follows(self, path: Path, inputs: Named) -> bool:
        if path in self._left_out:
            return False
        self.followed.add(path)
        return True

    def visit(self, point: Point, values: Named, ends: Named) -> Mapping[str, str]:
        point.call.meet(*(tensor.dtype for tensor in ends.values()))
        record = self._record(point, values)
        with torch.autocast(self._device, enabled=False):  # A backward pass runs outside of it.
            for scale in _SCALES:
                gradients = _graph.gradients(ends, self.seeds.of(ends, scale))
                record.scale = scale
                record.gradients = {source: self._copy(grad, "gradient") for source, grad in gradients.items()}
                if record.dtype != torch.float16 or all(grad.isfinite().all() for grad in record.gradients.values()):
                    break
        return record.first_names

    def choose(self, point: Point, name: str, function: Callable[..., object], arguments: Arguments) -> object:
        inputs = floating_in(arguments)
        record = self._record(point, inputs)
        result = function(*arguments[0], **arguments[1])
        if (order := _choices.order_in(name, result)) is not None:
            record.order = self._copy(order, "order")
        return result

    def _record(self, point: Point, values: Named) -> Record:
        if torch.is_autocast_enabled(self._device):
            point.call.meet(torch.get_autocast_dtype(self._device))
        copies = {name: self._copy(tensor, "value") for name, tensor in values.items()}
        self.records[point.path] = Record(copies, dtype=point.call.dtype, first_names=first_names(values))
        return self.records[point.path]

    def _copy(self, tensor: Tensor, kind: str) -> Tensor:
        """One layer's output is mostly the next one's input, and is kept once."""
        copy = tensor.detach().to("cpu", copy=True).to_dense()
        key = kind, copy.shape, copy.dtype
        if key not in self._latest or not torch.equal(self._latest[key], copy):
            self._latest[key] = copy
        return self._latest[key]
