"""The hardware legs' script, with shell commands in place of its jobs."""

import time
import zipfile

import pytest
from samples import ROOT

from accelops.cli import _bench, _checks, _verify
from accelops.cli._main import main


@pytest.fixture
def visit(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    from ci.visit import plan, results, runner

    monkeypatch.setattr(runner, "_GRACE", 0.1)
    (tmp_path / "work").mkdir()

    def run(seconds, *steps, patterns=()):
        """Each step is its share, whether its jobs run alone, and their scripts by name."""
        found = results.Results(tmp_path / "work", tmp_path)
        steps = [
            plan.Step(share, [plan.Job(name, ["sh", "-c", script]) for name, script in jobs.items()], alone)
            for share, alone, jobs in steps
        ]
        runner.run_steps(found.plan(steps, patterns), time.monotonic() + seconds, 2, found)
        found.save()
        return found.exit_code(), {job.name: job.status for job in found.jobs()}

    return run


def test_a_slow_job_costs_neither_its_neighbours_nor_the_later_steps(visit, tmp_path):
    checks = {"check-slow": "echo so far; sleep 60", "check-quick": "true"}
    timings = {"time-slow": "sleep 60", "time-quick": "true"}
    code, statuses = visit(4, (1, False, checks), (3, True, timings), (2, False, {"last": "true"}))
    assert code == 2
    assert [name for name, status in statuses.items() if status != "passed"] == ["check-slow", "time-slow"]
    assert "VISIT_JOBS='check-slow time-slow'" in (tmp_path / "summary.txt").read_text()
    assert zipfile.ZipFile(tmp_path / "reports.zip").read("check-slow.log") == b"so far\n"


def test_a_job_that_was_cut_off_gets_the_time_that_the_others_leave(visit):
    steps = (1, False, {"first": "sleep 1"}), (99, False, {"second": "true"})
    assert visit(30, *steps) == (0, {"first": "passed", "second": "passed"})


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("sleep 60", 0),
        ("exit 2", 1),
        ("kill -KILL $$", 1),
        ("echo '========= Invalid __global__ read of size 4 bytes'; sleep 60", 1),
        ("echo 'tests/ops/test_large.py::test_sums[cuda] FAILED [ 50%]'; sleep 60", 1),
    ],
)
def test_an_optional_job_may_be_cut_off_but_may_not_fail(visit, script, code):
    assert visit(1, (0, False, {"optional": script}))[0] == code


def test_a_second_visit_runs_only_the_jobs_that_it_names(visit, tmp_path):
    steps = (1, False, {"a-1": "false", "a-2": "true"}), (0, True, {"b-1": "true", "b-2": "true"})
    assert visit(30, *steps, patterns=["a-2", "b-*"]) == (0, dict.fromkeys(["a-2", "b-1", "b-2"], "passed"))
    assert visit(0, *steps, patterns=["a-2", "b-*"])[0] == 2
    assert "VISIT_JOBS='a-2 b-*'" in (tmp_path / "summary.txt").read_text()
    with pytest.raises(SystemExit, match="'c', which matches nothing; choose from a-1 a-2 b-1 b-2"):
        visit(30, *steps, patterns=["c"])


def test_accelops_takes_every_command_of_the_plan(visit, tmp_path, monkeypatch):
    from ci.visit import plan

    monkeypatch.setattr(_bench, "run", lambda args: 0)
    monkeypatch.setattr(_verify, "run", lambda args: not _checks.jobs(args)[0])
    commands = [job.command for step in plan.Plan("cpu", tmp_path).steps() for job in step.jobs]
    ours = [command[3:] for command in commands if tuple(command[:3]) == plan.ACCELOPS]
    assert {command[0] for command in ours} == {"verify", "bench"}
    assert not any(map(main, ours))
