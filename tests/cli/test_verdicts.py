"""What `accelops report` concludes about each node of a fleet, and how programs and people get to read it."""

import json
import os
import re
import subprocess
import sys
import tracemalloc

import pytest
from samples import ROOT, python

from accelops._fleet import hosts, summary
from accelops._fleet.record import status

REPORT = json.loads((ROOT / "tests/reports/verify-1.json").read_text())
BENCH = json.loads((ROOT / "tests/reports/bench-1.json").read_text())
CRASH = "it was ended by signal 11, Segmentation fault, during b x float32 on cuda (cuda:0)"
HOSTILE = 'a b,c;$(d) "e"\\\n<f>'


@pytest.fixture
def run(tmp_path):
    """Saves a node's report. It has `gpus`, by their IDs; the (GPU, operator, case) that are `wrong` mismatch."""

    def save(host, minute=0, gpus="A", ops="ab", cases="xy", wrong=(), node=(), facts=(), folder="now", **keys):
        devices = {f"cuda:{index}": gpu for index, gpu in enumerate(gpus)} if isinstance(gpus, str) else gpus
        described = {"name": "cuda", "execution": "hardware", "device_name": "H100", "driver": "CUDA 13"}
        backends = [
            described | {"device": device, "device_id": gpu, "visible": len(devices)} | dict(facts)
            for device, gpu in devices.items()
        ]
        results = [
            REPORT["results"][0]
            | {"backend": "cuda", "device": device, "op": op, "case": case, "kernels": []}
            | {"status": "mismatch" if gpu + op + case in wrong else "pass"}
            for device, gpu in devices.items()
            for op in ops
            for case in cases
        ]
        report = REPORT | {
            "created": f"2026-05-01T10:{minute:02}:00+00:00",
            "node": REPORT["node"] | {"host": host} | dict(node),
            "scope": {"only": {} if ops == "ab" else {"op": list(ops)}, "also": []},
            "backends": backends or REPORT["backends"],
            "results": results if devices else REPORT["results"],
            **keys,
        }
        report["status"] = status([report])
        (tmp_path / folder).mkdir(exist_ok=True)
        path = tmp_path / folder / f"{len(os.listdir(tmp_path / folder))}.json"
        path.write_text(summary.sealed(report))
        return path

    return save


@pytest.fixture
def merge(command, tmp_path):
    return lambda *arguments: command("report", tmp_path / "now", *arguments)


@pytest.fixture
def judged(merge):
    """The exit code, and each node's JSON by its name."""

    def judge(*arguments):
        code, out, _ = merge("--format", "json", *arguments)
        return code, {node["name"]: node for node in json.loads(out)["nodes"]}

    return judge


def verdicts(nodes):
    return {name: node["verdict"] for name, node in nodes.items()}


def speed(*seconds):
    return {f"cuda:{index}": {"matmul": each, "copy": 1.0} for index, each in enumerate(seconds)}


@pytest.fixture
def sick(run):
    run("gpu1.site.org", gpus="AB")
    run("gpu2.site.org", gpus="CD", wrong=["Dbx"])
    run("gpu3.site.org", gpus="EF", problems=[CRASH])
    run("gpu4.site.org", gpus="G")
    return "--expect", "gpu[1-5]:2"


def test_json_gives_each_nodes_verdict_and_reason_with_the_worst_first(sick, judged):
    code, nodes = judged(*sick)
    assert code == 1
    assert [(name, node["verdict"], node["reason"].partition(";")[0]) for name, node in nodes.items()] == [
        ("gpu2", "mismatch", "cuda (cuda:1) gave wrong results in 1 case of b"),
        ("gpu3", "error", CRASH),
        ("gpu4", "error", "it has 1 accelerator, and must have 2"),
        ("gpu5", "missing", "it has no verify report"),
        ("gpu1", "pass", ""),
    ]
    assert [(each["id"], each["cases"]["mismatch"]) for each in nodes["gpu2"]["devices"]] == [("C", 0), ("D", 1)]
    assert nodes["gpu2"]["host"] == "gpu2.site.org"


def test_the_tables_count_failures_and_dead_nodes_and_show_devices(sick, merge):
    out = merge(*sick)[1]
    assert re.search(r"\ngpu2 +MISMATCH +2 x H100 +CUDA 13 +2\.13", out)
    assert re.search(r"\ngpu2 +MISMATCH 1 of 8\ngpu3 +UNFINISHED after 8\n", out)
    assert re.search(r"\ngpu5 +MISSING", out)
    assert "MISMATCH: 5 nodes (1 mismatch, 2 error, 1 missing, 1 pass)" in out
    assert re.search(r"\n2 nodes of unknown name +MISSING(.|\n)*6 nodes \(.*2 missing", merge("--expect", 6)[1])


