"""Say which backend was selected, and why each other one was not."""

import argparse

import torch

from .. import _backend
from .._backend import Backend
from . import _report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    print(_report.headline(_report.node()))
    selected, healthy = None, True
    try:
        selected = _backend.backend()
        print(f"selected: {selected.name}")
    except (ValueError, RuntimeError) as error:
        print(f"selected: none, because {error}")
    for backend in _backend.AVAILABLE.values():
        if backend not in _backend.unasked() and backend is not selected:  # describing it would build it
            print(f"\n{backend.name}: {_standing(backend, selected)}")
            continue
        try:
            facts = _report.describe(backend, backend.device)
        except RuntimeError as error:
            print(f"\n{backend.name}: broken: {error}")
            healthy = False
            continue
        print(f"\n{backend.name}: {_standing(backend, selected)}\n  runs {_report.summary(facts)}")
        if facts["library"]:
            print(f"  {facts['library']} (sha256 {facts['library_sha256'][:16]})")
    for name, reason in _backend.UNAVAILABLE.items():
        print(f"\n{name}: unavailable: {reason}")
    if not any(backend.device.type != "cpu" for backend in _backend.AVAILABLE.values()):
        seen = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        print(f"\nNo accelerator backend is available. torch sees {f'a {seen} device' if seen else 'no accelerator'}.")
    return 0 if healthy and selected and (selected.automatic or _backend.REQUESTED) else 2


def _standing(backend: Backend, selected: Backend | None) -> str:
    if backend is selected:
        if _backend.REQUESTED:
            return "selected by ACCELOPS_BACKEND"
        if not backend.automatic:
            return "selected, as this install has no library for the CPU"
        return "selected, as there is no accelerator backend" if backend.device.type == "cpu" else "selected"
    if _backend.REQUESTED:
        return f"not selected: ACCELOPS_BACKEND is {_backend.REQUESTED!r}"
    if backend.name == "portable":
        return "not selected: it runs when asked for, and with a warning on a device that has no library"
    if not backend.automatic:
        return f"not selected: it runs only when asked for, as with ACCELOPS_BACKEND={backend.name}"
    return f"not selected: an accelerator comes first; it still serves {backend.device.type} tensors"
