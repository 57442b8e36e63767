"""`accelops run --cuda-as` runs programs that are written for a GPU. The programs are in `cuda_as/`."""

import json
import os
import sys
from pathlib import Path

import pytest
from samples import python

from accelops._core import backends
from accelops.cli._main import main

PROGRAMS = Path(__file__).with_name("cuda_as")


def run(backend, *arguments, **environment):
    process = python("-m", "accelops", "run", "--cuda-as", backend, *arguments, **environment)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stderr.count(f"accelops run --cuda-as {backend}: ") == 1
    return process.stdout


@pytest.fixture
def settings(monkeypatch):
    """The environment that `accelops run` gives a program, without the cost of a Python that runs the command."""

    def given(*options):
        monkeypatch.setattr(os, "execve", lambda path, arguments, environment: sys.exit(environment))
        with pytest.raises(SystemExit) as started:
            main(["run", *options, "program.py"])
        return started.value.code

    return given


def failures(output):
    verdicts = json.loads(output)
    assert len(verdicts) > 15
    return "\n".join(filter(None, verdicts.values()))


def test_a_program_for_a_gpu_runs_on_the_cpu(settings):
    process = python(PROGRAMS / "one_process.py", "portable", **settings("--cuda-as", "portable"))
    assert process.returncode == 0, process.stderr
    assert not failures(process.stdout)


@pytest.mark.accel("*-emulated")
def test_a_program_for_a_gpu_runs_on_an_emulator(backend):
    assert not failures(run(backend.name, PROGRAMS / "one_process.py", backend.name))


@pytest.mark.accel("cuda-emulated")
@pytest.mark.parametrize("launcher", ["torchrun", "spawn"])
def test_two_ranks_agree_with_one_process(backend, launcher, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    start = torchrun if launcher == "torchrun" else []
    output = run(backend.name, *start, PROGRAMS / "two_ranks.py", tmp_path / "meeting", CUDA_VISIBLE_DEVICES="0,1")
    assert sorted(output.splitlines()) == ["rank 0 of 2 agrees", "rank 1 of 2 agrees"]


def test_a_python_that_does_not_import_torch_is_left_alone(settings):
    program = "import sys; print([name for name in sys.modules if name.partition('.')[0] in ('torch', 'accelops')])"
    assert python("-c", program, **settings("--cuda-as", "portable")).stdout == "[]\n"


def test_without_the_option_nothing_is_imitated_or_said(settings, capsys):
    changed = {name for name, value in settings().items() if os.environ.get(name) != value}
    assert changed <= {"PYTHONPATH", "_ACCELOPS_ALIASES"}
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpu", "--cuda-as 'gpu' is unknown; choose one of"),
        ("", "--cuda-as '' is unknown"),
        ("rocm", "leave it out, or use rocm-emulated"),
        ("npu", "--cuda-as 'npu' is unavailable: no NPU here"),
    ],
)
def test_a_backend_that_cannot_serve_is_refused(name, message, capsys, monkeypatch):
    monkeypatch.delitem(backends.AVAILABLE, "npu", raising=False)
    monkeypatch.setitem(backends.UNAVAILABLE, "npu", "no NPU here")
    assert main(["run", "--cuda-as", name, "program.py"]) == 2
    assert message in capsys.readouterr().err


def test_a_backend_whose_library_is_unusable_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(backends.find("cpu"), "unfit", lambda device: "its library is corrupt")
    assert main(["run", "--cuda-as", "cpu", "program.py"]) == 2
    assert "--cuda-as 'cpu' is unusable: its library is corrupt" in capsys.readouterr().err


