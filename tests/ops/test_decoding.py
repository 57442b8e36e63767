"""The dynamic and the light convolution layers: their options, in one go and step by step."""

import copy
import itertools
import pickle

import pytest
import torch
from samples import leaves
from torch.testing import assert_close

from accelops.nn import DynamicconvLayer, LightconvLayer

FLAGS = "weight_softmax", "renorm_padding", "bias", "conv_bias"
OPTIONS = [dict(zip(FLAGS, values, strict=True)) for values in itertools.product([False, True], repeat=4)]


def trained(kind, *arguments, device="cpu", **options):
    layer = kind(*arguments, num_heads=2, **options).to(device, torch.float64)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


def by_position(layer, x, query):
    """The layer's definition, one position at a time."""
    logits, rows = layer.weight_linear(query).unflatten(2, (layer.num_heads, -1)), []
    for t, weight in enumerate(logits):
        taps = [k for k in range(layer.kernel_size) if 0 <= t + k - layer.padding_l < len(x)]
        if layer.weight_softmax:
            weight = weight[..., taps].softmax(2) if layer.renorm_padding else weight.softmax(2)[..., taps]
        else:
            weight = weight[..., taps]
        window = x[[t + k - layer.padding_l for k in taps]].unflatten(2, (layer.num_heads, -1))
        rows.append(torch.einsum("bhk,kbhr->bhr", weight, window).flatten(1))
    return torch.stack(rows) + (0 if layer.conv_bias is None else layer.conv_bias)


def with_gradients(output, layer, *inputs):
    return output, torch.autograd.grad(output.sin().sum(), [*inputs, *layer.parameters()])


@pytest.mark.parametrize(("taps", "padding_l"), [(4, 3), (4, 1), (9, 0), (9, 8)])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(filter(options.get, FLAGS)))
def test_every_option_follows_the_definition(device, options, taps, padding_l):
    layer = trained(DynamicconvLayer, 6, taps, padding_l, query_size=5, device=device, **options)
    x, query = leaves([randn(7, 3, 6, device=device), randn(7, 3, 5, device=device)])
    expected = with_gradients(by_position(layer, x, query), layer, x, query)
    for unfold in None, True:
        assert_close(with_gradients(layer(x, query=query, unfold=unfold), layer, x, query), expected)


@pytest.mark.parametrize("chunks", [[1] * 9, [4, 1, 0, 1, 3], [0, 2, 7], [9]], ids=str)
@pytest.mark.parametrize("taps", [1, 2, 4, 12])
def test_any_split_gives_the_whole_sequences_values_and_gradients(device, taps, chunks):
    layers = [trained(DynamicconvLayer, 6, taps, device=device, **options) for options in OPTIONS[3::4]]
    layers.append(trained(LightconvLayer, 6, taps, weight_softmax=True, bias=True, device=device))
    (x,) = leaves([randn(9, 3, 6, device=device)])
    state = {}
    for layer in layers:
        steps = torch.cat([layer(chunk, state) for chunk in x.split(chunks)])
        assert_close(with_gradients(steps, layer, x), with_gradients(layer(x), layer, x))


def test_a_query_works_in_decoding():
    layer, x, query, state = trained(DynamicconvLayer, 6, 3, query_size=5), randn(5, 2, 6), randn(5, 2, 5), {}
    steps = [layer(x[t : t + 1], state, query[t : t + 1]) for t in range(5)]
    assert_close(torch.cat(steps), layer(x, query=query))


@pytest.mark.parametrize("kind", [DynamicconvLayer, LightconvLayer])
def test_beams_may_be_reordered_repeated_and_dropped(device, kind):
    layer, x, state = trained(kind, 6, 4, device=device), randn(6, 3, 6, device=device), {}
    order = torch.tensor([2, 2, 0, 1, 0], device=device)
    layer.reorder_incremental_state(state, order)  # before the first step there is nothing to reorder
    layer(x[:5], state)
    with pytest.raises(ValueError, match="x has a batch of 5 but incremental_state has 3; call reorder"):
        layer(x[5:, order], state)
    layer.reorder_incremental_state(state, order)
    assert_close(layer(x[5:, order], state), layer(x[:, order])[5:])


