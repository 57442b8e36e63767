import copy
import pickle

import pytest
import torch
from samples import results
from torch.testing import assert_close

import accelops
from accelops.nn import (
    Correlation,
    DCNv3,
    DCNv4,
    DeformConv2d,
    DeformConv2dPack,
    DepthwiseConv2d,
    DynamicconvLayer,
    LightconvLayer,
    MSDeformAttn,
)


class Attention(MSDeformAttn):
    def forward(self, query, reference_points, pixels):
        return super().forward(query, reference_points, pixels, [(2, 3), (1, 2)])


def trained(kind=DCNv3, **options):
    layer = kind(channels=8, group=2, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return layer


def moving(**options):
    layer = DeformConv2dPack(4, 6, (2, 3), 1, 1, (2, 1), 2, 2, **options)
    torch.nn.init.normal_(layer.conv_offset.weight, std=0.3)
    return layer


LAYERS = {
    "DeformConv2d": lambda: (DeformConv2d(4, 6, 2, groups=2), [torch.randn(2, 4, 6, 7), torch.randn(2, 16, 5, 6)]),
    "DeformConv2dPack": lambda: (moving(), [torch.randn(2, 4, 6, 7)]),
    "Correlation": lambda: (Correlation(3, (1, 2), 2, 1, 1, 2), [torch.randn(2, 3, 6, 7) for _ in range(2)]),
    "DCNv3": lambda: (trained(center_feature_scale=True, offset_scale=1.5), [torch.randn(2, 5, 6, 8)]),
    "DCNv4": lambda: (trained(DCNv4, dw_kernel_size=3, center_feature_scale=True), [torch.randn(2, 16, 8)]),
    "MSDeformAttn": lambda: (
        Attention(8, 2, 2, 3),
        [torch.randn(2, 5, 8), torch.rand(2, 5, 2, 2), torch.randn(2, 8, 8)],
    ),
    "DepthwiseConv2d": lambda: (DepthwiseConv2d(3, (2, 3), padding="same", multiplier=2), [torch.randn(2, 3, 6, 7)]),
    "DynamicconvLayer": lambda: (DynamicconvLayer(8, 5, 1, True, 2, 0, True, True, True), [torch.randn(6, 3, 8)]),
    "LightconvLayer": lambda: (LightconvLayer(8, 5, None, True, 2, bias=True), [torch.randn(6, 3, 8)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_survives_pickling_copying_compiling_and_export(name):
    layer, inputs = LAYERS[name]()
    grad_output = torch.randn_like(layer(*inputs))
    expected = results(layer, grad_output, inputs)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    exported = torch.export.export(layer, tuple(inputs)).module()
    for twin in pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), compiled, exported:
        assert_close(results(twin, grad_output, inputs), expected)
    assert layer.to("meta")(*(tensor.to("meta") for tensor in inputs)).shape == grad_output.shape


def test_correlation_keeps_and_shows_its_options():
    layer, inputs = LAYERS["Correlation"]()
    assert repr(layer) == (
        "Correlation(kernel_size=3, max_displacement=(1, 2), stride=2, padding=1, dilation=1, dilation_patch=2)"
    )
    assert torch.equal(layer(*inputs), accelops.correlation(*inputs, 3, (1, 2), 2, 1, 1, 2))
    layer.max_displacement = 0
    assert layer(*inputs).shape[1:3] == (1, 1)


def test_a_new_dcnv3_is_a_box_filter_between_its_projections(device):
    layer, input = DCNv3().to(device), torch.randn(1, 8, 8, 64, device=device)
    box = torch.nn.functional.avg_pool2d(layer.input_proj(input).permute(0, 3, 1, 2), 3, 1, 1)
    assert_close(layer(input), layer.output_proj(box.permute(0, 2, 3, 1)))


def test_dcnv3_starts_as_internimage_does():
    for name, parameter in DCNv3(center_feature_scale=True).named_parameters():
        if name in ("input_proj.weight", "output_proj.weight"):
            assert 0.95 < parameter.abs().max() / (6 / 128) ** 0.5 <= 1
        elif not name.startswith("dw_conv"):
            assert not parameter.any(), name


def test_dcnv4_has_the_originals_keys_and_weighs_its_taps_without_a_softmax():
    layer = DCNv4(4, group=1, dw_kernel_size=3, center_feature_scale=True, output_bias=False)
    assert {key: value.shape[0] for key, value in layer.state_dict().items() if key.endswith("bias")} == {
        "center_feature_scale_proj_bias": 1,
        "offset_mask_dw.bias": 4,
        "offset_mask.bias": 32,
        "value_proj.bias": 4,
    }
    layer, x = DCNv4(4, group=1, without_pointwise=True), torch.randn(1, 6, 4)
    layer.offset_mask.bias.data[[8, 18 + 4]] = torch.tensor([1.0, 3.0])  # the centre tap, a pixel to the right
    assert_close(layer(x, (2, 3)), 3 * torch.nn.functional.pad(x.view(2, 3, 4), (0, 0, -1, 1)).view(1, 6, 4))
    with pytest.raises(ValueError, match=r"shape is None; pass the \(H, W\) of input's 6 pixels"):
        layer(x)


@pytest.mark.parametrize("modulated", [False, True])
def test_a_new_deformable_pack_is_a_convolution_whose_mask_is_a_half(modulated):
    layer, x = DeformConv2dPack(4, 6, 3, 2, 2, 2, bias=modulated, modulated=modulated), torch.randn(2, 4, 6, 7)
    assert list(layer.state_dict()) == ["weight", *["bias"] * modulated, "conv_offset.weight", "conv_offset.bias"]
    assert_close(layer(x), torch.nn.functional.conv2d(x, layer.weight, None, 2, 2, 2) / (1 + modulated))


def test_a_deformable_pack_predicts_two_thirds_offsets_and_then_the_mask_from_other_features():
    layer, (x, features) = moving(), torch.randn(2, 2, 4, 6, 7)
    predicted = layer.conv_offset(features)
    options = layer.weight, layer.bias, 1, 1, (2, 1), predicted[:, 24:].sigmoid()
    assert_close(layer(x, features), accelops.deform_conv2d(x, predicted[:, :24], *options))


@pytest.mark.parametrize("open_border", [False, True])
def test_a_deformable_layer_has_the_border_that_it_is_given(open_border):
    offset = torch.tensor([0.0, -1.0]).view(1, 2, 1, 1).requires_grad_()
    DeformConv2d(1, 1, 1, open_border=open_border)(torch.ones(1, 1, 1, 1), offset).backward()
    assert bool(offset.grad.any()) != open_border


@pytest.mark.parametrize("spelling", [".conv_offset.", ".conv_offset_mask.", "_offset."])
def test_a_deformable_pack_loads_every_spelling_of_its_offsets_keys(spelling):
    saved, new = (torch.nn.Sequential(torch.nn.ModuleDict({"conv2": moving()})) for _ in range(2))
    state = {key.replace(".conv_offset.", spelling): value for key, value in saved.state_dict().items()}
    for model in pickle.loads(pickle.dumps(new)), copy.deepcopy(new), new:
        model.load_state_dict(state, strict=True)
        assert_close(model.state_dict(), saved.state_dict())
    assert f"0.conv2{spelling}bias" in state


@pytest.mark.parametrize("autocast", [False, True], ids=["half weights", "autocast"])
def test_a_deformable_pack_predicts_offsets_in_float32(autocast):
    layer = DeformConv2dPack(1, 1, 1, bias=False, modulated=False)
    layer.load_state_dict({key: torch.ones_like(value) for key, value in layer.state_dict().items()})
    layer.conv_offset.weight.data[0], layer.conv_offset.bias.data[:] = 0, torch.tensor([0, 256])
    x = torch.zeros(1, 1, 1, 260, dtype=torch.bfloat16)
    x[..., 0], x[..., 257] = 0.25, 4  # The first pixel reads at 256.25, which bfloat16 rounds to 256.
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = (layer if autocast else layer.bfloat16())(x)
    assert (output.dtype, output[0, 0, 0, 0]) == (torch.bfloat16, 1)


def test_batch_norm_has_internimages_keys():
    keys = {key for key in DCNv3(norm_layer="BN").state_dict() if key.startswith("dw_conv.1")}
    assert keys == {f"dw_conv.1.0.{key}" for key in torch.nn.BatchNorm2d(1).state_dict()}


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 5, "pad": 2, "remove_center": True},
        {"dilation": 2, "pad": 2, "norm_layer": "BN", "act_layer": "ReLU"},
        {"kernel_size": (1, 3), "pad": (0, 1), "act_layer": "SiLU"},
        {"kernel_size": 2, "dilation": 2, "dw_kernel_size": 4},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_dcnv3_trains_with_any_options_that_keep_the_size(options):
    layer, input = trained(**options), torch.randn(2, 5, 6, 8)
    output = layer(input)
    assert output.shape == input.shape
    output.square().sum().backward()
    assert layer.offset.weight.grad.abs().sum() > 0
    assert layer(input[:0]).shape == (0, 5, 6, 8)


@pytest.mark.parametrize("autocast", [False, True], ids=["half weights", "autocast"])
def test_dcnv3_predicts_offsets_in_float32(monkeypatch, autocast):
    layer, input = trained(center_feature_scale=True), torch.randn(2, 5, 6, 8)
    if not autocast:
        layer, input = layer.bfloat16(), input.bfloat16()
    seen = []
    monkeypatch.setattr("accelops.nn._dcnv3.dcnv3", lambda *args: seen.append(args[1]) or accelops.dcnv3(*args))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = layer(input)
    output.sum().backward()
    assert output.dtype == torch.bfloat16
    assert seen[0].dtype == torch.float32
    assert (seen[0] != seen[0].bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Correlation(stride=0), "stride is 0"),
        (lambda: DCNv3(stride=2), r"stride is \(2, 2\); pass 1"),
        (lambda: DCNv3(kernel_size=5), r"pad is \(1, 1\); pass \(2, 2\)"),
        (lambda: DCNv3(kernel_size=2), "pass odd sizes"),
        (lambda: DCNv3(kernel_size=2, dilation=2, remove_center=True), "remove_center needs odd sizes"),
        (lambda: DCNv3(channels=30), "group is 4; pass a divisor of channels, 30"),
        (lambda: DCNv3(group=0), "group is 0"),
        (lambda: DCNv3(act_layer="Mish"), "act_layer is 'Mish'; pass one of 'GELU'"),
        (lambda: DCNv3(norm_layer="GN"), "norm_layer is 'GN'"),
        (lambda: DCNv3()(torch.ones(1, 64, 8, 8)), r"pass \(N, H, W, 64\), channels last"),
        (lambda: DeformConv2d(4, 6, 3, groups=4), "groups is 4; pass a divisor of both channels, 4 and 6"),
        (lambda: DeformConv2d(4, 6, 1)(torch.ones(1, 8, 2, 2), torch.ones(1, 2, 2, 2)), r"pass \(N, 4, H, W\)"),
        (lambda: DeformConv2dPack(4, 6, 3, deform_groups=3), "deform_groups is 3; pass a divisor of in_channels, 4"),
        (lambda: moving()(torch.ones(1, 4, 5, 5), torch.ones(1, 3, 5, 5)), r"features has shape \(1, 3, 5, 5\)"),
        (lambda: DepthwiseConv2d(0, 3), "channels is 0"),
        (lambda: DepthwiseConv2d(4, 3, multiplier=0), "multiplier is 0"),
        (lambda: DepthwiseConv2d(4, 3)(torch.ones(1, 2, 8, 8)), r"pass \(N, 4, H, W\)"),
        (lambda: DynamicconvLayer(8, 3, num_heads=3), "num_heads is 3; pass a divisor of input_size, 8"),
        (lambda: DynamicconvLayer(8, 3, padding_l=3), "padding_l is 3; pass a value from 0 to 2"),
        (lambda: DynamicconvLayer(8, 3, weight_dropout=2), "weight_dropout is 2"),
        (lambda: DynamicconvLayer(8, 3, query_size=5)(torch.ones(4, 2, 8)), r"query is None; pass \(4, 2, 5\)"),
        (lambda: DynamicconvLayer(8, 3)(torch.ones(4, 2, 8), query=torch.ones(2, 4, 8)), r"pass \(4, 2, 8\)"),
        (lambda: LightconvLayer(8, 3)(torch.ones(4, 2, 4)), r"x has shape \(4, 2, 4\); pass \(T, B, 8\)"),
        (lambda: LightconvLayer(8, 3, 1)(torch.ones(1, 2, 8), {}), "needs a causal layer, with padding_l=2"),
    ],
)
def test_a_layer_refuses_what_it_cannot_compute(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_a_half_layer_does_not_go_around_what_was_added_to_its_offsets(how):
    layer, x = trained().bfloat16(), torch.randn(1, 4, 5, 8).bfloat16()
    still = copy.deepcopy(layer)
    for parameter in still.offset.parameters():
        torch.nn.init.zeros_(parameter)
    if how == "hook":
        layer.offset.register_forward_hook(lambda module, inputs, output: output * 0)
    else:
        layer.offset = torch.nn.Sequential(layer.offset, torch.nn.Threshold(1e9, 0))
    assert torch.equal(layer(x), still(x))
