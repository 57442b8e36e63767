"""Noticing the tools for which a model must be plain PyTorch."""

import sys
from collections.abc import Iterable

import torch

from . import torch_private


def is_tracing() -> bool:
    """Whether `torch.jit.trace`, or the ONNX exporter that is built on it, is at work."""
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def has_proxy(values: Iterable[object]) -> bool:
    """Whether `torch.fx` is at work."""
    return any(isinstance(value, torch.fx.Proxy) for value in values)


def is_captured(value: object) -> bool:
    """Their graphs are rewritten by other tools, or loaded where there is no Python, and those know only ATen."""
    return isinstance(value, torch.fx.Proxy) or is_tracing()


def readable(value: object) -> bool:
    """Whether this is a tensor whose values the host can read without waiting, and without freezing them in a graph."""
    if type(value) is not torch.Tensor or not value.is_cpu or torch.compiler.is_compiling() or is_tracing():
        return False
    return not (torch_private.transforms_active() or torch_private.tracing())


def is_exporting_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")  # It is slow to import.
    return onnx is not None and bool(onnx.is_in_onnx_export())
