"""The options, and the backends, devices and dtypes that they select."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch

    from accelops.extend import Backend

DTYPES = "float64", "float32", "float16", "bfloat16"
_BACKENDS = pytest.StashKey[dict[str, str | None]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("accelops")
    helps = {
        "device": "backends for the accel_device fixture, each of which must be there; `accelerator` is any but the "
        "CPU, and `present` all that the node has (default: ACCELOPS_BACKEND, or else present)",
        "dtype": f"dtypes for the accel_dtype fixture: {', '.join(DTYPES)} (default: all that each device has)",
        "op": "operators for the accel_operator fixture, with * as a wildcard, as in 'mylib::*' (default: all)",
    }
    for name, text in helps.items():
        group.addoption(f"--accel-{name}", action="append", default=[], metavar="NAME[,NAME]", help=text)
        parser.addini(f"accel_{name}", f"the default of --accel-{name}", type="args")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """What was asked for is checked whether or not a test uses it, and under xdist before any worker starts."""
    asked = asked_for(session.config, "device", ini=False) or asked_for(session.config, "dtype", ini=False)
    if asked and not hasattr(session.config, "workerinput"):
        selected_backends(session.config)


def asked_for(config: pytest.Config, name: str, ini: bool = True) -> list[str]:
    values = config.getoption(f"--accel-{name}") or (config.getini(f"accel_{name}") if ini else [])
    return list(dict.fromkeys(part.strip() for value in values for part in value.split(",")))


def selected_backends(config: pytest.Config) -> dict[str, str | None]:
    """The selected backends, each with the reason to skip it, if any."""
    if _BACKENDS not in config.stash:
        try:
            config.stash[_BACKENDS] = _select(config)
        except (ValueError, RuntimeError) as error:
            raise pytest.UsageError(str(error)) from None
    return config.stash[_BACKENDS]


def _select(config: pytest.Config) -> dict[str, str | None]:
    from accelops._core import backends

    backends.settle()
    names = asked_for(config, "device", ini=not backends.REQUESTED) or [backends.REQUESTED or "present"]
    automatic = [each for each in backends.AVAILABLE.values() if each.automatic]
    accelerators = [each.name for each in automatic if each.device.type != "cpu"]
    if "accelerator" in names and not accelerators:
        raise ValueError("--accel-device accelerator: this node has none that accelops can use; see `accelops doctor`")
    groups = {
        "present": ["cpu" if "cpu" in backends.AVAILABLE else "portable", *accelerators],
        "accelerator": accelerators,
    }
    chosen = [backends.find(each, "--accel-device") for name in names for each in groups.get(name, [name])]
    if not config.pluginmanager.has_plugin("dsession"):  # xdist's controller must not take a GPU from its workers.
        for backend in chosen:
            backend.describe(own_device(config, backend))  # This raises if its library does not fit.
    for name in asked_for(config, "dtype"):
        if name not in DTYPES:
            raise ValueError(f"--accel-dtype {name!r} is unknown; choose from {', '.join(DTYPES)}")
        if not any(name in dtype_names(backend.dtypes) for backend in chosen):
            raise ValueError(f"--accel-dtype {name}: no selected device has it")
    selected: dict[str, str | None] = dict.fromkeys(backend.name for backend in chosen)
    if "present" in names:  # Hardware that the node has and accelops cannot use must not vanish from the run.
        for name, reason in backends.UNAVAILABLE.items():
            if name in backends.KNOWN and backends.KNOWN[name].present():
                selected[name] = reason
    return selected


def _devices(backend: "Backend") -> list["torch.device"]:
    return backend.devices() or [backend.device]


def own_device(config: pytest.Config, backend: "Backend") -> "torch.device":
    """xdist's workers take a node's devices in turn."""
    worker = getattr(config, "workerinput", {}).get("workerid", "gw0")
    devices = _devices(backend)
    return devices[int("".join(filter(str.isdecimal, worker)) or 0) % len(devices)]


def dtype_names(dtypes: Collection[object]) -> list[str]:
    return [str(dtype).removeprefix("torch.") for dtype in dtypes]


@contextmanager
def in_effect(config: pytest.Config, name: str) -> Iterator["Backend"]:
    """Put the named backend in effect, and make this worker's device the current one."""
    import accelops

    with ExitStack() as stack:
        backend = stack.enter_context(accelops.use_backend(name))
        if len(_devices(backend)) > 1:
            stack.enter_context(backend.current(own_device(config, backend)))
        yield backend


def parameter(request: pytest.FixtureRequest) -> str:
    """The name of the backend or dtype that a fixture is to give."""
    if not hasattr(request, "param"):
        pytest.fail(
            f"{request.fixturename} has no value for this test, because pytest did not see it during collection; "
            f"name {request.fixturename} as an argument of the test or of one of its fixtures",
            pytrace=False,
        )
    name: str = request.param
    return name


def parameters_of(item: pytest.Item) -> dict[str, object]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def parametrized_by(test: pytest.Item) -> set[str]:
    """The names in the test's own `parametrize` markers."""
    own = [mark.args[0] if mark.args else mark.kwargs.get("argnames", ()) for mark in test.iter_markers("parametrize")]
    return {name.strip() for names in own for name in (names.split(",") if isinstance(names, str) else names)}
