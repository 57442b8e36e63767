"""The fixtures, and the parameters that run a test once for each of their values."""

import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import pytest

from ._selection import (
    DTYPES,
    asked_for,
    dtype_names,
    in_effect,
    own_device,
    parameter,
    parametrized_by,
    selected_backends,
)

if TYPE_CHECKING:
    import torch

    from accelops.extend import Backend, Operator

_FAILED = " failed to load"


@pytest.hookimpl(trylast=True)  # The test's own parameters then vary slowest.
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    taken = parametrized_by(metafunc.definition)
    overrides = metafunc._arg2fixturedefs.get("accel_dtype")
    if overrides and overrides[-1].params is not None:  # The user's own fixture lists the dtypes.
        taken.add("accel_dtype")
    if "accel_operator" in metafunc.fixturenames and "accel_operator" not in taken:
        metafunc.parametrize("accel_operator", _operators(metafunc.config), indirect=True)
    if "accel_device" in taken:
        taken.add("accel_backend")
    names = [name for name in ("accel_backend", "accel_dtype") if name in metafunc.fixturenames and name not in taken]
    if not names:
        return
    from accelops._core import backends

    mark = metafunc.definition.get_closest_marker("accel")
    patterns, narrowed = (mark.args, mark.kwargs.get("dtypes")) if mark else ((), None)
    asked = asked_for(metafunc.config, "dtype")
    # An older pytest keeps a fixture only while its parameter is the very same object.
    dtypes = [sys.intern(name) for name in asked or DTYPES if narrowed is None or name in dtype_names(narrowed)]
    parameters: dict[tuple[str, ...], object] = {}
    for name, absence in selected_backends(metafunc.config).items():
        if patterns and not any(fnmatchcase(name, pattern) for pattern in patterns):
            continue
        for dtype in dtypes if "accel_dtype" in names else [""]:
            lacking = dtype and not absence and dtype not in dtype_names(backends.AVAILABLE[name].dtypes)
            reason = absence or (lacking and f"{name} does not serve {dtype}")
            values = tuple({"accel_backend": name, "accel_dtype": dtype}[each] for each in names)
            if asked or not lacking:
                marks = [pytest.mark.skip(reason=reason)] if reason else []
                parameters.setdefault(values, pytest.param(*values, marks=marks, id="-".join(values)))
    reason = f"it is for {', '.join([*patterns, *dtype_names(narrowed or ())])}"
    skipped = pytest.param(*[None] * len(names), marks=pytest.mark.skip(reason=reason), id="none")
    metafunc.parametrize(names, list(parameters.values()) or [skipped], indirect=True)


def _operators(config: pytest.Config) -> list[str]:
    """A package that fails to load stands among them by its own name, so that its failure is a test's."""
    from accelops.extend._installed import installed

    operators, failures = installed()
    patterns = asked_for(config, "op") or ["*"]
    for pattern in patterns:
        if not failures and not any(fnmatchcase(name, pattern) for name in operators):
            raise pytest.UsageError(f"--accel-op {pattern!r} matches nothing; choose from {', '.join(operators)}")
    selected = [name for name in operators if any(fnmatchcase(name, pattern) for pattern in patterns)]
    return [*selected, *(f"{name}{_FAILED}" for name in failures)]


@pytest.fixture
def accel_backend(request: pytest.FixtureRequest) -> Iterator["Backend"]:
    """Each selected backend in turn, with its `.name` and `.device`. It is in effect for the test."""
    with in_effect(request.config, parameter(request)) as backend:
        yield backend


@pytest.fixture
def accel_device(accel_backend: "Backend", pytestconfig: pytest.Config) -> "torch.device":
    """The torch.device of each selected backend in turn. It has the index that its tensors have, and is current."""
    return own_device(pytestconfig, accel_backend)


@pytest.fixture
def accel_dtype(request: pytest.FixtureRequest) -> "torch.dtype":
    """Each selected torch.dtype in turn."""
    import torch

    dtype: torch.dtype = getattr(torch, parameter(request))
    return dtype


@pytest.fixture
def accel_operator(request: pytest.FixtureRequest) -> "Operator[object]":
    """Each of accelops' operators in turn, and each of those in the entry-point group `accelops.operators`."""
    from accelops.extend._installed import installed

    operators, failures = installed()
    if request.param.endswith(_FAILED):
        pytest.fail(failures[request.param.removesuffix(_FAILED)], pytrace=False)
    return operators[request.param]