def test_the_list_of_hosts_holds_only_names_that_scontrol_reads_as_one_node(sick, run, merge, tmp_path):
    for host in HOSTILE, "all", "-x", "the host of rank 3":
        run(host, wrong=["Aax"])
    (tmp_path / "now/verify-gpu10.site.org-rank0.json").write_text("{")
    code, out, err = merge(*sick, "--format", "hosts")
    assert (code, out) == (1, "gpu2,gpu3,gpu4,gpu5,gpu10\n")
    assert err.count("is left out") == 3
    assert f"\ngpu3 error: {CRASH}\n" in merge(*sick, "--format", "reasons")[1]


def test_a_healthy_fleet_and_a_mistyped_path_list_no_host(run, merge, command, tmp_path):
    run("gpu1")
    assert merge("--format", "hosts") == (0, "", "")
    assert command("report", tmp_path / "typo", "--expect", "gpu[1-9]", "--format", "hosts")[:2] == (2, "")


def test_prometheus_text_has_one_line_for_each_series(sick, run, merge, tmp_path):
    run(HOSTILE, gpus="AB", speed=speed(1, 3))
    assert merge(*sick, "-o", tmp_path / "fleet.prom")[0] == 1
    lines = (tmp_path / "fleet.prom").read_text().splitlines()
    label = r'\w+="([^"\\]|\\["\\])*"'
    samples = [re.fullmatch(rf"(\w+(\{{{label}(,{label})*\}})?) ([\d.]+)", line) for line in lines if line[0] != "#"]
    values = {sample[1]: float(sample[6]) for sample in samples}
    assert len(values) == len(samples)
    assert [values[f'accelops_node_bad{{node="gpu{number}"}}'] for number in range(1, 6)] == [0, 1, 1, 1, 1]
    assert values['accelops_node_last_run_timestamp_seconds{node="gpu1"}'] == 1777629600
    assert values[r'accelops_node_slowdown_ratio{node="a b,c;$(d) \"e\"\\ <f>"}'] == 3


def test_a_merge_into_the_reports_folder_is_not_taken_for_a_report(run, merge, tmp_path):
    run("gpu1")
    before = merge()
    assert merge("-o", tmp_path / "now/fleet.json")[0] == 0
    assert json.loads((tmp_path / "now/fleet.json").read_text())["format"] == "accelops-verdicts"
    assert merge() == before


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("gpu[008-010],login1", ["gpu008", "gpu009", "gpu010", "login1"]),
        ("n[9-10,012]", ["n9", "n10", "n012"]),
        ("r[1-2]n[01-02]", ["r1n01", "r1n02", "r2n01", "r2n02"]),
        (" a\nb,,c-1 ", ["a", "b", "c-1"]),
    ],
)
def test_a_host_list_expands_as_in_slurm_and_folds_back(text, names):
    assert sorted(hosts.expand(text)) == sorted(hosts.expand(hosts.fold(names))) == sorted(names)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("0", "is not a number of nodes"),
        ("gpu[1-", "is neither a number nor a host list"),
        ("gpu[3-1]", "is neither a number nor a host list"),
        ("@all", "is neither a number nor a host list"),
        ("", "is neither a number nor a host list"),
        ("1.5", "is neither a number nor a host list"),
        ("gpu[1-99999999999]", "has more than 100,000 hosts"),
        ("r[1-9999]n[1-9999]", "has more than 100,000 hosts"),
        ("gpu[1-2]:many", "'many' is not a number of devices"),
    ],
)
def test_what_cannot_be_expected_is_refused(merge, capsys, value, message):
    with pytest.raises(SystemExit, match="2"):
        merge("--expect", value)
    assert re.search(f"--expect: .*{message}", capsys.readouterr().err)


