"""Another package's operators and backends, as the commands and the pytest plugin find them."""

import json
import re

import pytest
from samples import ROOT, plugin, python

GROUP = "accelops.operators"
THEIRS = """
from torch import Tensor
from accelops.extend import Case, operator

@operator("theirs::plain")
def plain(x: Tensor) -> Tensor:
    return x.tanh()

@operator("theirs::tuned")
def tuned(x: Tensor, gain: float = 2.0) -> Tensor:
    return x * gain

@operator("theirs::unchecked")
def unchecked(x: Tensor) -> Tensor:
    return x

plain.cases([Case("small", x=(3, 4))])
tuned.cases([Case("small", x=(3, 4), gain=3.0)])
tuned.kernel("portable")(lambda x, gain: x * GAIN)
"""
QUICK = "--backend", "cpu", "--dtype", "float32"


@pytest.fixture
def accelops(tmp_path):
    """Runs a command beside the packages in the test's folder, and gives the process and its report."""

    def run(*arguments, **environment):
        report = tmp_path / "report.json"
        process = python("-m", "accelops", *arguments, "--json", report, PYTHONPATH=str(tmp_path), **environment)
        return process, json.loads(report.read_text())

    return run


@pytest.fixture
def theirs(tmp_path):
    plugin(tmp_path, "theirs", THEIRS.replace("GAIN", "gain"), GROUP, "theirs")


def test_verify_and_the_reports_say_which_kernel_ran(theirs, accelops, tmp_path):
    process, report = accelops("verify", *QUICK, "--op", "theirs::*", "--junit", tmp_path / "report.xml")
    assert process.returncode == 0, process.stdout + process.stderr
    ran = {each["op"]: each["kernels"][:1] for each in report["results"] if each["case"] in ("small", "-")}
    assert ran == {
        "theirs::plain": ["cpu:definition_of_theirs::plain"],
        "theirs::tuned": ["portable:theirs::tuned"],
        "theirs::unchecked": [],
    }
    assert re.search("theirs::tuned .* pass +definition, portable", process.stdout)
    assert "SKIPPED on cpu, in theirs::unchecked: it has no case" in process.stdout
    assert "backend 'cpu' has no kernel for theirs::tuned" in process.stderr
    assert 'name="small[float32] (definition) (portable)"' in (tmp_path / "report.xml").read_text()
    merged = python("-m", "accelops", "report", tmp_path / "report.json")
    assert merged.returncode == 0, merged.stderr
    assert re.search(
        r"lack a kernel of the backend's own(.|\n)*cpu +theirs::tuned +definition, portable", merged.stdout
    )


def test_under_strict_a_missing_kernel_is_an_error(theirs, accelops):
    process, report = accelops("verify", *QUICK, "--op", "plain,tuned", "--case", "small", ACCELOPS_STRICT="1")
    assert process.returncode == 2
    assert [each["status"] for each in report["results"]] == ["pass", "error"]


def test_a_wrong_kernel_fails_verify_with_a_command_that_repeats_it(accelops, tmp_path):
    plugin(tmp_path, "theirs", THEIRS.replace("GAIN", "2"), GROUP, "theirs")
    process, report = accelops("verify", *QUICK, "--case", "small", "--dump", tmp_path / "dumps")
    assert process.returncode == 1
    assert "--op theirs::tuned --dtype float32 --case small" in report["results"][-1]["repeat"]
    assert len(list(tmp_path.glob("dumps/*.pt"))) == 1


@pytest.mark.slow
def test_bench_times_the_definition_beside_it(theirs, accelops):
    process, report = accelops("bench", "--backend", "portable", "--op", "theirs::*", "--no-compile")
    assert process.returncode == 0, process.stderr
    assert [(each["op"], each["peers"][0]["name"]) for each in report["results"][::2]] == [
        ("theirs::plain", "definition"),
        ("theirs::tuned", "definition"),
    ]
    assert all(each["peers"][0]["ratio"] > 0 for each in report["results"])


BROKEN = {
    "raising": ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
    "exiting": ("raise SystemExit(3)", "SystemExit: 3"),
    "idle": ("", "LookupError: it defines no operator"),
    "miscased": (THEIRS.replace("theirs::", "miscased::").replace("gain=3.0", "gain='3'"), "TypeError: gain is '3'"),
}


