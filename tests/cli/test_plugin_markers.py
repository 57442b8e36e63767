"""The markers that skip a test, or expect it to fail, by backend and dtype."""

import pytest
from test_plugin import outcomes, run_on_two

STACKED = """
import pytest, torch
from pytest import mark

pytestmark = mark.accel_skip("cpu", dtypes=["float32"], reason="of the module")

@mark.accel_xfail("port*", dtypes=[torch.float16], reason="of the class")
class TestIt:
    @mark.accel_skip("rocm", reason="of another node")
    @mark.accel_skip("cpu", reason="of the method")
    def test_it(self, accel_device, accel_dtype):
        assert accel_dtype != torch.float16

@mark.parametrize("size", [1, pytest.param(2, marks=mark.accel_xfail(dtypes=["float16"], reason="of the size"))])
def test_size(size, accel_device, accel_dtype):
    assert size == 1 or accel_dtype != torch.float16
"""


def test_markers_stack_and_hold_only_where_backend_and_dtype_both_match(pytester):
    result = run_on_two(pytester, STACKED, "--accel-dtype=float32,float16", "-ra")
    assert outcomes(result) == {
        "TestIt::test_it[cpu-float32]": "SKIPPED",
        "TestIt::test_it[cpu-float16]": "SKIPPED",
        "TestIt::test_it[portable-float32]": "PASSED",
        "TestIt::test_it[portable-float16]": "XFAIL",
        "test_size[1-cpu-float32]": "SKIPPED",
        "test_size[1-cpu-float16]": "PASSED",
        "test_size[1-portable-float32]": "PASSED",
        "test_size[1-portable-float16]": "PASSED",
        "test_size[2-cpu-float32]": "SKIPPED",
        "test_size[2-cpu-float16]": "XFAIL",
        "test_size[2-portable-float32]": "PASSED",
        "test_size[2-portable-float16]": "XFAIL",
    }
    for place in ("module", "class", "method", "size"):
        assert f"of the {place}" in result.stdout.str()


OWN_PARAMETERS = """
import torch
from pytest import mark
from accelops._core import backends

pytestmark = mark.accel_skip("portable", dtypes=["float16"], reason="slow")

@mark.parametrize("accel_dtype", [torch.float16, torch.int8], ids=["half", "byte"])
def test_dtype(accel_device, accel_dtype): pass

@mark.parametrize("accel_backend, accel_dtype", [("cpu", "float16"), ("portable", "float16")], indirect=True)
def test_names(accel_backend, accel_dtype): pass

@mark.parametrize("accel_backend", [backends.find("portable")], ids=["own"])
def test_backend(accel_backend, accel_dtype): pass
"""


def test_a_marker_sees_the_tests_own_parameters(pytester):
    results = outcomes(run_on_two(pytester, OWN_PARAMETERS))
    skipped = [name for name, outcome in results.items() if outcome != "PASSED"]
    assert skipped == ["test_dtype[half-portable]", "test_names[portable-float16]", "test_backend[own-float16]"]
    assert {results[name] for name in skipped} == {"SKIPPED"}


EXPECTED = """
from pytest import mark

@mark.accel_xfail("cpu", reason="why")
def test_default(accel_device): pass

@mark.accel_xfail("cpu", reason="why", strict=True)
def test_strict(accel_device): pass

@mark.accel_xfail("cpu", reason="why", strict=False)
def test_lenient(accel_device): pass

@mark.accel_xfail("cpu", reason="why", raises=(KeyError, OSError))
@mark.parametrize("error", [KeyError, ValueError])
def test_raises(error, accel_device): raise error
"""


@pytest.mark.parametrize(("ini", "default"), [("false", "XPASS"), ("true", "FAILED")])
def test_strict_follows_pytests_ini_and_raises_admits_no_other_error(pytester, ini, default):
    result = run_on_two(pytester, EXPECTED, "-o", f"xfail_strict={ini}", devices="cpu")
    assert list(outcomes(result).values()) == [default, "FAILED", "XPASS", "XFAIL", "FAILED"]


MISTAKES = {
    'accel_skip("cpu")': 'has reason=None; say why with reason="..."',
    'accel_xfail("cpu", reason=" ")': "has reason=' '; say why",
    'accel_skip("rcom", reason="why")': "has 'rcom', which matches no installed backend",
    'accel_skip(reason="why")': "names no backend and no dtype; name some, or use pytest.mark.skip",
    'accel_xfail(dtypes=["fp16"], reason="why")': "has dtypes=['fp16']; list some of float64",
    'accel_skip("cpu", reason="why", strict=True)': "has the unknown argument 'strict'",
    'accel_xfail("cpu", reason="why", strict="no")': "has strict='no'; give True or False",
    'accel_xfail("cpu", reason="why", raises=[OSError])': "has raises=[<class 'OSError'>]; give an exception class",
    'accel_skip(dtypes=["float16"], reason="why")': "names dtypes, but this test does not run once for each of them",
}


@pytest.mark.parametrize("place", ["@mark.{}", '@mark.parametrize("x", [param(1, marks=mark.{})])'])
def test_a_mistake_in_a_marker_is_an_error(pytester, place):
    for index, marker in enumerate(MISTAKES):
        header = "from pytest import fixture, mark, param\n@fixture\ndef x(): pass\n"
        pytester.makepyfile(**{f"test_{index}": f"{header}{place.format(marker)}\ndef test_it(x, accel_device): pass"})
    result = run_on_two(pytester, "", "--continue-on-collection-errors", devices="cpu")
    result.assert_outcomes(errors=len(MISTAKES))
    for marker, message in MISTAKES.items():
        assert f"pytest.mark.{marker.partition('(')[0]} {message}" in result.stdout.str()


NEVER_SELECTED = """
import unittest
from pytest import mark, param

@mark.accel_xfail("cpu", reason="why")
def test_no_device(accel_dtype): pass

@mark.accel_skip("cpu", reason="why")
@mark.parametrize("accel_device", ["cpu"])
def test_a_device_without_a_backend(accel_device): pass

@mark.accel_skip("cpu", reason="why")
class TestNotOptedIn(unittest.TestCase):
    def test_it(self): pass

class TestNarrowed:
    @mark.accel("cpu")
    @mark.accel_skip("portable", reason="why")
    def test_it(self, accel_device): pass

@mark.parametrize("x", [param(1, marks=[mark.accel_xfail("cpu", reason="why"), mark.accel_skip("cpu")])])
def test_hidden_by_another(x, accel_device): pass
"""


def test_a_marker_that_can_never_select_its_test_is_an_error(pytester):
    result = run_on_two(
        pytester, NEVER_SELECTED, "--accel-dtype=float32", "--continue-on-collection-errors", devices="cpu"
    )
    result.assert_outcomes(errors=5)
    assert "names backends, but this test does not run once for each of them" in result.stdout.str()
    assert "names only what pytest.mark.accel leaves out" in result.stdout.str()