def test_only_a_host_list_needs_clustershell(run, merge, capsys, monkeypatch):
    assert python("-c", "import sys, accelops.cli._main; sys.exit('ClusterShell' in sys.modules)").returncode == 0
    for name in "ClusterShell.NodeSet", "ClusterShell.RangeSet":
        monkeypatch.setitem(sys.modules, name, None)
    for number in range(9):
        run(f"gpu{number}")
    assert merge("--expect", "9:1")[0] == 0
    with pytest.raises(SystemExit):
        merge("--expect", "gpu[0-8]")
    assert "pip install clustershell" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seen", "expected", "names"),
    [
        ([("a.x", ""), ("a", "")], [], ["a", "a"]),
        ([("a.x", ""), ("a.y", "")], [], ["a.x", "a.y"]),
        ([("a.x", ""), ("b", "")], ["a.x", "b.x"], ["a.x", "b.x"]),
        ([("10.0.0.1", "")], [], ["10.0.0.1"]),
        ([("ip-7.cloud", "gpu1"), ("ip-7.cloud", "")], [], ["gpu1", "gpu1"]),
        ([("a", "a"), ("b", "a")], [], ["a", "b"]),
    ],
)
def test_a_node_goes_by_the_schedulers_name_unless_two_would_share_it(seen, expected, names):
    assert [hosts.names(seen, expected)[host] for host, _ in seen] == names


def test_nodes_that_lack_devices_are_pointed_out_and_fail_only_if_expected_to_have_them(run, judged, merge):
    for host, gpus in {"gpu1": "ABCDEFGH", "gpu2": "ABCDEFG", "gpu3": "", "gpu4": "ABCD", "gpu5": "ABCD"}.items():
        run(host, gpus=gpus)
    run("login1", gpus="")
    code, nodes = judged()
    assert code == 0
    assert {name for name, node in nodes.items() if node["verdict"] != "pass"} == {"gpu2", "gpu3"}
    assert "PASS: 6 nodes (2 short of devices, 4 pass)" in merge()[1]
    kinds = "--expect-devices", 8, "--expect", "gpu[4-5]:4", "--expect", "login1:0"
    assert merge(*kinds, "--format", "hosts")[:2] == (2, "gpu2,gpu3\n")


@pytest.mark.parametrize(("gpus", "count"), [("ABC", 3), ("AAB", 2)])
def test_devices_are_counted_across_ranks_that_each_call_theirs_cuda_0(run, judged, gpus, count):
    for rank, gpu in enumerate(gpus):
        run("gpu1", minute=rank, gpus=gpu, wrong=["Bax"], node={"job": "7", "rank": rank, "ranks": 3})
    node = judged()[1]["gpu1"]
    assert (len(node["devices"]), node["superseded"]) == (count, 0)
    assert node["reason"].startswith("cuda (B) gave")


WRONG = {"wrong": ["Aax"]}
CRASHED = {"problems": [CRASH], "cases": "x"}
UNFINISHED = {"problems": ["it did not finish"], "backends": [], "results": []}
REQUIRED = {"gpus": "", "problems": ["--require"], "scope": {"only": {}, "also": ["--require accelerator"]}}
REQUIRED |= {"backends": [], "results": []}
NO_IDS = {"facts": {"device_id": None, "visible": None}}
ONLY_ONE = {"facts": {"visible": 2}, "scope": {"only": {"device": ["cuda:1"]}, "also": []}}
MODEL = {"ops": ["package:function"], "cases": ["by-layer"], "wrong": ["Apackage:functionby-layer"]}


