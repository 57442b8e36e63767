"""`accelops verify` and `accelops doctor`, as a user or a CI job sees them."""

import json
import os
import re
import shlex
from types import SimpleNamespace

import pytest
import torch
from samples import OPERATORS, ROOT, Altered, plugin, python

from accelops._core import backends
from accelops.cli import _probe, _trials
from accelops.testing._parity import Trial

QUICK = "verify", "--op", "correlation", "--case", "ragged*"


@pytest.fixture
def install(monkeypatch):
    return lambda backend: monkeypatch.setitem(backends.AVAILABLE, backend.name, backend)


def spoiled(run, plan, inputs):
    outputs = run(plan, inputs)
    if not plan.backward:
        outputs[0][0, 1, 2, 3, 4] = torch.nan
    return outputs


def test_agreement_prints_progress_and_a_table_and_writes_a_report(command, tmp_path):
    code, out, err = command(*QUICK, "--seed", 5, "--json", tmp_path / "new" / "report.json")
    assert code == 0
    assert "[1/8] correlation ragged float64" in err
    assert re.search(r"cpu +cpu +correlation +bfloat16 +1/1 +1/1 +- +\d\.\de-\d\d +0\.\d{3} +pass", out)
    report = json.loads((tmp_path / "new" / "report.json").read_text())
    assert (report["format"], report["version"], report["status"]) == ("accelops-verify", 1, "pass")
    assert report["node"].keys() >= {"host", "torch", "tf32", "threads"}
    assert report["node"]["seed"] == 5
    cpu = next(facts for facts in report["backends"] if facts["name"] == "cpu")
    assert cpu.keys() >= {"device", "device_name", "driver"}
    assert (cpu["execution"], cpu["isa"], len(cpu["library_sha256"])) == ("hardware", backends.find("cpu").isa, 64)
    assert len(report["results"]) == 8 * len(report["backends"])
    assert report["finished"]
    assert report["scope"] == {"only": {"op": ["correlation"], "case": ["ragged*"]}, "also": []}
    assert report["speed"]["cpu"].keys() == {"matmul"}
    first = report["results"][0]
    assert first["kernels"] == ["cpu:correlation_sweep", "cpu:correlation_backward_sweep"]
    assert [tensor["tensor"] for tensor in first["tensors"]] == ["output", "grad_input1", "grad_input2"]


def test_a_mismatch_exits_1_with_its_element_its_command_and_its_tensors(command, install, tmp_path):
    install(Altered("faulty one", spoiled))
    code, out, _ = command(*QUICK, "--seed", 3, "--dump", tmp_path, "--json", tmp_path / "report.json")
    assert code == 1
    assert "MISMATCH faulty one correlation float64 ragged: output[0, 1, 2, 3, 4] is nan, expected" in out
    words = shlex.split(re.search("repeat: (.*)", out)[1])
    again = command(*words[words.index("accelops") + 1 :])
    assert again[0] == 1
    assert "0 agree, 1 mismatch" in again[1]
    assert re.search("output.*", again[1])[0] in out

    assert len(list(tmp_path.glob("*.pt"))) == 8
    saved = torch.load(tmp_path / "faulty one-correlation-float32-ragged-seed3.pt", weights_only=True)
    options = OPERATORS["correlation"].options(**saved["options"])
    output = torch.ops.accelops.correlation(saved["inputs"]["input1"], saved["inputs"]["input2"], *options)
    assert ((output - saved["expected"]["output"]).abs() <= saved["allowed"]["output"]).all()
    assert saved["actual"]["output"].isnan().sum() == 1
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert report["status"] == "mismatch"


@pytest.fixture
def use_workers(monkeypatch):
    if min(torch.get_num_threads(), len(os.sched_getaffinity(0))) < 2:
        pytest.skip("one core gets no workers")

    def use():
        monkeypatch.setattr(_trials, "_JOBS_FOR_A_WORKER", 1)
        monkeypatch.setattr(_trials, "_here", lambda *arguments: pytest.fail("a case ran in this process"))

    return use


def test_workers_give_the_results_of_one_process(command, use_workers, tmp_path):
    assert command(*QUICK, "--seed", 5, "--json", tmp_path / "alone.json")[0] == 0
    use_workers()
    assert command(*QUICK, "--seed", 5, "--json", tmp_path / "workers.json")[0] == 0
    alone, workers = (json.loads((tmp_path / name).read_text()) for name in ("alone.json", "workers.json"))
    assert workers["results"] == alone["results"]


