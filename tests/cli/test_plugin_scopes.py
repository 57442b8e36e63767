"""Fixtures of a wider scope that take a device, a backend or a dtype."""

import pytest
from test_plugin import outcomes, run_on_two

LOG = """
import pytest
from accelops._core import backends

def in_effect():
    return getattr(backends.override.get(), "name", None)

def log(*words):
    with open("log", "a") as file:
        print(*words, file=file)
"""
MODEL = """
@pytest.fixture(scope="{scope}")
def model(accel_device):
    log("build", in_effect())
    yield in_effect()
    log("drop", in_effect())
"""
USES = """
class TestIt:
    @pytest.mark.accel("portable")
    def test_narrow(self, model):
        assert model == in_effect() == "portable"

    def test_plain(self):
        assert in_effect() is None

    def test_unshared(self, accel_backend):
        assert in_effect() == accel_backend.name

    def test_dtypes(self, model, accel_backend, accel_dtype, request):
        assert request.node.name == f"test_dtypes[{model}-{str(accel_dtype)[6:]}]"
        assert model == in_effect() == accel_backend.name

def test_plain():
    assert in_effect() is None
"""


def logged(pytester):
    return (pytester.path / "log").read_text().splitlines()


@pytest.mark.parametrize(("scope", "times"), [("class", 2), ("module", 2), ("package", 1), ("session", 1)])
def test_a_fixture_is_built_once_for_each_backend_which_reaches_no_other_test(pytester, scope, times):
    pytester.makeconftest(LOG + MODEL.format(scope=scope))
    pytester.makepyfile(test_other=LOG + USES)
    run_on_two(pytester, LOG + USES).assert_outcomes(passed=2 * 13)
    assert logged(pytester) == ["build portable", "drop portable", "build cpu", "drop cpu"] * times


LAYERS = """
@pytest.fixture(scope="module")
def checkpoint():
    log("load", in_effect())
    yield
    log("unload", in_effect())

@pytest.fixture(scope="module")
def cast(model, checkpoint, accel_dtype, request):
    log("cast", in_effect(), accel_dtype)
    request.addfinalizer(lambda: log("free", in_effect()))
    return model, accel_dtype

@pytest.fixture
def batch():
    return in_effect()

@pytest.mark.parametrize("size", [1, 2])
def test_it(size, batch, cast, accel_dtype):
    assert cast == (batch, accel_dtype)
"""


def test_dtypes_vary_within_a_backend_and_only_fixtures_that_need_it_have_it_in_effect(pytester):
    source = LOG + MODEL.format(scope="session") + LAYERS
    run_on_two(pytester, source, "--accel-dtype=float32,float16").assert_outcomes(passed=8)
    assert logged(pytester) == [
        *("build cpu", "load None", "cast cpu torch.float32", "free cpu", "cast cpu torch.float16", "free cpu"),
        *("drop cpu", "build portable", "cast portable torch.float32", "free portable"),
        *("cast portable torch.float16", "free portable", "unload None", "drop portable"),
    ]


def test_a_narrower_fixture_does_not_cut_short_the_life_of_a_sessions(pytester):
    pytester.makeconftest(LOG + MODEL.format(scope="session"))
    pytester.makepyfile(test_other="def test_other(model): assert model == 'cpu'")
    source = """
        import pytest
        @pytest.fixture(scope="module")
        def near(accel_device): return accel_device
        def test_near(near): assert near.type == "cpu"
        def test_both(near, model): assert model == "cpu"
    """
    run_on_two(pytester, source, devices="cpu").assert_outcomes(passed=3)
    assert logged(pytester) == ["build cpu", "drop cpu"]


BROKEN = """
@pytest.fixture(scope="module")
def early(accel_backend):
    assert accel_backend.name == "portable"

@pytest.fixture(scope="module")
def late(accel_backend):
    yield
    assert accel_backend.name == "cpu"

def test_early(early): pass

class TestLate:
    def test_late(self, late): pass
"""


def test_a_fixture_that_fails_leaves_no_backend_in_effect(pytester):
    pytester.makepyfile(test_last=LOG + "def test_last(): assert in_effect() is None")
    run_on_two(pytester, LOG + BROKEN).assert_outcomes(passed=4, errors=2)


OWN_PARAMETERS = """
import torch

@pytest.fixture(scope="module")
def cast(accel_dtype):
    return accel_dtype

@pytest.mark.parametrize("accel_backend", ["portable", "reference"], indirect=True)
def test_indirect(model, accel_backend):
    assert model == in_effect() == accel_backend.name

def test_selected(cast, accel_dtype, accel_device):
    assert cast == accel_dtype

@pytest.mark.parametrize("accel_dtype", [torch.int8], scope="module")
def test_direct(cast, accel_dtype):
    assert cast == torch.int8

def test_selected_again(cast):
    assert cast == torch.float32

class TestOverride:
    @pytest.fixture(scope="class")
    @staticmethod
    def accel_device(accel_device, accel_backend):
        return in_effect()

    def test_it(self, accel_device):
        assert accel_device == in_effect() != None

def test_plain():
    assert in_effect() is None
"""


def test_a_fixture_follows_the_tests_own_parameters_and_overrides(pytester):
    source = LOG + MODEL.format(scope="module") + OWN_PARAMETERS
    run_on_two(pytester, source, "--accel-dtype=float32").assert_outcomes(passed=9)


UNSHARED = """
@pytest.fixture(scope="module", params="xy")
def data(request):
    log(request.module.__name__, request.param, in_effect())

def test_a(data, accel_device): pass

@pytest.mark.parametrize("accel_backend", ["cpu", "portable"], indirect=True)
def test_b(accel_backend): pass
"""


def test_tests_that_share_no_device_keep_their_order_and_their_fixtures(pytester):
    pytester.makepyfile(test_other=LOG + UNSHARED.replace("test_a", "test_c").replace("test_b", "test_d"))
    expected = [
        name
        for first, second in ("ab", "cd")
        for start in (f"test_{first}[x-", f"test_{first}[y-", f"test_{second}[")
        for name in (f"{start}cpu]", f"{start}portable]")
    ]
    assert list(outcomes(run_on_two(pytester, LOG + UNSHARED))) == expected
    assert logged(pytester) == ["test_it x None", "test_it y None", "test_other x None", "test_other y None"]


OVERRIDES = """
import torch

@pytest.fixture(scope="session")
def accel_device():
    return torch.device("meta")

@pytest.fixture(params=[torch.int8], ids=["int8"])
def accel_dtype(request):
    return request.param

def test_it(model, accel_backend, accel_dtype):
    assert (model, in_effect(), accel_dtype) == (None, accel_backend.name, torch.int8)
"""


def test_a_users_own_device_and_dtypes_replace_ours(pytester):
    result = run_on_two(pytester, LOG + MODEL.format(scope="module") + OVERRIDES)
    assert outcomes(result) == {"test_it[int8-cpu]": "PASSED", "test_it[int8-portable]": "PASSED"}
    assert logged(pytester) == ["build None", "drop None"]


def test_a_device_that_is_asked_for_too_late_is_an_error_with_the_remedy(pytester):
    result = run_on_two(pytester, "def test_it(request): request.getfixturevalue('accel_device')")
    result.assert_outcomes(failed=1)
    assert "name accel_backend as an argument of the test" in result.stdout.str()