@pytest.mark.parametrize(
    ("earlier", "later", "verdict", "passes", "devices", "superseded"),
    [
        pytest.param(WRONG, {}, "pass", 4, 1, 1, id="repaired"),
        pytest.param({}, WRONG, "mismatch", 3, 1, 1, id="broke later"),
        pytest.param(WRONG, {"minute": 0}, "mismatch", 7, 1, 0, id="tie"),
        pytest.param({"minute": 1}, WRONG, "mismatch", 7, 1, 0, id="tie, the other way"),
        pytest.param(WRONG, {"ops": "b"}, "mismatch", 3, 1, 0, id="another operator"),
        pytest.param(WRONG, {"cases": "y"}, "mismatch", 3, 1, 0, id="another case"),
        pytest.param(WRONG, {"node": {"seed": 1}}, "mismatch", 7, 1, 0, id="another seed"),
        pytest.param(WRONG, {"ops": "a", "cases": "x"}, "pass", 4, 1, 0, id="the failing case alone"),
        pytest.param(MODEL, {}, "mismatch", 4, 1, 0, id="a model"),
        pytest.param({}, UNFINISHED, "error", 0, 1, 1, id="died later"),
        pytest.param(WRONG, UNFINISHED, "mismatch", 0, 1, 0, id="died while repeating"),
        pytest.param(CRASHED, {}, "pass", 4, 1, 1, id="crashed earlier"),
        pytest.param(UNFINISHED, {"ops": "b"}, "error", 2, 1, 0, id="crash not repeated"),
        pytest.param(REQUIRED, {}, "pass", 4, 1, 1, id="requirement met"),
        pytest.param(REQUIRED, {"gpus": ""}, "error", 2, 0, 0, id="requirement dropped"),
        pytest.param({"gpus": "AB"}, {"gpus": "B"}, "short", 4, 1, 1, id="GPU vanished"),
        pytest.param({"gpus": "AB"} | WRONG, {"gpus": "B"}, "mismatch", 4, 1, 0, id="failing GPU vanished"),
        pytest.param({}, {"gpus": "", "unavailable": {"cuda": "no GPU"}}, "short", 2, 0, 1, id="all vanished"),
        pytest.param({}, {"gpus": ""}, "pass", 6, 1, 0, id="the CPU alone"),
        pytest.param({"gpus": "AB"} | WRONG, {"gpus": "BC"}, "pass", 8, 2, 1, id="GPU replaced"),
        pytest.param({"gpus": "BA"} | WRONG, {"gpus": {"cuda:1": "C"}} | ONLY_ONE, "pass", 8, 2, 0, id="its successor"),
        pytest.param({"gpus": "AB"} | WRONG, {"gpus": {"cuda:1": "B"}} | ONLY_ONE, "mismatch", 7, 2, 0, id="other GPU"),
        pytest.param({"gpus": "AB"} | WRONG | NO_IDS, {"gpus": "AB"}, "pass", 8, 2, 1, id="first release"),
    ],
)
def test_a_later_run_supersedes_only_what_it_repeats(run, judged, earlier, later, verdict, passes, devices, superseded):
    run("gpu1", **earlier)
    run("gpu1", **{"minute": 1} | later)
    node = judged()[1]["gpu1"]
    assert (node["verdict"], node["cases"]["pass"]) == (verdict, passes)
    assert (len(node["devices"]), node["superseded"]) == (devices, superseded)


def test_a_crash_in_a_report_of_the_first_release_is_not_hidden_by_another_operators_pass(merge, tmp_path):
    (tmp_path / "now").mkdir()
    (tmp_path / "now/crashed.json").write_text(json.dumps(REPORT | UNFINISHED | {"created": "2026-01-01T00:00:00"}))
    (tmp_path / "now/passed.json").write_text(json.dumps(REPORT))
    code, out, _ = merge()
    assert code == 2
    assert "it did not finish (at 2026-01-01T00:00, and no later run has repeated it)" in out


def test_every_run_counts_on_request(run, merge):
    run("gpu1", **WRONG)
    run("gpu1", minute=1)
    assert "0 skipped; 1 earlier run superseded" in merge()[1]
    assert merge("--every-run")[0] == 1


def test_an_earlier_launch_of_a_job_does_not_stand_in_for_a_lost_rank(run, merge):
    for minute, rank in (0, 0), (0, 1), (30, 0):
        run(f"gpu{rank}", minute=minute, node={"job": "none", "rank": rank, "ranks": 2})
    code, out, _ = merge()
    assert (code, "no report of rank 1" in out) == (2, True)
    run("gpu1", minute=45)
    assert merge("--expect", "gpu[0-1]")[0] == 0


@pytest.mark.parametrize(
    ("seconds", "slow"),
    [([1, 3], {"n1"}), ([3, 1, 3], {"n0", "n2"}), ([1, 1.4, 0.8, 1.1, 1.2], set()), ([3], set())],
)
def test_a_slow_node_is_flagged_and_fails_only_on_request(run, judged, seconds, slow):
    for number, each in enumerate(seconds):
        run(f"n{number}", speed=speed(each))
    run("older", facts={"device_name": "V100"}, speed=speed(9))
    code, nodes = judged()
    assert (code, {name for name, node in nodes.items() if node["verdict"] == "slow"}) == (0, slow)
    code, nodes = judged("--fail-slow")
    assert (code, {name for name, node in nodes.items() if node["bad"]}) == (2 * bool(slow), slow)


def test_only_the_latest_times_count(run, judged):
    for host, earlier, later in ("mended", 3, 1), ("worn", 1, 3):
        run(host, speed=speed(earlier))
        run(host, minute=1, speed=speed(later))
    assert verdicts(judged()[1]) == {"mended": "pass", "worn": "slow"}


