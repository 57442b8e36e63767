"""What is particular to the GPU kernels. Streams, graphs and devices need hardware; the rest runs emulated too."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from samples import (
    EACH_DTYPE,
    OPERATORS,
    SMALL_CASES,
    assert_agrees_flipped,
    drawn,
    floating,
    is_composite,
    leaves,
    named,
    placed,
    plan_of,
    python,
    results,
    results_on,
    sample,
)

import accelops
from accelops._core.audit import audit as audited
from accelops.testing._parity import Trial, determinism
from accelops_backends.runtime import _layouts, _nvidia

pytestmark = pytest.mark.accel("cuda*", "rocm*")
on_hardware = pytest.mark.accel("cuda", "rocm")


def same_bits(runs):
    first, *others = runs
    return all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(**EACH_DTYPE)
def test_deterministic_mode_gives_the_same_bits_on_every_run(device, operator, dtype, deterministic):
    each = sample(operator, device, dtype, extent=(3, 16, 20, 12))
    assert same_bits(results(*each) for _ in range(4))


def test_only_deterministic_mode_keeps_colliding_taps_in_order(backend):
    operator = OPERATORS["dcnv3"]
    case = named(operator, "collisions")
    case = case if backend.execution == "emulated" else case.replace(extent=case.extent._replace(batch=64))
    tensors = [tensor.to(backend.device) for tensor in drawn(operator, case, torch.float32, 0)]
    for wanted in False, True:
        with determinism(wanted):
            assert same_bits(results_on(backend, operator, tensors, case.options) for _ in range(6)) == wanted


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [256, 2], ids=["vectors", "scalars"])
def test_every_half_value_is_read_and_rounded_as_torch_does(device, dtype, width):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, -1, width).to(device)
    for factor in 1, 1.5, 1.0078125, 3 * 2.0**-11, 255:
        actual = accelops.dynamic_conv1d(
            values, torch.full((*values.shape[:2], 2, 1), factor).to(device, torch.float32), 0
        )
        torch.testing.assert_close(actual, (values.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_workspace_is_at_most_the_inputs_in_float32_and_two_words_for_a_sorted_tap(backend, monkeypatch):
    library, used = backend.library(backend.device), []

    def launch(plan, *arguments, original=library.launch, **named):
        call = original(plan, *arguments, **named)
        used.append((plan, call.workspace_bytes))
        return call

    monkeypatch.setattr(library, "launch", launch)
    for operator, case in SMALL_CASES:
        if case.exact and not is_composite(operator):
            tensors = placed(operator, case, drawn(operator, case, torch.float16, 0), backend.device)
            with determinism(case.deterministic):
                results_on(backend, operator, tensors, case.options)
            for plan, workspace in used:
                sizes = [math.prod(spec.shape) for spec in plan.inputs if spec]
                words = 2 * floating(tensors)[-1].numel() if case.deterministic else 0
                assert workspace <= 4 * sum(sizes) + 8 * words, (plan.kernel, case.name)
            used.clear()


def test_an_input_that_no_gradient_reads_is_not_copied(device, monkeypatch):
    copied = []
    monkeypatch.setattr(_layouts, "_dense", lambda tensor, layout: copied.append(tensor.shape) or tensor)
    input, weight = torch.ones(2, 3, 8, 8, device=device), torch.ones(3, 1, 3, 3, device=device)
    output = accelops.depthwise_conv2d(input.requires_grad_(), weight)
    copied.clear()
    output.backward(torch.ones_like(output))
    assert copied == [output.shape, weight.shape]


def copies(call, inputs):
    """Those of forward and backward, when the output's gradient has the output's layout."""
    grad_output = torch.ones_like(call(*inputs))
    results(call, grad_output, inputs)  # A first call may check the matrix units.
    with torch.autograd.profiler.profile() as profile:
        results(call, grad_output, inputs)
    return sum(event.name == "aten::copy_" for event in profile.function_events)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 16, 5, 8), (2, 1, 5, 8), (2, 16, 1, 1)], ids=str)
def test_a_channels_last_call_makes_no_copy(device, dtype, shape):
    """The last two shapes have both layouts. cuDNN would take a smaller kernel."""
    features = torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last).fill_(1)
    weight = features.new_ones(shape[1], 1, 9, 9)
    assert copies(accelops.correlation, [features, features]) == 0
    assert copies(partial(accelops.depthwise_conv2d, padding=4), [features, weight]) == 0
    assert copies(partial(accelops.upfirdn2d, f=features.new_ones(4, 4), padding=2), [features]) == 0


def test_a_misaligned_channels_last_input_is_copied_and_read_rightly(device):
    memory = torch.arange(1 + 2 * 5 * 8 * 16, dtype=torch.float32, device=device) % 7
    misaligned = memory[1:].view(2, 5, 8, 16).permute(0, 3, 1, 2)
    plain = misaligned.contiguous()
    assert copies(accelops.correlation, [misaligned, plain]) == 2
    assert torch.equal(accelops.correlation(misaligned, plain), accelops.correlation(plain, plain))


@pytest.mark.parametrize("kernel", [7, 9])
def test_channels_last_stays_with_cudnn_up_to_7x7_and_never_with_miopen(backend, kernel):
    input = torch.ones(1, 8, 9, 9, device=backend.device).to(memory_format=torch.channels_last)
    with audited() as audit:
        accelops.depthwise_conv2d(input, input.new_ones(8, 1, kernel, kernel))
    (ran,) = audit.kernels
    assert (":vendor_" in ran) == (kernel == 7 and backend.name.startswith("cuda"))


def test_a_failed_launch_raises_and_the_next_call_works(backend):
    operator = OPERATORS["correlation"]
    call, _, inputs = sample(operator, backend.device, torch.float32)
    expected = call(*inputs)
    plan = plan_of(operator, inputs, operator.suite.tiny.case.options)
    misaligned = inputs[0].new_empty(expected.numel() + 1)[1:]
    with pytest.raises(RuntimeError, match="correlation failed: a tensor does not start on a 16-byte boundary"):
        backend.library(backend.device).launch(plan, [*inputs, misaligned], stream=0)
    nowhere = replace(plan, device=torch.device(backend.device.type, 99))
    with pytest.raises(RuntimeError, match="correlation failed: invalid device"):
        backend.library(backend.device).launch(nowhere, [*inputs, expected.clone()], stream=0)
    assert torch.equal(call(*inputs), expected)


@on_hardware
def test_each_flipped_choice_agrees_with_the_reference(backend, operator):
    """test_emulator.py does this for the emulators, in every case."""
    cases = [case for case in operator.suite.cases if case.exact and not case.large]
    for case, dtype in itertools.product(cases, [torch.float32, torch.float16, torch.bfloat16]):
        trial = Trial(operator, case, dtype, 0)
        with backend.choosing() as met:
            trial.run(backend, backend.device)
        for name in met:
            assert_agrees_flipped(backend, trial, name)


@on_hardware
def test_kernels_wait_for_the_current_stream_and_no_other(device, operator, deterministic):
    call, grad_output, inputs = sample(operator, device, torch.float32, extent=(2, 16, 9, 12))
    expected, late = results(call, grad_output, inputs), [torch.zeros_like(tensor) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        results(call, grad_output, late)  # so that the allocator has memory for this stream, and need not wait for it
        torch.cuda._sleep(500_000_000)
        for target, tensor in zip(late, inputs, strict=True):
            target.copy_(tensor)
        actual = results(call, grad_output, late)
        assert not stream.query(), "something synchronised"
    stream.synchronize()
    assert same_bits([actual, expected])


@on_hardware
@pytest.mark.parametrize("ordered", [False, True], ids=["atomics", "deterministic"])
def test_a_captured_graph_replays_forward_and_backward(device, operator, ordered):
    call, grad_output, inputs = sample(operator, device, torch.float16, extent=(2, 16, 9, 12))
    inputs = leaves(inputs)
    with determinism(ordered):
        results(call, grad_output, inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = results(call, grad_output, inputs)
        for _ in range(2):
            for tensor in grad_output, *inputs:
                tensor.detach().copy_(torch.randint_like(tensor, -2, 3))
            graph.replay()
            torch.testing.assert_close(captured, results(call, grad_output, inputs))


@on_hardware
def test_shapes_on_the_device_cause_no_synchronisation(device):
    operator = OPERATORS["ms_deform_attn"]
    case = named(operator, "shapes-on-the-device")
    grad_output, *inputs, shapes = (tensor.to(device) for tensor in drawn(operator, case, torch.float32, 0))
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = results(
            lambda v, *taps: accelops.ms_deform_attn(v, shapes, *taps, case.options[0]), grad_output, inputs
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.isfinite().all() for tensor in actual)


@on_hardware
def test_a_call_runs_on_its_tensors_device_and_leaves_the_current_one(device, operator, deterministic):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, second = (results(*sample(operator, f"cuda:{index}")) for index in (0, 1))
    assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in second} == {1}
    torch.testing.assert_close(first, second, check_device=False)


@on_hardware
def test_import_selects_the_gpu_and_a_forked_child_can_use_it(backend):
    if backend.name == "cuda" and "Exclusive" in _nvidia._ask("compute_mode")[1]:
        pytest.skip("the GPU is in exclusive mode, and this process has it")
    script = f"""
import os, torch, accelops
assert accelops.backend().name == {backend.name!r}
if os.fork() == 0:
    ones = torch.ones(1, 3, 1, 1, device="cuda")
    os._exit(accelops.correlation(ones, ones, max_displacement=0).item() != 3)
assert os.wait()[1] == 0
"""
    process = python("-c", script)
    assert process.returncode == 0, process.stderr
