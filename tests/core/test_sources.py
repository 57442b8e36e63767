"""`operator(..., sources=)`: one CUDA file for both vendors and both emulators."""

import os
import re
import shutil
import subprocess
import warnings
from importlib import import_module
from pathlib import Path

import pytest
import torch
from samples import ROOT, python
from torch import Tensor

import accelops
from accelops._core import backends
from accelops._core.audit import audit
from accelops.extend import Case, Size, operator
from accelops.extend._installed import installed
from accelops.testing import check_operator
from accelops.testing._parity import determinism
from accelops_backends.builder import _cache
from accelops_backends.runtime import _store
from accelops_backends.runtime._user_library import UserLibrary
from accelops_backends.runtime._user_sources import UserSources

SOURCE = Path(__file__).with_suffix(".cu")
EXAMPLE = ROOT / "examples/softgate"
X = torch.arange(192.0).view(3, 64)


def row_sums(
    x: Tensor,
    others: list[Tensor],
    mode: str = "threads",
    window: Size = (1, 1),
    steps: list[int] | None = None,
    signed: bool = False,
) -> Tensor:
    return x.sum(-1)


def double(x: Tensor) -> Tensor:
    return 2 * x


def declare(source=SOURCE, function=row_sums):
    return operator("sources::row_sums", sources=[source])(function)


def check(op, backend, mode):
    check_operator(op, backend, dtypes=[torch.float32], cases=[Case(mode, x=(3, 64), others=[(1,)], mode=mode)])


@pytest.fixture
def sums():
    return declare("test_sources.cu")


@pytest.fixture
def lenient(monkeypatch):
    """The file has no backward, which therefore falls back."""
    monkeypatch.delenv("ACCELOPS_STRICT")
    monkeypatch.delenv("ACCELOPS_EMULATOR_CHECKS", raising=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "accelops runs its slower")
        yield


@pytest.fixture
def package(tmp_path):
    """A copy of the source, with its header."""
    shutil.copy(SOURCE.with_suffix(".cuh"), tmp_path)
    return Path(shutil.copy(SOURCE, tmp_path))


@pytest.fixture
def soft_gate(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    op = import_module("softgate").soft_gate
    monkeypatch.setitem(installed().operators, op.name, op)
    return op


@pytest.mark.parametrize(
    ("sources", "error", "message"),
    [
        ("test_sources.cu", TypeError, "pass a list of paths"),
        ([3], TypeError, "pass a list of paths"),
        (["test_sources.cuh"], ValueError, "list only .cu and .cpp files"),
        (["absent.cu"], FileNotFoundError, f"{SOURCE.parent}/absent.cu, which is missing"),
    ],
)
def test_bad_sources_are_refused_at_once(sources, error, message):
    with pytest.raises(error, match=message):
        operator("sources::bad", sources=sources)


def test_nothing_is_built_for_the_cpu_which_falls_back_visibly(lenient, monkeypatch):
    monkeypatch.setattr(_cache, "cached", pytest.fail)
    with pytest.warns(RuntimeWarning, match="portable"):
        assert torch.equal(declare()(X, []), X.sum(-1))


def test_the_files_are_the_sources_and_the_headers_that_they_name(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "main.cu").write_bytes(b'// \xff\r\n/*\n#include NO\n*/\n # include "inner/a.cuh"\n#include <vector>')
    (tmp_path / "inner/a.cuh").write_text('#include "../b.inc"\n#include "cuda_fp16.h"')
    (tmp_path / "b.inc").write_text('#include "inner/a.cuh"')
    (tmp_path / "unrelated.h").touch()
    op = declare(tmp_path / "main.cu")
    assert [file.name for file in UserSources(op).files] == ["main.cu", "a.cuh", "b.inc"]
    before = UserSources(op).facts
    (tmp_path / "b.inc").write_text("")
    assert "one of main.cu, a.cuh, b.inc has changed" in UserSources(op).staleness(before)
    (tmp_path / "b.inc").write_text("\n#include CONFIG")
    with pytest.raises(ValueError, match=r"b\.inc:2 includes a macro"):
        _ = UserSources(op).files


def test_an_option_that_cpp_cannot_take_is_named():
    def cast(x: Tensor, to: torch.dtype = torch.float32) -> Tensor:
        return x.to(to)

    with accelops.use_backend("cuda-emulated"), pytest.raises(ValueError, match="to has the type ScalarType"):
        declare(function=cast)(X)


def test_a_missing_compiler_is_named_by_a_call_by_verify_and_by_doctor(package, monkeypatch, command):
    op = declare(package)
    op.cases([Case("rows", x=(3, 64), others=[(1,)])])
    monkeypatch.setitem(installed().operators, op.name, op)
    monkeypatch.setenv("CXX", "absent++")
    message = "sources::row_sums has no library for cuda-emulated: absent++ is missing"
    with pytest.raises(RuntimeError, match=re.escape(message)):
        check_operator(op, "cuda-emulated")
    code, out, _ = command("verify", "--op", op.name, "--backend", "cuda-emulated")
    assert (code, out.count(message)) == (2, 1)
    monkeypatch.setattr(backends, "REQUESTED", "cuda-emulated")
    code, out, _ = command("doctor")
    assert (code, out.count(f"PROBLEM: {message}")) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cuda", "--in-place"], "name its operators"),
        (["cuda", "--op", "dcnv3"], "selects no operator that has `sources`"),
        (["cpu", "--op", "soft_gate"], "--op builds nothing for 'cpu'"),
        (["rocm-emulated", "--op", "soft_gate", "--arch", "gfx90a"], "leave out --arch"),
    ],
)
def test_build_refuses_what_it_cannot_do(soft_gate, command, arguments, message):
    code, _, err = command("build", *arguments)
    assert code == 2
    assert message in err


