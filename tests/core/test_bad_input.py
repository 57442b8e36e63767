"""Bad input raises before any kernel runs, and the message names the argument, its value and the remedy."""

import math

import numpy as np
import pytest
import torch
from samples import all_operands, sample, saved_results

import accelops
from accelops._core.audit import audit as audited

MAP = 1, 2, 4, 5
GOOD = {
    "correlation": {"input1": MAP, "input2": MAP},
    "dcnv3": {"input": (1, 4, 5, 6), "offset": (1, 4, 5, 18), "mask": (1, 4, 5, 9)},
    "dcnv4": {"input": (1, 4, 5, 6), "offset_mask": (1, 4, 5, 32)},
    "ms_deform_attn": {
        "value": (1, 7, 2, 4),
        "spatial_shapes": [(2, 3), (1, 1)],
        "sampling_locations": (1, 5, 2, 2, 3, 2),
        "attention_weights": (1, 5, 2, 2, 3),
    },
    "dynamic_conv1d": {"input": (4, 2, 6), "weight": (4, 2, 2, 3), "padding_l": 2},
    "depthwise_conv2d": {"input": MAP, "weight": (4, 1, 3, 3)},
    "upfirdn2d": {"x": MAP, "f": (3, 3)},
    "bias_act": {"x": MAP, "b": (2,)},
    "filtered_lrelu": {"x": MAP, "fu": (2,), "fd": (3,), "b": (2,)},
    "flow_lookup": {"fmap1": MAP, "fmap2": MAP, "coords": MAP, "num_levels": 2},
    "deform_conv2d": {"input": MAP, "offset": (1, 18, 2, 3), "weight": (3, 2, 3, 3), "mask": (1, 9, 2, 3)},
    "softsplat": {"input": (1, 3, 4, 5), "flow": MAP, "metric": (1, 1, 4, 5)},
    "conv2d": {"input": MAP, "weight": (3, 2, 3, 3)},
    "conv_transpose2d": {"input": MAP, "weight": (2, 3, 3, 3)},
}
ones = torch.ones

