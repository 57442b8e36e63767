"""`accelops bench` compares like with like, and reports what it measured. No test here depends on a time."""

import json
import re
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
import torch
from samples import OPERATORS, as_users_call, drawn, named, python, results

from accelops._benchmark.measure import peak_bytes
from accelops._benchmark.rows import Bench, time_choices
from accelops._benchmark.steps import second_order, steps
from accelops.extend import Extent
from accelops.testing._sample import draw

PEERS = [(op, row, peer) for op in OPERATORS.values() for row in op.suite.rows for peer in op.suite.peers]
PEERS = [(op, row, peer) for op, row, peer in PEERS if peer.requires in ("torch", "spatial_correlation_sampler")]


@pytest.mark.parametrize(("op", "row", "peer"), PEERS, ids=[f"{row.name}-{peer.name}" for _, row, peer in PEERS])
def test_a_peer_computes_what_the_row_does(op, row, peer):
    if not find_spec(peer.requires):
        pytest.skip(f"{peer.requires} is not installed")
    shrinks = op.name in ("filtered_lrelu", "flow_lookup")  # Their rows crop or pool.
    extent = Extent(1, 2, 14, 15) if shrinks else Extent(2, 16, 7, 9)
    sample = draw(op, row.replace(extent=extent, large=False), torch.float64, 0)
    expected = sample.results(sample.definition(torch.float64))

    def by(function):
        return sample.results(lambda operands: sample.named(sample.arguments(operands).apply(function)))

    torch.testing.assert_close(by(op.suite.timed_once), expected)
    with torch.compiler.set_stance("force_eager"):
        torch.testing.assert_close(by(peer.run), expected if op.suite.timed_calls == 1 else by(op.suite.timed))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "row"), [("dcnv3", "detection"), ("dcnv4", "detection"), ("ms_deform_attn", "rt-detr")]
)
def test_the_sampling_peer_is_right_in_half_on_a_map_past_16_bit_offsets(name, row, dtype):
    op = OPERATORS[name]
    row = next(each for each in op.suite.rows if each.name == row)
    _, *inputs = drawn(op, row.replace(extent=row.extent._replace(batch=1)), dtype, 0)
    theirs = op.suite.peers[0].run(*op.filled(inputs), row.options)
    torch.testing.assert_close(theirs, as_users_call(op, row)(*inputs), rtol=torch.finfo(dtype).eps, atol=1e-3)


ORIGINALS = {  # Each has cases whose options differ, so that two of them in each other's place would show.
    "spatial_correlation_sampler": ["rectangular"],
    "DCNv3": ["rectangular", "strided"],
    "DCNv4": ["rectangular", "strided", "kernel5"],
    "MultiScaleDeformableAttention": ["plain"],
    "dynamicconv_cuda": ["centred", "look-ahead"],
    "depthwise_conv2d_implicit_gemm": ["7x7"],
}


@pytest.mark.parametrize(("module", "name"), [(module, name) for module in ORIGINALS for name in ORIGINALS[module]])
def test_an_original_extension_is_called_as_its_own_package_does(stand_ins, monkeypatch, module, name):
    """The stand-ins take the originals' arguments, as `test_stand_ins.py` shows with their callers' own calls."""
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.1")
    op, peer = next((op, peer) for op in OPERATORS.values() for peer in op.suite.peers if peer.requires == module)
    case = named(op, name)
    grad_output, *inputs = drawn(op, case, torch.float64, 0)
    theirs = results(lambda *x: peer.run(*op.filled(x), case.options), grad_output, inputs)
    expected = op.reference_results(grad_output, *inputs, options=case.options, precision=torch.float64)
    torch.testing.assert_close(theirs, expected)


def test_an_accelerators_batch_is_copies_of_the_rows(operator):
    case = operator.suite.tiny.case
    bench = Bench(operator, case, torch.float32, torch.device("cpu"), 0)
    whole = bench.sample(case.replace(extent=case.extent._replace(batch=16 * case.extent.batch)))
    assert [each.shape for each in bench.sample(case, copies=16).tensors] == [each.shape for each in whole.tensors]


@pytest.mark.parametrize(
    "step", [s for s in steps() if not re.search("dense|detection|second-order", s.name)], ids=lambda step: step.name
)
def test_both_sides_of_a_step_compute_the_same(step):
    ours, peer = step.build(torch.float64, torch.device("cpu"))
    for _ in range(2):
        torch.testing.assert_close(ours(), peer())


@pytest.mark.parametrize("name", ["upfirdn2d", "bias_act", "filtered_lrelu"])
def test_both_sides_of_a_second_order_step_compute_the_same(name):
    row = OPERATORS[name].suite.rows[0].replace(extent=Extent(1, 2, 14, 15))
    ours, peer = second_order(OPERATORS[name], row, torch.float64, torch.device("cpu"))
    torch.testing.assert_close(ours(), peer())


def test_each_choice_is_timed_flipped_beside_the_usual_way(monkeypatch):
    class Backend:
        @contextmanager
        def choosing(self, *flipped):
            self.flipped = flipped
            yield {"wide": False, "fused": True}

    def seconds(contenders, device):
        return [{(): 2.0, ("wide",): 1.0, ("fused",): 6.0}[each() and seen[-1]] for each in contenders]

    backend, seen = Backend(), []
    monkeypatch.setattr("accelops._benchmark.measure.seconds", seconds)
    choices = time_choices(lambda: seen.append(backend.flipped), backend, torch.device("cpu"))
    assert [(each["name"], each["usually"], each["ratio"]) for each in choices] == [
        ("wide", False, 0.5),
        ("fused", True, 3.0),
    ]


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
    (tiny,) = report["overhead"]
    assert tiny["op"] == "correlation"
    assert tiny["step_ratio"] == pytest.approx(tiny["step_seconds"] / tiny["conv2d_step_seconds"])
    assert report["limits"].keys() == {"bytes_per_second", "operations_per_second", "cache_bytes_per_second"}


def test_only_a_samplers_rows_are_limited_by_loads_from_the_cache():
    limits = dict.fromkeys(["bytes_per_second", "operations_per_second", "cache_bytes_per_second"], 1.0)

    def least(name):
        operator = OPERATORS[name]
        bench = Bench(operator, operator.suite.tiny.case, torch.float32, torch.device("cpu"), seed=0)
        return bench.least_seconds([bench.sample(bench.row).plan()], limits)

    assert least("dcnv3")["cache"] == 8 * 8 * 9 * 4 * 4 * 4  # pixels, taps, corners, channels and bytes
    assert "cache" not in least("correlation")
