"""How backends are found, and which one serves a device."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from importlib.metadata import EntryPoint, entry_points

import torch

from . import warning
from .protocol import Backend, Plan

PORTABLE = "portable"
REQUESTED = os.environ.get("ACCELOPS_BACKEND", "").strip() or None
KNOWN: dict[str, Backend] = {}  # These have loaded.
AVAILABLE: dict[str, Backend] = {}  # These can run here.
UNAVAILABLE: dict[str, str] = {}  # Each has the reason.
override: ContextVar[Backend | None] = ContextVar("accelops_backend", default=None)

_BY_DEVICE: dict[str, Backend] = {}
_natives: dict[torch.device, Backend | str] = {}
_unloaded: list[EntryPoint] = []


class BackendUnavailable(RuntimeError):
    pass


def discover() -> None:
    """This is the last step of `import accelops`, so that a backend's module may import accelops."""
    entries = sorted(entry_points(group="accelops.backends"), key=lambda entry: entry.name)
    for entry in entries:
        _add(entry)
    _unloaded.extend(entry for entry in entries if entry.name not in KNOWN)


def settle() -> None:
    """Try once more those that did not load. A module that was itself importing accelops has finished by now."""
    while _unloaded:
        _add(_unloaded.pop(0))


def _add(entry: EntryPoint) -> None:
    try:
        found = KNOWN[entry.name] = _instance(entry.load())
        reason = found.probe()
    except Exception as error:  # One vendor's broken install must not take the others with it.
        reason = f"{entry.value} raised {type(error).__name__}: {error}"
    if reason is not None:
        UNAVAILABLE[entry.name] = reason
        return
    UNAVAILABLE.pop(entry.name, None)
    AVAILABLE[entry.name] = found
    if found.automatic:
        rivals = (AVAILABLE[name] for name in sorted(AVAILABLE))
        kind = found.device.type
        _BY_DEVICE[kind] = next(each for each in rivals if each.automatic and each.device.type == kind)


def _instance(make: Callable[[], Backend]) -> Backend:
    """A class that does not inherit from Backend is given that base, and so its defaults."""

    def based(kind: type) -> type[Backend]:
        return (
            kind if issubclass(kind, Backend) else type(kind.__name__, (kind, Backend), {"__module__": kind.__module__})
        )

    if isinstance(make, type):
        return based(make)()
    made = make()
    made.__class__ = based(type(made))
    return made


def find(name: str, origin: str = "backend") -> Backend:
    if name in AVAILABLE:
        return AVAILABLE[name]
    settle()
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

    >>> with accelops.use_backend("portable"):
    ...     accelops.backend()
    <accelops backend 'portable' on cpu, hardware>
    """
    settle()
    accelerators = [each for kind, each in _BY_DEVICE.items() if kind != "cpu"]
    accelerator = max(accelerators, key=lambda each: each.name, default=None)
    return _asked_for() or accelerator or _BY_DEVICE.get("cpu") or AVAILABLE.get(PORTABLE) or find("cpu")


def serves(candidate: Backend, device: torch.device) -> bool:
    return candidate.any_device or candidate.device.type == device.type


def serving(plan: Plan, needs_one: Callable[[Plan], bool]) -> Backend | None:
    """The backend of a call. CPU tensors work beside any accelerator, and data never moves.

    On a device that has no backend, a call gets None unless it `needs_one`.
    """
    device = plan.device
    asked = _asked_for() if REQUESTED else override.get()
    if asked is not None and serves(asked, device):
        return asked
    if asked is not None and device.type != "cpu":
        if needs_one(plan):
            raise _unserved(device, f"backend {asked.name!r} does not serve")
        return None
    native = _natives.get(device) or _natives.setdefault(device, _native(device))
    if not isinstance(native, str):
        return native
    spare = spare_for(plan)
    if spare is None:
        return fall_back(device, native) if needs_one(plan) else None
    if any(each.automatic and _kind(name) == device.type for name, each in KNOWN.items()):  # A library would be faster.
        _announce(spare.name, device, native)
    return spare


def spare_for(plan: Plan) -> Backend | None:
    """The spare backend that has a kernel of its own for this call."""
    settle()
    for each in AVAILABLE.values():
        fits = each.spare and serves(each, plan.device) and plan.dtype in each.dtypes
        if fits and each.supports(plan) and each.path(plan) == each.name:
            return each
    return None


def fall_back(device: torch.device, reason: str) -> Backend:
    """The last path is `portable`, with one warning for each reason."""
    settle()
    if PORTABLE not in AVAILABLE:
        raise _unserved(device, "no available backend serves")
    _announce(PORTABLE, device, reason)
    return AVAILABLE[PORTABLE]


def _announce(name: str, device: torch.device, reason: str) -> None:
    if warning.is_strict():
        raise BackendUnavailable(f"ACCELOPS_STRICT forbids the `{name}` kernels on {device}, and {reason}")
    warning.warn_once(
        f"accelops runs its slower `{name}` kernels on {device.type}, because {reason}\n"
        f"ACCELOPS_BACKEND={name} silences this, and ACCELOPS_STRICT=1 makes it an error"
    )


def _native(device: torch.device) -> Backend | str:
    """The device's own backend, or why it has none, with the remedy."""
    settle()
    if (own := _BY_DEVICE.get(device.type)) is not None:
        return own.unfit(device) or own
    reasons = [f"\n  {name}: {reason}" for name, reason in UNAVAILABLE.items() if _kind(name) == device.type]
    return f"no backend for {device.type} is available{''.join(reasons)}"


def _kind(name: str) -> str | None:
    with suppress(KeyError, RuntimeError):  # torch knows the name of a plugin's device only once that has loaded
        return KNOWN[name].device.type
    return None


def _unserved(device: torch.device, culprit: str) -> BackendUnavailable:
    return BackendUnavailable(
        f"{culprit} tensors on {device}; move them to the CPU, or run on that device with "
        "ACCELOPS_BACKEND=portable. `accelops doctor` lists the backends"
    )


def unasked() -> list[Backend]:
    """The backends that are checked without being named.

    An emulator takes minutes and says nothing of this node. A spare one matters only on a device that has no other.
    """
    real = [each for each in AVAILABLE.values() if each.automatic or each.execution == "hardware"]
    return [each for each in real if not (each.spare and each.device.type in _BY_DEVICE)]


def problems() -> list[str]:
    """What keeps this node's hardware from its kernels, each with the remedy. This starts the devices."""
    found: list[str] = []
    for name, each in KNOWN.items():
        try:
            found += each.diagnose()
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
