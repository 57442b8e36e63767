"""The scripts in `examples/`, and the README's."""

import re
import runpy

import torch
from samples import ROOT


def printed(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    return capsys.readouterr().out


def test_the_shift_is_recovered(capsys):
    assert printed("recover_a_shift", capsys) == "shift: dy=3, dx=-2\n"


def test_the_beams_equal_the_whole_sequence(capsys):
    assert float(printed("decode_with_a_beam", capsys).split()[-1]) < 1e-5


def test_the_penalty_falls(capsys):
    first, second, third = (float(line.split()[-1]) for line in printed("r1_penalty", capsys).splitlines())
    assert first > second > third > 0


def test_the_readmes_code_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(code, names := {})
    assert names["volume"].shape == torch.Size([1, 9, 9, 48, 64])
