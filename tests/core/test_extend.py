"""An annotated function becomes an operator with the whole contract."""

import copy
import inspect
import io
import pickle
import warnings
from contextlib import nullcontext
from typing import Annotated

import pytest
import torch
from samples import Altered
from torch import Tensor
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from toys import TOYS, Mode, Peak, blur, everything, many, peak, saving, soft_gate, squash

import accelops
from accelops._core import backends
from accelops._core.audit import audit as audited
from accelops.extend import Case, Operand, Result, operator
from accelops.extend._installed import whole_operators
from accelops.testing import check_operator
from accelops.testing._sample import draw

each_toy = pytest.mark.parametrize("toy", TOYS, ids=lambda toy: toy.__name__)
smooth_toy = pytest.mark.parametrize("toy", TOYS[:-1], ids=lambda toy: toy.__name__)


def functions(toy, dtype=torch.float64):
    """The operator and its plain definition, as functions of the first case's variables; and those variables."""
    sample = draw(toy, toy.suite.cases[0], dtype, 0)

    def of_variables(function):
        def call(*variables):
            positional, named, _ = sample.arguments(dict(zip(names, variables, strict=True)))
            returned = function(*positional, **named)
            returned = [returned] if isinstance(returned, Tensor) else returned
            return torch.cat([each.flatten() for each in returned if each.is_floating_point()])

        return call

    names = sample.variables
    return of_variables(toy), of_variables(toy.function), tuple(sample.operands[name] for name in names)


def kernels(work):
    with audited() as audit:
        work()
    return audit.kernels


@each_toy
@pytest.mark.parametrize("name", ["cpu", pytest.param("portable", marks=pytest.mark.slow)])
def test_a_right_operator_passes(toy, name):
    check_operator(toy, name)


def test_with_nothing_declared_it_is_right_on_every_backend(backend):
    check_operator(squash, backend, cases=squash.suite.declared[:1])


def _energy(function):
    return lambda *inputs: function(*inputs).sin().sum()


