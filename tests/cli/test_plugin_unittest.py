"""`unittest.TestCase` classes, on each backend and in each dtype."""

import pytest
from test_plugin import outcomes, run_on_two
from test_plugin_scopes import LOG, logged

FORMS = """
import os, torch, unittest
from unittest import mock

class Checks:
    def setUp(self):
        self.name = self.accel_backend.name

    @mock.patch("os.getcwd")
    def test_it(self, getcwd):
        assert os.getcwd is getcwd
        assert (self.name, self.accel_device) == (in_effect(), torch.device("cpu"))
        assert self.id().endswith(".test_it")

@pytest.mark.usefixtures("accel_device")
class TestUses(Checks, unittest.TestCase): pass

class TestHeir(TestUses): pass

class TestAutouse(Checks, unittest.TestCase):
    @pytest.fixture(autouse=True)
    def place(self, accel_device):
        assert accel_device == self.accel_device

@pytest.mark.accel("portable")
class TestMarked(Checks, unittest.TestCase): pass

@pytest.mark.usefixtures("accel_device")
class TestAsync(unittest.IsolatedAsyncioTestCase):
    async def test_it(self):
        assert in_effect() == self.accel_backend.name

class TestMethods(unittest.TestCase):
    @pytest.mark.accel(dtypes=["float16"])
    def test_marked(self):
        assert self.accel_dtype == torch.float16

    @pytest.mark.usefixtures("accel_dtype")
    @pytest.mark.accel("portable")
    def test_narrowed(self):
        assert in_effect() == self.accel_backend.name

    @pytest.mark.parametrize("accel_dtype", [torch.int8], ids=["int8"])
    def test_own(self):
        assert self.accel_dtype == torch.int8

    def test_plain(self):
        assert in_effect() is None and not hasattr(self, "accel_device")
"""


def test_each_way_to_ask_runs_a_method_on_each_backend(pytester):
    result = run_on_two(pytester, LOG + FORMS, "--accel-dtype=float32,float16")
    assert list(outcomes(result)) == [
        *(f"Test{case}::test_it[{name}]" for case in ("Uses", "Heir", "Autouse") for name in ("cpu", "portable")),
        "TestMarked::test_it[portable-float32]",
        "TestMarked::test_it[portable-float16]",
        "TestAsync::test_it[cpu]",
        "TestAsync::test_it[portable]",
        "TestMethods::test_marked[cpu-float16]",
        "TestMethods::test_marked[portable-float16]",
        "TestMethods::test_narrowed[portable-float32]",
        "TestMethods::test_narrowed[portable-float16]",
        "TestMethods::test_own[int8]",
        "TestMethods::test_plain",
    ]
    result.assert_outcomes(passed=16)


CLASS_SETUP = """
import unittest

class Base(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.built = in_effect(), getattr(cls, "accel_dtype", None)
        log("up", *cls.built)
        cls.addClassCleanup(lambda: log("clean", in_effect()))

    @classmethod
    def tearDownClass(cls):
        assert getattr(cls, "accel_dtype", None) == cls.built[1]

@pytest.mark.accel
class TestAll(Base):
    def test_a(self):
        assert self.built == (self.accel_backend.name, self.accel_dtype)

    @pytest.mark.accel("portable", dtypes=["float16"])
    def test_b(self):
        self.test_a()

@pytest.mark.usefixtures("accel_device")
class TestDevice(Base):
    def test_a(self):
        assert self.built == (in_effect(), None)

    @pytest.mark.usefixtures("accel_dtype")
    def test_b(self):
        self.test_a()

class TestSome(Base):
    @pytest.mark.accel
    def test_a(self):
        assert self.built == (None, None)

    def test_b(self):
        assert not hasattr(TestAll, "accel_device")
"""


def test_the_class_is_set_up_once_for_each_value_that_all_of_its_methods_have(pytester):
    run_on_two(pytester, LOG + CLASS_SETUP, "--accel-dtype=float32,float16").assert_outcomes(passed=5 + 6 + 5)
    builds = [(name, f"torch.{dtype}") for name in ("cpu", "portable") for dtype in ("float32", "float16")]
    builds += [("cpu", None), ("portable", None), (None, None)]
    assert logged(pytester) == [line for name, dtype in builds for line in (f"up {name} {dtype}", f"clean {name}")]


OUTCOMES = """
import pytest, unittest

@pytest.mark.usefixtures("accel_device")
class TestIt(unittest.TestCase):
    @unittest.expectedFailure
    def test_expected(self): self.fail()

    def test_fails(self): self.assertEqual(self.accel_backend.name, "cpu")

    @pytest.mark.accel_skip("cpu", reason="why")
    @pytest.mark.accel_xfail("portable", reason="why", raises=AssertionError)
    def test_marked(self): self.fail()

    @unittest.skip("why")
    def test_skipped(self): self.fail()

@unittest.skip("why")
@pytest.mark.usefixtures("accel_device")
class TestSkipped(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise RuntimeError

    def test_it(self): self.fail()
"""


def test_outcomes_and_selection_are_those_of_any_test(pytester):
    run_on_two(pytester, OUTCOMES).assert_outcomes(passed=1, failed=1, xfailed=3, skipped=5)
    failure = {"TestIt::test_fails[portable]": "FAILED"}
    for arguments in (["--lf"], ["-k", "fails and portable"], ["test_it.py::TestIt::test_fails[portable]"]):
        assert outcomes(run_on_two(pytester, OUTCOMES, *arguments)) == failure
    run_on_two(pytester, OUTCOMES, "test_it.py::TestIt::test_fails").assert_outcomes(passed=1, failed=1)


SUBTESTS = """
import pytest, unittest

@pytest.mark.usefixtures("accel_device")
class TestIt(unittest.TestCase):
    def test_it(self):
        for size in (1, 2):
            with self.subTest(size=size):
                assert size == 1 or self.accel_backend.name == "cpu"
"""


def test_a_subtest_fails_on_its_own_backend(pytester):
    result = run_on_two(pytester, SUBTESTS, "-rf")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    summary = result.stdout.str().partition("short test summary")[2]
    assert "test_it[portable]" in summary
    assert "test_it[cpu]" not in summary


MISTAKES = """
import pytest, unittest

class TestIt(unittest.TestCase):
    def test_argument(self, accel_device): pass

    @pytest.mark.usefixtures("accel_device")
    def test_attribute(self): self.accel_dtype
"""


def test_a_method_that_did_not_ask_for_a_fixture_is_told_how(pytester):
    result = run_on_two(pytester, MISTAKES, devices="cpu")
    result.assert_outcomes(failed=2)
    for name in ("accel_device", "accel_dtype"):
        assert f'Put @pytest.mark.usefixtures("{name}") on the class, and read self.{name}' in result.stdout.str()
