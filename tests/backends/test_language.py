"""Ordinary CUDA's types and functions give CUDA's values on the emulators, and the same files compile for real GPUs."""

import ctypes
import re
import subprocess
from functools import cache

import numpy as np
import pytest
import torch
from samples import ROOT, needs

from accelops_backends.builder import _build, _cache, _hipcc, _nvcc
from accelops_backends.emulated import _target

PROGRAMS = ROOT / "tests/cuda/language"
emulated = pytest.mark.accel("*-emulated")
formats = pytest.mark.parametrize("name", ["float16", "bfloat16"])


@cache
def library(warp):
    target = _target.user_target("libaccelops_language.so", sorted(PROGRAMS.glob("*.cu")), warp)
    return ctypes.CDLL(str(_cache.cached([target])[0]))


def run(backend, name, data):
    function = library(backend.warp)[name]
    function.restype = ctypes.c_char_p
    if error := function(ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.nbytes)):
        raise RuntimeError(error.decode())
    return data


def computed(backend, name, width, *operands):
    rows = np.zeros((len(operands[0]), width))
    rows[:, :3] = np.stack(operands, axis=1)
    return run(backend, name, rows)


def every_value(name):
    """In the order of their bits."""
    return torch.arange(2**16).to(torch.int16).view(getattr(torch, name)).double().numpy()


def rounded(exact, name, mode="nearest"):
    """By a search among all the values of the format, where infinity lies one step past the largest."""
    values = every_value(name)[: 2**15]
    values = values[~np.isnan(values)]
    places = np.append(values[:-1], 2 * values[-2] - values[-3])
    size = np.abs(exact)
    below = np.searchsorted(values, size, side="right") - 1
    above = np.minimum(np.searchsorted(values, size), len(values) - 1)
    middle = (places[below] + places[above]) / 2
    outward = {
        "nearest": (size > middle) | ((size == middle) & (below % 2 == 1)),
        "zero": False,
        "down": exact < 0,
        "up": exact > 0,
    }[mode]
    return np.where(np.isnan(exact), np.nan, np.copysign(values[np.where(outward, above, below)], exact))


def assert_same(found, expected):
    expected = np.stack(expected, axis=1)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@emulated
@pytest.mark.parametrize("name", ["integers", "floats", "atomics", "launcher", "warps", "groups", "collectives"])
def test_the_documented_facts_hold(backend, name):
    line = run(backend, name, np.zeros(256, np.int32))[0]
    assert line == 0, f"the fact of {name} on this line of its file in {PROGRAMS} is false"


@emulated
def test_a_ballot_never_loses_lanes_silently(backend):
    if backend.name == "cuda-emulated":
        assert run(backend, "narrow_ballot", np.zeros(1, np.int32))[0] == 0
    else:
        with pytest.raises(RuntimeError, match="a mask of 64 lanes was cut to 32 bits"):
            run(backend, "narrow_ballot", np.zeros(1, np.int32))


@emulated
@formats
@np.errstate(all="ignore")
def test_conversions_are_right_at_and_beside_every_value_and_every_tie(backend, name):
    values = every_value(name)
    steps = np.diff(values, prepend=0)
    points = np.concatenate([values, values + steps / 2, values - steps / 2, [1e-300, -1e-45, 1e38, -1e300]])
    doubles, floats = (
        np.concatenate([each, np.nextafter(each, np.inf), np.nextafter(each, -np.inf)]).astype(float)
        for each in (points, points.astype(np.float32))
    )
    bits = np.arange(len(doubles)) % 2**16
    directed = [rounded(floats, name, mode) for mode in ("zero", "down", "up")]
    by_torch = torch.from_numpy(floats).float().to(getattr(torch, name)).double().numpy()
    found = computed(backend, f"{name}_conversions", 6, doubles, floats, bits)
    assert_same(found, [rounded(doubles, name), by_torch, *directed, values[bits]])


