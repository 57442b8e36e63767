"""The way from a plan to a GPU kernel, ours or an operator's own, which the GPU backends and their emulators share."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from accelops.extend import Backend, Declaration, Plan, Tensors

from . import _store
from ._choices import Choices
from ._layouts import layouts_of
from ._library import Library
from ._user_library import UserLibrary
from ._user_sources import UserSources

if TYPE_CHECKING:
    from ..builder._build import Target


class Gpu(Backend):
    def __init__(self) -> None:
        self._choices = Choices(self.capturing)
        self._user_libraries: WeakKeyDictionary[Declaration, dict[torch.device, UserLibrary]] = WeakKeyDictionary()

    def library(self, device: torch.device) -> Library:
        raise NotImplementedError

    def stream(self, device: torch.device) -> int:
        raise NotImplementedError

    @property
    def variants(self) -> str:
        """The pattern of the part of a library's name that says whom it is for."""
        raise NotImplementedError

    def user_target(self, sources: UserSources, architectures: Sequence[str]) -> "Target":
        """How to build the sources: for these architectures, or else for this node."""
        raise NotImplementedError

    def open_user_library(self, path: Path, device: torch.device) -> UserLibrary:
        """It raises RuntimeError if the library does not fit the device."""
        raise NotImplementedError

    def supports(self, plan: Plan) -> bool:
        """Another package's operator has a namespace in its name. Asking for it must not build our own library."""
        if plan.operator.sources:
            return self.user_library(plan.operator, plan.device).supports(plan)
        return "::" not in plan.kernel and self.library(plan.device).has(plan.kernel)

    def capturing(self) -> bool:
        """Whether the current stream is being captured in a graph."""
        return False

    @contextmanager
    def checking(self, operator: Declaration, device: torch.device) -> Iterator[None]:
        """No plain kernel may pass in the place of a wrong one that uses the matrix units."""
        if operator.sources:
            self.user_library(operator, device)
        with self.choosing():
            yield

    def choosing(self, *flipped: str) -> AbstractContextManager[dict[str, bool]]:
        """Flip these choices in the calls of every thread. It gives each choice that they meet, with its usual answer.

        The calls get just what is asked, so the matrix units are used without their check.
        """
        return self._choices.flipping(flipped)

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        sources = plan.operator.sources
        library = self.user_library(plan.operator, plan.device) if sources else self.library(plan.device)
        layouts = layouts_of(library, plan)
        outputs = plan.allocate()
        results = layouts.results(outputs)
        dense = layouts.inputs(inputs)
        if sources:
            dense = [_unread(given) if each is None else each for given, each in zip(inputs, dense, strict=True)]
        with self.current(plan.device):
            stream = self.stream(plan.device)
            if sources:
                call = library.launch(layouts.plan, [*dense, *results], stream=stream)
            else:
                call = self._choices.launch(library, layouts.plan, [*dense, *results], stream)
        if results is not outputs:
            for output, result in zip(outputs, results, strict=True):
                if output is not None and result is not None and output is not result:
                    output.copy_(result)
        return outputs, str(call.message.decode()) or plan.kernel

    def user_library(self, operator: Declaration, device: torch.device) -> UserLibrary:
        """The library of the operator's own sources: from its package, or from the cache, or else built now."""
        libraries = self._user_libraries.setdefault(operator, {})
        if device not in libraries:
            library = self._find_or_build(UserSources(operator), device)
            if not library.has_forward:
                raise RuntimeError(
                    f"the sources of {operator.name} have no entry; in {operator.sources[0]}, include "
                    "<accelops/operator.h> and define `void forward(const accelops::Forward& args, cudaStream_t "
                    "stream)`, outside any namespace and not static"
                )
            libraries[device] = library
        return libraries[device]

    def _find_or_build(self, sources: UserSources, device: torch.device) -> UserLibrary:
        reasons = []
        for path in sources.in_place(self.variants):
            try:
                if staleness := sources.staleness(_store.manifest(path)):
                    raise RuntimeError(f"{path} is stale: {staleness}")
                return self.open_user_library(path, device)
            except RuntimeError as error:
                reasons.append(str(error))
        name = sources.operator.name
        if reasons:
            reasons.append(f"`accelops build {self.name} --op {name} --in-place` builds its package's library again")
        try:
            library = self._cached_or_built(sources, device)
        except RuntimeError as error:
            raise RuntimeError("\n".join([f"{name} has no library for {self.name}: {error}", *reasons])) from None
        if reasons:
            warnings.warn(
                "\n  ".join([f"{name} runs a library from the cache:", *reasons]), RuntimeWarning, stacklevel=2
            )
        return library

    def _cached_or_built(self, sources: UserSources, device: torch.device) -> UserLibrary:
        for path in sources.in_cache(self.variants):
            with suppress(RuntimeError):  # It is for other devices.
                return self.open_user_library(path, device)
        from ..builder._cache import cached  # ninja is slow to import.

        (path,) = cached([self.user_target(sources, [])])
        return self.open_user_library(path, device)

    def build_sources(
        self, operator: Declaration, architectures: Sequence[str], in_place: bool
    ) -> dict[Path, dict[str, object]]:
        """As `build`, for an operator's own sources. The library goes into the cache, or also beside them."""
        from ..builder._cache import cached

        sources = UserSources(operator)
        (path,) = cached([self.user_target(sources, architectures)])
        return {sources.deliver(path) if in_place else path: _store.manifest(path)}


def _unread(tensor: Tensor | None) -> Tensor | None:
    """A user's entry would take an input without memory for one that is absent, so even an unread one gets some."""
    return None if tensor is None else torch.empty_like(tensor, memory_format=torch.contiguous_format)