def test_bench_reports_alone_show_a_slow_node_among_those_with_as_many_threads(merge, judged, tmp_path):
    (tmp_path / "now").mkdir()
    for host, factor, threads in ("a", 1, 8), ("b", 3, 8), ("c", 4, 2):
        report = BENCH | {
            "node": BENCH["node"] | {"host": host, "threads": threads},
            "backends": [BENCH["backends"][0] | {"device_name": "EPYC"}],
            "results": [each | {"seconds": each["seconds"] * factor} for each in BENCH["results"]],
        }
        (tmp_path / f"now/{host}.json").write_text(json.dumps(report))
    assert verdicts(judged()[1]) == {"a": "unchecked", "b": "slow", "c": "unchecked"}
    assert re.search(r"SLOW b: cpu: bench takes 3.0 times(.|\n)*1 of 3 nodes slow", merge()[1])


def test_a_baseline_shows_what_changed(run, judged, merge, tmp_path):
    for host in "same", "broke", "updated", "swapped", "left":
        run(host, folder="before", speed=speed(1))
    run("same", speed=speed(1.2), ops="a")
    run("broke", speed=speed(1.8), **WRONG)
    run("updated", node={"torch": "2.14"}, facts={"driver": "CUDA 14"})
    run("swapped", gpus="B")
    run("came")
    nodes = judged("--baseline", tmp_path / "before")[1]
    assert {name: [tuple(each.values()) for each in node["changes"]] for name, node in nodes.items()} == {
        "same": [],
        "broke": [
            ("verdict", "pass", "mismatch"),
            ("results", "a on cuda: pass", "mismatch"),
            ("speed", "matmul on cuda:0", "1.8 times slower"),
        ],
        "updated": [("driver", "CUDA 13", "CUDA 14"), ("torch", "2.13.0+cpu", "2.14")],
        "swapped": [("devices", "A", "B")],
        "came": [("node", "absent", "pass")],
    }
    assert re.search(r"\nnode +left +present +absent", merge("--baseline", tmp_path / "before")[1])
    assert "Nothing has changed" in merge("--baseline", tmp_path / "now")[1]
    assert re.search("--baseline .* does not exist", merge("--baseline", tmp_path / "typo")[2])
    assert re.search("--baseline .* has no results", merge("--baseline", __file__)[2])


def test_a_large_fleets_page_folds_like_nodes_and_stays_short(run, merge):
    for number in range(1, 201):
        run(f"gpu{number:03}", wrong=["Aax"] * (number > 190))
    for number in range(100):
        run(f"odd{number}", problems=[f"trouble {number}"], facts={"driver": str(number)})
    page = merge("--format", "html")[1]
    text = re.sub("<.*?>", "", page)
    assert text.index("gpu[191-200] (10 nodes)") < text.index("odd[15-99] (85 nodes)") < text.index("gpu[001-190]")
    assert page.count("<tr>") + page.count("<li>") < 60


def test_a_merge_skips_sealed_results_and_reads_those_that_were_changed(run, merge):
    path = run("gpu1", cases=[str(number) for number in range(500)], gpus="AB")
    text = path.read_text()
    tracemalloc.start()
    expected = merge()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(text) / 4
    path.write_text(json.dumps(json.loads(text)))
    assert merge() == expected
    path.write_text(text.replace('"float32", "pass"', '"float32", "skip"'))
    assert merge() == expected
    path.write_text(text.replace('   "status": "pass"', '   "status": "mismatch"', 1))
    assert merge()[0] == 1
    path.write_text(text[:-9])
    assert "is truncated" in merge()[2]


@pytest.mark.parametrize(
    ("report", "job", "reason"),
    [
        ({"gpus": "ABCDEFGH"}, "", None),
        ({"problems": [HOSTILE], "gpus": "ABCDEFGH"}, "", 'error: a b,c;$(d) "e"\\ <f>'),
        (None, "1234", None),
    ],
)
def test_the_documented_health_check_drains_an_idle_node_that_fails(run, tmp_path, report, job, reason):
    (script,) = re.findall(r"## A health check.*?```sh\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)
    saved = report and run("gpu1.site.org", **report)
    programs = {
        "squeue": f"echo {job}",
        "scontrol": f'printf "%s\\n" "$@" >{tmp_path}/drained',
        "timeout": 'shift; exec "$@"',
        "accelops": f'[ $1 = verify ] || exec {sys.executable} -m accelops "$@"\nfor to; do :; done; cp {saved} $to',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    settings = {"PATH": str(tmp_path), "SLURMD_NODENAME": "gpu1"}
    subprocess.run(["/bin/sh", "-c", script], env=os.environ | settings, check=True)
    drained = (tmp_path / "drained").read_text().splitlines() if (tmp_path / "drained").exists() else None
    assert drained == (reason and ["update", "nodename=gpu1", "state=drain", f"reason=accelops: {reason}"])
