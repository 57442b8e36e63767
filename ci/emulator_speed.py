"""How many threads a second the emulator runs, on one core and on all. `docs/emulator.md` has the figures."""

import ctypes
import timeit
from functools import partial
from pathlib import Path

import torch

from accelops_backends.builder._cache import cached
from accelops_backends.emulated._control import Control
from accelops_backends.emulated._target import user_target

THREADS = 2**22
SOURCE = Path(__file__).parents[1] / "tests/cuda/emulator/kernels.cu"

(library,) = cached([user_target("libkernels.so", [SOURCE], warp=32)])
control = Control(library)
tensors = torch.randn(THREADS), torch.zeros(THREADS)
for tensor in tensors:
    control.allow(tensor.data_ptr(), tensor.nbytes)
all_cores = torch.get_num_threads()
for name in "elementwise", "tiles", "sums":
    launcher = getattr(ctypes.CDLL(str(library)), f"run_{name}")
    launcher.restype = ctypes.c_char_p
    launch = partial(launcher, *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), THREADS)
    for cores, checks in (1, "basic"), (all_cores, "basic"), (1, "strict"):
        torch.set_num_threads(cores)
        control.checks(checks)
        assert launch() is None
        seconds = min(timeit.repeat(launch, number=1, repeat=3))
        print(f"{name}, {checks}, on {cores} of {all_cores} cores: {THREADS / seconds / 1e6:.1f} million a second")