def test_copies_of_a_layer_share_a_state_without_mixing_and_a_copied_state_goes_on():
    layer, x, state = trained(DynamicconvLayer, 6, 3), randn(4, 2, 6), {}
    stack = [layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]

    def run(x, state):
        for each in stack:
            x = each(x, state)
        return x

    with torch.no_grad():
        run(x[:3], state)
        for each in copy.deepcopy(state), state:
            assert_close(run(x[3:], each), run(x, None)[3:])


def test_the_state_stays_small_and_is_not_the_callers_memory():
    layer, x, state = trained(LightconvLayer, 6, 4), randn(300, 2, 6), {}
    buffer, outputs = torch.empty_like(x[:1]), []
    with torch.no_grad():
        for chunk in x.split([1, 1, 1, 200, *[1] * 97]):
            outputs.append(layer(buffer.copy_(chunk) if len(chunk) == 1 else chunk, state))
            ((past,),) = (entry.values() for entry in state.values())
            assert past.untyped_storage().nbytes() <= 4 * buffer.nbytes
        assert_close(torch.cat(outputs), layer(x))


@pytest.mark.parametrize("state", [None, {}], ids=["whole", "decoding"])
def test_dropout_follows_the_softmax_and_only_in_training(state):
    layer, x = trained(DynamicconvLayer, 6, 4, weight_softmax=True, weight_dropout=0.5), randn(50, 4, 6)
    assert layer.weight_dropout_module.p == 0.5
    assert layer.filters is None
    layer.eval()(x)
    kept = layer.filters
    assert (kept.shape, kept.requires_grad) == ((4, 2, 4, 50), False)
    assert_close(kept.sum(2), torch.ones_like(kept[:, :, 0]))
    output = layer.train()(x, copy.copy(state))
    assert 0.4 < (layer.filters == 0).double().mean() < 0.6
    assert_close(layer.filters, 2 * kept * (layer.filters != 0))
    assert_close(output[0], layer.filters[:, :, 3, 0].repeat_interleave(3, 1) * x[0])

    light = trained(LightconvLayer, 6, 4, weight_dropout=1.0)
    assert not light(x, copy.copy(state)).any()
    assert light.eval()(x, copy.copy(state)).all()


def test_parameters_start_and_reset_as_fairseqs():
    layer = trained(DynamicconvLayer, 64, 32, bias=True, conv_bias=True)
    light = trained(LightconvLayer, 64, 200, bias=True)
    for each, weight, fans in (layer, layer.weight_linear.weight, 128), (light, light.weight, 600):
        each.reset_parameters()
        assert 0.95 < weight.abs().max() / (6 / fans) ** 0.5 <= 1
        assert not any(parameter.any() for parameter in each.parameters() if parameter is not weight)


def test_lightconv_loads_both_shapes_and_saves_one():
    model, weight = torch.nn.Sequential(LightconvLayer(6, 3, num_heads=2)), torch.randn(2, 3)
    saved = {"0.weight": weight}
    model.load_state_dict(saved)
    assert torch.equal(model.state_dict()["0.weight"], weight[:, None])
    assert saved["0.weight"] is weight


@pytest.mark.parametrize("kind", [DynamicconvLayer, LightconvLayer])
def test_decoding_under_autocast_and_compilation(kind):
    layer, x = kind(8, 12, weight_softmax=True, num_heads=2, bias=True), torch.randn(15, 2, 8)
    layer.renorm_padding = True
    torch.compiler.reset()
    for function in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        state = {}
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            steps = torch.cat([function(step, state) for step in x.split(1)])
            assert steps.dtype == torch.bfloat16
            assert_close(steps, layer(x))
