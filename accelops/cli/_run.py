"""Run a Python program, and every Python that it starts, with stand-ins for the original extensions."""

import argparse
import os
import sys
from pathlib import Path

import torch

from .._core import backends
from ..compat._cuda_as import _device, _toolkit
from ..compat._finder import aliased

_SITE = Path(__file__).resolve().parent.parent / "compat" / "_site"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "accelops run [--cuda-as BACKEND] [--shims] [--force] [--alias NAME=EXTENSION] "
        "(SCRIPT | -m MODULE) [ARGUMENT ...]"
    )
    parser.add_argument(
        "--cuda-as",
        metavar="BACKEND",
        help="run a program that is written for CUDA on cpu, portable, cuda-emulated, rocm-emulated or npu",
    )
    parser.add_argument(
        "--shims",
        action="store_true",
        help="accept what torch and Python no longer do: Sampler(data_source), integer betas for Adam, and strtobool "
        "from distutils",
    )
    parser.add_argument("--force", action="store_true", help="also stand in for an original that is installed")
    parser.add_argument(
        "--alias",
        action="append",
        default=[],
        type=_alias,
        metavar="NAME=EXTENSION",
        help="serve an extension that was built under another name, as in my_package._C=MultiScaleDeformableAttention",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module, as for `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="and its arguments")


def _alias(text: str) -> str:
    name, _, original = text.partition("=")
    try:
        aliased({name: original})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _cuda_as(name: str) -> dict[str, str]:
    """The settings for that backend. The notice comes from here, since every worker would repeat it."""
    if name in ("cuda", "rocm"):
        raise ValueError(f"--cuda-as {name!r} is a GPU, which needs no imitation; leave it out, or use {name}-emulated")
    backend = backends.find(name, "--cuda-as")
    settings = {"_ACCELOPS_CUDA_AS": name, "ACCELOPS_BACKEND": name}
    if name == "npu":
        notice = "CUDA calls go to the NPU, through torch-npu's transfer_to_npu"
    elif backends.serves(backend, torch.device("cpu")):
        if backend.automatic and (reason := backend.unfit(torch.device("cpu"))):
            raise ValueError(f"--cuda-as {name!r} is unusable: {reason}")
        home = _toolkit.home()
        settings["CUDA_HOME"] = str(home)
        settings["PATH"] = os.pathsep.join([str(home / "bin"), os.environ.get("PATH", os.defpath)])
        settings["PIP_NO_CACHE_DIR"] = "1"  # Or pip would give a later, real install the wheel that it builds now.
        notice = (
            "no GPU is used. CUDA tensors are on the CPU, torch.compile is off, "
            f"and CUDA extensions are built for {_device.emulator(name)}"
        )
    else:
        raise ValueError(f"--cuda-as {name!r} does not serve CPU tensors; choose cpu, an emulator or npu")
    print(f"accelops run --cuda-as {name}: {notice}", file=sys.stderr, flush=True)
    return settings


def run(args: argparse.Namespace) -> int:
    """This process becomes the program, so exit codes and signals are its own."""
    if not args.program:
        raise ValueError("there is no program; pass a script, or -m and a module")
    paths = filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])
    settings = {"PYTHONPATH": os.pathsep.join(paths)}
    settings["_ACCELOPS_ALIASES"] = " ".join([*os.environ.get("_ACCELOPS_ALIASES", "").split(), *args.alias])
    if args.force:
        settings["_ACCELOPS_FORCE"] = "1"
    if args.shims:
        settings["_ACCELOPS_SHIMS"] = "1"
    if args.cuda_as is not None:
        settings |= _cuda_as(args.cuda_as)
    program = ["-m", *args.program] if args.module else args.program
    os.execve(sys.executable, [sys.executable, *program], os.environ | settings)
