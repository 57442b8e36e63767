"""`accelops verify --model`."""

import json
import shlex
import sys
from xml.etree import ElementTree

import pytest
from samples import python

ZOO = """
import os, random, sys
import torch
from torch import nn

class Off(nn.Tanh):
    def forward(self, x):
        return x.tanh() * (1.01 if x.dtype == torch.float16 else 1)

class Crashing(nn.Module):
    def forward(self, x):
        os.abort()

def good():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(32, 8) + random.random()

def faulty():
    return nn.Sequential(nn.Linear(8, 8), Off(), nn.Linear(8, 8)), torch.randn(32, 8)

def crashing():
    return Crashing(), torch.ones(3)

x, bilinear = torch.randn(4, 3), nn.Bilinear(3, 3, 2)
flat = lambda: (bilinear, x, x)
positional = lambda: (bilinear, (x, x))
by_name = lambda: (bilinear, {"input1": x, "input2": x})
both = lambda: (bilinear, [x], {"input2": x})
alone = lambda: nn.Linear(2, 2)
raising = lambda: 1 / 0
leaving = lambda: sys.exit(0)
training = lambda: (nn.Dropout(), x)
misshapen = lambda: (nn.Linear(2, 2), x)
"""


@pytest.fixture(autouse=True)
def _zoo(tmp_path, monkeypatch):
    (tmp_path / "zoo.py").write_text(ZOO)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("zoo", None)


def results(command, tmp_path, *arguments):
    code, out, _ = command("verify", "--device", "cpu", "--json", "report.json", *arguments)
    return code, out, json.loads((tmp_path / "report.json").read_text())["results"]


def test_a_model_runs_in_three_dtypes_and_under_autocast_with_the_same_inputs_each_time(command, tmp_path):
    code, out, found = results(command, tmp_path, "--model", "zoo:good")
    assert code == 0
    assert "PASS: 5 agree" in out
    assert [(each["backend"], each["op"], each["case"], each["dtype"]) for each in found] == [
        *(("cpu", "zoo:good", "by-layer", dtype) for dtype in ("float32", "float16", "bfloat16")),
        *(("cpu", "zoo:good", "by-layer-autocast", dtype) for dtype in ("float16", "bfloat16")),
    ]
    assert all(0 < each["tensors"][0]["tolerance_share"] < 1 for each in found)
    assert found[3]["tensors"][0]["max_abs_error"] > 100 * found[0]["tensors"][0]["max_abs_error"]
    again = [results(command, tmp_path, "--model", "zoo.py:good", "--seed", seed)[2][0] for seed in (0, 1)]
    assert again[0]["inputs_sha256"] == found[0]["inputs_sha256"] != again[1]["inputs_sha256"]


def test_a_faulty_layer_is_named_in_every_report_and_its_command_repeats_it(command, tmp_path):
    code, out, found = results(command, tmp_path, "--model", "zoo:good", "zoo:faulty", "--junit", "report.xml")
    assert code == 1
    assert "MISMATCH cpu zoo:faulty float16 by-layer: first in 1 (Off): output[" in out
    failures = [each.get("message") for each in ElementTree.parse(tmp_path / "report.xml").iter("failure")]
    assert [message[:16] for message in failures] == ["first in 1 (Off)"] * 2
    code, out, _ = command("report", "report.json")
    assert code == 1
    assert "first in 1 (Off)" in out
    words = shlex.split(next(each["repeat"] for each in found if each["status"] == "mismatch"))
    code, out, _ = command(*words[words.index("verify") :])
    assert code == 1
    assert "0 agree, 1 mismatch" in out


def test_operators_run_beside_a_model_if_they_are_named(command, tmp_path):
    arguments = "--model", "zoo:good", "--op", "correlation", "--case", "ragged", "by-layer", "--dtype", "float64"
    code, _, found = results(command, tmp_path, *arguments, "--require", "portable")
    assert code == 0
    assert {(each["op"], each["backend"]) for each in found} == {
        *(("correlation", backend) for backend in ("cpu", "portable", "reference")),
        *(("zoo:good", backend) for backend in ("cpu", "portable")),
    }


@pytest.mark.parametrize("function", ["flat", "positional", "by_name", "both"])
def test_the_inputs_come_in_any_usual_form(command, function):
    assert command("verify", "--model", f"zoo:{function}", "--dtype", "float32")[0] == 0


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_package:good", "No module named 'no_such_package'"),
        ("no_such_file.py:good", "no_such_file.py"),
        ("json.py:good", "the name 'json' is taken by"),
        ("zoo:absent", "has no attribute 'absent'"),
        ("zoo:bilinear", "it is a Bilinear; name a function"),
        ("zoo:alone", "it returned a Linear that is not a model and its inputs; return `model, x`"),
        ("zoo:raising", "ZeroDivisionError: division by zero (at "),
        ("zoo:leaving", "SystemExit"),
        ("zoo:training", "draws random numbers; call .eval()"),
        ("zoo:misshapen", "shapes cannot be multiplied"),
    ],
)
def test_a_model_that_cannot_run_is_an_error_with_its_cause(command, tmp_path, name, message):
    (tmp_path / "json.py").write_text(ZOO)
    code, out, _ = command("verify", "--model", name, "--dtype", "float32")
    assert code == 2
    assert message in out


def test_a_selection_that_leaves_the_model_out_is_refused(command, capsys):
    code, _, err = command("verify", "--model", "zoo:good", "--op", "correlation", "--case", "ragged")
    assert code == 2
    assert "leave --model nothing to run" in err
    with pytest.raises(SystemExit):
        command("verify", "--model", "zoo")
    assert "'zoo' names no function; pass package.module:function" in capsys.readouterr().err


def test_a_crash_in_a_model_is_named_and_a_later_run_of_the_operators_does_not_clear_it(command, tmp_path):
    process = python("-m", "accelops", "verify", "--model", tmp_path / "zoo.py:crashing", "--json", f"{tmp_path}/a/")
    assert process.returncode == 2
    assert "zoo.py:crashing by-layer float32 on cpu" in process.stdout
    assert command("verify", "--op", "correlation", "--case", "ragged", "--json", "b.json")[0] == 0
    code, out, _ = command("report", "a", "b.json")
    assert code == 2
    assert "zoo.py:crashing" in out
