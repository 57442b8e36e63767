"""The fused paths of the `npu` backend on the mock NPU, and beside the real modules. `ci/leg npu-mock` runs them."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from samples import OPERATORS, ROOT, named, needs, python, results

import accelops
from accelops._core import backends
from accelops._core.audit import audit as audited
from accelops.extend import Extent
from accelops.ops._deform_conv2d import cases as layers
from accelops.ops._deform_conv2d import torch_npu
from accelops.ops._ms_deform_attn import mx_driving
from accelops.ops._ms_deform_attn.cases import case
from accelops.testing._parity import Trial, determinism
from accelops.testing._sample import draw
from accelops_backends import npu, triton
from accelops_backends.runtime import _fused

on_an_npu = pytest.mark.accel("npu")
ATTENTION = OPERATORS["ms_deform_attn"]
LEVELS = [(5, 6), (3, 2)]


def started(kind):
    """A new backend, which finds what is installed now and has checked no kernel yet."""
    backend = kind()
    assert backend.probe() is None
    return backend


@pytest.fixture
def vendor(mock_npu, monkeypatch):
    """The compiled module of the mock mx_driving."""
    monkeypatch.syspath_prepend(ROOT / "ci/mock_vendor")
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", "/theirs")
    mx_driving._library.cache_clear()
    yield mx_driving._library()
    mx_driving._library.cache_clear()


def paths(backend, case, dtype=torch.float32, operator=ATTENTION):
    """Those of the forward and the backward pass of a case, which must agree with the CPU."""
    result, _ = Trial(operator, case, dtype, 0).run(backend, backend.device)
    assert result.status == "pass", f"{case.name}: {result.message}"
    return [kernel.partition(":")[2].partition("/")[0] for kernel in result.kernels[:2]]


@on_an_npu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_vendor_agrees_on_the_cases_that_it_takes(vendor, dtype):
    backend = started(npu.Npu)
    names = ["edges", "non-finite-locations", "float32-locations", "sliced"]
    if dtype == torch.float32:
        names += ["expanded", "shuffled-strides", "zero-gradient-spoiled", "plain-spoiled-value"]
        names += ["plain-spoiled-sampling_locations", "plain-spoiled-attention_weights", "plain-spoiled-grad_output"]
    for name in names:
        assert paths(backend, named(ATTENTION, name), dtype) == ["vendor_mx_driving"] * 2, name
    assert "mx_driving" not in sys.modules


@on_an_npu
def test_deterministic_mode_avoids_the_vendors_atomics(vendor):
    assert paths(started(npu.Npu), named(ATTENTION, "plain-deterministic")) == ["vendor_mx_driving", "portable"]


LIMITS = {  # Each has the last call that is within it, the first that is not, and the vendor's refusal of that.
    "depth": (((1, 3, 2, 256), LEVELS), ((1, 3, 2, 264), LEVELS), "up to 256"),
    "unit": (((1, 3, 2, 8), LEVELS), ((1, 3, 2, 12), LEVELS), "multiple of 8"),
    "heads": (((1, 3, 8, 8), LEVELS), ((1, 3, 9, 8), LEVELS), "8 heads"),
    "points": (((1, 3, 2, 8), LEVELS, 32), ((1, 3, 2, 8), LEVELS[:1], 65), "64 points"),
}


@on_an_npu
@pytest.mark.parametrize("limit", LIMITS)
def test_a_call_past_a_limit_takes_the_next_path_and_the_mock_would_refuse_it(vendor, device, limit):
    within, past, refusal = LIMITS[limit]
    backend = started(npu.Npu)
    assert paths(backend, case("within", *within)) == ["vendor_mx_driving"] * 2
    assert paths(backend, case("past", *past)) == ["portable"] * 2
    with pytest.raises(RuntimeError, match=refusal):
        draw(ATTENTION, case("past", *past), torch.float32, 0).on(device).arguments().apply(mx_driving.forward)


@on_an_npu
@pytest.mark.parametrize("sizes", [[[5, 6], [3, 3]], [[-5, -6], [3, 2]], [[2**32 + 5, 6], [3, 2]]], ids=str)
def test_sizes_on_the_device_that_do_not_fit_give_nan_and_never_reach_the_vendor(vendor, device, sizes):
    sample = draw(ATTENTION, case("wrong", (1, 3, 2, 8), LEVELS, on_device=True), torch.float32, 0)
    sample.operands["shapes"] = torch.tensor(sizes)
    sample = sample.on(device)
    with backends.using(started(npu.Npu)), audited() as audit:
        found = sample.results(sample.as_users_call)
    assert all("mx_driving" in kernel for kernel in audit.kernels)
    assert all(each.cpu().isnan().all() for each in found.values())


@on_an_npu
def test_a_wrong_vendor_kernel_warns_and_the_model_still_gets_the_right_values(vendor, device, monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT")
    attend = vendor._attend
    monkeypatch.setattr(vendor, "_attend", lambda value, shapes, *rest: attend(value, shapes.flip(1), *rest))
    inputs = torch.randn(1, 36, 2, 8), torch.rand(1, 3, 2, 2, 4, 2), torch.rand(1, 3, 2, 2, 4)

    def attention(device):
        def call(value, locations, weights):
            return accelops.ms_deform_attn(value, LEVELS, locations, weights)

        return [each.cpu() for each in results(call, torch.ones(1, 3, 16).to(device), [t.to(device) for t in inputs])]

    with backends.using(started(npu.Npu)), pytest.warns(RuntimeWarning, match="mx_driving kernel .* differs") as caught:
        torch.testing.assert_close(attention(device), attention("cpu"), rtol=1e-4, atol=1e-4)
    assert len(caught) == 2
    assert vendor.calls == ["forward", "backward"]


@on_an_npu
def test_nothing_is_checked_during_a_capture(vendor, mock_npu, monkeypatch):
    monkeypatch.setattr(mock_npu.state, "capturing", True)
    assert paths(started(npu.Npu), named(ATTENTION, "plain")) == ["portable"] * 2


@on_an_npu
def test_cann_learns_of_the_vendors_kernels_once_and_only_for_the_npu_backend(vendor, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ACCELOPS_BACKEND", "portable")
        started(npu.Npu)
        assert os.environ["ASCEND_CUSTOM_OPP_PATH"] == "/theirs"
    started(npu.Npu)
    started(npu.Npu)
    assert (
        os.environ["ASCEND_CUSTOM_OPP_PATH"] == f"/theirs:{ROOT}/ci/mock_vendor/mx_driving/packages/vendors/customize"
    )


@on_an_npu
@pytest.mark.parametrize(
    ("chip", "advice"),
    [("910A", []), ("910B", ["install mx_driving", "install triton-ascend"]), ("950", ["install triton-ascend"])],
)
def test_the_advice_fits_the_chip_and_the_operator(mock_npu, monkeypatch, chip, advice):
    monkeypatch.setattr(mock_npu.state, "soc", getattr(mock_npu, f"ASCEND_{chip}"))
    backend = started(npu.Npu)
    assert backend.advice(ATTENTION) == advice
    assert backend.advice(OPERATORS["dcnv3"]) == advice[-1:]
    assert backend.advice(OPERATORS["depthwise_conv2d"]) == []
    assert isinstance(triton.choose(), triton.OnNpu)


@on_an_npu
@needs("TRITON_INTERPRET", "npu-mock")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["correlation", "dcnv3", "dcnv4", "dynamic_conv1d", "ms_deform_attn"])
def test_an_npu_can_run_the_calls_around_the_triton_kernels(mock_npu, monkeypatch, name, dtype):
    monkeypatch.setattr(_fused, "fault_of", lambda *args: None)  # With Ascend's tiles, its cases take minutes here.
    operator, backend = OPERATORS[name], started(npu.Npu)
    tiny = operator.suite.tiny.case.replace(extent=Extent(2, 32, 3, 4), layout="sliced")
    result, _ = Trial(operator, tiny, dtype, 0).run(backend, backend.device)
    assert result.status == "pass", result.message
    assert result.kernels == [f"npu:triton/{name}", f"npu:triton/{name}_backward"]


@on_an_npu
@needs("TRITON_INTERPRET", "npu-mock")
def test_triton_takes_what_the_vendor_does_not(vendor, device):
    def chosen(backend, sizes):
        sample = draw(ATTENTION, case("any", sizes, LEVELS), torch.float32, 0).on(device)
        return [backend.path(sample.plan()), backend.path(sample.backward_plan())]

    backend = started(npu.Npu)
    assert backend.execution == "emulated"
    assert chosen(backend, (1, 3, 8, 8)) == ["mx_driving"] * 2
    assert chosen(backend, (1, 3, 9, 8)) == ["triton"] * 2
    assert chosen(backend, (1, 3, 9, 5)) == ["portable"] * 2
    assert chosen(started(triton.OnNpu), (1, 3, 8, 8)) == ["triton"] * 2
    with determinism():
        assert chosen(backend, (1, 3, 9, 8)) == ["triton", "portable"]


convolution_paths = partial(paths, operator=OPERATORS["deform_conv2d"])
FUSED = ["vendor_torch_npu"] * 2


def layer(extent=(1, 64, 5, 6), **options):
    return layers.case("layer", extent, 2, **{"open_border": True} | options)


@on_an_npu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(layer(offsets=layers._edges), id="edges"),
        pytest.param(layer(offsets=layers._wild), id="non-finite offsets"),
        pytest.param(layer(offsets=partial(layers._normal, sigma=0)), id="zero offsets"),
        pytest.param(layer(offsets=partial(layers._normal, sigma=1e-7)), id="offsets that a position would lose"),
        pytest.param(layer(bias=False, mask=False), id="DCNv1"),
        pytest.param(layer(kernel_size=(2, 3), stride=(2, 1), padding=(0, 2), dilation=(2, 1), groups=2), id="uneven"),
        pytest.param(layer(channels_last=True), id="channels last"),
        pytest.param(layer().replace(mixed=True, layout="sliced"), id="float32 offsets, sliced"),
        pytest.param(layer().replace(spoiled="input"), id="NaN in the input"),
    ],
)
def test_torch_npus_convolution_agrees(mock_npu, backend, case, dtype):
    assert convolution_paths(backend, case, dtype) == FUSED


@on_an_npu
@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        (layer((1, 56, 3, 3)), None),  # The mock has the fewest cores, and the limit leaves a margin.
        (layer((1, 48, 3, 3)), "enough channels"),
        (layer((1, 68, 3, 3)), "multiples of 8"),
        (layer((1, 2048, 1, 1)), "unified buffer"),
        (layer((1, 1408, 1, 1), kernel_size=7, padding=3), "65535 terms"),
        (layer((1, 64, 1, 1022), kernel_size=1), None),
        (layer((1, 128, 3, 3), offset_groups=2), "an offset of shape"),
    ],
)
def test_a_convolution_past_a_limit_takes_the_next_path(mock_npu, backend, case, refusal):
    assert convolution_paths(backend, case) == ["portable"] * 2
    if refusal is not None:
        sample = draw(OPERATORS["deform_conv2d"], case, torch.float32, 0).on(backend.device)
        with pytest.raises(RuntimeError, match=refusal):
            torch_npu.forward(*sample.call().tensors, case.options)


@on_an_npu
def test_the_vendors_backward_serves_neither_a_closed_border_nor_deterministic_mode(mock_npu, backend):
    for each in layer(offsets=layers._edges, open_border=False), layer().replace(deterministic=True):
        assert convolution_paths(backend, each) == ["vendor_torch_npu", "portable"]


@on_an_npu
@pytest.mark.parametrize(("chip", "fused"), [("910A", False), ("910B", True), ("A3", True), ("950", False)])
def test_only_some_chips_get_torch_npus_convolution(mock_npu, monkeypatch, chip, fused):
    monkeypatch.setattr(mock_npu.state, "soc", getattr(mock_npu, f"ASCEND_{chip}"))
    assert convolution_paths(started(npu.Npu), layer()).count("vendor_torch_npu") == 2 * fused


@on_an_npu
def test_torch_npus_convolution_gives_way_during_a_capture_alone(mock_npu, backend, monkeypatch):
    for capturing in False, True, False:
        monkeypatch.setattr(mock_npu.state, "capturing", capturing)
        assert convolution_paths(backend, layer()) == (["portable"] * 2 if capturing else FUSED)


@on_an_npu
def test_a_convolution_that_swaps_x_and_y_is_found_even_by_a_new_layer(mock_npu, device, monkeypatch):
    monkeypatch.delenv("ACCELOPS_STRICT")
    columns = mock_npu.npu_deformable._columns

    def swapped(input, offset, *geometry):
        dx, dy, mask = offset.chunk(3, 1)
        return columns(input, torch.cat([dy, dx, mask], 1), *geometry)

    monkeypatch.setattr(mock_npu.npu_deformable, "_columns", swapped)
    inputs = torch.ones(1, 64, 3, 3), torch.zeros(1, 18, 1, 1), torch.ones(1, 64, 3, 3)
    with backends.using(started(npu.Npu)), pytest.warns(RuntimeWarning, match="torch_npu kernel .* differs"):
        assert accelops.deform_conv2d(*(each.to(device) for each in inputs)).cpu() == 64 * 9


REAL_CONVOLUTION = """
import inspect, torch, torch_npu, npu_deformable
from accelops.ops._deform_conv2d.torch_npu import _Geometry

