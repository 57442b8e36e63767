"""What a backend is, how backends are found, and which one serves a call."""

import os
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

if TYPE_CHECKING:
    from ._plan import Plan


class Backend(Protocol):
    """A class in the entry-point group `accelops.backends`. Its module must not import `accelops` when it loads.

    `docs/architecture.md` lists more methods that it may have.
    """

    name: str
    device: torch.device
    dtypes: Collection[torch.dtype]
    automatic: bool  # it serves its device unasked
    any_device: bool  # when asked for, it serves tensors wherever they are
    execution: str  # "hardware", or "emulated" where another processor stands in for the device

    def probe(self) -> str | None:
        """Why it cannot run here, with the remedy, or None. It runs at import: load nothing, start no context."""

    def describe(self, device: torch.device) -> dict[str, str | None]:
        """`device_name`, `driver`, `library`, `library_sha256` and `isa`, as far as they apply."""

    def run(self, plan: "Plan", inputs: Sequence[Tensor | None]) -> tuple[Sequence[Tensor | None], str]:
        """The dense, fresh tensors of `plan.outputs`, and the name of the kernel that computed them."""


class BackendUnavailable(RuntimeError):
    pass


def _discover() -> tuple[dict[str, Backend], dict[str, str]]:
    """Every backend that loads, and the reason of each that cannot run."""
    known, reasons = {}, {}
    for entry in sorted(entry_points(group="accelops.backends"), key=lambda entry: entry.name):
        try:
            known[entry.name] = entry.load()()
            reason = known[entry.name].probe()
        except Exception as error:  # one vendor's broken install must not take the others with it
            reason = f"{entry.value} raised {type(error).__name__}: {error}"
        if reason is not None:
            reasons[entry.name] = reason
    return known, reasons


KNOWN, UNAVAILABLE = _discover()
AVAILABLE = {name: each for name, each in KNOWN.items() if name not in UNAVAILABLE}
_BY_DEVICE = {each.device.type: each for each in reversed(AVAILABLE.values()) if each.automatic}
REQUESTED = os.environ.get("ACCELOPS_BACKEND", "").strip() or None
override: ContextVar[Backend | None] = ContextVar("accelops_backend", default=None)


def find(name: str, origin: str = "backend") -> Backend:
    if name in AVAILABLE:
        return AVAILABLE[name]
    if name in UNAVAILABLE:
        raise BackendUnavailable(f"{origin} {name!r} is unavailable: {UNAVAILABLE[name]}")
    remedy = f"choose one of {', '.join(AVAILABLE)}" if AVAILABLE else "none is registered: install accelops with pip"
    raise ValueError(f"{origin} {name!r} is unknown; {remedy}")


def _asked_for() -> Backend | None:
    return override.get() or (find(REQUESTED, "ACCELOPS_BACKEND") if REQUESTED else None)


def backend() -> Backend:
    """The backend in effect, with its `.name` and `.device`.

    That is the one named by `use_backend` or else `ACCELOPS_BACKEND`; otherwise this node's accelerator, or `cpu`.
    An install without the CPU's libraries has `portable` for that.
    """
    accelerators = (each for kind, each in _BY_DEVICE.items() if kind != "cpu")
    return _asked_for() or next(accelerators, None) or _BY_DEVICE.get("cpu") or AVAILABLE.get("portable") or find("cpu")


def serves(candidate: Backend, device: torch.device) -> bool:
    return candidate.any_device or candidate.device.type == device.type


def serving(device: torch.device, fall_back: bool = True) -> Backend | None:
    """The backend of a call. CPU tensors work beside any accelerator, and data never moves."""
    asked = _asked_for()
    if asked is not None and serves(asked, device):
        return asked
    if asked is not None and device.type != "cpu":
        return None
    if device not in _natives:
        _natives[device] = _native(device)
    native = _natives[device]
    if not isinstance(native, str):
        return native
    if not fall_back or "portable" not in AVAILABLE:
        return None
    if os.environ.get("ACCELOPS_STRICT", "").strip().lower() not in ("", "0", "false", "no", "off"):
        raise BackendUnavailable(f"ACCELOPS_STRICT forbids the `portable` kernels on {device}, and {native}")
    if native not in _warned:
        _warned.add(native)
        warnings.warn(
            f"accelops runs its slower `portable` kernels on {device}, because {native}\n"
            "ACCELOPS_BACKEND=portable silences this, and ACCELOPS_STRICT=1 makes it an error",
            RuntimeWarning,
            stacklevel=2,
        )
    return AVAILABLE["portable"]


_natives: dict[torch.device, Backend | str] = {}
_warned: set[str] = set()


def _native(device: torch.device) -> Backend | str:
    """The device's own backend, or why it has none, with the remedy."""
    if (own := _BY_DEVICE.get(device.type)) is not None:
        return (hasattr(own, "unfit") and own.unfit(device)) or own
    reasons = [f"\n  {name}: {reason}" for name, reason in UNAVAILABLE.items() if _kind(name) == device.type]
    return f"no backend for {device.type} is available{''.join(reasons)}"


def _kind(name: str) -> str | None:
    with suppress(KeyError, RuntimeError):  # torch knows the name of a plugin's device only once that has loaded
        return KNOWN[name].device.type
    return None


def unserved(device: torch.device) -> BackendUnavailable:
    asked = _asked_for()
    culprit = f"backend {asked.name!r} does not serve" if asked else "no available backend serves"
    return BackendUnavailable(
        f"{culprit} tensors on {device}; move them to the CPU, or run on that device with "
        "ACCELOPS_BACKEND=portable. `accelops doctor` lists the backends"
    )


def unasked() -> list[Backend]:
    """The backends that are checked without being named. An emulator takes minutes, and says nothing of this node."""
    return [each for each in AVAILABLE.values() if each.automatic or each.execution == "hardware"]


def problems() -> list[str]:
    """What keeps this node's hardware from its kernels, each with the remedy. This starts the devices."""
    found: list[str] = []
    for name, each in KNOWN.items():
        try:
            found += each.diagnose() if hasattr(each, "diagnose") else []
        except Exception as error:
            found.append(f"{name} raised {type(error).__name__}: {error}")
    return found


@contextmanager
def using(chosen: Backend) -> Iterator[Backend]:
    token = override.set(chosen)
    try:
        # Autograd's device threads would not see the override, so backward stays on this thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield chosen
    finally:
        override.reset(token)


def use_backend(name: str) -> AbstractContextManager[Backend]:
    """Run this thread's calls on the named backend inside a `with` block, and their backward passes after it too."""
    return using(find(name))
