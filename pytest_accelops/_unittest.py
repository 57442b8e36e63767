"""`unittest.TestCase` classes. pytest does not parametrize their methods, so this module does, for those that ask.

pytest has no public way to do that, so this module uses its private classes and attributes.
"""

import contextvars
import re
import unittest
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pytest
from _pytest.unittest import TestCaseFunction, UnitTestCase

from ._selection import parametrized_by
from ._sharing import IMPLIED, RUNNING, SHAREABLE, Fixture, is_ours, needed, set_up_first

if TYPE_CHECKING:
    from pluggy import Result

_ATTRIBUTES = *SHAREABLE, "accel_operator"


class ParametrizedMethod(TestCaseFunction):
    """pytest looks a method up by the test's name, which here ends in its parameters."""

    def _getinstance(self) -> object:
        with self._named_as_the_method():
            return super()._getinstance()  # type: ignore[no-untyped-call]

    def setup(self) -> None:
        if hasattr(TestCaseFunction, "_getinstance"):
            super().setup()
        else:  # Before version 8.2, pytest makes the instance here.
            with self._named_as_the_method():
                super().setup()

    def runtest(self) -> None:
        with self._named_as_the_method():
            super().runtest()

    @contextmanager
    def _named_as_the_method(self) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self, "name", self.originalname)
            yield


def pytest_collectstart(collector: pytest.Collector) -> None:
    """Which methods ask for a fixture is known only once pytest has collected them."""
    if isinstance(collector, UnitTestCase):
        collect = collector.collect
        collector.collect = lambda: _expanded(collector, list(collect()))  # type: ignore[method-assign]


def _expanded(
    collector: UnitTestCase, methods: list[pytest.Item | pytest.Collector]
) -> list[pytest.Item | pytest.Collector]:
    tests: list[pytest.Item | pytest.Collector] = []
    for method in methods:
        variants = _variants(collector, method) if type(method) is TestCaseFunction else []
        tests += variants or [method]
    parametrized = [test for test in tests if isinstance(test, ParametrizedMethod)]
    if parametrized == tests and _has_class_setup(collector.obj):
        _share_with_class_setup(parametrized)
    return tests


def _variants(collector: UnitTestCase, method: TestCaseFunction) -> list[ParametrizedMethod]:
    """One test for each set of parameters that a plain method with the same markers and fixtures would have."""
    asked = _asked_by(method)
    if not asked:
        return []

    def stand_in(self: object) -> None:
        """The real method may have arguments that a decorator fills in, which pytest would take for fixtures."""

    vars(stand_in)["pytestmark"] = [*method.own_markers, pytest.mark.usefixtures(*asked).mark]
    variants = []
    for function in collector._genfunctions(method.name, stand_in):
        if hasattr(function, "callspec"):
            variant = ParametrizedMethod.from_parent(
                collector,
                name=function.name,
                originalname=method.name,
                callspec=function.callspec,
                fixtureinfo=function._fixtureinfo,
                keywords={function.callspec.id: True},
            )
            set_up_first(variant, "_accel_attributes")
            variants.append(variant)
    return variants


def _asked_by(method: TestCaseFunction) -> list[str]:
    """Our fixtures that the method uses, parametrizes or narrows. The marker `accel` alone asks for both kinds."""
    names = set(method.fixturenames)
    narrowing = method.get_closest_marker("accel")
    if narrowing is not None:
        alone = names.isdisjoint(SHAREABLE)
        if alone or narrowing.args:
            names.add("accel_device")
        if alone or narrowing.kwargs.get("dtypes"):
            names.add("accel_dtype")
    names |= parametrized_by(method)
    return [name for name in _ATTRIBUTES if name in names]


@pytest.fixture
def _accel_attributes(request: pytest.FixtureRequest) -> None:
    for name in _ATTRIBUTES:
        if name in request.fixturenames:
            setattr(request.instance, name, request.getfixturevalue(name))
    # An IsolatedAsyncioTestCase runs in a copy of the context, which it took before the backend was in effect.
    if hasattr(request.instance, "_asyncioTestContext"):
        request.instance._asyncioTestContext = contextvars.copy_context()


def _has_class_setup(case: type) -> bool:
    own = [vars(base) for base in case.__mro__ if base is not unittest.TestCase]
    return any("setUpClass" in names or "tearDownClass" in names for names in own)


def _share_with_class_setup(tests: list[ParametrizedMethod]) -> None:
    """Have `setUpClass` run once for each value of the fixtures that all of the class's tests have."""
    names = [name for name in SHAREABLE if all(_can_share(test, name) for test in tests)]
    for test in tests:
        definitions = test._fixtureinfo.name2fixturedefs
        setups = [chain[-1] for name, chain in definitions.items() if name.startswith("_unittest_setUpClass_fixture")]
        test.stash[IMPLIED] = dict.fromkeys(setups, names)


def _can_share(test: ParametrizedMethod, name: str) -> bool:
    """A function-scoped override, or a direct parameter, has no value outside a test."""
    fixtures = needed([name], test._fixtureinfo.name2fixturedefs)
    return name in test.fixturenames and all(is_ours(each) or each.scope != "function" for each in fixtures)


def pytest_fixture_setup(fixturedef: Fixture, request: pytest.FixtureRequest) -> None:
    """The class has the attributes from just before `setUpClass` until just after `tearDownClass`."""
    item = request.config.stash.get(RUNNING, None)
    if item is None or fixturedef not in item.stash.get(IMPLIED, {}):
        return
    patch = pytest.MonkeyPatch()
    request.addfinalizer(patch.undo)
    for name in item.stash[IMPLIED][fixturedef]:
        patch.setattr(request.cls, name, request.getfixturevalue(name), raising=False)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, "Result[pytest.TestReport]", None]:
    """Give the remedy to a method that takes a fixture as an argument, or reads an attribute that it lacks."""
    outcome = yield
    if not isinstance(item, TestCaseFunction) or call.excinfo is None:
        return
    error = call.excinfo.value
    if isinstance(error, AttributeError | TypeError) and (found := re.search("|".join(_ATTRIBUTES), str(error))):
        remedy = (
            f'A unittest.TestCase takes no fixture as an argument. Put @pytest.mark.usefixtures("{found[0]}") on the '
            f"class, and read self.{found[0]}. setUpClass has it only if every method of the class does, and none "
            "gets it from a function-scoped override or a direct parameter."
        )
        outcome.get_result().sections.append(("accelops", remedy))
