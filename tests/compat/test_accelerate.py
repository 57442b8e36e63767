"""`accelops.accelerate`, on small models of the layers that it knows. `clients/` has the real ones."""

import copy
import logging
import pickle
from functools import partial, wraps
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import accelops
from accelops._core.audit import audit as audited
from accelops.compat import _transformers
from accelops.ops import _ms_deform_attn
from accelops.ops._ms_deform_attn.bench import _grid_sample

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Tagged(nn.Conv2d):
    tag = "kept"


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Doubled(nn.Conv2d):
    def _conv_forward(self, *arguments):
        return 2 * super()._conv_forward(*arguments)


def kernels(model, *inputs):
    with audited() as audit:
        model(*inputs)
    return [kernel.partition(":")[2] for kernel in audit.kernels]


def assert_same_training(model, original, *inputs):
    outputs = [each(*inputs) for each in (model, original)]
    assert_close(*outputs)
    actual = torch.autograd.grad(outputs[0].sin().sum(), [*model.parameters()])
    expected = torch.autograd.grad(outputs[1].sin().sum(), [*original.parameters()])
    assert_close(actual, expected)


def test_everything_about_a_model_stays_but_its_kernels(caplog):
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1),
        nn.Conv2d(8, 16, (3, 4), padding="same", dilation=(2, 1), groups=8),
        Tagged(16, 16, 3, 2, groups=16, bias=False).eval(),
    ).double()
    original, x, seen = copy.deepcopy(model), torch.randn(2, 4, 9, 9).double(), []
    modules, parameters, optimizer = [*model], [*model.parameters()], torch.optim.SGD(model.parameters(), 1)
    model[1].register_forward_hook(lambda *args: seen.append(args[0]))
    with caplog.at_level(logging.INFO, "accelops"):
        assert accelops.accelerate(accelops.accelerate(model)) is model
    assert caplog.messages[1:] == [
        "swapped 2 (Tagged) for accelops' DepthwiseConv2d",
        *(f"swapped {count} layers of Sequential" for count in (2, 0)),
    ]
    assert list(map(id, [*model, *model.parameters()])) == list(map(id, modules + parameters))
    assert [each.training for each in model] == [True, True, False]
    assert (isinstance(model[2], Tagged), model[2].tag) == (True, "kept")
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert len(kernels(model, x)) == 2
    assert seen == [model[1]]
    assert_same_training(model, original, x)
    model(x).sum().backward()
    optimizer.step()
    assert not torch.equal(model[1].weight, original[1].weight)


def patched():
    conv = nn.Conv2d(4, 4, 3, groups=4)
    conv.forward = conv.forward
    return conv


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Standardised(4, 4, 3, groups=4), "a forward of its own"),
        (patched, "a forward of its own"),
        (lambda: Doubled(4, 4, 3, groups=4), "a _conv_forward of its own"),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4, padding_mode="reflect"), "its padding_mode is 'reflect'"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3, groups=4)), "it is parametrized"),
        (lambda: nn.Conv2d(4, 4, 3, groups=2), "swapped 0 layers"),
        (lambda: torch.jit.script(nn.Conv2d(4, 4, 3, groups=4)), "swapped 0 layers"),
        (lambda: nn.LazyConv2d(4, 3, groups=4), "swapped 0 layers"),
    ],
)
def test_what_it_does_not_compute_is_left_alone(build, reason, caplog):
    with caplog.at_level(logging.INFO, "accelops"):
        assert not kernels(accelops.accelerate(build()), torch.randn(1, 4, 5, 5))
    assert reason in caplog.text


class DCNv3_pytorch(nn.Module):
    """With the attributes of InternImage's first release, which had no `remove_center`."""

    def __init__(self, edited=False):
        super().__init__()
        ours = accelops.nn.DCNv3(8, group=2)
        vars(self).update(vars(ours), edited=edited)
        del self.remove_center, self.center_feature_scale

    def forward(self, x):
        features = self.dw_conv(x.permute(0, 3, 1, 2))
        mask = self.mask(features).unflatten(3, (2, 9)).softmax(4).flatten(3)
        offset = self.offset(features).tanh() if self.edited else self.offset(features)
        options = accelops.ops._dcnv3.Options(groups=2)
        return self.output_proj(accelops.ops._dcnv3.op.function(self.input_proj(x), offset, mask, options, x.dtype))


class LightconvLayer(nn.Module):
    """As fairseq's CUDA layer, where its extension is missing."""

    def __init__(self):
        super().__init__()
        vars(self).update(input_size=4, kernel_size=3, padding_l=2, num_heads=2, weight_softmax=True, bias=None)
        self.weight, self.weight_dropout_module = nn.Parameter(torch.randn(2, 3)), nn.Dropout(0)

    def forward(self, x, incremental_state=None):
        raise NameError("lightconv_cuda")


