"""`load_extension` runs ordinary torch extensions on the emulators. Those in `tests/cuda/extensions` are built."""

import subprocess
from pathlib import Path

import pytest
import torch
from samples import ROOT
from torch.testing import assert_close

from accelops._core.backends import BackendUnavailable
from accelops.extend import load_extension
from accelops_backends.emulated import _extension_headers
from accelops_backends.emulated._extension_devices import on_cpu_tensors
from accelops_backends.emulated._extension_flags import for_compiler, for_linker

FOLDER = ROOT / "tests/cuda/extensions"
each_emulator = pytest.mark.accel("*-emulated")
one_emulator = pytest.mark.accel("cuda-emulated")


@pytest.fixture(scope="module")
def edition(tmp_path_factory):
    """A source that is quick to compile. Its header is the file that tests edit."""
    folder = tmp_path_factory.mktemp("an extension")
    (folder / "edition.h").write_text("#define EDITION 1\n")
    (folder / "edition.cpp").write_text('#include "edition.h"\nint edition() { return EDITION; }\n')
    return folder / "edition.cpp"


@pytest.fixture
def load(backend, edition):
    def load(**options):
        sources = [FOLDER / "binding.cpp", FOLDER / "kernels.cu", edition]
        return load_extension("sample", sources, **{"backend": backend.name, "checks": "basic", **options})

    return load


@each_emulator
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_cuda_path_runs_and_its_launches_are_counted(load, dtype):
    module = load()
    before = module.emulated_launches()
    input = torch.randn(40, 3, dtype=dtype).T
    assert_close(module.scale(input, torch.tensor(2.0)), input * 2, rtol=0, atol=0)
    [(kernel, count)] = (module.emulated_launches() - before).items()
    assert kernel.startswith("scale_kernel")
    assert count == 1


@one_emulator
def test_an_extensions_accesses_are_counted(load):
    module = load()
    with module.emulated_counts() as launches:
        module.scale(torch.randn(4, 64), torch.tensor(2.0))
    [launch] = launches
    assert launch.kernel.startswith("scale_kernel")
    assert (launch.counts.sectors_written, launch.counts.bytes_read) == (32, 1024)


@each_emulator
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_torchs_atomics_add_every_dtype(load, dtype):
    bins = torch.randint(5, (400,))[::2]
    weights = torch.randint(3, (400,)).to(dtype)[::2]
    assert_close(load().histogram(bins, weights, 5), torch.zeros(5, dtype=dtype).index_add(0, bins, weights))


@each_emulator
def test_the_warp_is_the_backends(load, backend):
    input = torch.randint(-9, 9, (128,)).half()
    assert_close(load().warp_sums(input), input.abs().view(-1, backend.warp).sum(1))


@each_emulator
def test_a_write_past_a_storage_raises_with_its_line_and_the_module_still_works(load):
    line = 1 + (FOLDER / "kernels.cu").read_text().partition("This has no bound")[0].count("\n")
    module = load()
    output = torch.zeros(7)
    with pytest.raises(RuntimeError, match="fill_kernel") as raised:
        module.fill(output, 8)
    assert f"kernels.cu:{line}" in str(raised.value)
    module.fill(output.zero_()[2:], 5)
    assert output.tolist() == [0, 0, 1, 1, 1, 1, 1]


@each_emulator
def test_other_faults_raise(load):
    module = load()
    with pytest.raises(RuntimeError, match="fill_kernel"):
        module.fill_freed()
    with pytest.raises(RuntimeError, match="1024"):
        module.fill(torch.zeros(2000), 2000)
    with pytest.raises(RuntimeError, match="bin < count"):
        module.histogram(torch.tensor([5]), torch.ones(1), 5)
    with pytest.raises(RuntimeError, match="expected scalar type Float but found Double"):
        module.fill(torch.zeros(4).double(), 4)
    with pytest.raises(RuntimeError, match="takes CPU tensors, but one is on meta"):
        module.fill(torch.zeros(4, device="meta"), 4)


@each_emulator
def test_a_missing_barrier_is_a_warning_or_with_strict_checks_an_error(load):
    with pytest.warns(RuntimeWarning, match="reverse_kernel"):
        load().reversed_without_barrier(torch.randn(128))
    with pytest.raises(RuntimeError, match="reverse_kernel"):
        load(checks="strict").reversed_without_barrier(torch.randn(128))


@one_emulator
def test_an_unchanged_extension_is_not_built_again(load, monkeypatch):
    module = load()
    run = subprocess.run

    def only_asking(command, **options):
        assert "-o" not in command
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", only_asking)
    assert load() is module


@one_emulator
def test_an_edited_header_gives_a_new_module_and_leaves_the_old_one_working(load, edition):
    old = load()
    edition.with_suffix(".h").write_text("#define EDITION 2\n")
    try:
        assert (old.edition(), load().edition()) == (1, 2)
    finally:
        edition.with_suffix(".h").write_text("#define EDITION 1\n")
    assert load() is old


@one_emulator
def test_one_process_loads_an_extension_for_both_emulators(load):
    narrow, wide = load(), load(backend="rocm-emulated")
    input = torch.ones(64).half()
    assert (narrow.warp_sums(input).tolist(), wide.warp_sums(input).tolist()) == ([32, 32], [64])


