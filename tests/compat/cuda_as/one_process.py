"""Code that is written for a GPU. `test_cuda_as.py` runs it under `accelops run --cuda-as`, and reads each verdict."""

import copy
import io
import json
import pickle
import sys
import threading
import traceback
import warnings
import zipfile

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import accelops


def shares(a, b):
    return a.data_ptr() == b.data_ptr()


class Doubled(torch.autograd.Function):
    """It asks for a GPU in both passes, as the wrapper of an extension does."""

    @staticmethod
    def forward(ctx, x):
        assert x.is_cuda
        return x * torch.full([1], 2, device=x.device)

    @staticmethod
    def backward(ctx, grad):
        assert grad.device.type == "cuda"
        return grad * torch.full([1], 2, device="cuda")


def check_every_spelling_of_the_device_gives_the_same_tensor():
    x = torch.arange(3.0)
    made = [x.cuda(), x.cuda(0), x.to("cuda"), x.to(0), x.to(device="cuda:0"), x.type(torch.cuda.FloatTensor)]
    made += [x.type("torch.cuda.FloatTensor"), torch.cuda.FloatTensor([0, 1, 2]), x.to("cuda", non_blocking=True)]
    for device in "cuda", "cuda:0", 0, torch.device("cuda"), x.cuda().device:
        made += [torch.arange(3.0, device=device), torch.as_tensor(x, device=device), torch.asarray(x, device=device)]
        made += [x.new_tensor([0, 1, 2], device=device), x + torch.zeros_like(x, device=device)]
    made += [torch.ops.aten.arange(3.0, device=torch.device("cuda"))]
    made += [x.type_as(made[0]), x.to(made[0]), made[0] * 1, torch.tensor(made[0])]
    for each in made:
        assert_close(each, x)
        assert not shares(each, x)
        assert (each.is_cuda, each.is_cpu, each.get_device(), each.type()) == (True, False, 0, "torch.cuda.FloatTensor")
        assert each.device == torch.device("cuda:0")
        assert isinstance(each, torch.cuda.FloatTensor)
        assert not isinstance(each, torch.cuda.LongTensor)
    assert x.to("cuda", torch.float64).dtype == torch.float64
    assert torch.empty(1, device="meta").device.type == "meta"


def check_a_tensor_that_the_program_put_on_the_host_says_so():
    x = torch.ones(2)
    for each in x, x[:1], x.cuda().cpu(), (x.cuda() * 2).to("cpu"), x.cuda().type_as(x), torch.from_numpy(x.numpy()):
        assert (each.device.type, each.is_cuda, each.type()) == ("cpu", False, "torch.FloatTensor")
        assert not isinstance(each, torch.cuda.FloatTensor)
    assert not x.cuda().type(torch.FloatTensor).is_cuda

    class Model(nn.Module):
        def forward(self, batch):
            return batch["x"].is_cuda

    assert nn.DataParallel(Model())({"x": x})


def check_a_gpus_attention_kernel_may_be_asked_for():
    x = torch.ones(1, 1, 2, 8, device="cuda")
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert_close(nn.functional.scaled_dot_product_attention(x, x, x), x)


def check_every_factory_of_this_torch_takes_the_device():
    for name in dir(torch):
        function = getattr(torch, name)
        if type(function) is type(len) and not name.startswith("_") and hasattr(torch.ops.aten, name):
            packet = getattr(torch.ops.aten, name)
            assert not any("Device? device" in str(getattr(packet, each)._schema) for each in packet.overloads()), name


def check_a_transfer_copies_and_a_move_to_the_same_side_does_not():
    x = torch.ones(3) * 2
    a = x.cuda().requires_grad_()
    assert a.is_leaf
    assert not x.requires_grad
    assert a.cuda() is a
    assert shares(a[:2].to(a.device), a)
    assert not shares(a.detach().cpu(), a)
    leaf = torch.ones(3, requires_grad=True)
    assert leaf.to("cpu") is leaf
    leaf.cuda().sum().backward()
    assert_close(leaf.grad, torch.ones(3))
    model = nn.Linear(2, 2).cuda()
    best = {name: value.cpu() for name, value in model.state_dict().items()}
    nn.init.zeros_(model.weight)
    assert best["weight"].any()


