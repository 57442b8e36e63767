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

Random = Callable[..., torch.Tensor]  # It takes a shape.


class Known(NamedTuple):
    ours: type[nn.Module]
    #: The names of the class that defines `forward`.
    names: Sequence[str] = ()
    #: The attributes that it has, and that our layer reads.
    attributes: str = ""
    #: The inputs of each trial of both layers.
    examples: Callable[[Any, Random], Sequence[Sequence[object]]] | None = None
    #: Why this one must stay as it is, if it must.
    refusal: Callable[[Any], str | None] = lambda module: None
    #: The attributes that our layer needs beyond its own.
    extras: Callable[[Any], dict[str, object]] = lambda module: {}


def _conv_refusal(conv: nn.Conv2d) -> str | None:
    if "_conv_forward" in vars(conv) or type(conv)._conv_forward is not nn.Conv2d._conv_forward:
        return "it has a _conv_forward of its own"
    if conv.weight.is_complex():
        return "it is complex"
    if conv.padding_mode != "zeros":
        return f"its padding_mode is {conv.padding_mode!r}"
    return _pickle_refusal(conv)


def _pickle_refusal(layer: nn.Module) -> str | None:
    is_plain = type(layer).__reduce_ex__ is object.__reduce_ex__ and type(layer).__reduce__ is object.__reduce__
    return None if is_plain else "it pickles itself in its own way"


def _dynamic_conv_refusal(layer: Any) -> str | None:
    return None if layer.weight_linear.out_features == layer.num_heads * layer.kernel_size else "in_proj is set"


def _fairseq_extras(layer: Any) -> dict[str, object]:
    return own_state() | {"padding_l": layer.kernel_size - 1 if layer.padding_l is None else layer.padding_l}


_LEVELS = [(3, 4), (2, 2)]
_DETR_LINEARS = "sampling_offsets attention_weights value_proj output_proj"


def _attention_example(random: Random) -> list[Any]:
    taps = random(2, 5, 3, 2, 4, 2).sigmoid(), random(2, 5, 3, 2, 4)
    return [random(2, 16, 3, 4), torch.tensor(_LEVELS), _LEVELS, torch.tensor([0, 12]), *taps, 64]


def _detr_examples(layer: Any, random: Random) -> list[list[object]]:
    """Reference points and reference boxes take different branches."""
    shapes = torch.tensor([(3 + level % 2, 2 + level % 3) for level in range(layer.n_levels)])
    areas = shapes.prod(1)
    pixels = random(2, int(areas.sum()), layer.d_model)
    table = shapes.to(pixels.device), (areas.cumsum(0) - areas).to(pixels.device)
    query, padding = random(2, 5, layer.d_model), random(*pixels.shape[:2]) > 1
    return [[query, random(2, 5, layer.n_levels, size).sigmoid(), pixels, *table, padding] for size in (2, 4)]


def _has_the_arguments_of(ours: type[nn.Module], layer: nn.Module) -> bool:
    return list(signature(ours.forward).parameters) == list(signature(type(layer).forward).parameters)


def _detr_refusal(layer: Any) -> str | None:
    """Forks add arguments, narrow the values, or add layers of their own."""
    if not _has_the_arguments_of(MSDeformAttn, layer):
        return "its forward takes other arguments than Deformable DETR's"
    if getattr(layer.value_proj, "out_features", layer.d_model) != layer.d_model:
        return "its values are narrower than d_model"
    own = {name.partition(".")[0] for name, _ in layer.named_parameters()} - set(_DETR_LINEARS.split())
    return f"it has more parameters than Deformable DETR's, in {', '.join(sorted(own))}" if own else None


def _attention_refusal(layer: nn.Module) -> str | None:
    """mmcv has a whole layer of this name."""
    is_same = _has_the_arguments_of(_transformers.MultiScaleDeformableAttention, layer)
    return None if is_same else "its forward is not that of transformers' submodule"


def _transformers_refusal(layer: nn.Module) -> str | None:
    method = getattr(layer, "method", getattr(layer, "decoder_method", "default"))
    if method != "default":
        return f"its method is {method!r}"
    value, *_, locations, weights, _ = _attention_example(random_source(torch.device("cpu")))
    for name, function in _transformers.called(layer).items():
        taps = (locations.flatten(3, 4), weights.flatten(3), [5, 3]) if name.endswith("v2") else (locations, weights)
        ours = partial(_transformers.FUNCTIONS[name], value, _LEVELS, *taps)
        if not agree(partial(function, value, _LEVELS, *taps), ours):
            return f"its {name} gives other values than transformers'"
    return None