for name, results in ("npu_deformable_conv2d", 2), ("npu_deformable_conv2dbk", 4):
    assert callable(getattr(torch_npu, name))
    schema = getattr(torch.ops.npu, name).default._schema
    real = {each.name: each.default_value for each in schema.arguments}
    mocked = inspect.signature(getattr(npu_deformable, name)).parameters
    assert [*real] == [*mocked] and [*real][-7:] == [*_Geometry._fields] and len(schema.returns) == results, schema
    assert all(real[each] == mocked[each].default for each in [*real][-3:]), schema
print("same")
"""


@needs("CANN_STUBS", "npu-mock")
def test_the_real_torch_npu_has_the_mocks_convolution_and_mx_driving_hides_none_of_its_operators():
    wheel = os.environ["TORCH_NPU_WHEEL"]
    environment = {"PYTHONPATH": f"{wheel}:{ROOT / 'ci'}", "LD_LIBRARY_PATH": os.environ["CANN_STUBS"]}
    process = python("-c", REAL_CONVOLUTION, TORCH_DEVICE_BACKEND_AUTOLOAD="0", **environment)
    assert "same" in process.stdout, process.stderr[-3000:]
    theirs = {path.stem for path in Path(wheel, "mx_driving").rglob("kernel/config/*/*.json")}
    assert "deformable_conv2d" in theirs
    assert not theirs & {"deformable_offsets", "deformable_offsets_grad", "conv2d"}


REAL = """
import sys, torch, torch_npu
from accelops.ops._ms_deform_attn.mx_driving import _library

