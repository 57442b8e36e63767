"""The Python of rosinality's `op` package, which BasicSR, mmcv and many repositories have copied, and often edited.

A function is replaced only if it uses nothing unknown, and if both of its paths give our values in a trial.
"""

import functools
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ... import conv2d_gradfix
from ..._core.options import check_tensor
from ...ops._bias_act import bias_act
from ...ops._upfirdn2d import upfirdn2d
from .. import _native
from . import _wrappers
from ._trial import Arguments, SaysCuda, example, matches, trying
from ._wrappers import USUAL_GAIN, Ours, Theirs, says_cpu

_log = logging.getLogger("accelops")
_USUAL_SLOPE = 0.2


def amend_upfirdn2d(module: ModuleType) -> None:
    """Some copies have a second function beside it, which takes pairs."""
    for name in filter(vars(module).__contains__, ("upfirdn2d", "upfirdn2d_ada")):
        parts = name, "UpFirDn2d", "UpFirDn2dBackward", "upfirdn2d_native"
        theirs = getattr(module, name)
        ours = functools.partial(_upfirdn2d, _mentions(theirs, "upfirdn2d_native"))
        tensors = {"input": example(1, 1, 5, 6), "kernel": example(3, 4)}
        examples: list[Arguments] = [tensors | {"up": 2, "pad": (2, 1)}, tensors | {"down": 2, "pad": (-1, 3)}]
        node_arguments = *tensors.values(), (2, 3), (3, 2), (3, -1, 2, 4)
        if (
            _is_plain(module, parts, ours, trusted=["to_2tuple"])
            and _gives(module, theirs, ours, examples)
            and _gives_on_a_gpu(module, theirs, "UpFirDn2d", ours, examples)
            and _node_gives(module, module.UpFirDn2d, ours, node_arguments, variables=1)
        ):
            _wrappers.replace(module, name, ours)


def _upfirdn2d(
    has_cpu_path: bool,
    input: Tensor,
    kernel: Tensor,
    up: Any = 1,
    down: Any = 1,
    pad: Sequence[int] = (0, 0),
    device: object = "cpu",
) -> Tensor:
    """Two numbers in `pad` are before and after, on both axes. Callers take views of the result, so it is contiguous.

    The extension is blind to autocast. The CPU's path is a convolution, which autocast lowers, as it does ours.
    """
    check_tensor("kernel", kernel)
    if kernel.dim() != 2:
        raise ValueError(f"kernel has shape {tuple(kernel.shape)}; pass (kh, kw)")
    if len(pad) not in (2, 4):
        raise ValueError(f"pad is {pad!r}; pass (before, after) or (x0, x1, y0, y1)")
    padding = (*pad, *pad) if len(pad) == 2 else tuple(pad)
    with nullcontext() if has_cpu_path and says_cpu(input) else _native.without_autocast(input):
        return upfirdn2d(input.contiguous(), kernel, up, down, padding).contiguous()


def amend_activation(module: ModuleType) -> None:
    _amend_activation(module, "fused_leaky_relu", "FusedLeakyReLUFunction")


def amend_mmcv_activation(module: ModuleType) -> None:
    _amend_activation(module, "fused_bias_leakyrelu", "FusedBiasLeakyReLUFunction")


def _amend_activation(module: ModuleType, name: str, node: str) -> None:
    theirs = getattr(module, name)
    ours = functools.partial(_activation, _mentions(theirs, "leaky_relu", "bias_leakyrelu_ref"))
    tensors = {"input": example(2, 3, 4) * 1000, "bias": example(3) * 1000}  # Large values find a clamp.
    sloped = tensors | {"negative_slope": 0.5, "scale": 3}
    if not (
        _is_plain(module, (name, node, f"{node}Backward", "bias_leakyrelu_ref"), ours)
        and _gives(module, theirs, ours, [tensors, tensors | {"scale": 3}])
        and _gives_on_a_gpu(module, theirs, node, ours, [tensors, sloped])
        and _node_gives(module, getattr(module, node), ours, (*tensors.values(), 0.5, 3), variables=2)
    ):
        return
    has_fixed_slope = False
    with trying(), suppress(Exception):  # A fork may refuse other slopes, and then fails the trial below.
        has_fixed_slope = theirs(**sloped).equal(theirs(**tensors, scale=3))
    if has_fixed_slope:
        _wrappers.replace(module, name, _warning_of_slopes(ours, f"{module.__name__}.{name}"))
    elif _gives(module, theirs, ours, [sloped]):
        _wrappers.replace(module, name, ours)


def _activation(
    has_cpu_path: bool,
    input: Tensor,
    bias: Tensor | None = None,
    negative_slope: float = _USUAL_SLOPE,
    scale: float = USUAL_GAIN,
    device: object = "cpu",
) -> Tensor:
    """The extension's result has the input's dtype. The CPU's path adds the bias in PyTorch, which may widen it."""
    if isinstance(bias, Tensor) and bias.dtype != input.dtype:
        if has_cpu_path and says_cpu(input):
            input = input.to(torch.promote_types(input.dtype, bias.dtype))
        if bias.dtype != torch.float32 or input.dtype == torch.float64:
            bias = bias.to(input.dtype)
    with _native.without_autocast(input):
        return bias_act(input.contiguous(), bias, 1, "lrelu", negative_slope, scale).contiguous()


