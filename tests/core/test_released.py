"""What users of a release have stored or written keeps working. `released/README.md` describes the files."""

import copy
import json
import pickle

import pytest
import torch
from samples import OPERATORS, ROOT, plugin, python
from torch.testing import assert_close

from accelops._core.audit import audit as audited

RELEASED = ROOT / "tests/released"
each_release = pytest.mark.parametrize("release", sorted(path.parent.name for path in RELEASED.glob("*/layers.pt")))


@each_release
def test_pickled_layers_run_our_kernels_and_can_be_saved_again(release, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED)
    records = torch.load(RELEASED / release / "layers.pt", weights_only=False)
    assert len(records) >= 18
    for name, (layer, inputs, expected) in records.items():
        for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            with audited() as audit:
                assert_close(twin(*inputs), expected, msg=lambda fault, name=name: f"{name}: {fault}")
            assert audit.kernels, name


@each_release
def test_an_exported_program_runs_forward_and_backward(release):
    if torch.__version__ < "2.13":
        pytest.skip("torch does not load a program from a later version of itself")
    x, expected = torch.load(RELEASED / release / "program-results.pt")
    outputs = torch.export.load(RELEASED / release / "program.pt2").module()(x.requires_grad_())
    assert_close(outputs, expected)
    assert all(torch.autograd.grad(output.sum(), x, retain_graph=True)[0].any() for output in outputs)


def test_another_packages_backend_passes_verify(tmp_path):
    plugin(tmp_path, "vendor", (RELEASED / "their_backend.py").read_text(), "accelops.backends", "vendor:Vendor")
    arguments = "--backend", "vendor", "--case", "shuffled-strides,plain", "--json", tmp_path / "report.json"
    process = python("-m", "accelops", "verify", *arguments, PYTHONPATH=str(tmp_path))
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert {result["op"] for result in results if result["status"] == "pass"} == set(OPERATORS)
