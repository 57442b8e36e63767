"""The markers `accel`, `accel_skip` and `accel_xfail`. A mistake in one is an error, because a skip would hide it."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase

import pytest

from ._selection import DTYPES, dtype_names, parameters_of

_KEYWORDS = {
    "accel": ["dtypes"],
    "accel_skip": ["dtypes", "reason"],
    "accel_xfail": ["dtypes", "reason", "raises", "strict"],
}
_OUTCOMES = {"accel_skip": pytest.mark.skip, "accel_xfail": pytest.mark.xfail}


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "accel(*patterns, dtypes=None): of the selected backends and dtypes, only these",
        "accel_skip(*patterns, dtypes=None, reason): skip the test on these backends and dtypes",
        "accel_xfail(*patterns, dtypes=None, reason, raises=None, strict=None): expect it to fail on these",
    ):
        config.addinivalue_line("markers", line)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test = metafunc.definition
    for marker in test.iter_markers():
        if marker.name in _KEYWORDS:
            _refuse(test, marker, fault=_fault_in(marker))
    # A marker of a class or a module may well be meant for its other tests, so only the test's own are compared.
    narrowing = test.get_closest_marker("accel")
    for marker in test.own_markers:
        if narrowing and marker.name in _OUTCOMES and _pairs(marker).isdisjoint(_pairs(narrowing)):
            _refuse(test, marker, fault="names only what pytest.mark.accel leaves out; change or remove one of them")


@pytest.hookimpl(hookwrapper=True)  # A wrapper runs before pytest reads the skip and xfail markers.
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    markers = [marker for marker in item.iter_markers() if marker.name in _OUTCOMES]
    if not any(_fault_for(item, marker) for marker in markers):  # One marker must not hide another's mistake.
        for marker in markers:
            if _matches(item, marker):
                given = {key: value for key, value in marker.kwargs.items() if key != "dtypes" and value is not None}
                item.add_marker(_OUTCOMES[marker.name](**given))
    yield


def pytest_runtest_setup(item: pytest.Item) -> None:
    for marker in item.iter_markers():
        if marker.name in _OUTCOMES:
            _refuse(item, marker, fault=_fault_for(item, marker))
    narrowing = item.get_closest_marker("accel")
    if narrowing is None:
        return
    serving = {"accel_backend", "accel_device"} if narrowing.args else {"accel_backend", "accel_device", "accel_dtype"}
    if serving.isdisjoint(getattr(item, "fixturenames", ())):
        pytest.fail(
            "pytest.mark.accel selects nothing for a test without the accel_device fixture, which would run on the "
            "CPU; add that argument, or remove the marker",
            pytrace=False,
        )


def _matches(item: pytest.Item, marker: pytest.Mark) -> bool:
    """A test that parametrizes a fixture itself may give the backend or the dtype in place of its name."""
    parameters = parameters_of(item)
    backend = parameters.get("accel_backend")
    name = str(getattr(backend, "name", backend))
    (dtype,) = dtype_names([parameters.get("accel_dtype")])
    dtypes = marker.kwargs.get("dtypes")
    on_backend = not marker.args or any(fnmatchcase(name, pattern) for pattern in marker.args)
    return on_backend and (dtypes is None or dtype in dtype_names(dtypes))


def _installed() -> list[str]:
    from accelops._core import backends

    return sorted({*backends.KNOWN, *backends.AVAILABLE, *backends.UNAVAILABLE})


def _pairs(marker: pytest.Mark) -> set[tuple[str, str]]:
    """Each backend and dtype that the marker names, whether or not this node has it."""
    names = [name for name in _installed() if any(fnmatchcase(name, pattern) for pattern in marker.args or ["*"])]
    return {(name, dtype) for name in names for dtype in dtype_names(marker.kwargs.get("dtypes") or DTYPES)}


def _refuse(item: pytest.Item, marker: pytest.Mark, fault: str | None) -> None:
    if fault:
        pytest.fail(f"{item.nodeid}: pytest.mark.{marker.name} {fault}", pytrace=False)


def _fault_in(marker: pytest.Mark) -> str | None:
    """What is wrong with the marker on any test and on any node."""
    known = _installed()
    for pattern in marker.args:
        if not isinstance(pattern, str) or not any(fnmatchcase(name, pattern) for name in known):
            return f"has {pattern!r}, which matches no installed backend; give it any of {', '.join(known)}"
    keywords = _KEYWORDS[marker.name]
    if unknown := sorted(marker.kwargs.keys() - keywords):
        listed = ", ".join(f"`{keyword}`" for keyword in keywords)
        return f"has the unknown argument {unknown[0]!r}; it takes the backends' names, and {listed}"
    dtypes = marker.kwargs.get("dtypes")
    listed_dtypes = set(dtype_names(dtypes)) if isinstance(dtypes, Collection) else set()
    if dtypes is not None and not (listed_dtypes and listed_dtypes <= set(DTYPES)):
        return f"has dtypes={dtypes!r}; list some of {', '.join(DTYPES)}"
    return _fault_in_outcome(marker) if marker.name in _OUTCOMES else None


def _fault_in_outcome(marker: pytest.Mark) -> str | None:
    if not marker.args and marker.kwargs.get("dtypes") is None:
        return f"names no backend and no dtype; name some, or use pytest.mark.{_OUTCOMES[marker.name].name}"
    reason = marker.kwargs.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        return f'has reason={reason!r}; say why with reason="..."'
    strict = marker.kwargs.get("strict")
    if not isinstance(strict, bool | None):
        return f"has strict={strict!r}; give True or False"
    raises = marker.kwargs.get("raises")
    kinds = raises if isinstance(raises, tuple) else (raises,)
    are_exceptions = kinds and all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds)
    if raises is not None and not are_exceptions and not hasattr(raises, "matches"):  # pytest.RaisesExc has that.
        return f"has raises={raises!r}; give an exception class, or a tuple of them"
    return None


def _fault_for(item: pytest.Item, marker: pytest.Mark) -> str | None:
    """What is wrong with the marker on this test. The markers of a `pytest.param` are first seen here."""
    if fault := _fault_in(marker):
        return fault
    parameters = parameters_of(item)
    if marker.args and "accel_backend" not in parameters:
        named, fixture = "backends", "accel_device"
    elif marker.kwargs.get("dtypes") and "accel_dtype" not in parameters:
        named, fixture = "dtypes", "accel_dtype"
    else:
        return None
    return (
        f"names {named}, but this test does not run once for each of them; give it accelops' {fixture} fixture, "
        f'as an argument or with pytest.mark.usefixtures("{fixture}"), or put the marker only on tests that have it'
    )
