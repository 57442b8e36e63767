"""Two ranks train with NCCL and SyncBatchNorm, and must end where one process ends with the whole batch.

Under torchrun each process is a rank. Alone, it starts the ranks itself, and they meet in the file that it is given.
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close


def train(rank, init_method=None):
    torch.cuda.set_device(rank)
    assert dist.is_nccl_available()
    dist.init_process_group("nccl", init_method, rank=rank, world_size=2, device_id=torch.device("cuda", rank))
    torch.manual_seed(0)
    batch, target = torch.randn(5, 2, 4).double().to(rank), torch.randn(5, 3, 4).to(rank)
    assert batch.device == torch.device("cuda", rank)
    alone = nn.Sequential(nn.Conv1d(2, 3, 1, bias=False), nn.BatchNorm1d(3)).to(rank, torch.float64)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone), dist.new_group(backend="nccl"))
    model = nn.parallel.DistributedDataParallel(synced, device_ids=[rank], output_device=rank)
    (model(batch[rank::2]) * target[rank::2]).sum().backward()
    ((alone(batch) * target).sum() / 2).backward()
    assert_close([each.grad for each in synced.parameters()], [each.grad for each in alone.parameters()])
    assert_close(synced.state_dict(), alone.state_dict())
    ranks = torch.tensor([float(rank)], device="cuda")
    dist.all_reduce(ranks, dist.ReduceOp.AVG)
    assert ranks.item() == 0.5
    gathered = torch.empty(2, device="cuda")
    dist.all_gather_into_tensor(gathered, torch.tensor([float(rank)]).cuda())
    assert gathered.tolist() == [0, 1]
    dist.barrier(device_ids=[rank])
    dist.destroy_process_group()
    sys.stdout.write(f"rank {rank} of {torch.cuda.device_count()} agrees\n")


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        train(int(os.environ["LOCAL_RANK"]))
    else:
        torch.multiprocessing.spawn(train, [f"file://{sys.argv[1]}"], nprocs=torch.cuda.device_count())
