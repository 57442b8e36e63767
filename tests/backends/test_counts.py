"""The emulators' counts equal what can be worked out by hand, and `accelops bench` sets them against the least."""

import ctypes
import json

import pytest
import torch
from samples import OPERATORS, ROOT
from torch.utils.flop_counter import FlopCounterMode

from accelops._benchmark import costs
from accelops._benchmark.rows import Bench, laid_out
from accelops.cli._main import main
from accelops_backends.builder._cache import cached
from accelops_backends.emulated import _target
from accelops_backends.emulated._control import Control

pytestmark = pytest.mark.skipif(_target.is_clang(), reason="counting needs GCC")
emulated = pytest.mark.accel("*-emulated")
one_emulator = pytest.mark.accel("cuda-emulated")


@pytest.fixture(scope="module")
def launch(accel_backend):
    source = ROOT / "tests/cuda/emulator/counts.cu"
    (path,) = cached([_target.user_target("libcounts.so", [source], accel_backend.warp)])
    control, symbols = Control(path), ctypes.CDLL(str(path))

    def launch(name, step, checks="basic", multiprocessors=None):
        x, y = torch.ones(8192), torch.zeros(8192)
        control.checks(checks)
        control.forget()
        for tensor in x, y:
            control.allow(tensor.data_ptr(), tensor.nbytes)
        with control.counting(multiprocessors) as launches:
            getattr(symbols, f"run_{name}")(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), step)
        (only,) = launches
        return only

    launch.control = control
    return launch


# 64 threads are two warps or one wavefront. A sector has 8 floats, and a pass takes 4 sectors.
BY_HAND = [
    ("strided_read", 1, {"sectors_read": 16, "sectors_written": 16, "global_passes": 8, "bytes_read": 512}),
    ("strided_read", 2, {"sectors_read": 32, "global_passes": 12, "bytes_read": 512, "bytes_written": 512}),
    ("strided_read", 8, {"sectors_read": 128, "global_passes": 36}),
    ("strided_read", 64, {"sectors_read": 128, "global_passes": 36}),
    ("vectors", 0, {"sectors_read": 32, "sectors_written": 32, "global_passes": 16}),
    ("four_scalars", 4, {"sectors_written": 128, "bytes_written": 1024}),
    ("divergent", 2, {"sectors_read": 4 * 16, "bytes_read": 4 * (256 + 128)}),
    ("divergent", 4, {"sectors_read": 8 * 16, "bytes_read": 8 * (256 + 192)}),
    ("guarded", 8, {"sectors_read": 8 * 3 * 8, "sectors_written": 8}),
    ("uneven_loops", 4, {"sectors_read": 4 * (1 + 3) * 8, "sectors_written": 4 * 8}),
    ("branches", 4, {"sectors_read": 4 * 3 * 8, "sectors_written": 4 * 2 * 8}),
    ("two_calls", 0, {"sectors_read": 2 * 8}),
    ("banks", 0, {"shared_passes": 66 + 2, "bank_conflicts": 0}),
    ("banks", 1, {"shared_passes": 66 + 2, "bank_conflicts": 0}),
    ("banks", 2, {"shared_passes": 66 + 4, "bank_conflicts": 2}),
    ("banks", 32, {"shared_passes": 66 + 64, "bank_conflicts": 62}),
    ("banks", 33, {"shared_passes": 66 + 2, "bank_conflicts": 0}),
    ("wide_banks", 1, {"shared_passes": 16 + 8, "bank_conflicts": 0}),
    ("wide_banks", 2, {"shared_passes": 16 + 16, "bank_conflicts": 8}),
    ("shared_atomics", 1, {"shared_passes": 2 + 2, "atomic_bytes": 0}),
    ("shared_atomics", 4, {"shared_passes": 2 + 8, "bank_conflicts": 6}),
    ("atomics", 4, {"atomic_bytes": 3 * 256, "bytes_updated": 64, "sectors_read": 0, "sectors_written": 0}),
    ("vector_atomics", 0, {"atomic_bytes": 3 * 1024, "bytes_updated": 1024, "global_passes": 3 * 8}),
    ("shuffles", 3, {"shuffles": 2 * (3 + 2), "shared_passes": 0}),
]


@emulated
@pytest.mark.parametrize("checks", ["basic", "all"])
@pytest.mark.parametrize(("name", "step", "expected"), BY_HAND, ids=[f"{name}-{step}" for name, step, _ in BY_HAND])
def test_a_count_is_what_it_is_by_hand(launch, name, step, expected, checks):
    counts = launch(name, step, checks).counts._asdict()
    assert {key: counts[key] for key in expected} == expected


@emulated
def test_each_warp_pays_for_a_sector_that_it_shares(launch, backend):
    warps = 64 // backend.warp
    assert launch("shifted_write", 1).counts.sectors_written == 8 + warps
    assert launch("strided_read", 0).counts.sectors_read == 2 * warps


@one_emulator
def test_the_halves_of_a_warp_shuffle_in_one_instruction(launch):
    assert launch("half_warps", 0).counts.shuffles == 1


@one_emulator
def test_a_launch_is_named_with_its_shape(launch):
    assert launch("strided_read", 1)[:3] == ("strided_read", (2, 1, 1), (64, 1, 1))