def _transformers_extras(layer: nn.Module) -> dict[str, object]:
    core = vars(layer).get(_transformers.CORE)
    return {_transformers.CORE: _transformers.FUNCTIONS.get(core.__name__, core)} if core else {}


def _callee_refusal(layer: nn.Module) -> str | None:
    verdicts = _callees.called(type(layer))
    if not any(verdicts.values()):
        names = " and ".join(verdicts)
        return f"its {names} gave other values or gradients than accelops', took other arguments, or did not run"
    if not _callees.methods(type(layer)):
        return "its code assigns to a global name, or its decorator hides it"
    return _pickle_refusal(layer)


_DCNV3_LAYERS = "dw_conv offset mask input_proj output_proj"
_FAIRSEQ = "input_size kernel_size padding_l num_heads weight_softmax weight_dropout_module"
_BY_NAME = [
    Known(
        ours=DCNv3,
        names=["DCNv3", "DCNv3_pytorch"],
        attributes=f"channels kernel_size stride pad dilation group offset_scale {_DCNV3_LAYERS}",
        examples=lambda layer, random: [[random(2, 5, 6, layer.channels)]],
        extras=lambda layer: {name: getattr(layer, name, False) for name in ("remove_center", "center_feature_scale")},
    ),
    Known(
        ours=DynamicconvLayer,
        names=["DynamicConv1dTBC", "DynamicconvLayer"],
        attributes=f"{_FAIRSEQ} query_size renorm_padding weight_linear conv_bias",
        examples=lambda layer, random: [[random(9, 2, layer.input_size)]],
        refusal=_dynamic_conv_refusal,
        extras=_fairseq_extras,
    ),
    Known(
        ours=LightconvLayer,
        names=["LightweightConv1dTBC", "LightconvLayer"],
        attributes=f"{_FAIRSEQ} weight bias",
        examples=lambda layer, random: [[random(9, 2, layer.input_size)]],
        extras=_fairseq_extras,
    ),
    Known(
        ours=SpatialCorrelationSampler,
        names=["IterSpatialCorrelationSampler"],
        attributes="kernel_size patch_size stride padding dilation dilation_patch",
        examples=lambda layer, random: [[random(2, 3, 9, 11), random(2, 3, 9, 11)]],
    ),
    Known(
        ours=_transformers.MultiScaleDeformableAttention,
        names=["MultiScaleDeformableAttention"],
        examples=lambda layer, random: [_attention_example(random)],
        refusal=_attention_refusal,
    ),
    Known(
        ours=MSDeformAttn,
        names=["MSDeformAttn"],
        attributes=f"d_model n_levels n_heads n_points {_DETR_LINEARS}",
        examples=_detr_examples,
        refusal=_detr_refusal,
    ),
    Known(
        ours=_raft.PyramidLookup,
        names=["CorrBlock"],
        attributes="num_levels radius build_pyramid index_pyramid",
        refusal=_raft.module_refusal,
    ),
]
_DEPTHWISE = Known(DepthwiseConv2d, refusal=_conv_refusal)
_TRANSFORMERS = Known(
    _transformers.CallsDeformableAttention, refusal=_transformers_refusal, extras=_transformers_extras
)
_CALLS_OPERATORS = Known(_callees.CallsOperators, refusal=_callee_refusal)


def recognise(module: nn.Module) -> Iterator[tuple[Known, type]]:
    """Each way to swap it, the best first, with the class that it is known by, which may be one of its bases."""
    if isinstance(module, nn.Conv2d):
        if 1 < module.groups == module.in_channels:
            yield _DEPTHWISE, nn.Conv2d
    elif _transformers.called(module):
        yield _TRANSFORMERS, type(module)
    else:
        for base in type(module).__mro__:
            for known in _BY_NAME:
                if base.__name__ in known.names and all(hasattr(module, name) for name in known.attributes.split()):
                    yield known, base
    if _callees.called(type(module)):
        yield _CALLS_OPERATORS, type(module)
