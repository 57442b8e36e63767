"""This process's place in a job, from its launcher's variables."""

import os
from typing import NamedTuple


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    ranks: str
    node_index: str
    job: tuple[str, ...]


# An inner launcher comes first: what mpiexec starts in a Slurm job inherits the SLURM_PROCID of its node's helper.
_LAUNCHERS = (
    _Launcher("RANK", "WORLD_SIZE", "GROUP_RANK", ("TORCHELASTIC_RUN_ID",)),
    _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "", ("PMIX_NAMESPACE",)),
    _Launcher("PMI_RANK", "PMI_SIZE", "SLURM_NODEID", ("PBS_JOBID", "SLURM_JOB_ID")),
    _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_NODEID", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


class Place(NamedTuple):
    rank: int = 0
    ranks: int = 1
    node_index: int = 0  # This tells apart the nodes of one job, even if they share a name.
    job: str = ""


def place() -> Place:
    for launcher in _LAUNCHERS:
        if os.environ.get(launcher.rank, "").isdecimal():
            rank = _number(launcher.rank)
            # Kubernetes' operators set RANK without GROUP_RANK, and start one process on each node.
            index = _number(launcher.node_index, default=rank if launcher.rank == "RANK" else 0)
            job = ".".join(filter(None, map(os.environ.get, launcher.job)))
            return Place(rank=rank, ranks=_number(launcher.ranks, default=1), node_index=index, job=job)
    return Place()


def under_torchrun() -> bool:
    """It calls `setsid` for each worker. What a worker starts has the same variables, but no peers to meet."""
    return "TORCHELASTIC_RUN_ID" in os.environ and os.getsid(0) == os.getpid()


def _number(variable: str, default: int = 0) -> int:
    return int(os.environ.get(variable) or default)
