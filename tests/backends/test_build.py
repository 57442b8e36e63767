"""What `setup.py` builds for a machine and its settings, with scripts in place of the vendors' tools."""

import subprocess
import sys

import pytest
import torch
from samples import ROOT

from accelops_backends.builder import _hipcc, _install, _nvcc

CUDA_13 = "release 13.0, compute_75 compute_80 compute_86 compute_89 compute_90 compute_100 compute_120"
CUDA_12 = "release 12.4, compute_60 compute_70 compute_75 compute_80 compute_86 compute_89 compute_90"


@pytest.fixture
def tool(node):
    return node.tool


@pytest.mark.parametrize(
    ("toolkit", "devices", "listed", "expected"),
    [
        (CUDA_13, "", "", "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"),
        (CUDA_12, "", "", "sm_70 sm_75 sm_80 sm_90 compute_90"),
        (CUDA_13, "9.0\\n8.6\\n9.0", "", "sm_86 sm_90 compute_90"),
        (CUDA_12, "12.0", "", "compute_90"),
        (CUDA_13, "No devices were found", "8.0;9.0a+PTX", "sm_80 sm_90 compute_90"),
        (CUDA_13, "7.5", " Ampere  9.0 ", "sm_80 sm_86 sm_90 compute_86"),
    ],
)
def test_nvcc_builds_for_the_list_or_else_the_devices_or_else_all(
    tool, monkeypatch, toolkit, devices, listed, expected
):
    tool("nvcc", toolkit)
    tool("nvidia-smi", devices)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    target = _nvcc.target()
    assert (target.manifest["runtime"], target.manifest["architectures"]) == (toolkit[8:12], expected.split())
    assert target.library == f"libaccelops_cuda{toolkit[8:10]}.so"


HIP_VERSIONS = {
    "hipcc": "HIP version: 6.4.43482-0f2d60242",
    "amdclang++": "#define HIP_VERSION_PATCH 43482\n#define HIP_VERSION_MINOR 4\n#define HIP_VERSION_MAJOR 6",
}


@pytest.mark.parametrize("compiler", HIP_VERSIONS)
@pytest.mark.parametrize(
    ("unknown", "listed", "expected"),
    [
        ("gfx9[45]?|*=gfx1[12]??", "", "gfx908 gfx90a gfx1030"),
        ("gfx11??", "", "gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1200 gfx1201"),
        ("gfx9??|*=gfx1?3?|*=gfx12??", "", "gfx1100 gfx1101 gfx1102 gfx1150 gfx1151"),
        ("gfx950", "gfx942;gfx90a:xnack-", "gfx942 gfx90a:xnack-"),
    ],
)
def test_rocm_builds_for_the_list_or_else_what_it_knows(node, monkeypatch, compiler, unknown, listed, expected):
    node.script(f"bin/{compiler}", f'echo "{HIP_VERSIONS[compiler]}"; case "$*" in *={unknown}) exit 1 ;; esac')
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", listed)
    facts = _hipcc.target().manifest
    assert (facts["runtime"], facts["architectures"]) == ("6.4", sorted(expected.split()))


def test_a_rocm_without_device_libraries_is_refused(tool):
    tool("hipcc", "HIP version: 6.4.1", code=1)
    with pytest.raises(RuntimeError, match=r"can build for none of gfx908, .*; install ROCm's device libraries"):
        _hipcc.target()


@pytest.fixture
def install(tool, monkeypatch, tmp_path):
    def run(**settings):
        delivered = []
        monkeypatch.setattr(_install, "_deliver", lambda targets, directory, place: delivered.append(place.name))
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        _install.install(tmp_path, tmp_path)
        return delivered

    return run


