"""Class-, module-, package- and session-scoped fixtures that take `accel_backend`, `accel_device` or `accel_dtype`.

Each of the three is defined twice. A test normally gets the function-scoped one of `_fixtures`, and this module leaves
it alone. A test that has a wider fixture which takes one of them gets the session-scoped one below, which holds only a
value. The backend is put in effect separately for each setup, teardown and test, so that it reaches no other test.

pytest has no public way to see or choose a test's fixture definitions, so this module uses private attributes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import pytest

from ._selection import in_effect, own_device, parameter, parameters_of

if TYPE_CHECKING:
    import torch

    from accelops.extend import Backend

Fixture: TypeAlias = "pytest.FixtureDef[object]"
Definitions: TypeAlias = Mapping[str, Sequence[Fixture]]  # In each sequence, a fixture overrides the one before it.

SHAREABLE = "accel_backend", "accel_device", "accel_dtype"
_WIDTHS = {"function": 0, "class": 1, "module": 2, "package": 3, "session": 4}


class _Built(NamedTuple):
    request: "pytest.FixtureRequest"
    values: dict[Fixture, str]


# For a test: fixtures that need some of the three although they have no such argument, as `setUpClass` does.
IMPLIED = pytest.StashKey[dict[Fixture, list[str]]]()
# For a test: each of its wider fixtures, with the definitions of the three that it needs.
_SOURCES = pytest.StashKey[dict[Fixture, set[Fixture]]]()
# For the run: the three fixtures below, the test that is being set up, and the wider fixtures that are alive.
_SESSION_FORMS = pytest.StashKey[dict[str, Fixture]]()
RUNNING = pytest.StashKey[pytest.Item]()
_ALIVE = pytest.StashKey[dict[Fixture, _Built]]()


@pytest.fixture(scope="session")
def accel_backend(request: pytest.FixtureRequest) -> "Backend":
    """The form of accel_backend that a fixture of a wider scope gets."""
    from accelops._core import backends

    return backends.find(parameter(request))


@pytest.fixture(scope="session")
def accel_device(accel_backend: "Backend", pytestconfig: pytest.Config) -> "torch.device":
    """The form of accel_device that a fixture of a wider scope gets."""
    return own_device(pytestconfig, accel_backend)


@pytest.fixture(scope="session")
def accel_dtype(request: pytest.FixtureRequest) -> "torch.dtype":
    """The form of accel_dtype that a fixture of a wider scope gets."""
    import torch

    dtype: torch.dtype = getattr(torch, parameter(request))
    return dtype


@pytest.fixture
def _accel_in_effect(request: pytest.FixtureRequest) -> Iterator[None]:
    with in_effect(request.config, request.node.callspec.params["accel_backend"]):
        yield


@pytest.hookimpl(hookwrapper=True)  # A wrapper runs before anything is parametrized.
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Iterator[None]:
    """Set the session-scoped forms aside. pytest 7 would give their scope to every test's parameters."""
    definitions = metafunc._arg2fixturedefs
    for name in SHAREABLE:
        for each in definitions.get(name, ()):
            if is_ours(each) and each.scope == "session":
                metafunc.config.stash.setdefault(_SESSION_FORMS, {})[name] = each
                definitions[name] = [other for other in definitions[name] if other is not each]
    yield


@pytest.hookimpl(trylast=True)  # pytest first groups the tests by the user's own parameters.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if isinstance(item, pytest.Function) and not set(SHAREABLE).isdisjoint(item.fixturenames):
            _share(item)
    if not any(_SOURCES in item.stash for item in items):
        return
    for scope, kind in {"class": pytest.Class, "module": pytest.Module, "package": pytest.Session}.items():
        runs = [(parent, list(run)) for parent, run in groupby(items, key=lambda item: item.getparent(kind))]
        items[:] = [item for parent, run in runs for item in (_grouped(run, scope) if parent else run)]


def _share(item: pytest.Function) -> None:
    """Give the test the session-scoped form of whatever its wider fixtures need."""
    sources = _sources(item)
    if not sources:
        return
    definitions = item._fixtureinfo.name2fixturedefs
    forms = item.config.stash.get(_SESSION_FORMS, {})
    shared = {each.argname for found in sources.values() for each in found if is_ours(each)}
    for name in shared:
        definitions[name] = [forms.get(name, each) if is_ours(each) else each for each in definitions[name]]
        if name in parameters_of(item):  # A parameter's scope decides how long pytest keeps the fixture.
            item.callspec._arg2scope[name] = definitions[name][-1]._scope  # type: ignore[index]
    if "accel_backend" in shared:
        set_up_first(item, "_accel_in_effect")
    item.stash[_SOURCES] = _sources(item)  # They are now the session-scoped ones.
    item._initrequest()  # The test's request may hold a copy of the definitions.


