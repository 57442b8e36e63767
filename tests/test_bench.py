"""`accelops bench` compares like with like, and reports what it measured. No test here depends on a time."""

import json
import re
import sys
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from samples import python, results

from accelops._arguments import parse_options
from accelops._cases import Extent
from accelops._dispatch import OPERATORS
from accelops.cli._bench import _Bench
from accelops.cli._main import main
from accelops.cli._measure import peak_bytes
from accelops.cli._steps import STEPS
from accelops.testing import _inputs

PEERS = [(op, row, peer) for op in OPERATORS.values() for row in op.rows for peer in op.peers]
PEERS = [(op, row, peer) for op, row, peer in PEERS if peer.requires in ("torch", "spatial_correlation_sampler")]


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "row"), [("dcnv3", "detection"), ("dcnv4", "detection"), ("ms_deform_attn", "rt-detr")]
)
def test_the_sampling_peer_is_right_in_half_on_a_map_past_16_bit_offsets(name, row, dtype):
    op = OPERATORS[name]
    row = next(each for each in op.rows if each.case.name == row)
    _, *inputs = _inputs.draw(op, replace(row.case, extent=row.case.extent._replace(batch=1)), dtype, 0)
    theirs = op.peers[0].run(*op.filled(inputs), row.case.options)
    torch.testing.assert_close(theirs, row.call(*inputs), rtol=torch.finfo(dtype).eps, atol=1e-3)


def _stand_in(name, tensors, options):
    """The reference's output and gradients, for a module that takes the place of an original extension."""
    op = OPERATORS[name]
    assert all(tensor.is_contiguous() for tensor in tensors)
    return op.reference_results(*tensors, options=parse_options(op.options, **options), precision=torch.float64)


def _dcnv3(input, offset, mask, kh, kw, sh, sw, ph, pw, dh, dw, groups, depth, scale, grad, step, remove_center):
    assert (groups * depth, step) == (input.shape[3], 256)
    options = {"kernel_size": (kh, kw), "stride": (sh, sw), "padding": (ph, pw), "dilation": (dh, dw)}
    options |= {"groups": groups, "offset_scale": scale, "remove_center": remove_center}
    return _stand_in("dcnv3", [grad, input, offset, mask], options)


def _fairseq(grad, padding_l, x, weights):
    tensors = [tensor.movedim(-1, 0).contiguous() for tensor in (grad, x, weights)]
    return [each.movedim(0, -1) for each in _stand_in("dynamic_conv1d", tensors, {"padding_l": padding_l})]


ORIGINALS = {
    "DCNv3": SimpleNamespace(
        dcnv3_forward=lambda *args: _dcnv3(*args[:-2], args[0], *args[-2:])[0],
        dcnv3_backward=lambda *args: _dcnv3(*args)[1:],
    ),
    "dynamicconv_cuda": SimpleNamespace(
        forward=lambda x, weights, padding_l: _fairseq(x, padding_l, x, weights)[:1],
        backward=lambda *args: _fairseq(*args)[1:],
    ),
    "depthwise_conv2d_implicit_gemm": SimpleNamespace(
        DepthWiseConv2dImplicitGEMM=lambda c, k: torch.nn.Conv2d(c, c, k, padding="same", groups=c, bias=False)
    ),
}


@pytest.mark.parametrize("module", ORIGINALS)
def test_an_original_extension_is_called_as_its_own_package_does(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, ORIGINALS[module])
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.1")
    op, peer = next((op, peer) for op in OPERATORS.values() for peer in op.peers if peer.requires == module)
    row = op.rows[-1]
    grad_output, *inputs = _inputs.draw(op, replace(row.case, extent=Extent(2, 16, 7, 9)), torch.float64, 0)
    theirs = results(lambda *x: peer.run(*op.filled(x), row.case.options), grad_output, inputs)
    torch.testing.assert_close(theirs, results(row.call, grad_output, inputs))


def test_an_accelerators_batch_is_copies_of_the_rows(operator):
    bench, case = _Bench(operator, operator.tiny, torch.float32, torch.device("cpu"), 0), operator.tiny.case
    whole = bench.tensors(replace(case, extent=case.extent._replace(batch=16 * case.extent.batch)))
    assert [tensor.shape for tensor in bench.tensors(case, copies=16)] == [tensor.shape for tensor in whole]


def test_an_emulator_is_never_timed(capsys):
    assert main(["bench", "--backend", "cuda-emulated"]) == 2
    assert "is emulated, so its times say nothing of a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    "step", [s for s in STEPS if not re.search("dense|detection", s.name)], ids=lambda step: step.name
)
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