def test_the_cpu_is_built_given_a_compiler_and_a_vendor_if_present_or_asked_for(tool, install, capsys, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    assert install() == []
    assert "c++ is missing, so accelops has only its slower `portable` kernels" in capsys.readouterr().err
    tool("c++", "")
    assert install() == ["cpu"]
    tool("nvidia-smi", "9.0")
    assert install() == ["cpu"]
    assert "has no cuda library, because nvcc is not on the PATH" in capsys.readouterr().err
    tool("nvcc", CUDA_13)
    tool("hipcc", "HIP version: 6.4.1")
    assert install() == ["cpu", "cuda"]
    assert install(ACCELOPS_BUILD="cpu") == ["cpu"]
    assert install(ACCELOPS_BUILD="ROCm, cuda") == ["cpu", "rocm", "cuda"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ACCELOPS_BUILD": "cpu,npu"}, "ACCELOPS_BUILD names 'npu'; list any of cpu, cuda, rocm"),
        ({"CUDA_HOME": "/nowhere"}, "CUDA_HOME is '/nowhere', which has no bin/nvcc"),
        ({"TORCH_CUDA_ARCH_LIST": "h100"}, "TORCH_CUDA_ARCH_LIST has 'h100'; list compute capabilities"),
        ({"TORCH_CUDA_ARCH_LIST": "7.0"}, r"cannot build for compute capability 7\.0.*CUDA 12 for a V100"),
        ({"PYTORCH_ROCM_ARCH": "mi300"}, "PYTORCH_ROCM_ARCH has 'mi300'; list architectures"),
    ],
)
def test_what_is_asked_for_and_cannot_be_built_is_an_error(tool, install, settings, message):
    tool("nvcc", CUDA_13)
    tool("hipcc", "HIP version: 6.4.1")
    with pytest.raises(RuntimeError, match=message):
        install(**{"ACCELOPS_BUILD": "cpu,cuda,rocm"} | settings)


def test_arch_comes_before_the_variable_and_takes_doctors_names(tool, monkeypatch):
    tool("nvcc", CUDA_13)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert _nvcc.target(["sm_120", "8.0+PTX"]).manifest["architectures"] == ["sm_80", "sm_120", "compute_80"]


def test_all_takes_each_major_for_every_gpu_and_passes_over_a_useless_toolkit(node):
    node.nvidia()
    node.tool("nvcc", "release 11.8, compute_80")
    node.tool("nvcc", CUDA_13, home="site/nvidia/cu13")
    node.tool("nvcc", CUDA_12, home="usr/local/cuda")
    built = {target.library: target.manifest["architectures"][0] for target in _install._each_major(_nvcc)}
    assert built == {"libaccelops_cuda12.so": "sm_70", "libaccelops_cuda13.so": "sm_75"}


@pytest.mark.parametrize(
    ("first", "capability", "driver", "chosen"),
    [
        (CUDA_13, "9.0", "580.65.06", "13.0"),
        (CUDA_12, "9.0", "580.65.06", "12.4"),
        ("release 11.5, compute_80", "9.0", "580.65.06", "13.0"),
        (CUDA_13, "7.0", "580.65.06", "12.4"),
        (CUDA_13, "9.0", "535.104.05", "12.4"),
        (CUDA_12, "12.0", "580.65.06", "13.0"),
    ],
)
def test_the_nvcc_is_the_first_that_suits_the_gpu_and_its_driver(node, first, capability, driver, chosen):
    node.nvidia(capability, driver)
    node.tool("nvcc", first)
    node.tool("nvcc", CUDA_13, home="site/nvidia/cu13")
    node.tool("nvcc", CUDA_12, home="usr/local/cuda")
    assert _nvcc.target().manifest["runtime"] == chosen


def test_an_nvcc_that_refuses_the_host_compiler_gives_way_to_one_later_on_the_path(node, monkeypatch):
    node.script("bin/nvcc", f"echo {CUDA_12}; [ $1 != -E ]")
    later = node.tool("nvcc", CUDA_13, home="later")
    monkeypatch.setenv("PATH", f"{node.root}/bin:{node.root}/later/bin")
    assert _nvcc.target().linker[0] == later
    monkeypatch.setenv("CUDA_HOME", str(node.root))
    assert _nvcc.target().manifest["runtime"] == "12.4"