def test_the_stand_ins_for_torchs_headers_are_no_part_of_our_libraries():
    folder = _store.SOURCES / "csrc_emulator"
    assert _store.sources_in([folder / "torch"])
    assert not set(_store.sources_in([folder / "torch"])) & set(_store.sources_in([folder]))


@pytest.mark.accel("*-emulated")
def test_the_example_keeps_the_contract_without_our_own_library(backend, soft_gate, monkeypatch, command):
    monkeypatch.setattr(backend, "library", pytest.fail)
    check_operator(soft_gate, backend)
    code, out, _ = command("verify", "--op", "soft_gate", "--backend", backend.name, "--case", "ragged")
    assert (code, len(re.findall(r" pass +kernel\n", out))) == (0, 4)


@pytest.mark.accel("cuda-emulated")
def test_bench_counts_the_examples_kernels(backend, soft_gate, monkeypatch, command):
    monkeypatch.setattr(backend, "library", pytest.fail)
    code, out, _ = command("bench", "--op", "soft_gate", "--backend", backend.name)
    assert code == 0
    assert re.search(r"forward +1 +0 +2\.00x +1\.00x +0\.00x +1\.50x\n", out), out  # Each element reads its bias.


@pytest.mark.accel("*-emulated")
def test_a_kernel_that_assumes_32_lanes_fails_only_with_64(backend, sums, lenient):
    if backend.warp == 32:
        check(sums, backend, "lanes")
    else:
        with pytest.raises(AssertionError, match="sources::row_sums fails on rocm-emulated"):
            check(sums, backend, "lanes")


@pytest.mark.accel("cuda-emulated")
def test_the_entry_gets_each_kind_of_argument_by_name(backend, sums):
    others = [torch.ones(2, 5, dtype=torch.int64), torch.ones(7)]
    with pytest.raises(ValueError, match=r"768 bytes; 5 integers; 7 reals; window 2x3; step 4; step -5; signed$"):
        sums(X, others, "describe", (2, 3), [4, -5], signed=True)
    with determinism(), pytest.raises(ValueError, match=r"768 bytes; window 1x1; deterministic$"):
        sums(X, [], "describe")
    with pytest.raises(ValueError, match="row_sums refuses this call: x has the wrong width; pad it to 64"):
        sums(X[:, :5], [])


@pytest.mark.accel("cuda-emulated")
@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("overrun", r"test_sources\.cu:LINE: a write .* at byte 12 of .* 12.*sum_by_threads"),
        ("workspace-overrun", r"test_sources\.cu:LINE: a write .* at byte 12 of .* 12.*sum_by_threads"),
        ("huge-block", "2048"),
        ("huge-workspace", "allocate"),
        ("runtime-error", "row_sums failed: invalid device"),
        ("wrong-type", "x holds float32, but its data<T>.. is asked for float64"),
        ("wrong-axis", r"x has 2 axes, so it has no size\(2\)"),
        ("peek", "`supports` cannot use a tensor's data"),
    ],
)
def test_a_fault_is_an_exception_and_the_next_call_works(backend, sums, mode, message):
    line = SOURCE.read_text().partition("// overruns")[0].count("\n") + 1
    with pytest.raises(RuntimeError, match="(?s)" + message.replace("LINE", str(line))):
        sums(X, [], mode)
    assert torch.equal(sums(X.T.contiguous().T, [], "workspace"), X.sum(-1))