BAD = [
    ("correlation", {"input1": ones(2, 4, 5)}, ValueError, r"input1 has shape \(2, 4, 5\); pass \(N, C, H, W\)"),
    ("correlation", {"input2": ones(1, 2, 4, 6)}, ValueError, r"input2 has shape \(1, 2, 4, 6\).*\(1, 2, 4, 5\)"),
    ("correlation", {"input1": ones(MAP).long()}, TypeError, "input1 has dtype torch.int64; convert"),
    ("correlation", {"input1": ones(MAP).cfloat()}, TypeError, "input1 has dtype torch.complex64; convert"),
    ("correlation", {"input2": ones(MAP).half()}, TypeError, "input2 has dtype torch.float16.*to torch.float32"),
    ("correlation", {"input2": ones(MAP, device="meta")}, ValueError, "input2 is on meta.*move"),
    ("correlation", {"input2": ones(MAP).to_sparse()}, TypeError, "input2 is not a strided tensor.*to_dense"),
    ("correlation", {"input2": np.ones(MAP)}, TypeError, "input2 is a ndarray; pass"),
    ("correlation", {"input1": None}, TypeError, "input1 is a NoneType; pass"),
    ("correlation", {"stride": 0}, ValueError, "stride is 0; pass a value from 1"),
    ("correlation", {"stride": 1.0}, TypeError, "stride is 1.0, a float; pass an int"),
    ("correlation", {"stride": True}, TypeError, "stride is True"),
    ("correlation", {"padding": (0, -1)}, ValueError, "padding is -1; pass a value from 0"),
    ("correlation", {"padding": "same"}, TypeError, "padding is 'same'"),
    ("correlation", {"dilation": (1, 2, 3)}, ValueError, r"dilation is \(1, 2, 3\); pass an int or an \(h, w\) pair"),
    ("correlation", {"dilation_patch": 0}, ValueError, "dilation_patch is 0"),
    ("correlation", {"max_displacement": -1}, ValueError, "max_displacement is -1"),
    ("correlation", {"max_displacement": 2**70}, ValueError, f"max_displacement is {2**70}"),
    ("correlation", {"max_displacement": 2**22}, ValueError, "the output has shape.*limit"),
    ("correlation", {"padding": 2**24}, ValueError, "the output has shape.*limit"),
    ("correlation", {"kernel_size": 5}, ValueError, "no height: kernel_size.*more padding"),
    ("correlation", {"kernel_size": (1, 2), "dilation": 5}, ValueError, "no width"),
    ("correlation", {"input1": ones(1).expand(2**20, 2, 2**10, 2**10)}, ValueError, "input1 has shape.*limit"),
    ("dcnv3", {"stride": 2}, ValueError, r"offset has shape \(1, 4, 5, 18\); pass \(1, 2, 3, 18\)"),
    ("dcnv3", {"mask": ones(1, 4, 5, 18)}, ValueError, r"mask has shape \(1, 4, 5, 18\); pass \(1, 4, 5, 9\)"),
    ("dcnv3", {"offset": ones(2, 4, 5, 18)}, ValueError, r"offset has shape \(2, 4, 5, 18\)"),
    ("dcnv3", {"offset": ones(1, 4, 5, 18).half()}, TypeError, "offset has dtype torch.float16"),
    ("dcnv3", {"mask": ones(1, 4, 5, 9).double()}, TypeError, "mask has dtype torch.float64"),
    ("dcnv3", {"groups": 4}, ValueError, "groups is 4; pass a divisor of input's 6 channels"),
    ("dcnv3", {"groups": 0}, ValueError, "groups is 0"),
    ("dcnv3", {"kernel_size": 2, "remove_center": True}, ValueError, "remove_center needs odd sizes"),
    ("dcnv3", {"remove_center": "no"}, TypeError, "remove_center is 'no'; pass True or False"),
    ("dcnv3", {"offset_scale": math.nan}, ValueError, "offset_scale is nan"),
    ("dcnv3", {"offset_scale": 1e39}, ValueError, "offset_scale is 1e.39"),
    ("dcnv3", {"offset_scale": ones(())}, TypeError, "offset_scale is tensor.*pass a float"),
    ("dcnv3", {"input": ones(1).expand(1, 1, 16_000_000, 1)}, ValueError, "padded side is at most"),
    ("dcnv4", {"offset_mask": ones(1, 4, 5, 40)}, ValueError, r"pass \(1, 4, 5, 27\), or pad that to 32"),
    ("dcnv4", {"stride": 2}, ValueError, r"offset_mask has shape \(1, 4, 5, 32\); pass \(1, 2, 3, 27\)"),
    ("ms_deform_attn", {"spatial_shapes": [(2, 3), (1, 2)]}, ValueError, r"value has shape .*; pass 8 pixels"),
    ("ms_deform_attn", {"spatial_shapes": [(7, 1), (0, 5)]}, ValueError, "spatial_shapes is 0; pass a value from 1"),
    ("ms_deform_attn", {"spatial_shapes": [(2, 3.0), (1, 1)]}, TypeError, "spatial_shapes is 3.0, a float"),
    ("ms_deform_attn", {"spatial_shapes": [2, 3]}, ValueError, r"spatial_shapes is \[2, 3\]; pass an \(H, W\) pair"),
    ("ms_deform_attn", {"spatial_shapes": [(7, 1)]}, ValueError, r"sampling_locations has .*\(N, Q, M, 1, P, 2\)"),
    ("ms_deform_attn", {"attention_weights": ones(1, 5, 2, 3, 2)}, ValueError, r"weights has .*\(1, 5, 2, 2, 3\)"),
    ("ms_deform_attn", {"value": ones(1, 7, 1, 8)}, ValueError, "sampling_locations has shape"),
    ("ms_deform_attn", {"points_per_level": [3, 3]}, ValueError, r"pass \(N, Q, M, L\*P, 2\)"),
    ("ms_deform_attn", {"attention_weights": None}, TypeError, "attention_weights is a NoneType"),
    ("dynamic_conv1d", {"input": ones(4, 6)}, ValueError, r"input has shape \(4, 6\); pass \(T, B, C\)"),
    ("dynamic_conv1d", {"weight": ones(1, 1, 2, 3)}, ValueError, r"weight has shape \(1, 1, 2, 3\); pass \(4, 2, H"),
    ("dynamic_conv1d", {"weight": ones(4, 2, 4, 3)}, ValueError, "weight has 4 heads; pass a divisor of input's 6"),
    ("dynamic_conv1d", {"weight": ones(4, 2, 0, 3)}, ValueError, "weight has 0 heads"),
    ("dynamic_conv1d", {"weight": ones(4, 2, 2, 3).double()}, TypeError, "weight has dtype torch.float64"),
    ("dynamic_conv1d", {"padding_l": 3}, ValueError, "padding_l is 3; pass less than the weight's 3 taps"),
    ("dynamic_conv1d", {"padding_l": -1}, ValueError, "padding_l is -1"),
    ("dynamic_conv1d", {"padding_l": None}, TypeError, "padding_l is None"),
    ("depthwise_conv2d", {"input": [1.0]}, TypeError, "input is a list"),
    ("depthwise_conv2d", {"input": ones(4, 5)}, ValueError, r"input has shape \(4, 5\)"),
    ("depthwise_conv2d", {"input": ones(1, 2, 0, 5), "padding": 2}, ValueError, "only the batch may be empty"),
    ("depthwise_conv2d", {"input": ones(MAP).to_sparse()}, TypeError, "input is not a strided tensor"),
    ("depthwise_conv2d", {"weight": ones(3, 1, 3, 3)}, ValueError, r"weight has shape \(3, 1, 3, 3\); pass \(C\*M, 1"),
    ("depthwise_conv2d", {"weight": ones(2, 2, 3, 3)}, ValueError, r"weight has shape \(2, 2, 3, 3\)"),
    ("depthwise_conv2d", {"weight": ones(2, 1, 0, 3), "padding": "same"}, ValueError, "no empty axis"),
    ("depthwise_conv2d", {"weight": None, "padding": "same"}, TypeError, "weight is a NoneType"),
    ("depthwise_conv2d", {"bias": ones(2)}, ValueError, r"bias has shape \(2,\); pass \(4,\)"),
    ("depthwise_conv2d", {"bias": ones(4).half()}, TypeError, "bias has dtype torch.float16"),
    ("depthwise_conv2d", {"bias": 1}, TypeError, "bias is a int"),
    ("depthwise_conv2d", {"padding": "full"}, ValueError, "padding is 'full'; pass 'same', 'valid'"),
    ("depthwise_conv2d", {"padding": "same", "stride": 2}, ValueError, "stride is 2; pass 1 with padding='same'"),
    ("depthwise_conv2d", {"dilation": 2}, ValueError, "no height"),
    ("depthwise_conv2d", {"padding": 2**24}, ValueError, "the output has shape.*limit"),
    ("upfirdn2d", {"x": [1.0]}, TypeError, "x is a list"),
    ("upfirdn2d", {"x": ones(2, 4, 5)}, ValueError, r"x has shape \(2, 4, 5\); pass \(N, C, H, W\)"),
    ("upfirdn2d", {"f": [1, 3, 3, 1]}, TypeError, "f is a list"),
    ("upfirdn2d", {"f": ones(3).long()}, TypeError, "f has dtype torch.int64"),
    ("upfirdn2d", {"f": ones(3).double()}, TypeError, "f has dtype torch.float64"),
    ("upfirdn2d", {"f": ones(1, 3, 3)}, ValueError, r"f has shape \(1, 3, 3\); pass \(taps,\) or \(fh, fw\)"),
    ("upfirdn2d", {"f": ones(0)}, ValueError, r"f has shape \(0,\)"),
    ("upfirdn2d", {"f": ones(1025), "padding": 600}, ValueError, "sides from 1 to 1024"),
    ("upfirdn2d", {"f": ones(3, requires_grad=True)}, ValueError, r"f requires a gradient.*pass f.detach\(\)"),
    ("upfirdn2d", {"up": 0}, ValueError, "up is 0; pass a value from 1 to 1024"),
    ("upfirdn2d", {"down": [1, 2, 3]}, ValueError, r"down is \[1, 2, 3\]; pass an int or an \(x, y\) pair"),
    ("upfirdn2d", {"padding": [1, 2, 3]}, ValueError, r"padding is \[1, 2, 3\]; pass .* \(x0, x1, y0, y1\)"),
    ("upfirdn2d", {"padding": 0.5}, TypeError, "padding is 0.5, a float"),
    ("upfirdn2d", {"padding": [0, -1]}, ValueError, "the output has no height: f spans 3 pixels"),
    ("upfirdn2d", {"padding": 2**24}, ValueError, "the output has shape.*limit"),
    ("upfirdn2d", {"gain": math.inf}, ValueError, "gain is inf"),
    ("bias_act", {"x": ones(MAP).int()}, TypeError, "x has dtype torch.int32"),
    ("bias_act", {"x": ones([1] * 13), "b": None}, ValueError, "x has 13 axes, past the limit of 12"),
    ("bias_act", {"b": ones(3)}, ValueError, r"b has shape \(3,\); pass \(2,\), for axis 1"),
    ("bias_act", {"b": ones(2, 1, 1)}, ValueError, r"b has shape \(2, 1, 1\); pass \(C\)"),
    ("bias_act", {"b": ones(2).half()}, TypeError, "b has dtype torch.float16"),
    ("bias_act", {"dim": 4}, ValueError, "dim is 4; pass one of x's 4 axes"),
    ("bias_act", {"act": "gelu"}, ValueError, "act is 'gelu'; pass one of 'linear', 'relu'"),
    ("bias_act", {"act": [1]}, TypeError, r"act is \[1\], a list"),
    ("bias_act", {"clamp": -1}, ValueError, "clamp is -1; pass a number from 0 up"),
    ("bias_act", {"alpha": math.nan}, ValueError, "alpha is nan"),
    ("filtered_lrelu", {"fd": ones(1, 1, 2)}, ValueError, r"fd has shape \(1, 1, 2\)"),
    ("filtered_lrelu", {"fu": ones(2, requires_grad=True)}, ValueError, "fu requires a gradient"),
    ("filtered_lrelu", {"b": ones(1)}, ValueError, r"b has shape \(1,\); pass \(2,\)"),
    ("filtered_lrelu", {"up": [2, 2]}, TypeError, r"up is \[2, 2\], a list; pass an int"),
    ("filtered_lrelu", {"gain": 0}, ValueError, "gain is 0; pass a number above 0"),
    ("filtered_lrelu", {"slope": -0.2}, ValueError, "slope is -0.2; pass a number from 0 up"),
    ("filtered_lrelu", {"padding": [-1, 0]}, ValueError, "the output has no width: fu and fd span 4 pixels"),
    ("filtered_lrelu", {"padding": 2**24, "down": 1024}, ValueError, "signs has shape.*limit"),
    ("flow_lookup", {"fmap1": ones(2, 4, 5)}, ValueError, r"fmap1 has shape \(2, 4, 5\); pass \(N, C, H, W\)"),
    ("flow_lookup", {"fmap2": ones(1, 3, 4, 5)}, ValueError, r"fmap2 has shape .*; pass \(1, 2, H2, W2\)"),
    ("flow_lookup", {"fmap2": ones(MAP).half()}, TypeError, "fmap2 has dtype torch.float16"),
    ("flow_lookup", {"fmap1": ones(1, 0, 4, 5)}, ValueError, "fmap1 has shape .*only the batch may be empty"),
    ("flow_lookup", {"coords": ones(1, 4, 5, 2)}, ValueError, r"coords has shape .*; pass \(1, 2, 4, 5\)"),
    ("flow_lookup", {"coords": ones(MAP).long()}, TypeError, "coords has dtype torch.int64"),
    ("flow_lookup", {"num_levels": 4}, ValueError, "num_levels is 4, but .* no pixel left after 3 of them"),
    ("flow_lookup", {"num_levels": 0}, ValueError, "num_levels is 0; pass a value from 1"),
    ("flow_lookup", {"radius": 128}, ValueError, "radius is 128; pass a value from 0 to 127"),
    ("flow_lookup", {"radius": 1.0}, TypeError, "radius is 1.0, a float"),
    ("deform_conv2d", {"padding": 1}, ValueError, r"offset has shape \(1, 18, 2, 3\); pass \(1, 18\*Gd, 4, 5\)"),
    ("deform_conv2d", {"offset": ones(1, 54, 2, 3)}, ValueError, "groups that divide input's 2 channels"),
    ("deform_conv2d", {"offset": ones(1, 17, 2, 3)}, ValueError, r"offset has shape \(1, 17, 2, 3\)"),
    ("deform_conv2d", {"mask": ones(1, 18, 2, 3)}, ValueError, r"mask has shape .*; pass \(1, 9, 2, 3\)"),
    ("deform_conv2d", {"weight": ones(3, 1, 3, 3)}, ValueError, "weight has shape .*groups that divide O"),
    ("deform_conv2d", {"weight": ones(3, 4, 3, 3)}, ValueError, r"weight has shape \(3, 4, 3, 3\)"),
    ("deform_conv2d", {"weight": ones(3, 2, 3, 3).half()}, TypeError, "weight has dtype torch.float16"),
    ("deform_conv2d", {"bias": ones(2)}, ValueError, r"bias has shape \(2,\); pass \(3,\)"),
    ("deform_conv2d", {"dilation": 2}, ValueError, "the output has no height"),
    ("deform_conv2d", {"padding": "same"}, TypeError, "padding is 'same'"),
    ("deform_conv2d", {"padding": 2**23}, ValueError, "input has shape .*a padded side is at most"),
    ("deform_conv2d", {"open_border": None}, TypeError, "open_border is None; pass True or False"),
    ("softsplat", {"input": None}, TypeError, "input is a NoneType"),
    ("softsplat", {"flow": ones(1, 2, 5, 4)}, ValueError, r"flow has shape .*; pass \(1, 2, 4, 5\)"),
    ("softsplat", {"flow": ones(MAP).double()}, TypeError, "flow has dtype torch.float64"),
    ("softsplat", {"metric": ones(MAP)}, ValueError, r"metric has shape .*; pass \(1, 1, 4, 5\)"),
    ("softsplat", {"metric": None}, ValueError, "metric is None, but mode is 'soft'; pass a metric"),
    ("softsplat", {"mode": "avg"}, ValueError, "metric is given, but mode is 'avg'; pass None"),
    ("softsplat", {"mode": "soft-zeroeps"}, ValueError, "mode is 'soft-zeroeps'; pass one of 'sum'"),
    ("softsplat", {"eps": 1e-7}, TypeError, "eps is 1e-07, a float"),
    ("conv2d", {"groups": 2}, ValueError, "groups is 2; pass a divisor of the 2 input and 3 output channels"),
    ("conv2d", {"weight": ones(3, 1, 3, 3)}, ValueError, r"weight has shape \(3, 1, 3, 3\); pass \(O, 2, kh, kw\)"),
    ("conv2d", {"stride": 0}, ValueError, "stride is 0"),
    ("conv2d", {"input": ones(MAP).long()}, TypeError, "input has dtype torch.int64"),
    ("conv_transpose2d", {"weight": ones(3, 2, 3, 3)}, ValueError, r"weight has shape \(3, 2, 3, 3\); pass \(2, O"),
    ("conv_transpose2d", {"output_padding": 1}, ValueError, r"output_padding is \(1, 1\); pass less than the stride"),
    ("conv_transpose2d", {"padding": 3}, ValueError, "crops all 6 pixels"),
    ("conv_transpose2d", {"padding": "same"}, TypeError, "padding is 'same'"),
]


