"""The CPU's runs, which take the device's values at each point and go on from those."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..._core import torch_private
from ..._core.torch_private import Operator
from .. import _nearness
from .._comparison import Comparison
from .._sample import Named
from .._tolerance import Deviation
from . import _choices, _float64, _graph
from ._difference import Difference, differences
from ._recording import Record, Recording
from ._roundings import Roundings
from ._walk import Arguments, Path, Point, Walk, floating_in

# A random rounding is up to this share of the default tolerance, which makes it three real ones of a half type.
_AMPLITUDE = 3 / 8


class _Finished(BaseException):
    """The rest of the model is of no use. No `except Exception` in the model may catch this."""


class _Replay(Walk):
    def __init__(self, comparison: Comparison, recording: Recording) -> None:
        super().__init__(comparison.in_float64())
        self.comparison = comparison
        self.recording = recording
        self.followed: set[Path] = set()
        self._originals: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()
        self._for_the_model = False  # The walk is busy with a backward pass, or with a function that jumps.

    @abstractmethod
    def judge(self, point: Point, record: Record, values: Named, ends: Named) -> None: ...

    def compute(self, operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
        return _float64.run(operator, args, kwargs)

    def _dispatch(self, operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Where the model's code asks for a lower precision, it has that one's tolerance, and goes on in float64."""
        if (self.busy and not self._for_the_model) or not _float64.computes(operator):
            return operator(*args, **kwargs)
        result = self.compute(operator, args, kwargs)
        self.calls[-1].meet(*(tensor.dtype for tensor in _float64.floating(result)))
        return _float64.widened(operator, args, result)

    def run(self) -> None:
        try:
            with (
                suppress(_Finished),
                torch.compiler.set_stance("force_eager"),
                self.comparison.defining(self.side),
                torch_private.dispatching(self._dispatch),
            ):
                super().run()
        finally:
            for storage, original in self._originals.items():
                if storage.nbytes() == original.nbytes():
                    storage.copy_(original)

    def follows(self, path: Path, inputs: Named) -> bool:
        if path in self.recording.followed and not _nearness.other_shapes(self.recording.records[path].values, inputs):
            self.followed.add(path)
        return path in self.followed

    def visit(self, point: Point, values: Named, ends: Named) -> Mapping[str, str]:
        record = self.recording.records[point.path]
        point.call.meet(record.dtype)
        self.judge(point, record, values, ends)
        for name in reversed(values):  # An output may be the input itself, and then has the last word.
            if name in record.values:
                self._overwrite(values[name], record.values[name])
        return record.first_names

    def choose(self, point: Point, name: str, function: Callable[..., object], arguments: Arguments) -> object:
        inputs = floating_in(arguments)
        record = self.recording.records.get(point.path)
        if record and not _nearness.other_shapes(record.values, inputs):
            self.visit(point, values=inputs, ends={})
        with self._on_its_behalf():
            result = function(*arguments[0], **arguments[1])
        if record and record.order is not None:
            return _choices.in_order(name, *arguments, result, record.order)
        return result

    @contextmanager
    def _on_its_behalf(self) -> Iterator[None]:
        self._for_the_model = True
        try:
            yield
        finally:
            self._for_the_model = False

    def pairs(self, record: Record, values: Named, ends: Named) -> dict[str, tuple[Tensor, Tensor]]:
        """The device's tensors, each with the CPU's. A gradient that one side lacks is zero there."""
        pairs = {name: (record.values[name], value) for name, value in values.items() if name in record.values}
        seeds = self.seeds.of(ends, record.scale)
        with self._on_its_behalf():
            gradients = _graph.gradients(ends, seeds)
        for source, either in {**gradients, **record.gradients}.items():
            name = f"the gradient of {source.name} at "
            while name in pairs:  # A layer that is called twice has two outputs of one name.
                name = name.replace(" of ", " of another ", 1)
            zero = torch.zeros((), dtype=either.dtype).expand(either.shape)
            pairs[name] = record.gradients.get(source, zero), gradients.get(source, zero)
        return pairs

    def _overwrite(self, tensor: Tensor, values: Tensor) -> None:
        """In place and unseen by autograd, so that the caller's own use of the tensor gets the device's values too."""
        if tensor.shape != values.shape or tensor.layout != torch.strided or torch.equal(tensor, values):
            return
        storage = tensor.untyped_storage()
        if not tensor.requires_grad and storage not in self._originals:  # It may be a table in the user's own cache.
            self._originals[storage] = storage.clone()
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        with torch.inference_mode():
            tensor.data[once].copy_(values[once])