class IterSpatialCorrelationSampler(nn.Module):
    """With no displacement, it is a sum over the channels."""

    def __init__(self):
        super().__init__()
        vars(self).update(kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1)

    def forward(self, input1, input2):
        return F.relu(torch.ones_like(input1[:, :1, None])) * (input1 * input2).sum(1)[:, None, None]


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *tensors):
        ctx.save_for_backward(*tensors)
        return import_module("MultiScaleDeformableAttention").ms_deform_attn_forward(*tensors, 64)

    @staticmethod
    def backward(ctx, grad):
        value, *taps = import_module("MultiScaleDeformableAttention").ms_deform_attn_backward(*ctx.saved_tensors, grad)
        return value, None, None, *taps


class MSDeformAttn(nn.Module):
    """With the attributes and the arguments of Deformable DETR's."""

    def __init__(self):
        super().__init__()
        vars(self).update(d_model=8, n_levels=2, n_heads=2, n_points=3, box_scale=0.5)
        self.sampling_offsets, self.attention_weights = nn.Linear(8, 24), nn.Linear(8, 12)
        self.value_proj, self.output_proj = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(
        self,
        query,
        reference_points,
        input_flatten,
        input_spatial_shapes,
        input_level_start_index,
        input_padding_mask=None,
    ):
        value = self.value_proj(input_flatten)
        value = value if input_padding_mask is None else value * ~input_padding_mask[..., None]
        centres, boxes = reference_points[:, :, None, :, None].tensor_split([2], 5)
        unit = boxes * self.box_scale / 3 if boxes.numel() else 1 / input_spatial_shapes.flip(1)[:, None]
        locations = centres + unit * self.sampling_offsets(query).unflatten(2, (2, 2, 3, 2))
        weights = self.attention_weights(query).unflatten(2, (2, 6)).softmax(3).unflatten(3, (2, 3))
        table = input_spatial_shapes, input_level_start_index
        return self.output_proj(Attend.apply(value.unflatten(2, (2, 4)), *table, locations, weights))


def test_a_known_layer_is_swapped_and_can_be_pickled_but_an_edited_one_of_that_name_is_not(caplog):
    model = nn.Sequential(DCNv3_pytorch(), DCNv3_pytorch(edited=True)).double()
    original, x, state = copy.deepcopy(model), torch.randn(2, 4, 5, 8).double(), torch.get_rng_state()
    hook = model[0].offset.register_forward_hook(lambda *args: pytest.fail("a hook saw the trial"))
    with caplog.at_level(logging.INFO, "accelops"):
        accelops.accelerate(model)
    hook.remove()
    assert torch.equal(state, torch.get_rng_state())
    assert "left 1 (DCNv3_pytorch) alone: it gives other values" in caplog.text
    for twin in model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert [isinstance(each, accelops.nn.DCNv3) for each in twin] == [True, False]
        assert sum("dcnv3" in kernel for kernel in kernels(twin, x)) == 1
        assert_same_training(twin, original, x)


def test_layers_that_differ_in_a_string_or_in_a_sublayer_do_not_share_a_trial():
    class DCNv3(DCNv3_pytorch):
        def __init__(self, sign, after):
            super().__init__()
            self.sign = sign
            self.after = after

        def forward(self, x):
            output = self.after(super().forward(x))
            return output if self.sign == "+" else -output

    original = nn.Sequential(DCNv3("+", nn.Identity()), DCNv3("-", nn.Identity()), DCNv3("+", nn.ReLU()))
    model, x = accelops.accelerate(copy.deepcopy(original)), torch.randn(2, 4, 5, 8)
    assert [isinstance(each, accelops.nn.DCNv3) for each in model] == [True, False, False]
    assert_close(model(x), original(x))


def test_a_layer_that_cannot_run_is_swapped_keeps_its_shapes_and_decodes():
    layer, x, state = accelops.accelerate(LightconvLayer()), torch.randn(5, 1, 4), {}
    layer.load_state_dict(LightconvLayer().state_dict())
    weight = layer.weight.softmax(1).repeat_interleave(2, 0)[:, None]
    expected = F.conv1d(F.pad(x.permute(1, 2, 0), (2, 0)), weight, groups=4).permute(2, 0, 1)
    assert_close(layer(x), expected)
    assert_close(torch.cat([layer(step[None], state) for step in x]), expected)


