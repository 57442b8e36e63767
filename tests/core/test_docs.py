"""The reference and the tutorial say what the product does."""

import doctest
import re
import runpy
from importlib import import_module

import pytest
import torch
from samples import OPERATORS, ROOT

import accelops

SCRIPT = runpy.run_path(str(ROOT / "ci/reference.py"))
PUBLIC = [(module, *each) for module in map(import_module, SCRIPT["MODULES"]) for each in SCRIPT["documented"](module)]
EXAMPLE = ROOT / "examples/softgate"
TUTORIAL = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def assert_runs(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names | {"__name__": "example"}, name, None, 0)
    report = []
    assert not doctest.DocTestRunner().run(test, out=report.append).failed, "".join(report)


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def patched(text, diff):
    before, after = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
    assert text.count(before) == 1
    return text.replace(before, after)


def test_the_reference_is_current():
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == SCRIPT["reference"](), "run `make reference`"


def test_every_public_name_has_a_docstring():
    assert len(PUBLIC) > 80
    assert [path for _, path, value in PUBLIC if not value.__doc__] == []


def test_the_examples_of_the_reference_run(stand_ins):
    examples = [each for each in PUBLIC if ">>>" in each[2].__doc__]
    assert len(examples) >= 20
    for module, path, value in examples:
        names = vars(accelops.extend) | vars(module) | {"accelops": accelops, "torch": torch, "Tensor": torch.Tensor}
        assert_runs(value.__doc__, path, names)


def test_the_tutorial_spells_out_the_example_package():
    definition, exports, cases, test, kernels = blocks("python")
    with_sources, with_data = blocks("diff")
    assert "\n\n".join([patched(definition, with_sources), cases, kernels]) == (EXAMPLE / "softgate/ops.py").read_text()
    assert exports == (EXAMPLE / "softgate/__init__.py").read_text()
    assert test == (EXAMPLE / "tests/test_softgate.py").read_text()
    assert [patched(each, with_data) for each in blocks("toml")] == [(EXAMPLE / "pyproject.toml").read_text()]
    assert "\n".join(blocks("cuda")) == (EXAMPLE / "softgate/soft_gate.cu").read_text()


def test_the_tutorials_session_runs(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    (session,) = blocks("pycon")
    assert_runs(session, "tutorial", {})


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub("(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_the_health_check_has_a_case_of_each_operator():
    page = (ROOT / "docs/cluster.md").read_text(encoding="utf-8")
    names = re.search(r"timeout \d+ accelops verify --case (.*?) --", page)[1].split()
    assert [name for name, each in OPERATORS.items() if not any(case.name in names for case in each.suite.cases)] == []
