"""The pytest plugin: fixtures that run a test on each device and in each dtype of the node.

pytest loads it in every run, so it stands outside the package, and imports torch only once a run has a use for it.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch

    from accelops.extend import Backend, Operator

_DTYPES = "float64", "float32", "float16", "bfloat16"
_FAILED = " failed to load"
_BACKENDS = pytest.StashKey[dict[str, str | None]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("accelops")
    helps = {
        "device": "backends for the accel_device fixture, each of which must be there; `accelerator` is any but the "
        "CPU, and `present` all that the node has (default: ACCELOPS_BACKEND, or else present)",
        "dtype": f"dtypes for the accel_dtype fixture: {', '.join(_DTYPES)} (default: all that each device has)",
        "op": "operators for the accel_operator fixture, with * as a wildcard, as in 'mylib::*' (default: all)",
    }
    for name, text in helps.items():
        group.addoption(f"--accel-{name}", action="append", default=[], metavar="NAME[,NAME]", help=text)
        parser.addini(f"accel_{name}", f"the default of --accel-{name}", type="args")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "accel(*patterns, dtypes=None): of the selected backends and dtypes, only these")


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    """What was asked for is checked whether or not a test uses it, and under xdist before any worker starts."""
    asked = _asked(session.config, "device", ini=False) or _asked(session.config, "dtype", ini=False)
    if asked and not hasattr(session.config, "workerinput"):
        _backends(session.config)


def _asked(config: pytest.Config, name: str, ini: bool = True) -> list[str]:
    values = config.getoption(f"--accel-{name}") or (config.getini(f"accel_{name}") if ini else [])
    return list(dict.fromkeys(part.strip() for value in values for part in value.split(",")))


def _backends(config: pytest.Config) -> dict[str, str | None]:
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
    names = _asked(config, "device", ini=not backends.REQUESTED) or [backends.REQUESTED or "present"]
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
            backend.describe(_own_device(config, backend))  # This raises if its library does not fit.
    for name in _asked(config, "dtype"):
        if name not in _DTYPES:
            raise ValueError(f"--accel-dtype {name!r} is unknown; choose from {', '.join(_DTYPES)}")
        if not any(name in _names(backend.dtypes) for backend in chosen):
            raise ValueError(f"--accel-dtype {name}: no selected device has it")
    selected: dict[str, str | None] = dict.fromkeys(backend.name for backend in chosen)
    if "present" in names:  # hardware that the node has and accelops cannot use must not vanish from the run
        for name, reason in backends.UNAVAILABLE.items():
            if name in backends.KNOWN and backends.KNOWN[name].present():
                selected[name] = reason
    return selected


def _devices(backend: "Backend") -> list["torch.device"]:
    return backend.devices() or [backend.device]


def _own_device(config: pytest.Config, backend: "Backend") -> "torch.device":
    """xdist's workers take a node's devices in turn."""
    worker = getattr(config, "workerinput", {}).get("workerid", "gw0")
    devices = _devices(backend)
    return devices[int("".join(filter(str.isdecimal, worker)) or 0) % len(devices)]


@pytest.hookimpl(trylast=True)  # so that the test's own parameters vary slowest
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for marker in metafunc.definition.iter_markers("accel"):
        if fault := _fault_in(marker):
            pytest.fail(f"{metafunc.definition.nodeid}: pytest.mark.accel {fault}", pytrace=False)
    own = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize") if mark.args]
    taken = {name.strip() for names in own for name in (names.split(",") if isinstance(names, str) else names)}
    if "accel_operator" in metafunc.fixturenames and "accel_operator" not in taken:
        metafunc.parametrize("accel_operator", _operators(metafunc.config), indirect=True)
    taken |= {"accel_backend"} if "accel_device" in taken else set()
    names = [name for name in ("accel_backend", "accel_dtype") if name in metafunc.fixturenames and name not in taken]
    if not names:
        return
    from accelops._core import backends

    mark = metafunc.definition.get_closest_marker("accel")
    patterns, narrowed = (mark.args, mark.kwargs.get("dtypes")) if mark else ((), None)
    asked = _asked(metafunc.config, "dtype")
    dtypes = [name for name in asked or _DTYPES if narrowed is None or name in _names(narrowed)]
    parameters: dict[tuple[str, ...], object] = {}
    for name, absence in _backends(metafunc.config).items():
        if patterns and not any(fnmatchcase(name, pattern) for pattern in patterns):
            continue
        for dtype in dtypes if "accel_dtype" in names else [""]:
            lacking = dtype and not absence and dtype not in _names(backends.AVAILABLE[name].dtypes)
            reason = absence or (lacking and f"{name} does not serve {dtype}")
            values = tuple({"accel_backend": name, "accel_dtype": dtype}[each] for each in names)
            if asked or not lacking:
                marks = [pytest.mark.skip(reason=reason)] if reason else []
                parameters.setdefault(values, pytest.param(*values, marks=marks, id="-".join(values)))
    reason = f"it is for {', '.join([*patterns, *_names(narrowed or ())])}"
    skipped = pytest.param(*[None] * len(names), marks=pytest.mark.skip(reason=reason), id="none")
    metafunc.parametrize(names, list(parameters.values()) or [skipped], indirect=True)


def _operators(config: pytest.Config) -> list[str]:
    """A package that fails to load stands among them by its own name, so that its failure is a test's."""
    from accelops.extend._installed import installed

    operators, failures = installed()
    patterns = _asked(config, "op") or ["*"]
    for pattern in patterns:
        if not failures and not any(fnmatchcase(name, pattern) for name in operators):
            raise pytest.UsageError(f"--accel-op {pattern!r} matches nothing; choose from {', '.join(operators)}")
    selected = [name for name in operators if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return [*selected, *(f"{name}{_FAILED}" for name in failures)]


def _names(dtypes: Collection[object]) -> list[str]:
    return [str(dtype).removeprefix("torch.") for dtype in dtypes]


def _fault_in(marker: pytest.Mark) -> str | None:
    """A marker that can select nothing on any node is a mistake, which a skip would hide."""
    from accelops._core import backends

    known = sorted({*backends.KNOWN, *backends.AVAILABLE, *backends.UNAVAILABLE})
    for pattern in marker.args:
        if not isinstance(pattern, str) or not any(fnmatchcase(name, pattern) for name in known):
            return f"has {pattern!r}, which matches no installed backend; give it any of {', '.join(known)}"
    if unknown := sorted(marker.kwargs.keys() - {"dtypes"}):
        return f"has the unknown argument {unknown[0]!r}; it takes the backends' names, and `dtypes`"
    dtypes = marker.kwargs.get("dtypes")
    if dtypes is not None and not (isinstance(dtypes, Collection) and dtypes and set(_names(dtypes)) <= set(_DTYPES)):
        return f"has dtypes={dtypes!r}; list some of {', '.join(_DTYPES)}"
    return None


def pytest_runtest_setup(item: pytest.Item) -> None:
    marker = item.get_closest_marker("accel")
    if marker is None:
        return
    serving = {"accel_backend", "accel_device"} if marker.args else {"accel_backend", "accel_device", "accel_dtype"}
    if serving.isdisjoint(getattr(item, "fixturenames", ())):
        pytest.fail(
            "pytest.mark.accel selects nothing for a test without the accel_device fixture, which would run on the "
            "CPU; add that argument, or remove the marker",
            pytrace=False,
        )


@pytest.fixture
def accel_backend(request: pytest.FixtureRequest) -> Iterator["Backend"]:
    """Each selected backend in turn, with its `.name` and `.device`. It is in effect, and never falls back."""
    import accelops

    with ExitStack() as stack:
        backend = stack.enter_context(accelops.use_backend(request.param))
        if len(_devices(backend)) > 1:
            stack.enter_context(backend.current(_own_device(request.config, backend)))
        yield backend


@pytest.fixture
def accel_device(accel_backend: "Backend", pytestconfig: pytest.Config) -> "torch.device":
    """The torch.device of each selected backend in turn. It has the index that its tensors have, and is current."""
    return _own_device(pytestconfig, accel_backend)


@pytest.fixture
def accel_dtype(request: pytest.FixtureRequest) -> "torch.dtype":
    """Each selected torch.dtype in turn."""
    import torch

    dtype: torch.dtype = getattr(torch, request.param)
    return dtype


@pytest.fixture
def accel_operator(request: pytest.FixtureRequest) -> "Operator[object]":
    """Each of accelops' operators in turn, and each of those in the entry-point group `accelops.operators`."""
    from accelops.extend._installed import installed

    operators, failures = installed()
    if request.param.endswith(_FAILED):
        pytest.fail(failures[request.param.removesuffix(_FAILED)], pytrace=False)
    return operators[request.param]
