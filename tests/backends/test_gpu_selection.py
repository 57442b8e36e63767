"""Finding a GPU and the library that fits it, with torch's answers about the device replaced."""

import ctypes
import json
import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from samples import OPERATORS, python, results, sample, with_native_kernels

from accelops._core import backends
from accelops_backends.cuda import Cuda
from accelops_backends.npu import Npu
from accelops_backends.rocm import Rocm
from accelops_backends.runtime import _kfd, _nvidia, _store


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """An H100, or an MI250 if `torch.version.hip` is set."""
    state = SimpleNamespace(count=1, capability=(9, 0), entered=0, starts=True)

    @contextmanager
    def device(index):
        state.entered += 1
        yield

    answers = {
        "device_count": lambda: state.count,
        "is_available": lambda: state.starts,
        "current_device": lambda: 0,
        "device": device,
        "current_stream": lambda device: SimpleNamespace(cuda_stream=0x5EED_0000_0000),
        "get_device_name": lambda device: "a GPU",
        "get_device_capability": lambda device: state.capability,
        "get_device_properties": lambda device: SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    for name in "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ACCELOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.version, "hip", None)
    return state


def install(directory, name, runtime, *architectures, library=None):
    path = directory / f"libaccelops_{name}{runtime.partition('.')[0]}.so"
    if library:
        path.symlink_to(library)
    else:
        path.write_text("not a library")
    _store.write_manifest(path, {"runtime": runtime, "architectures": architectures})
    return path


def test_cuda_needs_its_build_of_torch_a_device_and_a_library(gpu, tmp_path, monkeypatch):
    assert "no library for it; run `accelops build cuda`" in Cuda(tmp_path).probe()
    install(tmp_path, "cuda", "13.0", "sm_90")
    assert Cuda(tmp_path).probe() is None
    assert "is not a ROCm build" in Rocm(tmp_path).probe()
    gpu.count = 0
    assert Cuda(tmp_path).probe() == "torch sees no NVIDIA GPU"
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "is not a CUDA build" in Cuda(tmp_path).probe()


def test_rocm_reads_the_drivers_list_and_never_asks_the_runtime(gpu, node, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4.43482-0f2d60242")
    monkeypatch.setattr(torch.cuda, "device_count", pytest.fail)
    monkeypatch.setattr(os, "access", lambda *args: True)
    install(tmp_path, "rocm", "6.4", "gfx90a")
    assert "no AMD GPU" in Rocm(tmp_path).probe()
    node.amd(90010, 90402, 110000)
    assert _kfd.architectures() == ["gfx90a", "gfx942", "gfx1100"]
    assert Rocm(tmp_path).probe() is None
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert Rocm(tmp_path).probe() == "HIP_VISIBLE_DEVICES hides every GPU"


@pytest.mark.parametrize(
    ("capability", "architectures", "fits"),
    [
        ((8, 6), ["sm_80"], True),
        ((8, 0), ["sm_86", "compute_86"], False),
        ((9, 0), ["sm_80", "sm_100"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 3), ["sm_100"], True),
        ((7, 0), ["sm_75", "compute_120"], False),
    ],
)
def test_machine_code_serves_its_family_and_ptx_every_later_gpu(gpu, capability, architectures, fits):
    gpu.capability = capability
    assert (Cuda().misfit("13.0", architectures, Cuda.device) is None) == fits


def test_a_library_that_does_not_fit_is_named_with_the_remedy_and_never_opened(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", pytest.fail)
    install(tmp_path, "cuda", "13.0", "sm_80")
    with pytest.raises(RuntimeError, match=r"(?s)a GPU \(sm_90\).*build cuda --arch 9\.0.*cuda13\.so: .*sm_80 only"):
        Cuda(tmp_path).describe(Cuda.device)
    assert "sm_80 only" in Cuda(tmp_path).unfit(Cuda.device)
    monkeypatch.setattr(torch.version, "hip", "6.4.43482")
    install(tmp_path, "rocm", "7.1", "gfx90a")
    install(tmp_path, "rocm", "6.2", "gfx942", "gfx90a:xnack+")
    with pytest.raises(
        RuntimeError, match=r"build rocm --arch gfx90a`, with ROCM_PATH at a ROCm that has HIP 6\.x"
    ) as error:
        Rocm(tmp_path).describe(Rocm.device)
    assert "built with HIP 7.1, and torch runs on HIP 6.4" in str(error.value)
    assert "it has code for gfx942, gfx90a:xnack+ only" in str(error.value)


@pytest.mark.parametrize(
    ("kind", "cuda", "hip", "problem"),
    [
        ("nvidia", None, "6.4.1", "has an NVIDIA GPU, but torch .* is built for ROCm; use .* torch's CUDA build"),
        ("amd", "13.0", None, "has an AMD GPU, but torch .* is built for CUDA; use .* torch's ROCm build"),
        ("amd", None, None, "is built for the CPU alone"),
        ("old nvidia", "13.0", None, r"driver 535\.104\.05 is too old for torch's CUDA 13\.0; update it to 580"),
        ("nvidia", "13.0", None, r"(?s)accelops build cuda --arch 9\.0.*it has code for sm_80 only"),
        ("amd", None, "7.16.0", r"(?s)has HIP 7\.x, such as ROCm 10\.0.*with HIP 6\.4, and torch runs on HIP 7\.16"),
    ],
)
def test_doctor_explains_a_node_of_a_mixed_cluster(gpu, node, command, tmp_path, monkeypatch, kind, cuda, hip, problem):
    if kind == "amd":
        node.amd(90010)
    else:
        node.nvidia(driver="535.104.05" if "old" in kind else "580.65.06")
    monkeypatch.setattr(torch.version, "rocm", "10.0", raising=False)
    monkeypatch.setattr(os, "access", lambda *args: True)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    gpu.starts = "old" not in kind
    install(tmp_path, "cuda", "13.0", "sm_80")
    install(tmp_path, "rocm", "6.4", "gfx90a")
    monkeypatch.setattr(backends, "KNOWN", {"cuda": Cuda(tmp_path), "rocm": Rocm(tmp_path)})
    monkeypatch.setattr(backends, "AVAILABLE", {name: backends.find(name) for name in ("cpu", "reference")})
    code, out, _ = command("doctor", "--json")
    (found,) = json.loads(out)["problems"]
    assert code == 2
    assert re.search(problem, found), found
    assert f"PROBLEM: {found}" in command("doctor")[1]


MISMATCH = "Failed to initialize NVML: Driver/library version mismatch"
H100 = 0x10DE, 0x030200, 0x2330


@pytest.fixture
def problems(node, monkeypatch):
    """What `doctor` would say of the node's accelerators, with a torch for the CPU alone."""
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(Npu, "probe", lambda self: "torch-npu is not installed")
    monkeypatch.setattr(backends, "KNOWN", {"cuda": Cuda(), "rocm": Rocm(), "npu": Npu()})
    monkeypatch.setattr(backends, "AVAILABLE", {name: backends.find(name) for name in ("cpu", "reference")})
    return lambda: "\n".join(backends.problems())


def test_a_node_whose_nvidia_smi_fails_passes_nothing_on_its_cpu(node, problems, command, tmp_path):
    node.tool("nvidia-smi", MISMATCH, code=18)
    verify = "verify", "--op", "correlation", "--case", "ragged", "--dtype", "float32"
    for arguments in ["doctor"], [*verify, "--json", tmp_path / "verify.json"], ["report", tmp_path / "verify.json"]:
        code, out, _ = command(*arguments)
        assert code == 2
        assert f"nvidia-smi fails ({MISMATCH})" in out
    assert command(*verify, "--backend", "cpu")[0] == 0


def test_a_tool_that_finds_nothing_is_a_problem_only_where_there_is_a_gpu(node, problems):
    node.tool("nvidia-smi", "NVIDIA-SMI has failed because it could not communicate with the driver", code=9)
    assert not problems()
    node.pci(*H100)
    assert "nvidia-smi fails (NVIDIA-SMI has failed" in problems()


def test_a_tool_that_hangs_is_a_problem(node, problems, monkeypatch):
    monkeypatch.setattr(_nvidia, "_PATIENCE", 0.2)
    node.script("bin/nvidia-smi", "exec /bin/sleep 30")
    assert "timed out" in problems()


def test_the_kernels_driver_shows_a_gpu_unless_the_scheduler_has_withheld_it(node, problems, monkeypatch):
    (node.root / "nvidia").mkdir()
    (node.root / "dev/nvidia0").touch()
    assert "this node has an NVIDIA GPU" in problems()
    node.tool("nvidia-smi", "No devices were found", code=6)
    monkeypatch.setattr(os, "access", lambda path, mode, **named: Path(path).name != "nvidia0")
    assert not problems()


@pytest.mark.parametrize(
    ("device", "seen"),
    [
        (H100, "an NVIDIA GPU"),
        ((0x1002, 0x120000, 0x74A1), "an AMD GPU"),
        ((0x19E5, 0x120000, 0xD802), "an Ascend NPU"),
        ((*H100, "vfio-pci"), ""),
        ((0x10DE, 0x068000, 0x22A3), ""),  # an NVSwitch
        ((0x1002, 0x030000, 0x164E), ""),  # a Ryzen's own GPU
        ((0x19E5, 0x030000, 0x1711), ""),  # the console of one of Huawei's servers
    ],
)
def test_the_bus_shows_an_accelerator_that_has_no_driver(node, problems, device, seen):
    node.pci(*device)
    assert problems().partition(",")[0].removeprefix("this node has ") == seen


def test_a_ryzens_own_gpu_does_not_fail_a_workstation(node, problems):
    node.amd(100306)
    assert not problems()
    assert not Rocm().present()
    node.amd(100306, 110000)
    assert "this node has an AMD GPU" in problems()


def test_a_call_on_a_gpu_without_a_backend_says_why(monkeypatch):
    monkeypatch.setattr(backends, "_BY_DEVICE", {})
    monkeypatch.setitem(backends.UNAVAILABLE, "cuda", "this install has no library for it")
    assert "cuda: this install has no library for it" in backends._native(torch.device("cuda:0"))


@pytest.mark.accel("cuda-emulated")
def test_the_cuda_backend_passes_over_a_bad_library_and_launches_in_torchs_stream(backend, gpu, tmp_path):
    """The emulator's library stands in for nvcc's."""
    emulator = backend.library(backend.device)
    install(tmp_path, "cuda", "14.0", "compute_80", library=emulator.path)  # machine code comes before PTX
    install(tmp_path, "cuda", "13.0", "sm_90")
    install(tmp_path, "cuda", "12.9", "sm_90", library=emulator.path)
    cuda = Cuda(tmp_path)
    cuda.device = backend.device
    assert cuda.describe(cuda.device)["library"].endswith("cuda12.so")
    each = sample(OPERATORS["dcnv3"])
    expected = results(*each)
    gpu.entered = 0
    with backends.using(cuda):
        torch.testing.assert_close(results(*each), expected)
    emulator.symbols.accelops_emulator_last_stream.restype = ctypes.c_void_p
    assert (emulator.symbols.accelops_emulator_last_stream(), gpu.entered) == (0x5EED_0000_0000, 2)


def built(name):
    """By `ci/leg cuda-compile` or `rocm-compile`."""
    if not (folder := os.environ.get(f"BUILT_{name.upper()}")):
        pytest.skip(f"runs in `ci/leg {name}-compile`")
    (path,) = Path(folder).glob("*.so")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
    operators = [operator.name for operator in with_native_kernels()]
    assert all(f" accelops_{name}{way}\n" in symbols for name in operators for way in ("", "_backward"))
    assert not re.search(r" _*(cuda|hip)[A-Z]", symbols)
    needed = subprocess.check_output(["readelf", "-d", path], text=True)
    assert not any(runtime in needed for runtime in ("libcudart", "libamdhip64", "libgomp"))
    return path


def test_nvccs_library_hides_its_runtime_and_reports_a_missing_driver(gpu):
    path = built("cuda")
    if Path("/dev/nvidiactl").exists():
        pytest.skip("this machine has a driver")
    with pytest.raises(RuntimeError, match="the driver says: CUDA driver version is insufficient"):
        Cuda(path.parent).describe(Cuda.device)


def test_hipccs_library_binds_to_the_runtime_that_is_loaded_and_to_no_other():
    script = """
import ctypes, pathlib, sys, pytest
from accelops_backends.runtime._library import Call, Library
from accelops_backends.rocm import Rocm
path = pathlib.Path(sys.argv[1])
with pytest.raises(RuntimeError, match="has 0 HIP runtimes"):
    Rocm().share_runtime()
ctypes.CDLL(sys.argv[2])
Rocm().share_runtime()
call = Call(device=99)
assert Library(path).symbols.accelops_fits(ctypes.byref(call))
print(call.message.decode())
"""
    process = python("-c", script, built("rocm"), os.environ["HIP_RUNTIME"])
    assert process.returncode == 0, process.stderr
    assert "device" in process.stdout.lower()
