"""`accelops bench` compares like with like, and reports what it measured. No test here depends on a time."""

import json
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from samples import python, results

from accelops._cases import Extent
from accelops._dispatch import OPERATORS
from accelops.cli._measure import peak_bytes
from accelops.cli._steps import STEPS
from accelops.testing import _inputs

PEERS = [(op, row, peer) for op in OPERATORS.values() for row in op.rows for peer in op.peers]


@pytest.mark.parametrize(("op", "row", "peer"), PEERS, ids=[f"{row.case.name}-{peer.name}" for _, row, peer in PEERS])
def test_a_peer_computes_what_the_row_does(op, row, peer):
    if not find_spec(peer.requires):
        pytest.skip(f"{peer.requires} is not installed")
    case = replace(row.case, extent=Extent(2, 16, 7, 9), large=False)
    grad_output, *inputs = _inputs.draw(op, case, torch.float64, 0)
    expected = op.reference_results(grad_output, *inputs, options=case.options, precision=torch.float64)
    torch.testing.assert_close(results(row.call, grad_output, inputs), expected)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(
            results(lambda *x: peer.run(*op.filled(x), case.options), grad_output, inputs), expected
        )


@pytest.mark.parametrize("step", [s for s in STEPS if "dense" not in s.name], ids=lambda step: step.name)
def test_both_sides_of_a_step_compute_the_same(step):
    ours, peer = step.build(torch.float64, torch.device("cpu"))
    for _ in range(2):
        torch.testing.assert_close(ours(), peer())


def test_peak_memory_counts_temporaries_and_results():
    def work():
        torch.empty(3000, dtype=torch.uint8)
        return [torch.empty(2000, dtype=torch.uint8) for _ in range(2)]

    assert peak_bytes(work, torch.device("cpu")) == 4000


def test_the_report_holds_both_sides_of_each_ratio(tmp_path):
    arguments = "--backend", "cpu", "--row", "pwc-level4", "--no-compile", "--scaling"
    process = python("-m", "accelops", "bench", *arguments, "--json", tmp_path / "bench.json")
    assert process.returncode == 0, process.stderr
    report = json.loads((tmp_path / "bench.json").read_text())
    assert (report["format"], report["version"]) == ("accelops-bench", 1)
    assert [record["pass"] for record in report["results"]] == ["forward", "forward+backward"]
    for record, mean in zip(report["results"], report["means"], strict=True):
        peer = record["peers"][0]
        assert peer["ratio"] == pytest.approx(peer["seconds"] / record["seconds"]) == mean["ratio"]
        assert f"{peer['ratio']:.2f}x" in process.stdout
    assert report["results"][0]["peak_bytes"] == 4 * 81 * 24 * 28 * 4
    assert [record["memory"] for record in report["scaling"]] == [10, 10]
    assert [record["op"] for record in report["overhead"]] == ["correlation"]