@pytest.mark.parametrize(("name", "changes", "error", "message"), BAD, ids=[row[3][:40] for row in BAD])
def test_bad_input_is_refused_alike_on_every_backend(device, name, changes, error, message):
    def moved(value):
        return value.to(device) if isinstance(value, torch.Tensor) and not value.is_meta else value

    arguments = {key: ones(size) if isinstance(size, tuple) else size for key, size in GOOD[name].items()} | changes
    function = getattr(accelops.conv2d_gradfix if name.startswith("conv") else accelops, name)
    with audited() as audit, pytest.raises(error, match=message):
        function(**{key: moved(value) for key, value in arguments.items()})
    assert not audit.kernels
    assert not audit.fences


ROUTES = {
    "plain": lambda op, *args: op(*args),
    "inference": lambda op, *args: torch.inference_mode()(op)(*args),
    "meta": lambda op, *args: op(*(arg.to("meta") if isinstance(arg, torch.Tensor) else arg for arg in args)),
    "vmap": lambda op, first, *args: torch.vmap(lambda x: op(x, *args))(first[None]),
    "jvp": lambda op, first, *args: torch.func.jvp(lambda x: op(x, *args), (first,), (first,)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_no_call_through_torch_ops_gets_past_the_checks(device, operator, route):
    _, grad_output, inputs = sample(operator, device)
    options, (x, second, *others) = operator.suite.tiny.case.options, all_operands(operator, inputs)
    forward, backward = (getattr(torch.ops.accelops, operator.name + suffix) for suffix in ("", "_backward"))
    saved, needs = saved_results(operator, [x, second, *others], options), [True] * len(operator.operands)
    first, pairs = options._fields[0], isinstance(options[0], tuple)
    misfit = second[None, None] if operator.operands[1].refuses_gradient else second[:1]
    low, high = ((1, -20), (1, 1, 1)) if pairs else ("-20", "") if isinstance(options[0], str) else (-20, 2**30)
    bad = [
        (ValueError, f"{first} is '?-20", forward, x, second, *others, low, *options[1:]),
        (ValueError, f"{first}( is|, )", forward, x, second, *others, high, *options[1:]),
        (ValueError, "grad_output has shape", backward, grad_output[:1], x, second, *others, *options, *saved, needs),
        (
            TypeError,
            "grad_output has dtype",
            backward,
            grad_output.float(),
            x,
            second,
            *others,
            *options,
            *saved,
            needs,
        ),
        (ValueError, "needs is", backward, grad_output, x, second, *others, *options, *saved, needs[1:]),
    ]
    for operands in (x[0], second, *others), (x, misfit, *others):
        bad.append((ValueError, "has shape", forward, *operands, *options))
        bad.append((ValueError, "has shape", backward, grad_output, *operands, *options, *saved, needs))
    for signs in saved:
        given = backward, grad_output, x, second, *others, *options
        bad.append((ValueError, "signs has shape", *given, signs[:1], needs))
        bad.append((TypeError, "signs is a NoneType", *given, None, needs))
        bad.append((ValueError, "fixed_signs has shape", forward, x, second, *others[:-1], signs[:1], *options))
    for error, message, *call in bad:
        with pytest.raises(error, match=message):
            ROUTES[route](*call)


def test_a_tensor_whose_storage_was_freed_is_refused(operator):
    call, _, inputs = sample(operator)
    freed = inputs[0].clone()
    freed.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=r"has no storage|is not allocated|storage of size 0"):
        call(freed, *inputs[1:])


@pytest.mark.parametrize("twin", [1.0, True, (1, 1.0), [True, 1]], ids=repr)
def test_a_good_call_does_not_let_its_equal_through(twin):
    for good in 1, (1, 1), [1, 1]:
        accelops.correlation(ones(MAP), ones(MAP), stride=good)
    with pytest.raises(TypeError, match="stride is"):
        accelops.correlation(ones(MAP), ones(MAP), stride=twin)


def test_a_numpy_scalar_does_not_let_another_with_its_bytes_through():
    accelops.correlation(ones(MAP), ones(MAP), padding=np.int64(0))
    with pytest.raises(TypeError, match="padding is"):
        accelops.correlation(ones(MAP), ones(MAP), padding=np.float64(0))


@pytest.mark.parametrize(
    "other",
    [ones(MAP).double(), ones(1, 2, 4, 6), ones(MAP[1:]), ones(MAP, device="meta"), ones(MAP).to_sparse(), None, 1],
    ids=["dtype", "shape", "rank", "device", "layout", "None", "int"],
)
def test_a_good_call_does_not_let_another_tensor_through(other):
    accelops.correlation(ones(MAP), ones(MAP))
    with pytest.raises((TypeError, ValueError), match="input2"):
        accelops.correlation(ones(MAP), other)


def test_a_call_does_not_take_the_strides_or_the_places_of_the_one_before():
    x, f = torch.randn(1, 2, 4, 4), torch.randn(2)
    for second in x.clone(), x.mT.contiguous().mT, torch._neg_view(-x):
        torch.testing.assert_close(accelops.correlation(x, second), accelops.correlation(x, x))
    for filters in (f, None), (None, f):
        with accelops.use_backend("reference"):
            expected = accelops.filtered_lrelu(x.double(), *filters)
        torch.testing.assert_close(accelops.filtered_lrelu(x, *filters), expected.float())


def test_sizes_may_be_lists_or_numpy_integers():
    input = torch.randn(MAP)
    expected = accelops.correlation(input, input, 2, (1, 2))
    assert torch.equal(accelops.correlation(input, input, np.int64(2), [np.int32(1), 2]), expected)