def check_modules_and_packed_sequences_move():
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2, device="cuda"), nn.BatchNorm1d(2))
    weight = model[1].weight
    assert model.cuda().to(0).to("cuda:0", torch.float64).cpu().to(device=0) is model
    assert model[1].weight is weight
    assert copy.deepcopy(model)(torch.ones(3, 5).double().cuda()).shape == (3, 2)
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 3)]).cuda()
    assert packed.is_cuda
    assert nn.LSTM(3, 4).cuda()(packed.to("cuda"))[0].data.shape == (2, 4)
    assert_close(nn.DataParallel(model[1], device_ids=[0])(weight), model[1](weight))


def check_the_default_device_may_be_the_gpu():
    with torch.device("cuda"):
        assert nn.Linear(2, 2)(torch.ones(2)).is_cuda
        assert torch.ones(2).is_cuda
    with torch.device("meta"):
        assert torch.ones(2).is_meta
    torch.set_default_device("cuda")
    assert torch.ones(2).device == torch.get_default_device()
    torch.set_default_device(None)
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    assert torch.ones(2).dtype == torch.float64
    torch.set_default_tensor_type(torch.FloatTensor)
    assert not torch.ones(2).is_cuda


def check_backward_passes_and_threads_see_the_gpu_and_torch_does_not():
    x = torch.ones(2, dtype=torch.float64, device="cuda", requires_grad=True)
    assert torch.autograd.gradcheck(Doubled.apply, x)
    for reentrant in True, False:
        checkpoint(lambda x: Doubled.apply(x).square(), x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [16, 16]
    for options in {}, {"foreach": True}, {"fused": True}:
        torch.optim.Adam([x], lr=0.25, **options).step()
    assert_close(x, torch.full_like(x, 0.25))
    assert_close(torch.func.vmap(torch.func.grad(lambda x: x.cuda().square()))(x), 2 * x)
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device="cuda").is_cuda))
    thread.start()
    thread.join()
    assert seen == [True]


def check_compiled_and_scripted_code_runs():
    def branch(x):
        return x + torch.ones(2, device="cuda") if x.is_cuda else x

    def padded(x):
        return torch.cat([x, torch.zeros(1, device=x.device), torch.tensor([1.0])])

    assert torch.compile(branch, fullgraph=True)(torch.ones(2).cuda()).tolist() == [2, 2]
    if hasattr(torch.jit, "script"):
        assert torch.jit.script(padded)(torch.ones(1).cuda()).tolist() == [1, 0, 1]
        assert torch.jit.trace(lambda x: x.cuda() * 2, torch.ones(1))(torch.ones(1)).item() == 2
    assert pickle.loads(pickle.dumps([torch.zeros, torch.Tensor.cuda])) == [torch.zeros, torch.Tensor.cuda]


def check_a_kernel_that_is_registered_for_cuda_is_the_one_that_runs():
    @torch.library.custom_op("program::which", mutates_args=(), device_types="cuda")
    def which(x: torch.Tensor) -> torch.Tensor:
        return torch.ones(1, device=x.device)

    which.register_kernel("cpu")(lambda x: torch.zeros(1))
    assert which(torch.ones(1).cuda()).item() == 1


def check_seeds_and_generators_repeat():
    torch.cuda.manual_seed_all(1)
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device="cuda")
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[0]):
        assert_close(torch.rand(3, device="cuda"), first)
    assert_close(torch.rand(3, device="cuda"), first)
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert_close(torch.rand(3, device="cuda", generator=generator), first)
    torch.cuda.set_rng_state(torch.tensor([7, 0]).view(torch.uint8))  # This is a real GPU's.
    assert torch.cuda.initial_seed() == 7


