"""A small model of our layers, trained as users train."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import accelops


class Model(nn.Module):
    """Tells which way the second frame has moved."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Parameter(torch.randn(8, 2, 3, 3) / 4)
        self.depthwise = accelops.nn.DepthwiseConv2d(8, 3, padding=1)
        self.correlation = accelops.nn.Correlation(max_displacement=1)
        self.deformable = accelops.nn.DCNv3(9, group=3)
        self.dynamic = accelops.nn.DynamicconvLayer(9, 3, weight_softmax=True, num_heads=3)
        self.light = accelops.nn.LightconvLayer(9, 3, weight_softmax=True, num_heads=3)
        self.head = nn.Linear(9, 4)

    def forward(self, *frames):
        maps = [self.depthwise(accelops.conv2d_gradfix.conv2d(frame, self.stem, padding=1)) for frame in frames]
        volume = self.correlation(*maps).flatten(1, 2).permute(0, 2, 3, 1)
        steps = (volume + self.deformable(volume)).flatten(1, 2).transpose(0, 1)
        return self.head(self.light(self.dynamic(steps)).mean(0))


def batch(step, device="cpu"):
    first, labels = torch.randn(8, 2, 6, 6, generator=torch.Generator().manual_seed(step)), torch.arange(8) % 4
    second = torch.stack(
        [each.roll(1 - 2 * (int(way) % 2), 1 + int(way) // 2) for each, way in zip(first, labels, strict=True)]
    )
    return [each.to(device) for each in (first, second, labels)]


def descend(model, share):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(3):  # the first moves the offsets off zero
        first, second, labels = (each[share] for each in batch(step))
        optimizer.zero_grad()
        F.cross_entropy(model(first.double(), second.double()), labels).backward()
        optimizer.step()


def one_of_two(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)  # rank 0's weights must reach the other
    model = Model().double()
    descend(nn.parallel.DistributedDataParallel(model), slice(4 * rank, 4 * rank + 4))
    torch.save(model.state_dict(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_ddp_steps_on_two_processes_equal_those_on_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_of_two, (tmp_path,), nprocs=2)
    model = Model().double()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    descend(model, slice(None))
    assert not any(torch.equal(before[name], value) for name, value in model.state_dict().items())
    for rank in 0, 1:
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict(), rtol=1e-9, atol=1e-12)


def train(device, steps, checkpoint=None):
    model = Model().to(device)
    parts = model, torch.optim.Adam(model.parameters(), 0.02), torch.amp.GradScaler(device.type, init_scale=2.0**22)
    for part, state in zip(parts, checkpoint or [], strict=False):
        part.load_state_dict(state)
    _, optimizer, scaler = parts
    losses = []
    for step in steps:
        *frames, labels = batch(step, device)
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = F.cross_entropy(model(*frames), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    return losses, [part.state_dict() for part in parts]


@pytest.mark.accel("cpu", "cuda*", "rocm", "portable")
def test_it_converges_under_autocast_and_resumes_on_another_backend(backend, device, tmp_path):
    losses, checkpoint = train(device, range(20))
    assert checkpoint[2]["scale"] < 2**22  # so an overflow reached the scaler
    torch.save(checkpoint, tmp_path / "checkpoint.pt")
    onward, _ = train(device, range(20, 50), checkpoint)
    with accelops.use_backend("portable" if backend.name == "cpu" else "cpu"):
        resumed, _ = train(torch.device("cpu"), range(20, 50), torch.load(tmp_path / "checkpoint.pt", "cpu"))
    assert resumed[:3] == pytest.approx(onward[:3], rel=0.02)
    assert losses[0] > 1
    assert max(sum(onward[-10:]), sum(resumed[-10:])) / 10 < 0.1