def packages(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.accel("cuda-emulated")
def test_cupy_and_tritons_launches_are_refused(backend, tmp_path):
    program = """
import importlib.util, pytest, triton.runtime.jit
assert importlib.util.find_spec("cupy")
with pytest.raises(ImportError, match="--cuda-as cannot imitate cupy"):
    import cupy
with pytest.raises(NotImplementedError, match="--cuda-as cannot imitate Triton.*TRITON_INTERPRET=1"):
    triton.runtime.jit.KernelInterface()[1,]
print("refused")
"""
    triton = {"triton/__init__.py": "", "triton/runtime/jit.py": "class KernelInterface: pass"}
    packages(tmp_path, {"cupy.py": "", "program.py": program, **triton})
    assert run(backend.name, tmp_path / "program.py") == "refused\n"


@pytest.mark.accel("cuda-emulated")
def test_on_an_npu_torch_npus_own_transfer_runs_once_torch_npu_has_loaded(backend, settings, tmp_path, monkeypatch):
    transfer = "import warnings, torch_npu\nwarnings.warn('a banner')\nprint('transferred', torch_npu.loaded)"
    files = {"torch_npu/__init__.py": "import torch\nloaded = True", "torch_npu/contrib/transfer_to_npu.py": transfer}
    packages(tmp_path, {**files, "program.py": "import torch_npu, torch\nprint(torch.ones(1).is_cuda)"})
    monkeypatch.setitem(backends.AVAILABLE, "npu", backend)
    process = python(tmp_path / "program.py", **settings("--cuda-as", "npu"))
    assert (process.stdout, process.stderr) == ("transferred True\nFalse\n", "")


@pytest.mark.accel("*-emulated")
def test_extensions_go_to_the_emulator_and_never_pass_for_real_ones(backend, tmp_path):
    assert run(backend.name, PROGRAMS / "routing.py", tmp_path, backend.name).endswith("routed\n")
    outside = python("-c", "import package._C", PYTHONPATH=str(tmp_path))
    assert "ImportError: package._C was built for an emulator" in outside.stderr


SETUP = """
import torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CUDAExtension
assert torch.cuda.is_available() and CUDA_HOME is not None
setup(name="lanes", ext_modules=[CUDAExtension("lanes", ["lanes.cu"])], cmdclass={"build_ext": BuildExtension})
"""
LANES = """
#include <torch/extension.h>
__global__ void number(int* out) { out[threadIdx.x] = threadIdx.x % warpSize; }
void fill(torch::Tensor out) {
  TORCH_CHECK(out.is_cuda());
  number<<<1, out.numel()>>>(out.data_ptr<int>());
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("fill", &fill); }
"""
USE = """
import torch, lanes
lanes.fill(out := torch.zeros(128, dtype=torch.int32).cuda())
print(out.max().item() + 1, torch.cuda.get_device_properties(0).warp_size)
"""


@pytest.mark.accel("cuda-emulated")
def test_pip_installs_a_cuda_extension_that_then_runs(backend, tmp_path):
    packages(tmp_path, {"source/setup.py": SETUP, "source/lanes.cu": LANES, "site/use.py": USE})
    offline = "--no-build-isolation", "--no-index", "--no-deps", "--disable-pip-version-check"
    run("portable", "-m", "pip", "install", *offline, "--target", tmp_path / "site", tmp_path / "source")
    assert run("portable", tmp_path / "site/use.py") == "32 32\n"


TRANSFERRED = """
import {first}, torch, torch_npu, accelops, torch.distributed as dist
assert torch.cuda.is_available is torch.npu.is_available and torch.Tensor.cuda is torch.Tensor.npu
assert dist.is_nccl_available is dist.is_hccl_available
print(accelops._core.backends.REQUESTED)
"""


@pytest.mark.parametrize("first", ["torch", "torch_npu"])
def test_the_real_torch_npu_transfers(first, settings, monkeypatch):
    if not (stubs := os.environ.get("CANN_STUBS")):
        pytest.skip("runs in `ci/leg npu-mock`")
    monkeypatch.setitem(backends.AVAILABLE, "npu", backends.find("portable"))  # No NPU is here.
    monkeypatch.setenv("PYTHONPATH", os.environ["TORCH_NPU_WHEEL"])
    monkeypatch.setenv("LD_LIBRARY_PATH", stubs)
    process = python("-c", TRANSFERRED.format(first=first), **settings("--cuda-as", "npu"))
    assert process.stdout.endswith("npu\n"), process.stderr[-3000:]
    assert "are replaced" not in process.stderr
