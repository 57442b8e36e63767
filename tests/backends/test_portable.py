"""What is particular to the portable kernels: chunks, few calls, and no waiting for the host."""

import sys
from functools import lru_cache, partial
from itertools import product
from unittest import mock

import pytest
import torch
from samples import OPERATORS, ROOT, SMALL_CASES, all_operands, assert_agrees, named, results, sample, saved_results
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accelops
from accelops._benchmark.measure import aten_calls, peak_bytes
from accelops._benchmark.rows import ACCELERATOR_BATCH, Bench
from accelops._benchmark.rows import work as timed_work
from accelops._core.audit import audit as audited
from accelops._core.checks import make_plan
from accelops._core.execution import execute
from accelops._core.signature import Call
from accelops.extend import _chunks, chunks
from accelops.ops._correlation.cases import case as correlation_case
from accelops.testing._parity import dtype_name
from accelops.testing._sample import draw

sys.path.append(str(ROOT))
from ci import npu_views

pytestmark = pytest.mark.accel("portable")

MOST_CALLS = {"forward": 40, "inference": 40, "backward": 60}
WITH_KERNELS = {
    name: op for name, op in OPERATORS.items() if any(each.declares("portable") for each in (op, *op.parts))
}
CONVOLUTIONS = "depthwise_conv2d", "conv2d_gradfix"  # The device's library computes them, as it does their peers.
ROWS = [(op, row) for op in OPERATORS.values() for row in op.suite.rows]
CPU_ROWS = [(op, row) for op, row in ROWS if row.on_cpu]
EACH_PRECISION = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)


def bound_chunks(monkeypatch, bound):
    monkeypatch.setattr(_chunks, "CPU_BYTES", bound)
    monkeypatch.setattr(_chunks, "CPU_PIECE_BYTES", (bound, bound))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("full"), RuntimeError("MPS backend out of memory")], ids=repr)
def test_a_call_that_runs_out_of_memory_is_made_again_in_small_chunks(backend, monkeypatch, error):
    operator, bags, refused = OPERATORS["dcnv3"], torch.nn.functional.embedding_bag, []

    def within_memory(rows, *args, **kwargs):
        if rows.numel() > 2000:
            refused.append(rows.numel())
            raise error
        return bags(rows, *args, **kwargs)

    monkeypatch.setattr(_chunks, "CPU_BYTES", 30_000)
    monkeypatch.setattr(torch.nn.functional, "embedding_bag", within_memory)
    assert_agrees(backend, operator, named(operator, "plain-exact"), torch.float32)
    assert refused


@pytest.mark.parametrize("name", [name for name in WITH_KERNELS if name not in CONVOLUTIONS])
@pytest.mark.parametrize("bound", [pytest.param(30_000, marks=pytest.mark.slow), 300_000])
def test_any_chunking_gives_the_exact_result(backend, name, monkeypatch, bound):
    bound_chunks(monkeypatch, bound)
    operator = OPERATORS[name]
    for case in (case for op, case in SMALL_CASES if op is operator and case.exact and "many" not in case.name):
        assert_agrees(backend, operator, case, torch.bfloat16)


@pytest.mark.parametrize("name", [name for name in WITH_KERNELS if name != "flow_lookup"])
def test_temporaries_do_not_grow_with_the_batch_beyond_the_bound(backend, name, monkeypatch):
    """The lookup is left out, since it prepares the pyramid of the whole batch."""

    def temporaries(batch):
        call, grad_output, inputs = sample(operator, dtype=torch.bfloat16, extent=(batch, 16, 32, 32))
        peak = peak_bytes(lambda: results(call, grad_output, inputs), backend.device)
        saved = saved_results(operator, all_operands(operator, inputs), operator.suite.tiny.case.options)
        return peak - sum(tensor.nbytes for tensor in (grad_output, *inputs, *saved))

    operator = OPERATORS[name]
    bound_chunks(monkeypatch, 2**20)
    assert temporaries(batch=32) <= max(1.25 * temporaries(batch=8), 2**20)


def test_a_window_of_thousands_of_displacements(backend):
    case = correlation_case("far", (1, 2, 3, 150), patch_size=(2, 141), kernel_size=(1, 2))
    assert_agrees(backend, OPERATORS["correlation"], case.replace(exact=True), torch.float16)


