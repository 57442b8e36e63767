"""A private name of torch that vanishes costs speed or one named feature, and never the import or an ordinary call."""

import re

import pytest
from samples import ROOT, python

from accelops._core import torch_private

# Each name gets a process of its own, forked from one that has imported torch. torch itself needs many of them, as a
# later one would not, so a name is away only while accelops looks for it.
SCRIPT = """
import os, sys, traceback
from functools import reduce
from importlib import import_module
import torch, torch._dynamo, torch.fx.experimental.proxy_tensor
from torch.testing import assert_close
torch.set_num_threads(1)

def feature(work, name, loses, lost):
    try:
        work()
    except NotImplementedError as error:
        assert loses == lost and name.partition(":")[2] in str(error), error
    else:
        assert loses != lost, f"{lost} was expected to say that it is lost"

def without(name, loses):
    module, _, path = name.partition(":")
    *owners, attribute = path.split(".")
    owner = reduce(getattr, owners, import_module(module))
    value = vars(owner)[attribute]
    delattr(owner, attribute)
    import accelops
    setattr(owner, attribute, value)
    assert name in accelops._core.torch_private.MISSING

    def define():
        @accelops.extend.operator("tests::squash")
        def squash(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
            return (x * gain).tanh()
        return squash

    squash = define()
    x, y = (torch.randn(1, 2, 3, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    for function in accelops.correlation, squash, accelops.conv2d_gradfix.conv2d:
        assert torch.autograd.gradcheck(function, (x, y), fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (x, y), fast_mode=True)
        with torch.autocast("cpu", torch.bfloat16):
            low = function(x.float(), y.float())
            low.sum().backward()
        assert low.dtype == torch.bfloat16
        with torch.inference_mode():
            assert function(x, y).shape == low.shape

        def transformed():
            (expected,) = torch.autograd.grad(function(x, y).sum(), x)
            assert_close(torch.func.grad(lambda x: function(x, y).sum())(x), expected)
            assert_close(torch.func.vjp(function, x, y)[1](torch.ones_like(low).double())[0], expected)

        feature(transformed, name, loses, "torch.func")
    taps = torch.rand(1, 3, 1, 1, 2, 2)
    accelops.ms_deform_attn(torch.ones(1, 4, 1, 2), torch.tensor([[2, 2]]), taps, taps[..., 0])
    feature(lambda: accelops.testing.assert_matches_cpu(torch.sin, x), name, loses, "assert_matches_cpu")
    feature(define, name, loses, "redefinition of an operator")
    if loses == "torch.func":
        compiled = torch.compile(accelops.correlation, fullgraph=True, backend="aot_eager")
        assert_close(*(torch.autograd.grad(each(x, y).sum(), x) for each in (compiled, accelops.correlation)))

for argument in sys.argv[1:]:
    if os.fork() == 0:
        try:
            without(*argument.split("="))
            print("survives", argument, flush=True)
        except BaseException:
            print(argument, traceback.format_exc(), flush=True)
        os._exit(0)
    os.wait()
"""


def test_this_torch_has_every_name():
    assert torch_private.MISSING == []


@pytest.mark.slow
def test_each_name_may_vanish():
    arguments = [f"{name}={loses}" for name, loses in torch_private.NAMES.items()]
    assert len(arguments) >= 30
    process = python("-c", SCRIPT, *arguments, ACCELOPS_BACKEND="cpu", CUDA_VISIBLE_DEVICES="")
    assert process.stdout.splitlines() == [f"survives {each}" for each in arguments], process.stdout or process.stderr


def test_no_other_module_reaches_for_a_private_name():
    private = re.compile(r"\b(torch|forward_ad|profiler)(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_[A-Za-z]")
    sources = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "accelops").rglob("*.py")}
    assert [name for name, source in sources.items() if private.search(source)] == ["torch_private.py"]
