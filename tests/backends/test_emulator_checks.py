"""Ordinary CUDA under the emulators: what is right gives the right values, and each fault is named with its place."""

import ctypes
import re
import warnings

import pytest
import torch
from samples import ROOT

from accelops_backends.builder._cache import cached
from accelops_backends.emulated import _target
from accelops_backends.emulated._control import Control
from accelops_backends.emulated._translation import translated

SOURCE = ROOT / "tests/cuda/emulator/kernels.cu"
LINES = {
    mark[1]: number
    for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
    if (mark := re.search("// here: (.*)", line))
}
emulated = pytest.mark.accel("*-emulated")


@pytest.fixture(scope="module")
def run(accel_backend):
    (path,) = cached([_target.user_target("libkernels.so", [SOURCE], accel_backend.warp)])
    control, symbols = Control(path), ctypes.CDLL(str(path))

    def run(name, n=0, checks="basic", size=1024):
        x, y = torch.randn(size), torch.zeros(size)
        control.checks(checks)
        control.forget()
        for tensor in x, y:
            control.allow(tensor.data_ptr(), tensor.nbytes)
        launcher = getattr(symbols, f"run_{name}")
        launcher.restype, launcher.argtypes = ctypes.c_char_p, (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
        if fault := launcher(x.data_ptr(), y.data_ptr(), n):
            raise RuntimeError(fault.decode())
        return x, y

    run.control = control
    return run


def voted(x):
    lane, y = torch.arange(32), torch.zeros(160)
    y[:32], y[32:64:3], y[64:72] = (x[:32] > 0).sum(), 11, x[lane[:8] ^ 5]
    y[96:128], y[128:] = x[lane.where(lane % 8 < 3, lane - 3)], 496 + torch.where(lane < 30, 5, 2)
    return y


CORRECT = {
    "elementwise": (1000, lambda x: 2 * x[:1000]),
    "three_axes": (1, lambda x: torch.cat([torch.arange(720) + 0.5, torch.tensor([720])])),
    "tiles": (1024, lambda x: (x.view(4, 16, 16).mT + x.view(4, 256).flip(1).view(4, 16, 16)).flatten()),
    "sums": (1024, lambda x: (x + (x > 0)).view(4, 256).sum(1)),
    "votes": (0, voted),
    "ptx": (0, lambda x: x[:32].exp2()),
    "opts_in": (1, lambda x: torch.tensor([7.0])),
}


@emulated
@pytest.mark.parametrize("checks", ["basic", "all"])
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_kernel_gives_the_right_values_and_no_finding(run, name, checks):
    n, expected = CORRECT[name]
    with warnings.catch_warnings(record=True) as found:
        x, y = run(name, n, checks)
    torch.testing.assert_close(y[: len(expected(x))], expected(x), rtol=1e-5, atol=1e-4)
    assert not y[len(expected(x)) :].any()
    assert not found


@emulated
def test_blocks_share_the_cores_may_wait_for_earlier_ones_and_are_counted(run, set_threads):
    set_threads(3)
    before = run.control.launches()
    assert run("waits", 7)[1][0] == 7 * 40
    x, y = run("tiles", 2**16, size=2**16)
    torch.testing.assert_close(y.view(-1, 16, 16), x.view(-1, 16, 16).mT + x.view(-1, 256).flip(1).view(-1, 16, 16))
    assert {name.partition("(")[0]: count for name, count in (run.control.launches() - before).items()} == {
        "chained": 1,
        "transpose": 1,
    }


def at(mark, what, block=r"\d+", thread=r"\d+", kernel=None):
    place = rf"in block \({block}, 0, 0\), thread \({thread}, 0, 0\) of the kernel {re.escape(kernel or mark)}"
    return (
        rf"(?s)(?<![\w/]){re.escape(str(SOURCE))}:{LINES[mark]}: {what}.*\n  {place}.*, launched at .*kernels\.cu:\d+"
    )


TOLERATED = {
    "missing_barrier": (at("reversing", "a barrier is missing: nothing orders this read"), lambda x: x[:128].flip(0)),
    "missing_second_barrier": (at("reusing", "a barrier is missing"), lambda x: x[:3].sum().expand(128)),
    "missing_between_writes": (at("overwriting", "a barrier is missing: .* after the write of thread"), None),
    "uninitialised": (at("forgetting", "a read of uninitialised shared memory, at byte 36 of staged", 1, 54), None),
    "early_exit": (at("leaving", "only some threads of a block reached a barrier", 0, 41), lambda x: torch.ones(41)),
    "wrong_mask": (at("halving", "only some lanes of a warp reached a shuffle", 0, 16), lambda x: x[0].expand(16)),
    "wide_shift": (at("shifting", "an integer is shifted by more bits", 0, 31), None),
}


@emulated
@pytest.mark.parametrize("name", TOLERATED)
def test_what_hardware_may_tolerate_warns_and_is_an_error_when_strict(run, name):
    message, expected = TOLERATED[name]
    with pytest.warns(RuntimeWarning) as found:
        x, y = run(name, 1)
    assert any(re.search(message, str(each.message)) for each in found), [str(each.message) for each in found]
    if expected:
        torch.testing.assert_close(y[: len(expected(x))], expected(x))
    if name == "uninitialised":
        assert y.isnan().nonzero().tolist() == [[64 + 54]]
    with pytest.raises(
        RuntimeError, match=rf"(?s)kernels\.cu:\d+: .*{name.startswith('missing') * 'barrier is missing'}"
    ):
        run(name, 1, checks="strict")


@emulated
def test_a_warp_moves_in_step_through_volatile_memory(run, accel_backend):
    with warnings.catch_warnings(record=True) as found:
        x, y = run("old_sum")
    torch.testing.assert_close(y[0], x[:64].sum())
    assert not found
    if accel_backend.warp == 32:  # NVIDIA has not promised that since Volta.
        with pytest.raises(RuntimeError, match=at("in_step", "a barrier is missing")):
            run("old_sum", checks="strict")


REFUSED = r"a device would refuse the kernel scale<float, 1>, launched at .*kernels\.cu:\d+: "
FAULTS = [
    (
        "overrun",
        1024,
        at("scale", "a write of 4 bytes is out of bounds, at byte 4096 of an allocation of 4096", 3, 255),
    ),
    ("host_pointer", 0, at("scale", "a write of 4 bytes is out of bounds", 0, 0)),
    ("null_pointer", 0, at("scale", "a read of 4 bytes is out of bounds, through a null pointer")),
    ("fault", 0, at("shared overrun", "a write .* past the end of first: it is at byte 128 of 128", 0, 31, "faulty")),
    ("fault", 1, at("divergent", "only some threads of a block reached a barrier", 0, 16, "faulty")),
    ("fault", 2, at("division", "an integer is divided by zero", 0, 7, "faulty")),
    ("fault", 3, at("assertion", "the assertion `t != 5` failed", 0, 5, "faulty")),
    ("fault", 4, at("misaligned", "a 16-byte access is misaligned", 0, 0, "faulty")),
    ("fault", 5, at("memcpy", "a write of 20 bytes is out of bounds", 0, 5, "faulty")),
    ("fault", 6, at("atomic", "a write of 4 bytes is out of bounds, at byte -4", 0, 1, "faulty")),
    ("wide_block", 257, "a block has 257 threads, and the kernel's __launch_bounds__ allow 256"),
    ("wide_block", 1025, REFUSED + r"a block .* more than 1024.*: it is \(1025, 1, 1\)"),
    ("tall_grid", 65536, REFUSED + "a grid has no blocks, or too many"),
    ("tall_grid", 0, REFUSED + "a grid has no blocks, or too many"),
    ("too_much_static", 0, "too much shared memory, 68000 bytes of static"),
    ("long_memset", 1024, "cudaMemset of 4097 bytes is out of bounds"),
]


@emulated
@pytest.mark.parametrize(("name", "n", "message"), FAULTS, ids=[f"{name}-{n}" for name, n, _ in FAULTS])
def test_a_fault_is_an_exception_and_the_next_launch_works(run, name, n, message):
    with pytest.raises(RuntimeError, match=message):
        run(name, n)
    x, y = run("elementwise", 1024)
    assert torch.equal(y, 2 * x)


@emulated
def test_a_result_that_depends_on_the_order_or_on_the_warp_size_is_found(run, monkeypatch):
    run("missing_atomic")
    with pytest.raises(RuntimeError, match=at("adding", "the result depends on the order of the threads")):
        run("missing_atomic", checks="strict")
    run("assumes_32", checks="strict")
    monkeypatch.setenv("ACCELOPS_EMULATOR_CHECKS", "all")
    with pytest.raises(RuntimeError, match=at("narrow", "the result depends on the warp size", 0, 32)):
        run("assumes_32", checks=None)
    monkeypatch.setenv("ACCELOPS_EMULATOR_CHECKS", "yes")
    with pytest.raises(RuntimeError, match="ACCELOPS_EMULATOR_CHECKS is 'yes'; set it to basic, strict or all"):
        run("elementwise", 1, checks=None)


@pytest.mark.accel("cuda-emulated")
@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            '__global__ void k() { asm volatile("cp.async.wait_all;"); }',
            "does not model the inline PTX cp.async.wait_all",
        ),
        (
            "#define SHARED __shared__\n__global__ void k() { SHARED int x; }",
            "__shared__ declaration spelled out whole",
        ),
    ],
)
def test_what_is_not_modelled_is_refused_by_name_file_and_line(accel_backend, tmp_path, code, message):
    (source := tmp_path / "it's mine.cu").write_bytes(b"\xef\xbb\xbf// caf\xe9\r\n" + code.encode())
    target = _target.user_target("librefused.so", [source], accel_backend.warp)
    compilers = {path: command for path, command in target.compilers.items() if path.suffix == ".cu"}
    with pytest.raises(RuntimeError, match=rf"mine\.cu:{2 + code.count(chr(10))}:.*{message}"):
        cached([target._replace(compilers=compilers)])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("if (a) k<<<1, 2>>>(x);", "if (a) EMULATOR_LAUNCH((k), 1, 2)(x);"),
        ("else ::a::b<T>::k<<<1, 2>>>();", "else EMULATOR_LAUNCH((::a::b<T>::k), 1, 2)();"),
        (
            "return k<A<B>, (1 > 2)>\n<<<f<T>(1), n >> 1>>>()",
            "return EMULATOR_LAUNCH((k<A<B>, (1 > 2)>\n), f<T>(1), n >> 1)()",
        ),
        ("if (a) (*p)<<<1, N<2>>>>(NULL)", "if (a) EMULATOR_LAUNCH(((*p)), 1, N<2>)(nullptr)"),
        ("t->all[i]<<<1, 2>>>()", "EMULATOR_LAUNCH((t->all[i]), 1, 2)()"),
        ("#define L(n) n##_k \\\n<<<1, 2>>>", "#define L(n) EMULATOR_LAUNCH((n##_k \\\n), 1, 2)"),
        ('"k<<<1, 2>>>" /* __shared__ a; */ // k<<<1, 2>>>', None),
        ("friend S& operator<<<T>(S&, A<B<C<T>>>);", None),
        ("int n = 1'000; char c = '\"'; asm(\"pause\");", None),
        (
            "__shared__ P<a, b> x[N], *y;",
            "typedef P<a, b> x_emulated[N], *y_emulated; S(x_emulated, x) S(y_emulated, y)",
        ),
        ("alignas(8) extern __shared__ T x[];", "  typedef T x_emulated[]; D(x_emulated, x)"),
        ("__shared__ union { int a; } u;", "typedef union { int a; } u_emulated; S(u_emulated, u)"),
        ("#define T(n) __shared__ int n[2];", "#define T(n) typedef int n##_emulated[2]; S(n##_emulated, n)"),
        ("#if __CUDA_ARCH__ < 600", "#if EMULATED_CUDA_ARCH < 600"),
    ],
)
def test_the_source_pass(before, after):
    shortened = translated(before).replace("EMULATOR_STATIC_SHARED", "S").replace("EMULATOR_DYNAMIC_SHARED", "D")
    assert shortened == (after or before)