@pytest.mark.parametrize(("steps", "taps"), [(8, 16384), (300, 601)])
def test_many_taps_take_no_memory_in_their_square(backend, steps, taps):
    def call(input, weight):
        return accelops.dynamic_conv1d(input, weight, taps // 2)

    grad_output, *inputs = (torch.randint(-3, 4, (steps, 1, *last)).float() for last in ([4], [4], [1, taps]))
    assert peak_bytes(lambda: results(call, grad_output, inputs), backend.device) <= _chunks.CPU_BYTES
    actual = results(call, grad_output, inputs)
    with accelops.use_backend("cpu"):
        assert all(map(torch.equal, actual, results(call, grad_output, inputs)))


@pytest.mark.parametrize("pieces", [1, 2, 3, 5, 6, 13, 1000])
def test_a_kernel_gets_no_more_pieces_than_it_asks_for(backend, pieces):
    boxes = list(chunks(torch.ones(1), sizes=(4, 3, 10), units=(1, 1, 2), cost=2**18, pieces=pieces))
    assert min(pieces, 60) / 2 < len(boxes) <= pieces
    assert sorted(each for box in boxes for each in product(*box)) == list(product(range(4), range(3), range(10)))


def test_pieces_are_neither_tiny_nor_huge(backend):
    assert len(list(chunks(torch.ones(1), sizes=(100,), units=(1,), cost=100, pieces=4))) == 1
    assert len(list(chunks(torch.ones(1), sizes=(100,), units=(1,), cost=2**26, pieces=4))) == 50
    with pytest.raises(ValueError, match="pieces is 0"):
        chunks(torch.ones(1), sizes=(100,), units=(1,), cost=100, pieces=0)


@lru_cache(maxsize=1)
def one_sample(operator, row):
    return draw(operator, row.replace(extent=row.extent._replace(batch=1), exact=True), torch.float32, 0)


def repeated(operator, row, dtype, device, copies=1):
    """The row's batch as copies of one sample, since drawing all of it would take longer than the calls."""
    one = one_sample(operator, row).map(lambda tensor: tensor.to(device))
    kept = {slot.name: one.operands.get(slot.name) for slot in one.slots if row.mixed and slot.precise}
    one = one.map(lambda tensor: tensor.to(dtype))
    one.operands.update({name: tensor for name, tensor in kept.items() if tensor is not None})
    with mock.patch("accelops._benchmark.rows.draw", return_value=one):
        return Bench(operator, row, dtype, torch.device(device), seed=0).sample(row, copies=row.extent.batch * copies)


def passes(drawn, detached=("coords",)):
    """One call forward and one backward, without the dispatcher, which would only infer the shapes of meta tensors.

    The lookup's rows detach `coords`, as RAFT does.
    """
    operands = drawn.call().tensors
    saved = execute(drawn.plan(), operands)[len(drawn.grads) :] if drawn.operator.signature.saved else []
    with_grads = drawn.operator.signature.joined([*drawn.grads.values(), *saved], operands)
    needs = tuple(slot.name not in detached for slot in drawn.slots)
    backward = make_plan(drawn.operator, Call(with_grads, drawn.case.options, drawn.lengths, needs))
    return {
        **({"inference": partial(execute, drawn.plan().unrecorded, operands)} if saved else {}),
        "forward": partial(execute, drawn.plan(), operands),
        "backward": partial(execute, backward, with_grads),
    }


class Stalls(TorchDispatchMode):
    """It notes the calls that would wait for the host or run on an Ascend's AI CPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        self.found += [f"{op}: {fault}" for fault in npu_views.slow_writes(op, args, kwargs)]
        try:
            results = op(*args, **kwargs)
        except (RuntimeError, NotImplementedError) as error:
            raise AssertionError(f"{op} needs values on the host, or fails: {error}") from error
        tensors = [each for each in tree_leaves((args, kwargs, results)) if torch.is_tensor(each) and each.dim()]
        if len({each.device for each in tensors}) > 1:
            self.found.append(f"{op}: it copies from the host")
        return results


def assert_lean(work, most_calls):
    with Stalls() as stalls:
        work()
    assert not stalls.found, "\n".join(stalls.found)
    calls = aten_calls(work)
    assert 0 < calls <= most_calls, f"{calls} calls"


@EACH_PRECISION
@pytest.mark.parametrize(("operator", "row"), ROWS, ids=lambda each: each.name)
def test_every_row_is_lean_on_an_accelerator(backend, monkeypatch, operator, row, dtype):
    """A kernel must give meta tensors the form that an NPU gets."""
    monkeypatch.setattr(backend, "has_channels_last", False)
    for copies in 1, ACCELERATOR_BATCH:
        for name, work in passes(repeated(operator, row, dtype, "meta", copies)).items():
            assert_lean(work, MOST_CALLS[name])


def cpu_cell(operator, row, dtype):
    """A half type takes the most calls. The others, and the convolutions' few long calls, wait for the slow run."""
    marks = [pytest.mark.slow] if dtype == torch.float32 or operator.name in CONVOLUTIONS else []
    return pytest.param(operator, row, dtype, marks=marks, id=f"{operator.name}-{row.name}-{dtype_name(dtype)}")


@pytest.mark.parametrize(
    ("operator", "row", "dtype"),
    [cpu_cell(*each, dtype) for each in CPU_ROWS for dtype in (torch.float32, torch.bfloat16)],
)
def test_every_row_takes_few_calls_on_the_cpu(backend, operator, row, dtype):
    """Its chunks are smaller, and a kernel may have a form for it alone."""
    for name, work in passes(repeated(operator, row, dtype, "cpu")).items():
        calls = aten_calls(work)
        assert 0 < calls <= MOST_CALLS[name], f"{calls} calls {name}"


@pytest.mark.slow
@EACH_PRECISION
@pytest.mark.parametrize(
    ("operator", "row"), [each for each in CPU_ROWS if each[0].name not in CONVOLUTIONS], ids=lambda each: each.name
)
def test_no_row_takes_more_memory_than_its_eager_peer(backend, operator, row, dtype):
    bench = Bench(operator, row, dtype, backend.device, seed=0)
    drawn = bench.sample(row)
    for name in "forward", "forward+backward":
        ours, peer = bench.ours(drawn, name), timed_work(operator.suite.peers[0].run, drawn, name)
        if name == "forward" and operator.signature.saved:  # Under the profiler, a call would compute those too.
            ours = passes(drawn)["inference"]
        # The peer is then one convolution in the half type, with no temporaries but a copy of its small result.
        slack = 1.4 if (operator.name, row.name, dtype, name) == ("upfirdn2d", "down", torch.bfloat16, "forward") else 1
        assert peak_bytes(ours, backend.device) <= slack * peak_bytes(peer, backend.device), name


INDEX = torch.tensor([1, 0])
COUNTS = {
    "views and an allocation": (0, lambda x: (x.mT[1:].unfold(1, 2, 1), x.flatten(), x.float(), torch.empty_like(x))),
    "zeros": (1, torch.zeros_like),
    "padding": (1, lambda x: torch.nn.functional.pad(x, (1, 1))),
    "a cast": (1, lambda x: x.half()),
    "a product": (1, lambda x: x[0] @ x[1]),
    "both copies inside matmul": (3, lambda x: x[:, :2] @ x[:, 1:]),
    "both copies inside einsum": (3, lambda x: torch.einsum("abcd,ebfd->acef", x, x)),
    "a dense copy inside index_select": (2, lambda x: x.mT.index_select(1, INDEX)),
}


@pytest.mark.parametrize("case", COUNTS)
def test_the_count_has_hidden_copies_and_no_views(backend, case):
    expected, call = COUNTS[case]
    assert aten_calls(partial(call, torch.ones(2, 3, 8, 8))) == expected


PLANTED = {
    "41 calls": ("41 calls", lambda x: [x + 1 for _ in range(41)]),
    "a copy in a reshape": ("41 calls", lambda x: [x.mT.reshape(-1) for _ in range(41)]),
    "item": ("on the host", lambda x: x.sum().item()),
    "a branch": ("on the host", lambda x: bool(x.any())),
    "a mask": ("on the host", lambda x: x[x > 0]),
    "to the host": ("on the host", lambda x: x.cpu()),
    "from the host": ("from the host", lambda x: torch.arange(3).to(x.device)),
    "a box": ("AI CPU", lambda x: x[:, 1:, 1:].copy_(x[:, :-1, :-1] + 1)),
    "a sum into a box": ("AI CPU", lambda x: x[:, 1:, 1:].add_(1)),
    "out": ("AI CPU", lambda x: torch.neg(x[:, 1:, 1:], out=torch.empty_like(x)[:, 1:, 1:])),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_kernel_that_is_not_lean_fails(backend, fault):
    message, kernel = PLANTED[fault]
    with pytest.raises(AssertionError, match=message):
        assert_lean(partial(kernel, torch.empty(3, 5, 7, device="meta")), MOST_CALLS["forward"])


VIEWS = {
    "dense": (True, lambda x: x),
    "dense in another order": (True, lambda x: x.permute(4, 0, 2, 1, 3)),
    "short runs, evenly spaced": (True, lambda x: x[..., :3]),
    "single elements, evenly spaced": (True, lambda x: x[..., ::2]),
    "spaced runs in another order": (False, lambda x: x[..., :3].transpose(0, 1)),
    "short runs on two levels": (False, lambda x: x[..., :3, :31]),
    "long runs on two levels": (True, lambda x: x[..., :3, :32]),
    "long runs on three levels": (True, lambda x: x[:, :, :3, :3, :32]),
    "long runs on four levels": (False, lambda x: x[:, :3, :3, :3, :32]),
    "an axis of size 1 that adds a level": (False, lambda x: x[..., :1, :3]),
    "the same without that axis": (True, lambda x: x[..., 0, :3]),
    "runs that overlap": (False, lambda x: x.flatten().unfold(0, 64, 32)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_the_views_that_ascend_writes_on_its_core(backend, view):
    expected, taken = VIEWS[view]
    tensor = taken(torch.empty(4, 4, 4, 4, 40))
    assert npu_views.stays_on_the_core(tensor.shape, tensor.stride()) == expected


def test_a_lowered_matmul_is_declared(backend):
    torch.set_float32_matmul_precision("medium")
    try:
        with audited() as audit:
            accelops.correlation(*torch.ones(2, 1, 2, 3, 3))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert audit.kernels == ["portable:vendor_correlation"]
