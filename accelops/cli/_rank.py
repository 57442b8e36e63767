"""This process's place in a job, from its launcher's variables."""

import os
from typing import NamedTuple

# For each launcher: the rank, the number of ranks, the node's index, and the parts of the job's name.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "GROUP_RANK", "TORCHELASTIC_RUN_ID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "", "PMIX_NAMESPACE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NODEID", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    ("PMI_RANK", "PMI_SIZE", "", "PBS_JOBID"),
)


class Place(NamedTuple):
    rank: int = 0
    ranks: int = 1
    node_index: int = 0  # tells apart the nodes of one job, even if they share a name
    job: str = ""


def place() -> Place:
    for rank, ranks, node, *job in _LAUNCHERS:
        if os.environ.get(rank, "").isdecimal():
            index = _number(node, _number(rank)) if node else 0
            return Place(_number(rank), _number(ranks, 1), index, ".".join(filter(None, map(os.environ.get, job))))
    return Place()


def under_torchrun() -> bool:
    """It calls `setsid` for each worker. What a worker starts has the same variables, but no peers to meet."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid()


def _number(variable: str, default: int = 0) -> int:
    return int(os.environ.get(variable) or default)
