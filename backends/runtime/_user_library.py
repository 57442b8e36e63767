"""Calling the library of an operator's own sources, whose other side is `csrc_common/user_entry.h`."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_int64, c_void_p
from pathlib import Path
from typing import Any

from torch import Tensor

from accelops.extend import Plan

from ._library import Call, Library

_Allocator = ctypes.CFUNCTYPE(c_void_p, c_int64)
_REFUSED = 3
_UNSUPPORTED = 4
_PRESENT = 1  # This stands for the address of a tensor that is there, while no data is to be read.


class UserLibrary(Library):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.has_forward = bool(self.symbols.accelops_has_entry(False))
        self.has_backward = bool(self.symbols.accelops_has_entry(True))

    def supports(self, plan: Plan) -> bool:
        """Whether it has an entry for this direction, and its `supports`, if it has one, takes the call."""
        if plan.backward and not self.has_backward:
            return False
        call = self.without_data(plan)
        call.data[:] = [spec and _PRESENT for spec in (*plan.inputs, *plan.outputs)]
        status = self.symbols.accelops_supports(ctypes.byref(call), plan.backward)
        if status not in (0, _UNSUPPORTED):
            kind = ValueError if status == _REFUSED else RuntimeError
            raise kind(f"`supports` of {plan.operator.name} failed: {call.message.decode()}")
        return not status

    def entry(self, plan: Plan) -> Callable[[Any], int]:
        function = self.symbols.accelops_backward if plan.backward else self.symbols.accelops_forward

        def enter(call: Any) -> int:
            workspaces: list[Tensor] = []  # They live until the entry returns.
            failures: list[BaseException] = []

            def allocate(size: int) -> int | None:
                try:
                    workspaces.append(self.workspace(size, plan.device))
                except BaseException as error:  # ctypes would print it, and go on.
                    failures.append(error)
                    return None
                return workspaces[-1].data_ptr()

            status: int = function(call, _Allocator(allocate))
            workspaces.clear()
            if failures:
                raise failures.pop()
            if status == _REFUSED:
                message = ctypes.cast(call, POINTER(Call)).contents.message.decode()
                raise ValueError(f"{plan.kernel} refuses this call: {message}")
            return status

        return enter