CRASHING = """
import os, signal, torch
from accelops.cli import _trials
from accelops.extend import Case, operator

_trials._worker_count = lambda jobs, targets: 2

@operator("theirs::crashing")
def crashing(x: torch.Tensor) -> torch.Tensor:
    return x * 2

crashing.cases([Case("small", x=(3, 4))])
crashing.kernel("portable")(lambda x: os.kill(os.getpid(), signal.SIGKILL) if x.dtype == torch.bfloat16 else x * 2)
"""


def test_a_worker_that_dies_is_named_with_its_case_and_the_earlier_results_are_kept(tmp_path):
    plugin(tmp_path, "theirs", CRASHING, "accelops.operators", "theirs")
    arguments = "--op", "crashing", "--case", "small", "--backend", "portable", "--timeout", "200"
    process = python("-m", "accelops", "verify", *arguments, PYTHONPATH=str(tmp_path))
    assert process.returncode == 2
    assert "signal 9, Killed, during theirs::crashing small bfloat16 on portable (cpu)" in process.stdout
    assert "ERROR: 3 agree" in process.stdout


def test_a_kernel_that_raises_exits_2(command, install):
    install(Altered("crashing", lambda *args: 1 / 0))
    code, out, _ = command(*QUICK)
    assert code == 2
    assert "ERROR crashing correlation float64 ragged: ZeroDivisionError" in out


def test_a_backend_cannot_pass_on_anothers_work(operator):
    elsewhere = Altered("elsewhere", device=torch.device("xpu"))
    result, _ = Trial(operator, operator.suite.cases[0], torch.float32, 0).run(elsewhere, torch.device("cpu"))
    assert result.status == "error"
    assert "another backend ran" in result.message


def test_a_dtype_that_a_backend_lacks_is_a_visible_skip_unless_asked_for(command, install):
    install(Altered("narrow", dtypes=[torch.float32]))
    code, out, _ = command(*QUICK, "--backend", "narrow")
    assert code == 0
    assert re.search("float64 +0/1 +0/1 +- +- +- +SKIP", out)
    code, out, _ = command(*QUICK, "--backend", "narrow", "--dtype", "float64")
    assert code == 2
    assert "no case ran on narrow" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "tpu"], "--backend 'tpu' is unknown; choose one of"),
        (["--op", "corelation"], "--op 'corelation' matches nothing; choose from"),
        (["--dtype", "fp16"], "--dtype 'fp16' matches nothing; choose from float64"),
        (["--op", "dcnv3", "--case", "pwc"], "--case 'pwc' matches nothing"),
        (["--case", "pwc,typo"], "--case 'typo' matches nothing"),
        (["--case", ""], "--case '' matches nothing"),
        (["--device", "cuda:99"], "--device 'cuda:99' is not usable"),
        (["--device", "meta"], "--device 'meta' is not usable"),
        (["--json", f"{__file__}/report.json"], "--json: cannot write"),
        (["--dump", __file__], "--dump: cannot write"),
        (["--backend", "cpu", "--require", "accelerator"], "--require accelerator, but no such backend"),
    ],
)
def test_what_cannot_be_run_exits_2_before_any_case(command, arguments, message):
    code, out, err = command("verify", *arguments)
    assert code == 2
    assert message in out + err
    assert "[1/" not in err


@pytest.mark.parametrize("text", ["0", "nan", "10m"])
def test_a_timeout_that_is_no_time_is_refused_with_the_remedy(command, capsys, text):
    with pytest.raises(SystemExit, match="2"):
        command("verify", "--timeout", text)
    assert f"{text!r} is not a time; pass seconds" in capsys.readouterr().err


def test_a_node_that_lost_its_library_does_not_pass_on_the_reference(command, monkeypatch):
    monkeypatch.setattr(backends, "AVAILABLE", {name: backends.find(name) for name in ("portable", "reference")})
    monkeypatch.setattr(backends, "_BY_DEVICE", {})
    monkeypatch.setattr(backends, "UNAVAILABLE", {"cpu": "it holds no library"})
    code, out, _ = command(*QUICK)
    assert code == 2
    assert "backend cpu SKIPPED: it holds no library" in out
    assert command(*QUICK, "--backend", "reference")[0] == 0
    code, out, _ = command("doctor")
    assert code == 2
    assert "cpu: unavailable: it holds no library" in out


