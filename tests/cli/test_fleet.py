"""`accelops verify` under torchrun and under a scheduler."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from samples import ROOT, Altered, plugin, python

from accelops._core import backends
from accelops.cli import _checks, _rank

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
            print("hanging", flush=True)
            time.sleep(600)
        elif fault == "die":
            os.kill(os.getppid(), signal.SIGKILL)
        outputs, kernel = super().run(plan, inputs)
        return [None if each is None else each + (fault == "mismatch") for each in outputs], kernel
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
    assert re.search(r"cpu +portable\n.*\n.*\(node 0\) +pass 2/2 +-\n.*\(node 1\) +- +pass 2/2", table)
    assert command("report", tmp_path / "fleet.json", "--expect", 2)[0] == 0


@pytest.mark.slow
def test_a_rank_that_mismatches_crashes_or_dies_is_named_and_the_others_survive(launch, tmp_path):
    arguments = "--json", f"{tmp_path}/reports/", "--junit", tmp_path / "junit.xml", "--timeout", 45
    codes, (table, _) = launch([("faulty", 3), ("faulty", 1)], *arguments, faults="none mismatch crash die")
    assert all(codes)
    assert re.search(r"MISMATCH .* rank 1: faulty \(cpu\) correlation float32 ragged: output\[", table)
    assert "rank 2: it was ended by signal 11, Segmentation fault, during correlation ragged float32" in table
    assert "rank 3: it sent no report in time" in table
    assert "MISMATCH: 2 nodes (1 mismatch, 1 error); cases: 4 agree, 1 mismatch" in table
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


@pytest.fixture
def earlier(tmp_path):
    """The files of a run that passed, and the flags that write them again."""
    (tmp_path / "out.json").write_text((ROOT / "tests/reports/verify-1.json").read_text())
    (tmp_path / "out.xml").write_text('<testsuites tests="1" errors="0"/>')
    return ["--json", str(tmp_path / "out.json"), f"--junit={tmp_path / 'out.xml'}"]


@pytest.mark.parametrize(
    ("watched", "kill", "ending"),
    [
        (False, os.killpg, signal.SIGINT),
        (True, os.killpg, signal.SIGINT),
        (True, os.kill, signal.SIGKILL),
    ],
)
def test_an_ended_run_leaves_no_pass_no_worker_and_no_traceback(command, earlier, tmp_path, watched, kill, ending):
    plugin(tmp_path, "faulty", FAULTY, "accelops.backends", "faulty:Faulty")
    process = subprocess.Popen(
        [sys.executable, "-m", "accelops", *QUICK, "--backend", "faulty", *earlier, *["--timeout=900"] * watched],
        env=os.environ | {"FAULTS": "hang", "PYTHONPATH": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A job in the background ignores it.
    )
    assert "hanging\n" in process.stdout
    kill(process.pid, ending)
    rest, _ = process.communicate(timeout=30)  # A worker that lived on would hold the pipe open.
    assert process.returncode == -ending
    assert rest.strip() == "accelops: interrupted" * (ending == signal.SIGINT)
    code, out, _ = command("report", tmp_path / "out.json")
    assert code == 2
    assert "it did not finish" in out
    assert ElementTree.parse(tmp_path / "out.xml").getroot().get("errors") == "1"


def test_a_run_that_cannot_import_torch_leaves_no_pass(earlier, tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudart is missing')")
    assert python("-m", "accelops", "verify", *earlier, PYTHONPATH=str(tmp_path)).returncode == 2
    assert not list(tmp_path.glob("out.*"))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (1, 2, 1, "7.0")),
        ({"PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8, 1, "7")),
        ({"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "8"}, (5, 8, 0, "")),
        ({"RANK": "5", "WORLD_SIZE": "8", "GROUP_RANK": "1"}, (5, 8, 1, "")),
    ],
)
def test_a_launcher_inside_a_slurm_job_gives_the_rank(monkeypatch, variables, expected):
    slurm = {"PROCID": "1", "STEP_NUM_TASKS": "2", "NODEID": "1", "JOB_ID": "7", "STEP_ID": "0"}
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in slurm.items()} | variables)
    place = _rank.place()
    monkeypatch.undo()
    assert place == expected


def test_a_scheduler_gives_a_file_for_each_rank_and_a_missing_one_fails_the_report(command, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    for rank, code in ("0", 2), ("1", 0):
        monkeypatch.setenv("SLURM_PROCID", rank)
        monkeypatch.setenv("SLURM_NODEID", rank)
        assert command(*QUICK, "--backend", "cpu", "--json", f"{tmp_path}/new/")[0] == 0
        verdict, out, _ = command("report", tmp_path, "--expect", 2)
        assert (verdict, "no report of rank 1" in out, "only 1 nodes" in out) == (code, bool(code), bool(code))
    assert sorted(os.listdir(tmp_path / "new")) == [f"verify-{socket.gethostname()}-rank{i}.json" for i in (0, 1)]


@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
def test_a_nodes_ranks_share_all_of_its_devices(ranks):
    gpus = [torch.device("cuda", index) for index in range(3)]
    targets = [
        (backends.find("cpu"), torch.device("cpu")),
        (Altered("gpu", devices=lambda: gpus), torch.device("cuda")),
    ]
    shares = [[device for _, device in _checks._shared(targets, index, ranks)] for index in range(ranks)]
    assert all(shares)
    assert {device for share in shares for device in share} == {torch.device("cpu"), *gpus}
    assert sum(map(len, shares)) == 1 + max(3, ranks)
