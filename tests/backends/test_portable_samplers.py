"""What the cases of `verify` and the benchmark's rows cannot ask of the portable bilinear sampler."""

import math

import pytest
import torch
from samples import OPERATORS, assert_agrees, drawn, named, python, results_on
from test_portable import MOST_CALLS, assert_lean, bound_chunks, passes, repeated

from accelops._benchmark.measure import peak_bytes
from accelops._benchmark.rows import ACCELERATOR_BATCH
from accelops._core.audit import audit as audited
from accelops._core.signature import Call
from accelops.ops import _deform_columns, _taps
from accelops.ops._dcnv3.cases import case as dcnv3_case
from accelops.ops._dcnv4.cases import packed
from accelops.ops._flow_lookup.cases import case as lookup_case
from accelops.ops._ms_deform_attn.cases import case as attention_case

pytestmark = pytest.mark.accel("portable")

WITH_OPTIONS = dcnv3_case("options", (8, 64, 56, 56), groups=4, offset_scale=2.0, remove_center=True)
LEVELS = [(32, 32), (16, 16), (8, 8), (4, 4), (2, 2)]
UNLIKE_THE_ROWS = {
    "dcnv3": WITH_OPTIONS,
    "dcnv4": packed(WITH_OPTIONS),
    "ms_deform_attn": attention_case("shapes-on-the-device", (2, 1364, 8, 32), LEVELS, on_device=True),
}


@pytest.fixture(params=["bags", "gathers"])
def form(request, monkeypatch):
    """The CPU's form of the products, and then an accelerator's."""
    monkeypatch.setattr(_taps, "has_bags", lambda tensor: request.param == "bags")


@pytest.mark.parametrize("name", UNLIKE_THE_ROWS)
def test_options_and_shapes_on_the_device_are_lean_too(backend, name):
    sample = repeated(OPERATORS[name], UNLIKE_THE_ROWS[name], torch.bfloat16, "meta", ACCELERATOR_BATCH)
    for direction, work in passes(sample).items():
        assert_lean(work, MOST_CALLS[direction])


@pytest.mark.parametrize("int32_rows", [2**30, 0], ids=["int32", "int64"])
@pytest.mark.parametrize("name", [*UNLIKE_THE_ROWS, "flow_lookup", "deform_conv2d", "softsplat"])
def test_each_form_is_exact_with_either_type_of_index(backend, form, monkeypatch, name, int32_rows):
    monkeypatch.setattr(_taps, "_INT32_ROWS", int32_rows)
    assert_agrees(backend, OPERATORS[name], named(OPERATORS[name], "edges-exact"), torch.float32)


@pytest.mark.parametrize("name", ["dcnv3", "ms_deform_attn"])
def test_a_tap_that_does_not_count_reads_no_pixel(backend, form, name):
    operator = OPERATORS[name]
    case = named(operator, "plain")
    grad, maps, pairs, mask = drawn(operator, case, torch.float32, seed=0)
    maps.fill_(math.nan)
    wild = torch.tensor([math.nan, math.inf, -math.inf, 3e38, -3e38, 2.0**24, -100])
    pairs.view(-1)[::2] = wild.repeat(pairs.numel())[: pairs.numel() // 2]
    for result in results_on(backend, operator, [grad, maps, pairs, mask], case.options):
        assert not result.any()


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("dcnv3", dcnv3_case("many-maps", (12, 32, 24, 24), groups=2)),
        ("ms_deform_attn", attention_case("one-map", (1, 12000, 1, 16), LEVELS[2:])),
    ],
)
def test_temporaries_stay_within_twice_the_bound_of_a_piece(backend, form, monkeypatch, name, case):
    """The taps of a box take up to the bound, and so do the rows that a piece of them gathers."""
    bound = 1 << 20
    bound_chunks(monkeypatch, bound)
    tensors = drawn(OPERATORS[name], case, torch.float32, seed=0)
    peak = peak_bytes(lambda: results_on(backend, OPERATORS[name], tensors, case.options), backend.device)
    assert peak - sum(tensor.nbytes for tensor in tensors) <= 2 * bound


def test_a_lookup_stays_lean_with_the_gradient_of_its_coords(backend):
    operator = OPERATORS["flow_lookup"]
    sample = repeated(operator, operator.suite.rows[0], torch.bfloat16, "meta", ACCELERATOR_BATCH)
    assert_lean(passes(sample, detached=())["backward"], MOST_CALLS["backward"] + 15)


def test_a_lookup_never_holds_the_volume(backend, form):
    operator, case = OPERATORS["flow_lookup"], lookup_case("volume", (1, 4, 48, 48), num_levels=2, radius=1)
    tensors = drawn(operator, case, torch.float32, seed=0)
    volume = 48**2 * (48**2 + 24**2) * 4
    assert peak_bytes(lambda: results_on(backend, operator, tensors, case.options), backend.device) < volume / 2


@pytest.mark.parametrize("masked", [True, False])
def test_the_columns_alone_equal_their_definition(backend, form, masked):
    """A device that has no backend gets them in the tiles of the whole. `portable` itself never asks for them."""
    operator, options = _deform_columns.op, _deform_columns.Options((2, 3), (2, 1), origin=(3, -2), dilation=(1, 2))
    shapes = (3, 12, 2, 6, 5), (3, 2, 9, 6, 5), (3, 24, 3, 4), (3, 12, 3, 4)
    grad, input, offset, mask = (torch.randint(-8, 9, shape) / 4 for shape in shapes)
    operands, needs = [input, offset, mask if masked else None], (True, True, masked)
    with audited(True) as audit:
        found = [*operator.run(operands, options), *operator.run([grad, *operands], options, needs)]
    assert audit.kernels == ["portable:deform_columns", "portable:deform_columns_backward"]
    expected = operator.results(Call(operands, options), torch.float32)
    grads = operator.gradients(Call([grad, *operands], options, needs=needs), torch.float32)
    torch.testing.assert_close(found, [*expected, *grads], rtol=0, atol=0)


def test_the_sparse_tensors_inside_give_no_warning_and_work_in_inference_mode(backend):
    script = """
import torch, accelops, warnings
warnings.simplefilter("error")
with torch.inference_mode(), torch.sparse.check_sparse_tensor_invariants():
    print(accelops.flow_lookup(*torch.ones(2, 1, 4, 6, 6), torch.zeros(1, 2, 6, 6), 1, 1).sum().item())
"""
    process = python("-c", script, ACCELOPS_BACKEND="portable")
    assert process.stdout.strip() == str(36 * 4 * 2.0), process.stderr
