"""The layers of other people's code that `accelerate` knows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import nn

from ..nn import DCNv3, DepthwiseConv2d, DynamicconvLayer, LightconvLayer, MSDeformAttn
from ..nn._dynamic_conv1d import own_state
from . import _callees, _raft, _transformers
from ._spatial_correlation_sampler import SpatialCorrelationSampler
from ._trial import agree, random_source


class Known(NamedTuple):
    names: Sequence[str]  # of the class that defines `forward`
    attributes: str  # that it has, and our layer reads
    ours: type[nn.Module]
    #: The inputs of each trial of both, given a source of random tensors.
    examples: Callable[[Any, Callable[..., torch.Tensor]], Sequence[Sequence[object]]] | None
    #: Why this one must stay as it is.
    refusal: Callable[[Any], str | bool] = lambda module: False
    #: The attributes that our layer needs beyond its own.
    extras: Callable[[Any], dict[str, object]] = lambda module: {}


def _conv_refusal(conv: nn.Conv2d) -> str | bool:
    if "_conv_forward" in vars(conv) or type(conv)._conv_forward is not nn.Conv2d._conv_forward:
        return "it has a _conv_forward of its own"
    if conv.weight.is_complex():
        return "it is complex"
    return _pickle_refusal(conv) or (conv.padding_mode != "zeros" and f"its padding_mode is {conv.padding_mode!r}")


def _pickle_refusal(layer: nn.Module) -> str | bool:
    is_plain = type(layer).__reduce_ex__ is object.__reduce_ex__ and type(layer).__reduce__ is object.__reduce__
    return not is_plain and "it pickles itself in its own way"


def _over_time(layer: Any) -> dict[str, object]:
    return own_state() | {"padding_l": layer.kernel_size - 1 if layer.padding_l is None else layer.padding_l}


_LEVELS = [(3, 4), (2, 2)]
_DETR_LINEARS = "sampling_offsets attention_weights value_proj output_proj"


def _attention_example(layer: object, random: Callable[..., torch.Tensor]) -> list[Any]:
    taps = random(2, 5, 3, 2, 4, 2).sigmoid(), random(2, 5, 3, 2, 4)
    return [random(2, 16, 3, 4), torch.tensor(_LEVELS), _LEVELS, torch.tensor([0, 12]), *taps, 64]


def _detr_examples(layer: Any, random: Callable[..., torch.Tensor]) -> list[list[object]]:
    """Reference points and reference boxes take different branches."""
    shapes = torch.tensor([(3 + level % 2, 2 + level % 3) for level in range(layer.n_levels)])
    areas = shapes.prod(1)
    pixels = random(2, int(areas.sum()), layer.d_model)
    table = shapes.to(pixels.device), (areas.cumsum(0) - areas).to(pixels.device)
    query, padding = random(2, 5, layer.d_model), random(*pixels.shape[:2]) > 1
    return [[query, random(2, 5, layer.n_levels, size).sigmoid(), pixels, *table, padding] for size in (2, 4)]


def _detr_refusal(layer: Any) -> str | bool:
    """Forks add arguments, narrow the values, or add layers of their own."""
    ours, theirs = (list(signature(kind.forward).parameters) for kind in (MSDeformAttn, type(layer)))
    if ours != theirs:
        return "its forward takes other arguments than Deformable DETR's"
    if getattr(layer.value_proj, "out_features", layer.d_model) != layer.d_model:
        return "its values are narrower than d_model"
    own = {name.partition(".")[0] for name, _ in layer.named_parameters()} - set(_DETR_LINEARS.split())
    return bool(own) and f"it has more parameters than Deformable DETR's, in {', '.join(sorted(own))}"


def _attention_refusal(layer: nn.Module) -> str | bool:
    """mmcv has a whole layer of this name."""
    ours, theirs = (
        list(signature(kind.forward).parameters) for kind in (_transformers.MultiScaleDeformableAttention, type(layer))
    )
    return ours != theirs and "its forward is not that of transformers' submodule"


def _caller_refusal(layer: nn.Module) -> str | bool:
    if (method := getattr(layer, "method", getattr(layer, "decoder_method", "default"))) != "default":
        return f"its method is {method!r}"
    value, *_, locations, weights, _ = _attention_example(layer, random_source(torch.device("cpu")))
    for name, function in _transformers.called(layer).items():
        taps = (locations.flatten(3, 4), weights.flatten(3), [5, 3]) if name.endswith("v2") else (locations, weights)
        ours = partial(_transformers.FUNCTIONS[name], value, _LEVELS, *taps)
        if not agree(partial(function, value, _LEVELS, *taps), ours):
            return f"its {name} gives other values than transformers'"
    return False


def _caller_extras(layer: nn.Module) -> dict[str, object]:
    core = vars(layer).get(_transformers.CORE)
    return {_transformers.CORE: _transformers.FUNCTIONS.get(core.__name__, core)} if core else {}


def _callee_refusal(layer: nn.Module) -> str | bool:
    verdicts = _callees.called(type(layer))
    if not any(verdicts.values()):
        names = " and ".join(verdicts)
        return f"its {names} gave other values or gradients than accelops', took other arguments, or did not run"
    if not _callees.methods(type(layer)):
        return "its code assigns to a global name, or its decorator hides it"
    return _pickle_refusal(layer)


_FAIRSEQ = "input_size kernel_size padding_l num_heads weight_softmax weight_dropout_module"
_BY_NAME = [
    Known(
        ["DCNv3", "DCNv3_pytorch"],
        "channels kernel_size stride pad dilation group offset_scale dw_conv offset mask input_proj output_proj",
        DCNv3,
        lambda layer, random: [[random(2, 5, 6, layer.channels)]],
        extras=lambda layer: {name: getattr(layer, name, False) for name in ("remove_center", "center_feature_scale")},
    ),
    Known(
        ["DynamicConv1dTBC", "DynamicconvLayer"],
        f"{_FAIRSEQ} query_size renorm_padding weight_linear conv_bias",
        DynamicconvLayer,
        lambda layer, random: [[random(9, 2, layer.input_size)]],
        lambda layer: layer.weight_linear.out_features != layer.num_heads * layer.kernel_size and "in_proj is set",
        _over_time,
    ),
    Known(
        ["LightweightConv1dTBC", "LightconvLayer"],
        f"{_FAIRSEQ} weight bias",
        LightconvLayer,
        lambda layer, random: [[random(9, 2, layer.input_size)]],
        extras=_over_time,
    ),
    Known(
        ["IterSpatialCorrelationSampler"],
        "kernel_size patch_size stride padding dilation dilation_patch",
        SpatialCorrelationSampler,
        lambda layer, random: [[random(2, 3, 9, 11), random(2, 3, 9, 11)]],
    ),
    Known(
        ["MultiScaleDeformableAttention"],
        "forward",
        _transformers.MultiScaleDeformableAttention,
        lambda layer, random: [_attention_example(layer, random)],
        _attention_refusal,
    ),
    Known(
        ["MSDeformAttn"],
        f"d_model n_levels n_heads n_points {_DETR_LINEARS}",
        MSDeformAttn,
        _detr_examples,
        _detr_refusal,
    ),
    Known(
        ["CorrBlock"], "num_levels radius build_pyramid index_pyramid", _raft.PyramidLookup, None, _raft.module_refusal
    ),
]
_DEPTHWISE = Known([], "", DepthwiseConv2d, None, _conv_refusal)
_CALLER = Known([], "", _transformers.CallsDeformableAttention, None, _caller_refusal, _caller_extras)
_CALLS_OPERATORS = Known([], "", _callees.CallsOperators, None, _callee_refusal)


def recognise(module: nn.Module) -> Iterator[tuple[Known, type]]:
    """Each way to swap it, the best first, with the class that it is known by, which may be one of its bases."""
    if isinstance(module, nn.Conv2d):
        if 1 < module.groups == module.in_channels:
            yield _DEPTHWISE, nn.Conv2d
    elif _transformers.called(module):
        yield _CALLER, type(module)
    else:
        for base in type(module).__mro__:
            for known in _BY_NAME:
                if base.__name__ in known.names and all(hasattr(module, name) for name in known.attributes.split()):
                    yield known, base
    if _callees.called(type(module)):
        yield _CALLS_OPERATORS, type(module)
