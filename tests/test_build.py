"""What `setup.py` builds for a machine and its settings, with scripts in place of the vendors' tools."""

import pytest

from accelops_backends.native import _hipcc, _install, _kfd, _nvcc

CUDA_13 = "release 13.0, compute_75 compute_80 compute_86 compute_89 compute_90 compute_100 compute_120"
CUDA_12 = "release 12.4, compute_60 compute_70 compute_75 compute_80 compute_86 compute_89 compute_90"


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a program that prints this text on an otherwise empty PATH."""
    for name in "ACCELOPS_BUILD", "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH":
        monkeypatch.delenv(name, raising=False)
    for name in "CUDA_HOME", "ROCM_PATH":
        monkeypatch.setenv(name, str(tmp_path))
    (folder := tmp_path / "bin").mkdir()
    (folder / "env").symlink_to("/usr/bin/env")
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(_kfd, "_NODES", tmp_path)

    def add(name, text):
        (folder / name).write_text(f"#!/bin/sh\nprintf '{text}\\n'\n")
        (folder / name).chmod(0o755)

    return add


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
    tool("nvcc", toolkit), tool("nvidia-smi", devices)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    target = _nvcc.target()
    assert (target.manifest["runtime"], target.manifest["architectures"]) == (toolkit[8:12], expected.split())
    assert target.library == f"libaccelops_cuda{toolkit[8:10]}.so"


@pytest.mark.parametrize(
    ("version", "listed", "expected"),
    [
        ("5.2.21153-0", "", "gfx908 gfx90a gfx1030"),
        ("7.1.25424", "", "gfx908 gfx90a gfx1030 gfx942 gfx1100"),
        ("6.4.1", "gfx942;gfx90a:xnack-", "gfx942 gfx90a:xnack-"),
    ],
)
def test_hipcc_builds_for_the_list_or_else_what_its_version_knows(tool, monkeypatch, version, listed, expected):
    tool("hipcc", f"HIP version: {version}")
    monkeypatch.setenv("PYTORCH_ROCM_ARCH", listed)
    facts = _hipcc.target().manifest
    assert (facts["runtime"], facts["architectures"]) == (version[:3], sorted(expected.split()))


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
    assert "has no cuda library, because CUDA_HOME" in capsys.readouterr().err
    tool("nvcc", CUDA_13), tool("hipcc", "HIP version: 6.4.1")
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
    tool("nvcc", CUDA_13), tool("hipcc", "HIP version: 6.4.1")
    with pytest.raises(RuntimeError, match=message):
        install(**{"ACCELOPS_BUILD": "cpu,cuda,rocm"} | settings)


def test_arch_comes_before_the_variable_and_takes_doctors_names(tool, monkeypatch):
    tool("nvcc", CUDA_13)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert _nvcc.target(["sm_120", "8.0+PTX"]).manifest["architectures"] == ["sm_80", "sm_120", "compute_80"]


def test_an_nvcc_from_pip_is_found_and_all_takes_each_major_for_every_gpu(tool, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setattr(_nvcc, "versions", lambda *args: [])
    with pytest.raises(RuntimeError, match=r"nvcc is not on the PATH.*pip install"):
        _nvcc.target()
    tool("nvcc", CUDA_13), tool("nvidia-smi", "9.0")
    (pips := tmp_path / "site/nvidia/cu13/bin").mkdir(parents=True)
    (tmp_path / "bin/nvcc").rename(pips / "nvcc")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert _nvcc.target().linker[0] == str(pips / "nvcc")
    tool("nvcc", CUDA_12)
    built = {target.library: target.manifest["architectures"][0] for target in _install._each_major(_nvcc)}
    assert built == {"libaccelops_cuda12.so": "sm_70", "libaccelops_cuda13.so": "sm_75"}
