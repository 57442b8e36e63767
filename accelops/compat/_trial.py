"""Trying someone's layer beside ours. A name proves little, since research code is forked and edited."""

import copy
import inspect
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._core import backends

Operator = Callable[..., Tensor]


def parameters_of(function: Callable[..., object]) -> list[tuple[str, object]]:
    """The name and the default of each."""
    return [(name, each.default) for name, each in inspect.signature(function).parameters.items()]


def random_source(device: torch.device) -> Callable[..., Tensor]:
    """It leaves torch's own generator as it is."""
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def random_twin(module: nn.Module, random: Callable[..., Tensor]) -> nn.Module:
    """Without the hooks, which would see the trial, and with parameters that are not a new model's zeros."""
    memo: dict[int, object] = {}
    for each in module.modules():
        memo |= {id(value): OrderedDict() for key, value in vars(each).items() if "_hooks" in key and value}
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(random(*parameter.shape) / (parameter.shape or [1])[-1] ** 0.5)
    return copy.deepcopy(module, memo).float().eval()


def agree(theirs: Callable[[], Tensor], ours: Callable[[], Tensor]) -> bool:
    """Code that cannot run, as without its extension, is taken at its word."""
    with torch.no_grad(), backends.using(backends.find("portable")), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = theirs()
        except Exception:
            return True
        try:
            return bool((ours() - expected).norm() <= 0.01 * expected.norm())  # This leaves room for TF32.
        except Exception:
            return False


@contextmanager
def isolated() -> Iterator[None]:
    """A trial on the CPU that neither sees the program's modes nor moves its random numbers."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
        backends.using(backends.find("portable")),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def train_alike(theirs: Operator, ours: Operator, inputs: Sequence[Tensor]) -> bool:
    """Whether both run on the CPU, and give the same output and the same gradients."""
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)  # Their constants have the default one.

    def results(function: Operator) -> list[Tensor]:
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        output = function(*leaves)
        grad = random_source(output.device)(*output.shape).to(output.dtype)
        return [output, *torch.autograd.grad(output, leaves, grad, materialize_grads=True)]

    with isolated():
        try:
            pairs = zip(results(theirs), results(ours), strict=True)
            return all(a.shape == b.shape and (a - b).norm() <= 1e-4 * b.norm() for a, b in pairs)
        except Exception:
            return False