@pytest.fixture
def broken(tmp_path):
    for name, (source, _) in BROKEN.items():
        plugin(tmp_path, name, source, GROUP, name)
    return [f"the operators of {name} ({name}) failed to load: {BROKEN[name][1]}" for name in sorted(BROKEN)]


def test_a_package_that_fails_to_load_is_named_and_stops_no_other(theirs, broken, accelops):
    process, report = accelops("verify", *QUICK, "--case", "small,ragged")
    assert process.returncode == 2
    assert [problem[: len(start)] for problem, start in zip(report["problems"], broken, strict=True)] == broken
    assert {each["op"] for each in report["results"] if each["status"] == "pass"} == {
        "correlation",
        "theirs::plain",
        "theirs::tuned",
    }


def test_doctor_lists_each_operators_path(theirs, broken, accelops):
    process, report = accelops("doctor", ACCELOPS_BACKEND="cpu")
    assert (process.returncode, len(report["problems"])) == (2, len(broken))
    paths = {each["name"]: (each["forward"], each["backward"]) for each in report["operators"]}
    assert paths["dcnv3"] == paths["conv2d_gradfix"] == ("kernel", "kernel")
    assert (paths["theirs::plain"], paths["theirs::tuned"]) == (("definition",) * 2, ("portable", "definition"))
    assert re.search("theirs::tuned +portable +definition", process.stdout)


def test_the_fixture_gives_each_operator_and_fails_for_a_broken_package(theirs, tmp_path, pytester, monkeypatch):
    plugin(tmp_path, "raising", BROKEN["raising"][0], GROUP, "raising")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    pytester.makepyfile("def test_it(accel_operator): assert accel_operator.function")
    result = pytester.runpytest_subprocess("-v", "--accel-op", "theirs::*,dcnv3")
    result.assert_outcomes(passed=4, errors=1)
    result.stdout.fnmatch_lines(["*test_it?theirs::tuned? PASSED*", "*No module named 'no_such_module'*"])


def test_importing_accelops_loads_no_other_package(broken, tmp_path):
    script = "import accelops, sys; assert not {'idle', 'accelops.ops._dcnv3.cases'} & set(sys.modules)"
    process = python("-c", script, PYTHONPATH=str(tmp_path))
    assert process.returncode == 0, process.stderr


BACKEND = """
import torch
from accelops.extend import Backend

class Doubler(Backend):
    name, device = "doubler", torch.device("cpu")

    def supports(self, plan):
        return plan.operator.name == "theirs::tuned" and not plan.backward

    def run(self, plan, inputs):
        (output,) = plan.allocate()
        return [torch.mul(inputs[0], plan.options.gain, out=output)], "one_product"
"""


def test_a_function_may_make_the_backend(tmp_path):
    source = (ROOT / "tests/released/their_backend.py").read_text() + "def make(): return Vendor()"
    plugin(tmp_path, "vendor", source, "accelops.backends", "vendor:make")
    process = python(
        "-c", "import accelops; print(accelops.backend())", PYTHONPATH=str(tmp_path), ACCELOPS_BACKEND="vendor"
    )
    assert process.stdout == "<accelops backend 'vendor' on cpu, hardware>\n", process.stderr


@pytest.mark.parametrize("first", ["doubler", "accelops"])
def test_a_backend_on_the_public_names_serves_another_packages_operator(theirs, tmp_path, first):
    plugin(tmp_path, "doubler", BACKEND, "accelops.backends", "doubler:Doubler")
    script = f"import {first}, accelops.testing, theirs; accelops.testing.check_operator(theirs.tuned, 'doubler')"
    process = python("-c", script, PYTHONPATH=str(tmp_path), ACCELOPS_STRICT="1")
    assert process.returncode == 0, process.stderr


def test_a_backend_of_the_first_release_is_not_asked_for_an_operator_that_it_cannot_know(theirs, accelops, tmp_path):
    source = (ROOT / "tests/released/their_backend.py").read_text()
    plugin(tmp_path, "vendor", source, "accelops.backends", "vendor:Vendor")
    process, report = accelops("verify", "--backend", "vendor", "--op", "tuned", "--case", "small")
    assert process.returncode == 0, process.stdout
    assert report["results"][0]["kernels"][0] == "portable:theirs::tuned"