def check_a_checkpoint_from_a_gpu_loads():
    torch.save({"x": torch.arange(3).cuda()}, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(from_gpu := io.BytesIO(), "w") as target:
        assert b"cuda" not in saved.getvalue()
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:3"))
    assert b"cuda:3" in from_gpu.getvalue()
    for location in None, "cuda", torch.device("cuda:0"), {"cuda:3": "cuda:0"}, lambda storage, _: storage.cuda(0):
        assert torch.load(io.BytesIO(from_gpu.getvalue()), map_location=location)["x"].tolist() == [0, 1, 2]


def check_pinned_memory_and_workers():
    assert torch.ones(2).pin_memory().is_pinned()
    assert torch.ones(2, pin_memory=True).is_pinned()
    assert not torch.ones(2).is_pinned()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pin_memory")
        batches = DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True)
        assert [batch.cuda(non_blocking=True).tolist() for batch in batches] == [[0, 1], [2, 3]]


def check_the_device_describes_itself():
    torch.cuda.set_device(0)
    with torch.cuda.device(0):
        assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()) == (True, 1, 0)
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert "--cuda-as" in torch.cuda.get_device_name(0)
    assert torch.cuda.get_device_capability()[0] == torch.cuda.get_device_properties("cuda").major
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    assert torch.cuda.mem_get_info()[0] > 0
    assert int(torch.version.cuda.split(".")[0]) >= 12


def check_streams_and_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    side = torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(side), torch.cuda.nvtx.range("work"):
        assert torch.cuda.current_stream() == side
        torch.ones(2).cuda().record_stream(side)
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side
    torch.cuda.current_stream().wait_stream(side)
    with pytest.raises(RuntimeError, match="record both"):
        start.elapsed_time(end)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0


def check_autocast_has_cudas_dtypes():
    x = torch.full([2, 2], 150.0, device="cuda")
    for region in torch.cuda.amp.autocast(), torch.autocast("cuda"), torch.amp.autocast(device_type=x.device.type):
        with region:
            assert torch.is_autocast_enabled()
            product = x @ x
            assert product.dtype == torch.mv(product, x[0]).dtype == torch.float16
            assert product.sum().item() == 4 * product[0, 0].item()  # That is beyond float16.
            assert product.softmax(0).dtype == product.pow(2).dtype == torch.dot(product[0], x[0]).dtype == x.dtype
            with torch.cuda.amp.autocast(enabled=False):
                assert (x @ x).dtype == torch.float32
        assert not torch.is_autocast_enabled()
    with torch.autocast("cuda", torch.bfloat16):
        assert (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16


def check_custom_fwd_casts():
    class Square(torch.autograd.Function):
        @staticmethod
        @torch.cuda.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            assert not torch.is_autocast_enabled()
            return grad

    with torch.autocast("cuda"):
        output = Square.apply(torch.ones(2, 2, device="cuda").half().requires_grad_())
        output.sum().backward()
    assert output.dtype == torch.float32


def check_the_scaler_scales_and_skips_an_overflow():
    for scaler in torch.cuda.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.GradScaler():
        weight = torch.ones(1, 1, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.25)
        for expected in 1, 1, 0.5:  # The gradient is twice the scale, which overflows float16 until that is 16384.
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = (weight @ weight).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            assert weight.item() == expected
        assert scaler.get_scale() == 16384


def check_our_operators_and_stand_ins_use_the_backend():
    from spatial_correlation_sampler import spatial_correlation_sample

    assert accelops.backend().name == sys.argv[1]
    x = torch.rand(1, 2, 3, 3).cuda()
    assert_close(spatial_correlation_sample(x, x).flatten(), x.square().sum(1).flatten())


def check_what_cannot_be_imitated_is_refused():
    torch.cuda.set_device(0)
    for attempt, text in [
        (torch.cuda.CUDAGraph, "CUDA graphs"),
        (lambda: torch.ones(1).to("cuda:1"), "several devices"),
        (lambda: nn.DataParallel(nn.ReLU(), [0, 1]), "several devices"),
        (torch.cuda.cudart, "this use of CUDA"),
        (lambda: torch.UntypedStorage(1, device="cuda"), "this use of CUDA"),
    ]:
        with pytest.raises(NotImplementedError, match=f"--cuda-as cannot imitate {text}"):
            attempt()


CHECKS = {name: check for name, check in globals().items() if name.startswith("check_")}

if __name__ == "__main__":
    verdicts = {}
    for name, check in CHECKS.items():
        try:
            verdicts[name] = check()
        except (Exception, pytest.fail.Exception):
            verdicts[name] = traceback.format_exc()
    print(json.dumps(verdicts))