@pytest.mark.parametrize(
    ("capability", "driver", "remedy"),
    [("9.0", "580.65.06", "pip install"), ("7.0", "580.65.06", "needs CUDA 12"), ("9.0", "535.1", "needs CUDA 12")],
)
def test_the_toolkit_that_is_recommended_would_work_here(node, capability, driver, remedy):
    node.nvidia(capability, driver)
    with pytest.raises(RuntimeError, match=f"nvcc is not on the PATH; .*{remedy}"):
        _nvcc.target()


def test_the_hipcc_is_one_with_torchs_hip(node, monkeypatch):
    node.tool("hipcc", "HIP version: 5.2.21153")
    node.tool("hipcc", "HIP version: 7.16.1", home="site/_rocm_sdk_core")
    monkeypatch.setattr(torch.version, "hip", "7.16.0")
    assert _hipcc.target().library == "libaccelops_rocm7.so"


ISOLATED = """
import sys
sys.path[:] = [folder for folder in sys.path if "site-packages" not in folder] + sys.argv[1:]
from backends.builder import _hipcc, _nvcc
print(_nvcc.target().linker[0], _hipcc.target().library, "torch" in sys.modules)
"""


@pytest.mark.parametrize("frontend", ["pip", "uv"])
def test_an_isolated_build_finds_the_toolkits_that_pip_installed(node, frontend):
    """pip hides the environment's packages from its own Python. uv runs another, and only the PATH leads to them."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", node.root / "env"], check=True)
    (site,) = (node.root / "env").glob("lib/*/site-packages")
    nvcc = node.tool("nvcc", CUDA_13, home=site / "nvidia/cu13")
    node.tool("hipcc", "HIP version: 5.2.21153")
    node.tool("hipcc", "HIP version: 7.16.1", home=site / "_rocm_sdk_devel")
    node.script(site / "torch/version.py", "hip: Optional[str] = '7.16.0'")
    (node.root / "overlay").mkdir()
    (node.root / "overlay/ninja").symlink_to(sys.modules["ninja"].__path__[0])
    interpreter = node.root / "env/bin/python" if frontend == "pip" else sys._base_executable
    path = f"{node.root}/bin" + f":{node.root}/env/bin" * (frontend == "uv")
    command = [interpreter, "-c", ISOLATED, ROOT, node.root / "overlay"]
    found = subprocess.check_output(command, env={"PATH": path}, text=True).split()
    assert found == [nvcc, "libaccelops_rocm7.so", "False"]


def test_a_ryzens_own_gpu_is_built_for_only_beside_a_rocm_torch(node, install, monkeypatch):
    node.tool("c++", "")
    node.tool("hipcc", "HIP version: 6.4.1")
    node.amd(100306)
    monkeypatch.setattr(torch.version, "hip", None)
    assert install() == ["cpu"]
    assert "gfx942" in _hipcc.target().manifest["architectures"]
    monkeypatch.setattr(torch.version, "hip", "6.4.1")
    assert install() == ["cpu", "rocm"]
    assert _hipcc.target().manifest["architectures"] == ["gfx1036"]


@pytest.mark.parametrize(("family", "lanes"), [("GFX9", 64), ("GFX10", 32), ("GFX12", 32), ("GFX14", None)])
def test_an_unknown_amd_family_gets_no_guessed_wavefront(family, lanes):
    command = ["c++", "-E", "-xc++", "-D__HIP_DEVICE_COMPILE__", f"-D__{family}__", ROOT / "csrc_hip/hardware.h"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if lanes:
        assert f"kWarp = {lanes};" in process.stdout
    else:
        assert process.returncode != 0
        assert "does not know this AMD family's wavefront size" in process.stderr