@one_emulator
def test_an_operators_cuda_implementation_runs_and_a_second_build_is_refused(backend):
    def load(mark):
        flags = ["-O3 --use_fast_math", "-gencode", "arch=compute_80,code=sm_80", f"-DMARK={mark}"]
        return load_extension("operators", FOLDER / "operators.cu", extra_cuda_cflags=flags, is_python_module=False)

    module = load(7)
    with pytest.raises(RuntimeError, match=r"(?s)in a new process.*emulated_test"):
        load(8)
    ops = torch.ops.emulated_test
    called = ops.both, ops.by_device, torch.ops.emulated_test_old.mark, ops.only_cpu
    assert [operator(torch.zeros(1)).item() for operator in called] == [7, 7, 7, -1]
    assert module.emulated_launches() == {"mark_kernel": 3}


@one_emulator
@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("\n\n__global__ void kernel() { missing(); }", RuntimeError, r"broken\.cu:3:.*missing"),
        ("int elsewhere();\nint value = elsewhere();", RuntimeError, "elsewhere.*missing from sources"),
        ("__global__ void kernel() {}", ImportError, "no module named 'broken'.*is_python_module=False"),
        ("#include <torch/csrc/stable/tensor.h>", RuntimeError, r"broken\.cu includes.*stable ABI"),
    ],
)
def test_a_source_that_cannot_be_loaded_says_why(backend, tmp_path, text, error, message):
    (tmp_path / "broken.cu").write_text(text)
    with pytest.raises(error, match=message):
        load_extension("broken", [tmp_path / "broken.cu"])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"backend": "cpu"}, ValueError, "backend is 'cpu'; choose"),
        ({"checks": "most"}, ValueError, "checks is 'most'; choose"),
        ({"name": "my-extension"}, ValueError, "name is 'my-extension'; give an identifier"),
        ({"sources": []}, ValueError, "sources is empty"),
        ({"sources": "missing.cu"}, FileNotFoundError, "missing.cu', which is not a file"),
        ({"sources": [__file__]}, ValueError, "list only files that end in .cu"),
        ({"extra_cflags": "-O2"}, TypeError, "extra_cflags is '-O2'; give a list"),
        ({"extra_cuda_cflags": ["-include", "a.h"]}, ValueError, "-include a.h"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        load_extension(**{"name": "sample", "sources": [FOLDER / "kernels.cu"], **arguments})


def test_a_gpus_extension_is_built_by_torch(monkeypatch):
    from torch.utils import cpp_extension

    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(BackendUnavailable, match="choose 'rocm-emulated'"):
        load_extension("sample", "a.cu", backend="rocm")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(cpp_extension, "load", lambda name, sources, **options: f"{name} {sources} {options}")
    module = load_extension("sample", Path("a.cu"), backend="rocm", extra_cuda_cflags=["-O3"], is_python_module=False)
    assert module.__file__.startswith("sample ['a.cu']")
    assert "'extra_cuda_cflags': ['-O3']" in module.__file__


def test_this_torchs_headers_can_be_amended_without_moving_a_line():
    for name, text in _extension_headers.amended(kernels=True).items():
        original = (_extension_headers.TORCH / "include" / name).read_text()
        assert text != original
        assert text.count("\n") == original.count("\n")


@pytest.mark.parametrize(
    ("written", "built"),
    [
        ("if (x.is_cuda()) a(); else if (y->is_cpu()) b();", "if (x.is_cpu()) a(); else if (y->is_cuda()) b();"),
        ("TORCH_CHECK(x.is_cuda() && y.is_cpu());", "TORCH_CHECK(x.is_cpu() && y.is_cpu());"),
        ("AT_ASSERTM(!x[0].type().is_cuda(), m);", None),
        ("assert(!x.is_cpu());", "assert(!x.is_cuda());"),
        ("if (at::kCPU == x.device().type())", "if (at::kCUDA == x.device().type())"),
        ("case DeviceType::CPU: case DeviceType::CUDA:", "case DeviceType::CUDA: case DeviceType::CPU:"),
        ("TORCH_CHECK(d == kCPU && e != kCUDA);", None),
        ("a.device(torch::kCUDA), b.device(torch::kCPU)", "a.device(torch::kCPU), b.device(torch::kCPU)"),
        ('torch::Device device("cuda:0");', 'torch::Device device("cpu");'),
        ("x.cpu().zero_(); y.cuda();", "x.cpu().clone().zero_(); y.cpu();"),
        ('f("x.is_cuda()", \'"\'); // at::kCUDA, to("cuda")', None),
        ("bool is_cuda = checkCUDA(), kCUDAThreads;", None),
        ("REGISTER_DEVICE_IMPL(nms, CUDA, nms_cuda);", "REGISTER_DEVICE_IMPL(nms, CPU, nms_cuda);"),
    ],
)
def test_an_assertion_passes_and_any_other_question_is_answered_with_cuda(written, built):
    assert on_cpu_tensors(written) == (built or written)


def test_only_the_options_that_change_the_meaning_are_kept(tmp_path):
    flags = ["-O3", "-D A=1", "--define-macro=B", "-UC", "-Xcompiler", "-DHOST", "--std=c++20", f"-I{tmp_path}"]
    torchs = f"-I{_extension_headers.TORCH / 'include'}"
    assert for_compiler([*flags, "-lineinfo", torchs], nvcc=True) == (["-DA=1", "-DB", "-UC"], [tmp_path], 20, [])
    assert for_compiler(["-O3", "/wd4624", "-fopenmp", "-fpermissive"], nvcc=False).others == ["-fpermissive"]
    assert for_linker(["-lcudart -lm", "-lcublas"]) == (["-lm"], [])