class Exact(_Replay):
    """Finds the tensors that differ by more than the tolerance, in the order in which the model makes them."""

    def __init__(self, comparison: Comparison, recording: Recording) -> None:
        super().__init__(comparison, recording)
        self.suspects: list[Difference] = []
        self.worst = Deviation("output")  # This is the worst of the tensors that are no suspects.
        self.misshapen: tuple[Point, list[str]] | None = None

    def judge(self, point: Point, record: Record, values: Named, ends: Named) -> None:
        def results(tensors: Named) -> Named:
            return {name: tensor for name, tensor in tensors.items() if name.startswith("output")}

        common = {name: record.values[name] for name in values if name in record.values}
        faults = _nearness.other_shapes(results(record.values), results(values))
        faults = faults or _nearness.other_shapes(common, {name: values[name] for name in common})
        if faults:
            self.misshapen = point, faults
            raise _Finished
        for difference in differences(point, self.pairs(record, values, ends), self.comparison):
            if difference.deviation.mismatches:
                self.suspects.append(difference.kept())
            elif difference.deviation.tolerance_share > self.worst.tolerance_share:
                self.worst = difference.located()


class Rounded(_Replay):
    """Runs the code that has made some suspects with random roundings, and tells them how far that moves them."""

    def __init__(self, comparison: Comparison, recording: Recording, suspects: Sequence[Difference], run: int) -> None:
        super().__init__(comparison, recording)
        self._suspects = suspects
        self._is_odd = run % 2 == 1
        generator = torch.Generator().manual_seed(1000 + run)
        self._exaggerates = run != 2  # One run only rounds. That alone finds what a huge term absorbs, as a mask does.
        share = _AMPLITUDE if self._exaggerates else 0
        self._roundings = {
            call.path: Roundings(call.dtype, share * _nearness.factor(None, call.dtype, comparison.device), generator)
            for call in (suspect.point.call for suspect in suspects)
        }

    def compute(self, operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
        roundings = self._roundings.get(self.calls[-1].path)
        return roundings.run(operator, args, kwargs) if roundings else super().compute(operator, args, kwargs)

    def choose(self, point: Point, name: str, function: Callable[..., object], arguments: Arguments) -> object:
        """Some kernels round a threshold to their dtype, and others do not."""

        def rounded(value: object) -> object:
            return torch.tensor(value, dtype=point.call.dtype).item() if isinstance(value, float) else value

        if self._is_odd and point.call.path in self._roundings:
            arguments = torch_private.tree_map(rounded, arguments)
        return super().choose(point, name, function, arguments)

    def run(self) -> None:
        """A fused attention and one in steps round in different places, and a device may have either."""
        with nullcontext() if self._is_odd else sdpa_kernel(SDPBackend.MATH):
            super().run()

    def judge(self, point: Point, record: Record, values: Named, ends: Named) -> None:
        own = [suspect for suspect in self._suspects if suspect.point.path == point.path]
        pairs = self.pairs(record, values, ends if any(suspect.is_a_gradient for suspect in own) else {})
        for suspect in own:
            if suspect.name in pairs:
                suspect.widen(pairs[suspect.name][1], exaggerated=self._exaggerates)
        if point.path == self._suspects[-1].point.path:
            raise _Finished