is_available = torch.cuda.is_available
library = _library()
assert "mx_driving" not in sys.modules and torch.cuda.is_available is is_available
for call, tensors in (library.multi_scale_deformable_attn, 5), (library.multi_scale_deformable_attn_backward, 6):
    assert call.__doc__.partition("->")[0].count("torch.Tensor") == tensors, call.__doc__

binary = open(library.__file__, "rb").read()
for limit in (
    b"The number of embedding dimensions should be less than or equal to 256",
    b"The product of the number of levels and the number of points should be less than or equal to 64",
    b"value_spatial_shapes: int32 tensor expected",
    b"value: float16 or float32 tensor expected",
):
    assert limit in binary, limit
print("loaded")
"""


@needs("CANN_STUBS", "npu-mock")
def test_the_real_mx_driving_loads_alone_and_has_the_mocks_signatures_and_limits():
    """It is built for an older torch, whose tensors it misreads, so it cannot be called here."""
    environment = {"PYTHONPATH": os.environ["TORCH_NPU_WHEEL"], "LD_LIBRARY_PATH": os.environ["CANN_STUBS"]}
    process = python("-c", REAL, TORCH_DEVICE_BACKEND_AUTOLOAD="0", **environment)
    assert "loaded" in process.stdout, process.stderr[-3000:]