def _sources(item: pytest.Function) -> dict[Fixture, set[Fixture]]:
    definitions = item._fixtureinfo.name2fixturedefs
    sources = {}
    for fixture in needed(item.fixturenames, definitions):
        if fixture.scope != "function" and not is_ours(fixture):
            names = item.stash.get(IMPLIED, {}).get(fixture, fixture.argnames)
            sources[fixture] = {each for each in needed(names, definitions, by=fixture) if each.argname in SHAREABLE}
    return {fixture: found for fixture, found in sources.items() if found}


def needed(names: Sequence[str], definitions: Definitions, by: "Fixture | None" = None) -> set[Fixture]:
    """The fixtures with these names, and all that those need. One that takes its own name gets what it overrides."""
    found: set[Fixture] = set()
    pending = [(name, by) for name in names]
    while pending:
        name, user = pending.pop()
        chain = list(definitions.get(name, ()))
        if user is not None and user in chain:
            chain = chain[: chain.index(user)]
        if chain and chain[-1] not in found:
            found.add(chain[-1])
            pending += [(argument, chain[-1]) for argument in chain[-1].argnames]
    return found


def is_ours(fixture: Fixture) -> bool:
    return fixture.func.__module__.startswith("pytest_accelops.")


def set_up_first(item: pytest.Function, name: str) -> None:
    """Set up this fixture after the test's wider fixtures, and before its other function-scoped ones."""
    definitions = item._fixtureinfo.name2fixturedefs
    widths = {each: _WIDTHS[chain[-1].scope] for each, chain in definitions.items() if chain}
    if name not in item.fixturenames:
        item.fixturenames.insert(0, name)
    item.fixturenames.sort(key=lambda each: widths.get(each, 0), reverse=True)


def _shared_values(item: pytest.Item, scope: str) -> tuple[str, str]:
    """The backend and the dtype of the test's fixtures of this scope or a wider one, each "" if they need none."""
    sources = item.stash.get(_SOURCES, {})
    wide = [fixture for fixture in sources if _WIDTHS[fixture.scope] >= _WIDTHS[scope]]
    names = {each.argname for fixture in wide for each in sources[fixture] if is_ours(each)}
    values = {name: str(value) for name, value in parameters_of(item).items() if name in names}
    return values.get("accel_backend", ""), values.get("accel_dtype", "")


def _grouped(items: list[pytest.Item], scope: str) -> list[pytest.Item]:
    """The tests that share nothing come first. The others follow by backend, and within a backend by dtype."""
    values = {item: _shared_values(item, scope) for item in items}
    if len(set(values.values()) - {("", "")}) < 2:
        return items
    order = list(dict.fromkeys(["", *(value for pair in values.values() for value in pair)]))
    return sorted(items, key=lambda item: [order.index(value) for value in values[item]])


def _values(item: pytest.Item, fixture: Fixture) -> dict[Fixture, str]:
    """What this test would have the fixture built from."""
    parameters = parameters_of(item)
    return {each: str(parameters.get(each.argname)) for each in item.stash[_SOURCES][fixture]}


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Tear down each wider fixture of this test that was built for another backend or dtype.

    pytest would keep `setUpClass`, and a fixture that got its dtype from another definition of `accel_dtype`.
    """
    item.config.stash[RUNNING] = item
    alive = item.config.stash.setdefault(_ALIVE, {})
    for fixture, built in reversed(list(alive.items())):
        if fixture in alive and fixture in item.stash.get(_SOURCES, {}) and built.values != _values(item, fixture):
            fixture.finish(built.request)  # type: ignore[arg-type]


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef: Fixture, request: pytest.FixtureRequest) -> Iterator[None]:
    """Put a wider fixture's backend in effect while it is set up, and again while it is torn down."""
    config = request.config
    item = config.stash.get(RUNNING, None)
    if item is None or fixturedef not in item.stash.get(_SOURCES, {}):
        yield
        return
    alive = config.stash[_ALIVE]
    alive[fixturedef] = _Built(request=request, values=_values(item, fixturedef))
    request.addfinalizer(lambda: alive.pop(fixturedef, None))
    if not any(each.argname == "accel_backend" and is_ours(each) for each in item.stash[_SOURCES][fixturedef]):
        yield
        return
    backend = str(parameters_of(item)["accel_backend"])
    # Finalizers run in reverse order, so the two that are added here enclose the fixture's own.
    teardown = ExitStack()
    request.addfinalizer(teardown.close)
    with in_effect(config, backend):
        yield
    request.addfinalizer(lambda: teardown.enter_context(in_effect(config, backend)))
