"""Triton's kernels are refused at their launch, since many programs import Triton and never use it."""

import os
from importlib import import_module
from typing import NoReturn

from ._patch import refuse


def install() -> None:
    if os.environ.get("TRITON_INTERPRET") != "1":
        import_module("triton.runtime.jit").KernelInterface.__getitem__ = _launch


def _launch(kernel: object, grid: object) -> NoReturn:
    refuse("Triton's kernels", "set TRITON_INTERPRET=1 for Triton's own interpreter")