def test_a_plain_layer_runs_its_own_code_for_a_graph_and_ours_otherwise():
    layer = IterSpatialCorrelationSampler()
    inputs = torch.randn(2, 1, 3, 4, 5).unbind()
    expected = layer(*inputs)
    accelops.accelerate(layer)
    for captured in torch.jit.script(layer), torch.jit.trace(layer, inputs), torch.fx.symbolic_trace(layer):
        assert not kernels(captured, *inputs)
        assert_close(captured(*inputs), expected)
    for twin in layer, torch.compile(layer, fullgraph=True, backend="eager"):
        assert len(kernels(twin, *inputs)) == 1


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("coordinates", [2, 4], ids=["points", "boxes"])
def test_deformable_detrs_layer_is_swapped_and_can_then_be_saved_and_exported(coordinates, tmp_path):
    def inputs(levels):
        table = torch.tensor(levels), torch.tensor([0, 12])
        return torch.randn(2, 5, 8), torch.rand(2, 5, 2, coordinates), torch.randn(2, 16, 8), *table

    original = MSDeformAttn().eval()
    layer = accelops.accelerate(copy.deepcopy(original))
    example, other = inputs([[3, 4], [2, 2]]), inputs([[2, 6], [4, 1]])
    assert isinstance(layer, accelops.nn.MSDeformAttn)
    assert_same_training(layer, original, *example)
    torch.jit.trace(layer, example).save(tmp_path / "traced.pt")
    assert_close(torch.jit.load(tmp_path / "traced.pt")(*other), original(*other))
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(layer, example, tmp_path / "layer.onnx", dynamo=False, input_names=list("abcde"))
    session = runtime.InferenceSession(tmp_path / "layer.onnx")
    given = {each.name: other["abcde".index(each.name)].numpy() for each in session.get_inputs()}
    assert_close(torch.from_numpy(session.run(None, given)[0]), original(*other))


@pytest.mark.usefixtures("stand_ins")
def test_forks_of_deformable_detrs_layer_are_left_alone(caplog):
    model = nn.ModuleList(MSDeformAttn() for _ in range(3))
    model[0].box_scale = 1.0  # Only boxes show this.
    model[1].value_proj = nn.Linear(8, 4)
    model[2].gate = nn.Linear(8, 8)
    with caplog.at_level(logging.INFO, "accelops"):
        accelops.accelerate(model)
    reasons = (
        "gives other values",
        "narrower than d_model",
        "more parameters than Deformable DETR's, in gate",
        "0 layers",
    )
    assert all(reason in message for reason, message in zip(reasons, caplog.messages, strict=True))


@pytest.mark.usefixtures("stand_ins")
def test_a_layer_that_predicts_offsets_without_a_bias_runs_in_a_half_type():
    original = MSDeformAttn().eval()
    original.sampling_offsets.bias = None
    layer = accelops.accelerate(copy.deepcopy(original)).half()
    assert isinstance(layer, accelops.nn.MSDeformAttn)
    tensors = torch.randn(2, 5, 8), torch.rand(2, 5, 2, 2), torch.randn(2, 16, 8)
    table = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    output = layer(*[each.half() for each in tensors], *table)
    assert_close(output, original(*tensors, *table).half(), rtol=0, atol=0.005)


def test_it_takes_a_module():
    with pytest.raises(TypeError, match=r"model is a dict; pass a torch\.nn\.Module"):
        accelops.accelerate({})


def multi_scale_deformable_attention(value, shapes, locations, weights):
    options = _ms_deform_attn.Options([locations.shape[4]] * len(shapes), sum(shapes, ()))
    return _grid_sample(value, locations.flatten(3, 4), weights.flatten(3), None, options)


class Caller(nn.Module):
    """As Mask2Former's layer, which calls a function of its module."""

    def __init__(self):
        super().__init__()
        self.locations = nn.Parameter(torch.rand(1, 3, 2, 1, 4, 2))

    def forward(self, value, *, scale=2):
        return scale * multi_scale_deformable_attention(value, [(2, 3)], self.locations, self.locations[..., 0])


def test_a_layer_that_calls_its_modules_function_gets_ours_and_no_other_model_does(monkeypatch):
    original, value = Caller(), torch.randn(1, 6, 2, 4)
    model = accelops.accelerate(accelops.accelerate(copy.deepcopy(original)))
    compiled = [torch.compile(each, fullgraph=True, backend="eager") for each in (original, model)]
    twins = original, compiled[0], model, compiled[1], pickle.loads(pickle.dumps(model))
    assert [len(kernels(each, value)) for each in twins] == [0, 0, 1, 1, 1]
    assert_same_training(model, original, value)
    function = multi_scale_deformable_attention
    monkeypatch.setitem(globals(), function.__name__, wraps(function)(lambda *args: -function(*args)))
    assert not kernels(accelops.accelerate(Caller()), value)


def test_one_samples_gradient_reaches_a_batch_norm_in_a_layout_that_pytorch_reads_right():
    norm, x = nn.BatchNorm2d(8).eval(), torch.randn(1, 8, 2, 3, requires_grad=True)
    locations, weights = torch.rand(1, 5, 2, 1, 4, 2), torch.rand(1, 5, 2, 1, 4)

    def gradient(attend):
        return torch.autograd.grad(attend(norm(x).flatten(2).transpose(1, 2).reshape(1, 6, 2, 4)).sin().sum(), x)

    ours = partial(_transformers.multi_scale_deformable_attention_v2, num_points_list=[4])
    assert_close(
        gradient(lambda value: ours(value, [(2, 3)], locations[:, :, :, 0], weights[:, :, :, 0])),
        gradient(lambda value: multi_scale_deformable_attention(value, [(2, 3)], locations, weights)),
    )