@one_emulator
def test_a_memset_counts_and_the_device_has_the_multiprocessors_that_were_asked_for(launch):
    filled = launch("memset", 64, multiprocessors=132)
    assert (filled.kernel, filled.counts.sectors_written) == ("cudaMemset", 2 * 132)
    assert launch("memset", 64).counts.sectors_written == 2 * 4


@one_emulator
def test_a_count_refuses_what_it_cannot_do(launch):
    with pytest.raises(ValueError, match="multiprocessors is 0; pass a whole number"):
        launch("memset", 1, multiprocessors=0)
    with launch.control.counting(), pytest.raises(RuntimeError, match="are being counted already"):
        launch("memset", 1)


@one_emulator
def test_bench_gives_counts_and_no_time_on_an_emulator(backend, tmp_path, capsys):
    path = tmp_path / "counts.json"
    assert main(["bench", "--backend", backend.name, "--row", "wmt-k7", "--json", str(path)]) == 0
    assert "These are counts from an emulator, not times" in capsys.readouterr().out
    assert "seconds" not in path.read_text()
    forward, backward = json.loads(path.read_text())["counts"]
    features, weights = 4 * 64 * 8 * 1024, 4 * 64 * 8 * 16 * 7
    assert (forward["batch"], forward["compulsory"]) == (8, {"read": features + weights, "written": features})
    assert backward["compulsory"] == {"read": 2 * features + weights, "written": features + weights}
    assert forward["ratios"]["stores"] == 1
    assert forward["total"]["bytes_written"] == features
    assert main(["report", str(path)]) == 0
    assert "unchecked" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "row", "layout", "extent"),
    [
        ("upfirdn2d", "blur", "usual", (1, 4, 257, 257)),
        ("upfirdn2d", "up", "other", (1, 64, 128, 128)),
        ("softsplat", "180p", "usual", (1, 96, 48, 96)),
        ("correlation", "pwc-level4", "usual", (4, 96, 24, 28)),
    ],
)
def test_the_part_of_a_row_that_is_counted_is_the_one_that_its_benchmark_declares(name, row, layout, extent):
    operator = OPERATORS[name]
    (row,) = [each for each in operator.suite.rows if each.name == row]
    bench = Bench(operator, laid_out(operator, row, layout), torch.float32, torch.device("cpu"), seed=0)
    part, _ = costs.counted_part(bench)
    assert part.extent == extent


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("dynamic_conv1d", [(9, 2, 4), (9, 2, 2, 7)], {"padding_l": 2}),
        ("dynamic_conv1d", [(7, 2, 4), (1, 2, 2, 7)], {"padding_l": 6, "history": 6}),
        ("dynamic_conv1d", [(7, 2, 4), (5, 2, 2, 7)], {"padding_l": 4, "history": 2}),
        ("correlation", [(2, 3, 7, 8)] * 2, {"patch_size": 5}),
        ("correlation", [(2, 3, 7, 8)] * 2, {"patch_size": 5, "stride": 2, "dilation_patch": 2}),
    ],
)
def test_the_operations_are_those_of_the_products_that_reach_the_output(name, shapes, options):
    """With operands of ones, each such product adds 1 to the output."""
    operator = OPERATORS[name]
    with FlopCounterMode(display=False) as counter:
        output = operator(*map(torch.ones, shapes), operator.parse(**options))
    assert counter.get_total_flops() == 2 * output.sum().item()


@one_emulator
def test_backward_must_read_the_signs_and_not_the_input(backend):
    operator = OPERATORS["filtered_lrelu"]
    bench = Bench(operator, operator.suite.tiny.case, torch.float32, backend.device, 0)
    forward, backward = costs.count(bench, backend)
    x, filters, b, output, signs = 4 * 4 * 8 * 8, 4 * (4 + 3), 4 * 4, 4 * 4 * 8 * 8, 4 * 17 * 3 * 2
    assert forward["compulsory"] == {"read": x + filters + b, "written": output + signs}
    assert backward["compulsory"] == {"read": output + filters + signs, "written": x + b}
    assert forward["total"]["bytes_written"] == output + signs


@one_emulator
def test_a_hidden_copy_is_counted(backend):
    operator = OPERATORS["dynamic_conv1d"]
    copies = []
    for layout in "contiguous", "sliced":
        bench = Bench(operator, operator.suite.tiny.case.replace(layout=layout), torch.float32, backend.device, 0)
        copies.append(costs.count(bench, backend)[0]["copies"])
    assert copies == [0, 2]


def test_bench_keeps_the_rows_that_it_has_when_it_is_cut_off(tmp_path, monkeypatch):
    rows = iter([[{"row": "first"}]])
    monkeypatch.setattr(costs, "count", lambda *arguments, **named: next(rows))
    monkeypatch.setattr("accelops.cli._report.describe", lambda *target: {})
    monkeypatch.setattr("accelops.cli._report.announce", lambda report: None)
    assert main(["bench", "--backend", "cuda-emulated", "--row", "wmt-*", "--json", str(tmp_path / "cut.json")]) == 2
    report = json.loads((tmp_path / "cut.json").read_text())
    assert report["counts"] == [{"row": "first"}]
    assert report["problems"] == ["bench was cut off, so some rows are missing"]