def test_a_backend_with_no_device_meets_no_requirement(command, install):
    install(Altered("gpu", device=torch.device("cuda"), devices=list))
    for requirement in "gpu", "accelerator":
        code, out, _ = command(*QUICK, "--require", requirement)
        assert code == 2
        assert f"--require {requirement}, but" in out
    code, out, _ = command(*QUICK)
    assert code == 2
    assert "backend gpu has no device to check" in out


def test_requiring_an_emulator_adds_it_to_the_backends(command, install, monkeypatch):
    install(Altered("gpu-emulated", execution="emulated"))
    monkeypatch.setitem(backends.UNAVAILABLE, "other-emulated", "there is no compiler")
    quick = *QUICK, "--dtype", "float32"
    assert "gpu-emulated" not in command(*quick)[1]
    for arguments in [], ["--backend", "cpu"], ["--device", "cpu"]:
        code, out, _ = command(*quick, *arguments, "--require", "gpu-emulated")
        assert code == 0
        assert re.search(r"\ncpu +cpu +correlation.*\ngpu-emulated +cpu +correlation", out)
    assert command(*quick, "--require", "gpu-emulated", "accelerator")[0] == 2
    code, out, _ = command(*quick, "--require", "other-emulated")
    assert code == 2
    assert "--require other-emulated, but it is unavailable: there is no compiler" in out


def test_a_node_does_not_pass_with_its_accelerator_unchecked(command, monkeypatch):
    monkeypatch.setitem(backends.KNOWN, "gpu", Altered("gpu", diagnose=lambda: ["its driver fails"]))
    code, out, _ = command(*QUICK)
    assert code == 2
    assert "its driver fails" in out
    assert command(*QUICK, "--backend", "cpu")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ([*QUICK, "--backend", "cpu", "--json"], "8 agree"),
        ([*QUICK, "--backend", "cpu", "--junit"], "8 agree"),
        (["doctor", "--json"], "selected:"),
        (["report", ROOT / "tests/reports/verify-1.json", "--output"], "2 agree"),
    ],
)
def test_a_full_disk_is_named_and_the_table_is_still_shown(command, arguments, shown):
    code, out, err = command(*arguments, "/dev/full")
    assert code == 2
    assert shown in out
    assert "cannot write '/dev/full' (No space left on device); make room" in out + err


def test_a_model_sized_case_is_held_to_the_reference_in_float64_and_then_to_that_kernel(command, tmp_path):
    arguments = "verify", "--backend", "cpu", "--dtype", "float64,bfloat16", "--json", tmp_path / "report.json"
    assert command(*arguments, "--case", "pwc-level4*")[0] == 2
    assert command(*arguments, "--case", "pwc-level4*", "--full")[0] == 0
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [result["expected_from"] for result in results] == ["reference", "cpu"] * 2


def test_a_device_is_known_by_its_uuid_or_else_by_the_schedulers_number(monkeypatch):
    uuids = ["ab-12", "00-00"]
    module = SimpleNamespace(
        device_count=lambda: 2, get_device_properties=lambda d: SimpleNamespace(uuid=uuids[d.index])
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,6")
    assert _probe.identity(torch.device("cuda:0")) == {"visible": 2, "device_id": "ab-12"}
    assert _probe.identity(torch.device("cuda:1")) == {"visible": 2}
    assert _probe.identity(SimpleNamespace(type="npu", index=1)) == {"visible": 2, "device_id": "npu:6"}


def test_doctor_explains_each_backend(command):
    code, out, _ = command("doctor")
    assert code == 0
    assert f"selected: {backends.backend().name}" in out
    assert "reference: not selected: it runs only when asked for" in out


def test_the_exit_code_reaches_the_shell():
    assert python("-m", "accelops", *QUICK, "--require", "cpu").returncode == 0
    process = python("-m", "accelops", *QUICK, ACCELOPS_BACKEND="tpu")
    assert process.returncode == 2
    assert "ACCELOPS_BACKEND 'tpu' is unknown" in process.stderr
    assert "Traceback" not in process.stderr
