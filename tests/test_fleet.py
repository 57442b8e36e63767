"""`accelops verify` under torchrun and under a scheduler."""

import json
import os
import re
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from samples import Altered, plugin

from accelops import _backend
from accelops.cli import _checks

QUICK = "verify", "--op", "correlation", "--case", "ragged", "--dtype", "float64,float32"
# A backend whose float32 goes wrong on the ranks that FAULTS lists. The launcher's worker is its parent.
FAULTY = """
import os, signal, time, torch
from accelops_backends.cpu import Cpu

class Faulty(Cpu):
    name, automatic = "faulty", False

    def run(self, plan, inputs):
        fault = os.environ["FAULTS"].split()[int(os.environ.get("RANK", 0))] * (plan.dtype == torch.float32)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif fault == "hang":
            time.sleep(600)
        elif fault == "die":
            os.kill(os.getppid(), signal.SIGKILL)
        outputs, kernel = super().run(plan, inputs)
        return [each + (fault == "mismatch") for each in outputs], kernel
"""


@pytest.fixture
def launch(tmp_path):
    """An agent on loopback for each (backend, ranks), and then the exit code and the output of each."""
    plugin(tmp_path, "faulty", FAULTY, "accelops.backends", "faulty:Faulty")

    def run(nodes, *arguments, faults=""):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        agents = []
        for index, (backend, ranks) in enumerate(nodes):
            where = f"--nnodes={len(nodes)} --node-rank={index} --master-addr=127.0.0.1 --master-port={port}"
            command = [sys.executable, "-m", "torch.distributed.run", *where.split(), f"--nproc-per-node={ranks}"]
            settings = {"ACCELOPS_BACKEND": backend, "FAULTS": faults, "PYTHONPATH": str(tmp_path)}
            agents.append(
                subprocess.Popen(
                    [*command, "-m", "accelops", *QUICK, *map(str, arguments)],
                    env=os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo"},
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
        outputs = [agent.communicate(timeout=300)[0] for agent in agents]
        return [agent.returncode for agent in agents], outputs

    return run


def test_two_agents_with_different_backends_print_one_table(launch, command, tmp_path):
    codes, (table, nothing) = launch([("cpu", 1), ("portable", 1)], "--json", tmp_path / "fleet.json")
    assert (codes, nothing) == ([0, 0], "")
    assert re.search(r"cpu +portable +result\n.*\n.*\(node 0\).* pass 2/2 +- +pass\n.*\(node 1\).* - +pass 2/2", table)
    assert command("report", tmp_path / "fleet.json", "--expect", 2)[0] == 0


def test_a_rank_that_mismatches_crashes_or_dies_is_named_and_the_others_survive(launch, tmp_path):
    arguments = "--json", f"{tmp_path}/reports/", "--junit", tmp_path / "junit.xml", "--timeout", 45
    codes, (table, _) = launch([("faulty", 3), ("faulty", 1)], *arguments, faults="none mismatch crash die")
    assert all(codes)
    assert re.search(r"rank 1: MISMATCH faulty \(cpu\) correlation float32 ragged: output\[", table)
    assert "rank 2: it was ended by signal 11, Segmentation fault, during correlation ragged float32" in table
    assert "rank 3: it sent no report in time" in table
    assert "MISMATCH: 2 nodes, 4 agree, 1 mismatch" in table
    saved = [json.loads(path.read_text())["status"] for path in sorted((tmp_path / "reports").iterdir())]
    assert saved == ["pass", "mismatch", "error", "error"]
    assert (
        ElementTree.parse(tmp_path / "junit.xml").getroot().attrib.items() >= {"failures": "1", "errors": "2"}.items()
    )


@pytest.mark.slow
def test_the_others_print_their_own_results_if_rank_0_dies(launch):
    codes, (_, table) = launch([("faulty", 1), ("faulty", 1)], "--timeout", 25, faults="die none")
    assert all(codes)
    assert "rank 1 lost rank 0" in table
    assert "2 agree" in table


def test_a_hang_is_named_at_the_timeout_and_the_cases_before_it_survive(command, tmp_path, monkeypatch):
    plugin(tmp_path, "faulty", FAULTY, "accelops.backends", "faulty:Faulty")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FAULTS", "hang")
    code, out, _ = command(*QUICK, "--backend", "faulty", "--timeout", 20)
    assert code == 2
    assert "it passed its --timeout of 20 s during correlation ragged float32 on faulty" in out
    assert "ERROR: 1 agree" in out


def test_a_scheduler_gives_a_file_for_each_rank_and_a_missing_one_fails_the_report(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    for rank, code in ("0", 2), ("1", 0):
        monkeypatch.setenv("SLURM_PROCID", rank), monkeypatch.setenv("SLURM_NODEID", rank)
        assert command(*QUICK, "--backend", "cpu", "--json", f"{tmp_path}/new/")[0] == 0
        verdict, out, _ = command("report", tmp_path, "--expect", 2)
        assert (verdict, "no report of rank 1" in out, "only 1 nodes" in out) == (code, bool(code), bool(code))
    assert sorted(os.listdir(tmp_path / "new")) == [f"verify-{socket.gethostname()}-rank{i}.json" for i in (0, 1)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_a_nodes_ranks_share_all_of_its_devices(ranks):
    gpus = [torch.device("cuda", index) for index in range(3)]
    targets = [
        (_backend.find("cpu"), torch.device("cpu")),
        (Altered("gpu", devices=lambda: gpus), torch.device("cuda")),
    ]
    shares = [[device for _, device in _checks._shared(targets, index, ranks)] for index in range(ranks)]
    assert all(shares)
    assert {device for share in shares for device in share} == {torch.device("cpu"), *gpus}
    assert sum(map(len, shares)) == 1 + max(3, ranks)