def _warning_of_slopes(ours: Ours, name: str) -> Ours:
    """Weights that were trained on a GPU need the slope that was asked for, so that is the one on every device."""

    def warning(*args: Any, **kwargs: Any) -> Tensor | None:
        result = ours(*args, **kwargs)
        slope = args[2] if len(args) > 2 else kwargs.get("negative_slope", _USUAL_SLOPE)
        if slope != _USUAL_SLOPE and result is not None and says_cpu(result) and not torch.compiler.is_compiling():
            warnings.warn(
                f"{name} uses negative_slope={slope}, as its CUDA kernel does. Without accelops it uses "
                f"{_USUAL_SLOPE} on the CPU, whatever it is given; pass {_USUAL_SLOPE} for those results",
                RuntimeWarning,
                stacklevel=1,
            )
        return result

    return warning


def amend_gradfix(module: ModuleType) -> None:
    """Its own flag `enabled` stays in charge. The original falls back to plain PyTorch after torch 1.8."""
    tensors = {"input": example(1, 1, 4, 5), "weight": example(1, 1, 2, 3), "bias": example(1)}
    examples: list[Arguments] = [tensors, tensors | {"stride": 2, "padding": 1, "dilation": 2}]
    pairs: dict[str, Theirs] = {"conv2d": conv2d_gradfix.conv2d, "conv_transpose2d": conv2d_gradfix.conv_transpose2d}
    for name, ours in pairs.items():
        is_plain = _is_plain(module, [name], ours, trusted=["could_use_op", "conv2d_gradfix"])
        if not (is_plain and _gives(module, getattr(module, name), ours, examples)):
            return
    for name, ours in pairs.items():
        setattr(module, name, _while_enabled(module, getattr(module, name), ours))
    their_block = module.no_weight_gradients

    @functools.wraps(their_block)
    @contextmanager
    def no_weight_gradients(*args: Any, **kwargs: Any) -> Iterator[None]:
        with their_block(*args, **kwargs), conv2d_gradfix.no_weight_gradients(module.weight_gradients_disabled):
            yield

    vars(module).update(no_weight_gradients=no_weight_gradients)


def _while_enabled(module: ModuleType, theirs: Theirs, ours: Theirs) -> Theirs:
    @functools.wraps(theirs)
    def served(*args: object, **kwargs: object) -> Tensor:
        return (ours if module.enabled else theirs)(*args, **kwargs)

    return served


def _mentions(function: object, *names: str) -> bool:
    return any(name in getattr(getattr(function, "__code__", None), "co_names", ()) for name in names)


def _is_plain(module: ModuleType, parts: Sequence[str], ours: Ours, trusted: Sequence[str] = ()) -> bool:
    """The first part is the function that would be replaced."""
    if unknown := _wrappers.unknown_parts(module, parts, trusted):
        _log.info("%s keeps its own %s: it uses %r", module.__name__, parts[0], unknown[0])
        return False
    if not _wrappers.takes_the_calls_of(getattr(module, parts[0]), ours):
        _log.info("%s keeps its own %s: it has other parameters or defaults", module.__name__, parts[0])
        return False
    return True


def _gives(module: ModuleType, theirs: Theirs, ours: Ours, examples: Sequence[Arguments]) -> bool:
    return matches(module, theirs, functools.wraps(theirs)(lambda **given: ours(**given)), examples)


def _gives_on_a_gpu(module: ModuleType, theirs: Theirs, node: str, ours: Ours, examples: Sequence[Arguments]) -> bool:
    """This tries what the function does around its `autograd.Function`, so ours takes the place of that."""

    def disguised(input: Tensor, **others: object) -> Tensor:
        return theirs(input.as_subclass(SaysCuda), **others).as_subclass(Tensor)

    own = getattr(module, node)
    setattr(module, node, SimpleNamespace(apply=lambda input, *others: ours(input.as_subclass(Tensor), *others)))
    try:
        return _gives(module, functools.wraps(theirs)(disguised), ours, examples)
    finally:
        setattr(module, node, own)


def _node_gives(module: ModuleType, node: Any, ours: Ours, arguments: Iterable[Any], variables: int) -> bool:
    """Whether the `autograd.Function`, which is the GPU's path, has our result and the gradients that go with it.

    Scaling the variables scales the result alike, so their products with their gradients add up to the result's with
    its own. That needs no autograd engine, whose start would look for GPUs before the program has chosen them.
    """
    with trying(), torch.enable_grad():
        given = [each.clone() if isinstance(each, Tensor) else each for each in arguments]
        leaves = [each.requires_grad_() for each in given[:variables]]
        try:
            result, expected = node.apply(*given), ours(*given)
            grad = example(*result.shape)
            grads = result.grad_fn.apply(grad)
            total = sum((leaf * each).sum() for leaf, each in zip(leaves, grads, strict=False))
            agrees = bool(result.allclose(expected) and (result * grad).sum().allclose(total))
        except NameError:  # GPEN's loads no extension without a GPU, and then never takes this path.
            agrees = True
        except Exception:
            agrees = False
    if not agrees:
        _log.info("%s keeps its own code: %s differs from the published one", module.__name__, node.__name__)
    return agrees