@emulated
@formats
@np.errstate(all="ignore")
def test_arithmetic_on_16_bit_floats_rounds_once(backend, name):
    a, b, c = np.random.default_rng(0).choice(every_value(name), (3, 100_000))
    # A sum that a double cannot hold may look like a tie, so an even one moves a step toward what it lost.
    fused = a * b + c
    lost = np.where(abs(a * b) > abs(c), c - (fused - a * b), a * b - (fused - c))
    fused = np.where((abs(lost) > 0) & (fused.view(np.int64) % 2 == 0), np.nextafter(fused, lost * np.inf), fused)
    expected = [rounded(exact, name) for exact in (a + b, a - b, a * b, a / b, fused)]
    assert_same(computed(backend, f"{name}_arithmetic", 8, a, b, c), [*expected, np.fmax(a, b), a < b, ~(a < b)])


@emulated
def test_the_functions_that_c_lacks_agree_with_torchs(backend):
    a = torch.cat([torch.linspace(-1, 1, 397, dtype=torch.float64), torch.tensor([1e-30, 1e-9, -1e-5, 2])])
    b = torch.cat([torch.logspace(-300, 0, 200, dtype=torch.float64), torch.linspace(0, 1, 201, dtype=torch.float64)])
    c = torch.linspace(-20, 150, 401, dtype=torch.float64)
    special, turn = torch.special, torch.pi * c.remainder(2)
    expected = [a.erfinv(), -special.ndtri(b / 2) / 2**0.5, special.ndtri(b), b.rsqrt(), special.log_ndtr(c).exp()]
    expected += [special.erfcx(c), turn.sin(), turn.cos(), 1 / np.cbrt(c.numpy())]
    found = computed(backend, "functions", 9, a, b, c)
    for column, values in enumerate(expected):
        np.testing.assert_allclose(found[:, column], values, rtol=1e-12, atol=1e-15 * (column in (6, 7)))


@emulated
def test_sorts_are_stable_and_scans_inclusive(backend):
    keys = np.random.default_rng(0).integers(-50, 50, 1000).astype(np.float32) / 4
    order = np.argsort(keys, kind="stable")
    found = run(backend, "columns", np.tile(keys, (5, 1)))
    np.testing.assert_array_equal(found, [keys[order], keys[order], order, order, keys.cumsum()])


@pytest.mark.accel("cuda-emulated")
@pytest.mark.parametrize(
    ("header", "statement", "name"),
    [
        ("curand_kernel.h", "curandState state; *out = curand_uniform(&state);", "curand_uniform"),
        ("cuda_runtime.h", "*out = tex2D<float>(cudaTextureObject_t(0), 0.f, 0.f);", "tex2D"),
        ("cooperative_groups.h", "cooperative_groups::this_grid().sync();", "sync"),
        ("mma.h", "nvcuda::wmma::fill_fragment(*out, 0);", "fill_fragment"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name_file_and_line(backend, tmp_path, header, statement, name):
    (source := tmp_path / "refused.cu").write_text(f"#include <{header}>\nvoid kernel(float* out) {{ {statement} }}\n")
    command = [*_build.host_compiler(), "-std=c++17", *_target.kernel_flags(32), "-c", source, "-o", tmp_path / "out"]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert re.search(rf"refused\.cu:2:\d+: error: .*{name}", errors, re.DOTALL), errors


def compile_only(command, programs, folder):
    for program in programs:
        arguments = [*command, "-c", PROGRAMS / program, "-o", folder / "out.o"]
        process = subprocess.run(arguments, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr[-6000:]


@needs("BUILT_CUDA", "cuda-compile")
def test_nvcc_compiles_the_language(tmp_path):
    """Not every toolkit has cuBLAS and cuRAND, whose headers are only included."""
    for header in "cublas_v2.h", "curand_kernel.h":
        (tmp_path / header).touch()
    command = [_nvcc.target(["9.0"]).linker[0], "-std=c++17", "-arch=sm_90", f"-I{tmp_path}"]
    compile_only(command, ["numbers.cu", "groups.cu", "libraries.cu"], tmp_path)


@needs("BUILT_ROCM", "rocm-compile")
def test_rocm_compiles_the_language(tmp_path):
    """With the compiler in ROCM_PATH, for the architectures in PYTORCH_ROCM_ARCH."""
    command = next(iter(_hipcc.target().compilers.values()))
    compile_only([*command, "-O1"], ["numbers.cu", "groups.cu"], tmp_path)