def _third_order(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    value = _energy(function)(*leaves)
    for _ in range(3):
        grads = torch.autograd.grad(value, leaves, create_graph=True)
        value = sum(each.sin().sum() for each in grads)
    return grads


def _checkpointed(function, inputs):
    return _third_order(lambda *leaves: checkpoint(function, *leaves, use_reentrant=False), inputs)


TRANSFORMS = {
    "third order": _third_order,
    "checkpoint": _checkpointed,
    "hessian": lambda f, x: hessian(_energy(f), (0, len(x) - 1)[: len(x)])(*x),
    "jacrev": lambda f, x: jacrev(f)(*x),
    "jacrev without grad mode": lambda f, x: torch.no_grad()(jacrev(f))(*x),
    "jacfwd": lambda f, x: jacfwd(f, len(x) - 1)(*x),
    "jvp of jvp": lambda f, x: jvp(lambda *y: jvp(f, y, y)[1], x, x),
    "grad of jvp": lambda f, x: grad(lambda *y: jvp(_energy(f), y, y)[1])(*x),
    "vmap of grad": lambda f, x: vmap(lambda y: grad(_energy(f), len(x) - 1)(y, *x[1:]))(torch.stack([x[0], -x[0]])),
    "grad of vmap": lambda f, x: grad(_energy(vmap(lambda y: f(y, *x[1:]))))(torch.stack([x[0], -x[0]])),
    "vectorized jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "functionalize": lambda f, x: torch.func.functionalize(lambda *y: f(*y).mul_(2))(*x),
}


@smooth_toy
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_equal_the_plain_functions(toy, name):
    ours, plain, inputs = functions(toy)
    assert_close(TRANSFORMS[name](ours, inputs), TRANSFORMS[name](plain, inputs))


def _with_gradients(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    output = function(*leaves)
    return output, torch.autograd.grad(output.sin().sum(), leaves)


def _module(toy):
    """It takes the first case's tensors, and has its options."""
    sample = draw(toy, toy.suite.cases[0], torch.float32, 0)
    positional, named, _ = sample.arguments()
    named = dict(zip(toy.signature.names, positional, strict=False)) | named
    tensors = {slot.name: named.pop(slot.name) for slot in toy.operands if named[slot.name] is not None}

    class Model(torch.nn.Module):
        def forward(self, tensors):
            returned = toy(**tensors, **named)
            return returned if isinstance(returned, Tensor) else tuple(returned)

    return Model(), tensors


@smooth_toy
def test_it_compiles_as_one_graph_with_dynamic_sizes(toy):
    torch.compiler.reset()
    model, tensors = _module(toy)
    first = next(iter(tensors.values()))
    first = first[0] if isinstance(first, list) else first
    first.requires_grad_()

    def results(function):
        returned = function(tensors)
        output = returned if isinstance(returned, Tensor) else returned[0]
        return returned, torch.autograd.grad(output.sum(), first)

    assert_close(results(torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")), results(model))


def test_inductor_runs_its_kernels_for_every_size():
    torch.compiler.reset()
    compiled = torch.compile(soft_gate, fullgraph=True, dynamic=True)
    for index, size in enumerate([4, 7]):
        inputs = torch.randn(2, size, 3, 5), torch.randn(size)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"), audited() as audit:
            assert_close(_with_gradients(compiled, inputs), _with_gradients(soft_gate.function, inputs))
        assert "cpu:toys::soft_gate" in audit.kernels


@smooth_toy
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_the_operator_and_survives_save_and_load(toy, strict):
    model, tensors = _module(toy)
    program = torch.export.export(model, (tensors,), strict=strict)
    assert f"torch.ops.toys.{toy.__name__}.default" in program.graph_module.code
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    assert_close(torch.export.load(file).module()(tensors), model(tensors))


def test_an_option_may_be_a_symbolic_size():
    class Model(torch.nn.Module):
        def forward(self, x, taps):
            return blur(x, taps, padding=x.shape[0])

    sizes = {0: torch.export.Dim("batch", min=2)}, None
    program = torch.export.export(Model(), (torch.randn(3, 9), torch.randn(4)), dynamic_shapes=sizes)
    x, taps = torch.randn(5, 9), torch.randn(4)
    assert_close(program.module()(x, taps), blur.function(x, taps, 5))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_the_definition(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    if dynamo and torch.__version__ < "2.9":
        pytest.skip("this exporter of torch's does not run with today's onnxscript")
    model, tensors = _module(soft_gate)
    torch.onnx.export(
        model.eval(),
        (tensors, {}),
        tmp_path / "model.onnx",
        input_names=["x", "bias"],
        dynamo=dynamo,
    )
    (output,) = runtime.InferenceSession(tmp_path / "model.onnx").run(
        None, {name: tensor.numpy() for name, tensor in tensors.items()}
    )
    assert_close(torch.from_numpy(output), model(tensors))


def test_what_worked_on_the_plain_function_still_works():
    x, bias = torch.randn(2, 3, 4, 5), torch.randn(3)
    expected = soft_gate.function(x, bias, slope=0.5)
    assert (soft_gate.__name__, soft_gate.__doc__) == ("soft_gate", "A leaky ReLU after a bias.")
    assert list(inspect.signature(soft_gate).parameters) == ["x", "bias", "slope"]
    assert "leaky_relu" in inspect.getsource(soft_gate)
    assert pickle.loads(pickle.dumps(soft_gate)) is copy.deepcopy(soft_gate) is soft_gate
    assert_close(soft_gate(slope=0.5, bias=bias, x=x), expected)
    assert_close(torch.fx.symbolic_trace(lambda x, bias: soft_gate(x, bias, slope=0.5))(x, bias), expected)
    if hasattr(torch.jit, "trace"):  # It is gone from torch 2.16.
        assert_close(torch.jit.trace(lambda x, bias: soft_gate(x, bias, slope=0.5), (x * 2, bias))(x, bias), expected)
    assert soft_gate(x.to("meta")).shape == x.shape
    with torch.inference_mode():
        assert_close(soft_gate(x.clone(), bias, slope=0.5), expected)


def test_torch_ops_takes_the_definitions_arguments():
    x = torch.randn(3, 4)
    assert_close(torch.ops.toys.soft_gate(x), soft_gate(x))
    assert_close(torch.ops.toys.soft_gate(x, slope=0.5), soft_gate(x, slope=0.5))


def test_the_flop_counter_sees_what_it_saw_of_the_plain_function():
    @operator("tests::product")
    def product(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b).sin()

    def counted(function):
        with FlopCounterMode(display=False) as counter:
            function(torch.randn(3, 4, requires_grad=True), torch.randn(4, 5)).sum().backward()
        return counter.get_total_flops()

    assert counted(product) == counted(product.function) == 240


def test_several_results_come_as_the_definition_returns_them():
    x = torch.randn(3, 4, requires_grad=True)
    found = peak(x)
    assert isinstance(found, Peak)
    assert [each.requires_grad for each in found] == [True, False, True]
    assert saving(x, torch.ones(())).shape == x.shape  # The auxiliary one stays behind.


def test_a_result_that_is_not_used_spoils_no_gradient():
    @operator("tests::two")
    def two(x: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * x, x.log()

    x = torch.zeros(3, requires_grad=True)
    assert torch.autograd.grad(two(x)[0].sum(), x)[0].tolist() == [2, 2, 2]


def test_a_saved_result_reaches_the_backward_kernel_and_must_not_be_edited():
    output = saving(torch.randn(3, requires_grad=True), torch.ones(()))
    assert kernels(lambda: output.sum().backward(retain_graph=True)) == ["cpu:toys::saving_backward"]
    output.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("declared", [{"tangent": torch.mul}, {"unread": lambda options: ["x"]}], ids=list)
def test_a_tangent_or_an_unread_operand_is_refused_where_higher_orders_would_be_wrong(declared):
    def plain(x: Tensor) -> Tensor:
        return x.exp()

    def saves(x: Tensor) -> Annotated[Tensor, Result(saved=True)]:
        return x.exp()

    for definition, gradient in (plain, None), (saves, lambda grad, x, output: grad * output):
        with pytest.raises(ValueError, match="give it a gradient function, and save only results that declare"):
            operator("tests::shortcut", gradient=gradient, **declared)(definition)


def test_an_optional_result_needs_a_declared_shape():
    def bits(x: Tensor) -> tuple[Tensor, Annotated[Tensor | None, Result(auxiliary=True, optional=True)]]:
        return x.relu(), None

    with pytest.raises(ValueError, match="has an optional result; declare its `shape`"):
        operator("tests::bits")(bits)


def test_a_tensor_without_a_gradient_gets_none():
    x, taps = torch.randn(2, 9, requires_grad=True), torch.randn(3, requires_grad=True)
    assert not blur(x.detach(), taps).requires_grad
    blur(x, taps).sum().backward()
    assert taps.grad is None


def test_results_are_fresh_and_dense_whatever_the_definition_returns():
    @operator("tests::views")
    def views(x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        twice = 2 * x
        return x, x.T, twice, twice

    x = torch.ones(2, 3)
    for result in (results := views(x)):
        assert result.is_contiguous()
        result.add_(1)
    assert [each.max().item() for each in (x, *results)] == [1, 2, 2, 3, 3]


def test_an_empty_sum_may_lead_to_anything():
    @operator("tests::growth")
    def growth(x: Tensor, gain: Tensor) -> Tensor:
        return x.sum(0).exp() * gain

    output, (_, for_gain) = _with_gradients(growth, [torch.ones(0, 2), torch.full((2,), 3.0)])
    assert output.tolist() == [3, 3]
    assert_close(for_gain, output.cos())


def test_a_definition_may_read_values_and_make_constants():
    @operator("tests::branching")
    def branching(x: Tensor) -> Tensor:
        return x * torch.tensor([1.0, 2.0], dtype=x.dtype) if x.sum().item() > 0 else -x

    assert branching(torch.ones(2, dtype=torch.float16)).tolist() == [1, 2]
    assert branching(-torch.ones(2, dtype=torch.float16)).dtype == torch.float16


def test_half_types_are_computed_in_float32_and_rounded_once():
    @operator("tests::detour")
    def detour(x: Tensor) -> tuple[Tensor, Tensor, Annotated[Tensor, Result(precise=True)]]:
        return x * 1e5 / 1e5, x.float(), x / 3

    x = torch.full((2,), 100.0, dtype=torch.float16)
    assert_close(detour(x), (x, x.float(), x.float() / 3), rtol=0, atol=0)


def test_autocast_lowers_the_features_unless_the_operator_asks_for_float32():
    @operator("tests::careful", autocast="float32")
    def careful(x: Tensor) -> Tensor:
        return x @ x

    x = torch.randn(3, 3, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        lowered, kept, widened = squash(x), careful(x), careful(x.bfloat16())
        (found,) = torch.autograd.grad(kept.sum(), x)
    assert_close(lowered, squash(x.bfloat16()), rtol=0, atol=0)
    assert_close((kept, found), (x @ x, *torch.autograd.grad((x @ x).sum(), x)))
    assert widened.dtype == torch.float32


def test_vmap_makes_one_call_where_the_axes_fold():
    x, taps = torch.randn(5, 2, 9), torch.randn(5, 3)
    assert len(kernels(lambda: vmap(blur, (0, None))(x, taps[0]))) == 1
    assert len(kernels(lambda: vmap(blur)(x, taps))) == 5
    assert vmap(squash)(x[:0]).shape == (0, 2, 9)


ONES = torch.ones(3, 5)
GOOD = {
    "scale": None,
    "before": None,
    "maps": [ONES],
    "index": torch.arange(4),
    "window": ONES[0, :4],
    "last": ONES[0, :1],
}
BAD = [
    ({"scale": "2"}, TypeError, "scale is '2', a str; pass a float"),
    ({"axis": 1.0}, TypeError, "axis is 1.0, a float; pass an int"),
    ({"axis": 2**63}, ValueError, f"axis is {2**63}; pass a value from"),
    ({"axis": 7}, ValueError, r"cannot take maps\[0\] of shape \(3, 5\).*axis=7.*out of range"),
    ({"activation": "tan"}, ValueError, "activation is 'tan'; pass one of 'sin', 'exp'"),
    ({"mode": 1}, ValueError, "mode is 1; pass one of Mode.SUM, Mode.MEAN"),
    ({"label": 3}, TypeError, "label is 3, a int; pass a str"),
    ({"crop": (1, 2, 3)}, ValueError, r"crop is \(1, 2, 3\); pass 2 ints"),
    ({"gains": 2.0}, TypeError, "gains is 2.0, a float; pass a list of floats"),
    ({"negate": "no"}, TypeError, "negate is 'no'; pass True or False"),
    ({"maps": ONES}, TypeError, "maps is a Tensor; pass a list of tensors"),
    ({"maps": [ONES, 1.0]}, TypeError, r"maps\[1\] is a float; pass a plain torch.Tensor"),
    ({"maps": [ONES, None]}, TypeError, r"maps\[1\] is a NoneType"),
    ({"maps": [ONES, ONES.half()]}, TypeError, r"maps\[1\] has dtype torch.float16 but maps\[0\] has torch.float32"),
    ({"last": ONES.cfloat()}, TypeError, "last has dtype torch.complex64"),
    ({"last": ONES.to("meta")}, ValueError, "last is on meta"),
    ({"last": ONES.to_sparse()}, TypeError, "last is not a strided tensor"),
    ({"last": ONES}, ValueError, r"toys::everything cannot take .*last of shape \(3, 5\).*must match"),
    ({"last": ONES[0, :1].expand(2**41)}, ValueError, "last has shape .*limit"),
    ({"speed": 1}, TypeError, "unexpected keyword argument 'speed'; it takes scale, before"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[row[2][:30] for row in BAD])
def test_bad_input_names_the_argument_before_any_kernel_runs(changes, error, message):
    everything(**GOOD, mode=Mode.MEAN)
    with audited() as audit, pytest.raises(error, match=message):
        everything(**GOOD | changes)
    assert not audit.kernels


def test_arguments_bind_as_pythons_do():
    for arguments, named, message in [
        ((), {}, "missing the argument 'x'"),
        ((ONES, None, 0.1), {}, "takes 2 positional arguments"),
        ((ONES,), {"x": ONES}, "multiple values for argument 'x'"),
        ((ONES.long(),), {}, "x has dtype torch.int64; convert it"),
    ]:
        with pytest.raises(TypeError, match=message):
            soft_gate(*arguments, **named)


def test_an_oversized_result_is_refused_before_it_is_allocated():
    with pytest.raises(ValueError, match=r"the output has shape .*limit"):
        blur(torch.ones(2, 9), torch.ones(3), padding=2**41)


WEIGHT = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: torch.nn.functional.dropout(x), "draws random numbers"),
        (lambda x: x + torch.rand(3), "draws random numbers"),
        (lambda x: x.mul_(2), "changes its argument x"),
        (lambda x: torch.sin(x, out=x[:]), "changes its argument x"),
        (lambda x: x * WEIGHT, "reads a tensor that requires a gradient"),
    ],
)
def test_a_definition_whose_gradient_would_be_wrong_is_refused(body, message):
    @operator("tests::impure")
    def impure(x: Tensor) -> Tensor:
        return body(x)

    x = torch.ones(3)
    with pytest.raises(ValueError, match=message):
        impure(x)
    assert x.tolist() == [1, 1, 1]


def test_a_shape_that_depends_on_values_is_an_error():
    @operator("tests::positives")
    def positives(x: Tensor) -> Tensor:
        return x[x > 0]

    positives(torch.ones(3))
    with pytest.raises(RuntimeError, match="must not depend on the tensors' values"):
        positives(torch.tensor([1.0, -1.0, 1.0]))


def _unannotated(x: Tensor, gain) -> Tensor: ...
def _variadic(*xs: Tensor) -> Tensor: ...
def _of_a_dict(x: Tensor, table: dict[str, int]) -> Tensor: ...
def _no_tensor(size: int) -> Tensor: ...
def _no_return(x: Tensor): ...
def _of_one(x: Tensor, taps: Annotated[Tensor, Operand(gradient=False)]) -> Tensor: ...


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (_unannotated, {}, "has the parameter `gain`; name and annotate"),
        (_variadic, {}, r"has the parameter `\*xs"),
        (_of_a_dict, {}, "annotates table as dict"),
        (_no_tensor, {}, "takes no tensor"),
        (_no_return, {}, "returns None; annotate it as Tensor"),
        (_of_one, {"name": "plain"}, "name is 'plain'; pass a namespace and a name"),
        (_of_one, {"name": "accelops::dcnv3"}, "'dcnv3' is taken"),
        (_of_one, {"gradient": "affine"}, "gradient is 'affine'; pass 'linear'"),
        (_of_one, {"gradient": "bilinear"}, r"has only \['x'\]; pass 'linear'"),
        (_of_one, {"tolerance": -1}, "tolerance is -1; pass 'pointwise'"),
        (_of_one, {"autocast": "half"}, "autocast is 'half'"),
    ],
)
def test_a_bad_declaration_says_what_to_write(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        operator(**{"name": "tests::bad"} | arguments)(function)


def test_a_slip_in_a_backends_name_is_noticed():
    with pytest.raises(ValueError, match="'portabel' is unknown; did you mean 'portable'"):
        squash.kernel("portabel")
    with pytest.raises(TypeError, match=r"write @squash.kernel\('portable'\)"):
        squash.kernel(torch.tanh)


def test_defining_it_again_replaces_it():
    defined = []
    for gain in 2, 3:

        @operator("tests::again")
        def again(x: Tensor) -> Tensor:
            return gain * x  # noqa: B023

        assert again(ONES).max() == torch.ops.tests.again(ONES).max() == gain
        defined.append(again)
    with pytest.raises(RuntimeError, match="has been defined again"):
        vmap(defined[0])(ONES)


def test_a_complex_result_is_refused():
    @operator("tests::spectrum")
    def spectrum(x: Tensor) -> Tensor:
        return torch.fft.rfft(x)

    with pytest.raises(TypeError, match=r"complex64; return torch\.view_as_real"):
        spectrum(ONES)


def test_a_list_may_be_a_modules_parameters():
    parameters = torch.nn.ParameterList([torch.zeros(2), torch.ones(2)])
    many(parameters).sum().backward()
    assert_close(parameters[1].grad, -torch.ones(2).sin())


@pytest.fixture
def tuned():
    """An operator with a portable kernel alone."""

    @operator("tests::tuned")
    def tuned(x: Tensor) -> Tensor:
        return x + x

    tuned.kernel("portable")(lambda x: 2 * x)
    return tuned


def test_an_operator_without_kernels_runs_its_definition_even_under_strict():
    x = torch.ones(2, requires_grad=True)
    with accelops.use_backend("cpu"):
        ran = kernels(lambda: squash(x).sum().backward())
    assert ran == ["cpu:definition_of_toys::squash", "cpu:definition_of_toys::squash_backward"]


def test_where_a_backend_lacks_a_kernel_that_operator_alone_falls_back(tuned, monkeypatch):
    maps = torch.ones(2, 1, 1, 1, 1)
    with accelops.use_backend("cpu"):
        with pytest.raises(RuntimeError, match=r"ACCELOPS_STRICT forbids .*'cpu' has no kernel for tests::tuned"):
            tuned(ONES)
        monkeypatch.delenv("ACCELOPS_STRICT")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ran = kernels(lambda: (tuned(ONES), tuned(ONES), accelops.correlation(*maps)))
    assert ran == ["portable:tests::tuned", "portable:tests::tuned", "cpu:correlation_sweep"]
    assert ["has no kernel for tests::tuned" in str(each.message) for each in caught] == [True]


def test_a_backend_may_decline_single_calls_of_ours(tuned, monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT")
    maps = torch.ones(2, 1, 1, 1, 1, requires_grad=True)
    forward_only = Altered("partial", supports=lambda plan: not plan.backward)
    with backends.using(forward_only), pytest.warns(RuntimeWarning, match="no kernel for correlation_backward"):
        ran = kernels(lambda: accelops.correlation(*maps).sum().backward())
    assert ran == ["partial:correlation", "portable:correlation_backward"]


def test_a_kernel_may_take_only_some_calls(tuned):
    tuned.kernel("portable", when=lambda plan: plan.dtype == torch.float64)(lambda x: 3 * x)
    with accelops.use_backend("portable"):
        assert (tuned(ONES).max(), tuned(ONES.double()).max()) == (2, 3)


@pytest.mark.parametrize("backend", ["portable", "cpu"])
@pytest.mark.filterwarnings("ignore:accelops runs its slower")
def test_a_portable_kernel_is_asked_once_for_like_calls(tuned, backend, monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT")
    asked = []
    tuned.kernel("portable", when=lambda plan: not asked.append(plan))(lambda x: 3 * x)
    with accelops.use_backend(backend):
        assert [tuned(ONES).max() for _ in range(3)] == [3, 3, 3]
    assert len(asked) == 1


@pytest.mark.parametrize("kernel", [lambda x: x[0], lambda x: x.half(), lambda x: None, lambda x: (x, x)])
def test_a_kernel_that_returns_the_wrong_thing_is_an_error(tuned, kernel):
    tuned.kernel("portable")(kernel)
    with accelops.use_backend("portable"), pytest.raises((RuntimeError, TypeError), match="tuned"):
        tuned(ONES)


@pytest.mark.parametrize("watcher", ["mode", "compiler"])
def test_a_definition_may_write_to_a_view_whatever_watches_the_call(watcher):
    @operator("tests::writing")
    def writing(x: Tensor) -> Tensor:
        copy = squash(x)
        copy[0].mul_(x[1])
        return copy

    inputs = [torch.randn(2, 3)]
    torch.compiler.reset()
    with FlopCounterMode(display=False) if watcher == "mode" else nullcontext():
        function = writing if watcher == "mode" else torch.compile(writing, fullgraph=True, backend="aot_eager")
        actual = _with_gradients(function, inputs)
    assert_close(actual, _with_gradients(writing.function, inputs))


def test_a_part_is_checked_through_its_whole_and_is_not_listed():
    @operator("wholes::doubled")
    def doubled(x: Tensor) -> Tensor:
        return 2 * x

    @operator("wholes::doubled_sine", parts=[doubled])
    def whole(x: Tensor) -> Tensor:
        return (2 * x).sin()

    whole.kernel()(lambda x: doubled.run([x], ())[0].sin())
    whole.cases([Case("plain", x=(3, 5))])
    assert {"wholes::doubled", "wholes::doubled_sine"} & whole_operators().keys() == {"wholes::doubled_sine"}
    check_operator(whole, "cpu")
    doubled.kernel("cpu")(lambda x: 2.1 * x)
    with pytest.raises(AssertionError, match=r"output\[.*\] is"):
        check_operator(whole, "cpu")
    with pytest.raises(TypeError, match=r"parts is \['doubled'\]; pass a list of what @operator returns"):
        operator("wholes::other", parts=["doubled"])