@pytest.mark.accel("cuda-emulated")
def test_a_race_warns_in_a_call_and_fails_a_check(backend, sums, lenient, monkeypatch):
    with pytest.raises(AssertionError, match="sum_without_a_barrier"):
        check(sums, backend, "race")
    with pytest.warns(Warning, match="sum_without_a_barrier"):
        assert torch.equal(sums(X, [], "race"), X.sum(-1))
    monkeypatch.setenv("ACCELOPS_EMULATOR_CHECKS", "basic")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check(sums, backend, "race")


@pytest.mark.accel("cuda-emulated")
def test_a_direction_or_a_dtype_that_the_file_does_not_serve_falls_back_visibly(backend, sums, lenient):
    with audit() as record:
        output = sums(X.clone().requires_grad_(), [])
        with pytest.warns(RuntimeWarning, match="has no kernel for sources::row_sums_backward"):
            output.sum().backward()
        with pytest.warns(RuntimeWarning, match="has no kernel for sources::row_sums\n"):
            assert torch.equal(sums(X.double(), []), X.double().sum(-1))
    assert [kernel.partition(":")[0] for kernel in record.kernels] == ["cuda-emulated", "portable", "portable"]


@pytest.mark.accel("cuda-emulated")
def test_a_packages_library_needs_no_compiler_until_it_is_stale(backend, sums, package, monkeypatch):
    UserSources(declare(package)).deliver(backend.user_library(sums, backend.device).path)
    monkeypatch.setenv("CXX", "absent++")
    monkeypatch.setenv("PATH", "")
    assert torch.equal(declare(package)(X, []), X.sum(-1))
    with pytest.raises(RuntimeError, match=r"(?s)absent\+\+ is missing.*stale: the operator's arguments.*--in-place"):
        declare(package, double)(X)
    package.with_suffix(".cuh").write_text("constexpr int kWidth = 32;")
    with pytest.raises(RuntimeError, match=r"is stale: one of test_sources\.cu, test_sources\.cuh has changed"):
        declare(package)(X, [])


@pytest.mark.accel("cuda-emulated")
def test_a_stale_library_is_passed_over_with_a_warning(backend, sums, package, monkeypatch):
    built = backend.user_library(sums, backend.device).path
    stale = UserSources(declare(package)).deliver(built)
    _store.write_manifest(stale, _store.manifest(stale) | {"files": "others"})
    monkeypatch.setattr(_cache, "cached", lambda targets: [built])
    with pytest.warns(RuntimeWarning, match="(?s)runs a library from the cache.*is stale"):
        assert torch.equal(declare(package)(X, []), X.sum(-1))


@pytest.mark.accel("rocm-emulated")
def test_a_compile_error_has_the_users_line_and_a_missing_entry_its_spelling(backend, tmp_path):
    source = tmp_path / "my kernel.cu"
    source.write_text("#include <accelops/operator.h>\n\nint broken = undeclared;\n")
    with pytest.raises(RuntimeError, match=re.escape(f"{source}:3:") + ".*undeclared"):
        declare(source, double)(X)
    source.write_text("#include <accelops/operator.h>\nvoid forward(const accelops::Forward& args) {}\n")
    with pytest.raises(RuntimeError, match=r"have no entry.*void forward\(const accelops::Forward& args, cudaStream_t"):
        declare(source, double)(X)


@pytest.mark.parametrize(("name", "architecture"), [("cuda", "8.0"), ("rocm", "gfx90a")])
def test_the_vendors_compiler_builds_the_example_in_place(name, architecture, tmp_path, monkeypatch):
    """It is compiled only."""
    if not os.environ.get(f"BUILT_{name.upper()}"):
        pytest.skip(f"runs in `ci/leg {name}-compile`")
    folder = shutil.copytree(EXAMPLE / "softgate", tmp_path / "softgate")
    (tmp_path / "softgate-1.dist-info").mkdir()
    (tmp_path / "softgate-1.dist-info/METADATA").write_text("Name: softgate\n")
    (tmp_path / "softgate-1.dist-info/entry_points.txt").write_text("[accelops.operators]\nsoftgate = softgate.ops\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    process = python("-m", "accelops", "build", name, "--op", "softgate::*", "--in-place", "--arch", architecture)
    assert process.returncode == 0, process.stderr
    (library,) = folder.glob(f"libaccelops_op.softgate.soft_gate.{name}*.so")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    assert all(f" accelops_{symbol}\n" in symbols for symbol in ("forward", "backward", "supports", "fits"))
    assert not re.search(r" _*(cuda|hip)[A-Z]", symbols)
    if name == "cuda":  # AMD's opens only beside its runtime.
        assert UserLibrary(library).has_backward
    monkeypatch.setattr(_store, "sources", lambda: "a later release")
    assert _store.manifest(library)["architectures"] == [architecture.replace("8.0", "sm_80")]
