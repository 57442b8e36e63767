"""`accelops report` and JUnit XML. `reports/` holds reports of format 1, as the first release wrote them."""

import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from samples import ROOT

from accelops.cli import _junit

VERIFY, BENCH = (ROOT / f"tests/reports/{name}-1.json" for name in ("verify", "bench"))
NASTY = "<script>alert(1)</script> | `a` [b](c) \x1b[2J \udc80 &amp;"


@pytest.fixture
def save(tmp_path):
    def write(name, host=None, change=lambda report: None, source=VERIFY):
        report = json.loads(source.read_text())
        report["node"]["host"] = host or name
        change(report)
        (tmp_path / f"{name}.json").write_text(json.dumps(report))
        return report

    return write


def spoil(report):
    """The report's own `status` still says that it passed."""
    report["results"][0] |= {"status": "mismatch", "message": NASTY}
    report["results"][0]["tensors"][0]["tolerance_share"] = "inf"


@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_reports_of_format_1_open_whole(command, format):
    code, out, _ = command("report", VERIFY, BENCH, "--expect", 1, "--format", format)
    shares = [max(t["tolerance_share"] for t in each["tensors"]) for each in json.loads(VERIFY.read_text())["results"]]
    ratios = [f"{mean['ratio']:.2f}x" for mean in json.loads(BENCH.read_text())["means"]]
    assert code == 0
    assert all(part in out for part in ("node01", "pass 2/2", "pwc-level4", *ratios, *(f"{s:.2f}" for s in shares)))


def test_a_mismatch_exits_1_and_a_missing_node_2(command, save, tmp_path):
    save("a")
    save("again", "a", lambda report: report["node"].update(job="7", node_index=3))
    save("b", source=BENCH)
    code, out, _ = command("report", tmp_path, tmp_path / "a.json", "--expect", 2)
    assert code == 2
    assert "--expect 2, but only 1 nodes" in out
    assert "4 agree" in out
    save("c", change=spoil)
    code, out, _ = command("report", tmp_path, "--expect", 2)
    assert code == 1
    assert re.search(r"\nc +MISMATCH 1 of 2\n", out)


def test_an_emulated_result_is_marked(command, save, tmp_path):
    report = save("a", change=lambda report: report["backends"][0].update(execution="emulated"))
    assert command("report", tmp_path)[1].count("reference (emulated)") == 2
    assert "reference (cpu, emulated)" in _junit.document([report])


def test_host_names_and_messages_stay_text(command, save, tmp_path):
    report = save("a", NASTY, spoil)
    save("b", NASTY, source=BENCH)
    shown = NASTY.replace("\x1b", r"\x1b").replace("\udc80", r"\udc80")
    assert shown in command("report", tmp_path)[1]
    markdown = command("report", tmp_path, "--format", "markdown")[1]
    assert "| `` " + shown.replace("|", r"\|") + " `` |" in markdown
    assert "script" not in re.sub("``.*?``", "", markdown)

    assert command("report", tmp_path, "-o", tmp_path / "page.html")[0] == 1
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert shown in "".join(texts)
    assert not tags & {"script", "link", "img", "a"}
    assert ElementTree.fromstring(_junit.document([report])).find(".//failure").get("message") == shown


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda text: text[:900], "is truncated, or is not JSON"),
        (lambda text: "", "is truncated, or is not JSON"),
        (lambda text: "[]", "is not a report of accelops"),
        (lambda text: '{"format": {}}', "is not a report of accelops"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has format version 2.*upgrade"),
        (lambda text: text.replace('"created": "', '"created": "x'), "is damaged: `created` is 'x2"),
        (lambda text: text.replace('"results"', '"other"'), "is damaged: `results` is None"),
        (lambda text: text.replace('"status": "pass"', '"status": "fine"'), "is damaged: `status` is 'fine'"),
        (lambda text: re.sub(r'(?<=share": )[^,]*', "[]", text), r"is damaged: `results\[0\]\.tensors\[0\]\.tol"),
    ],
)
def test_a_bad_file_is_named_and_the_others_are_shown(command, save, tmp_path, content, message):
    save("good")
    (tmp_path / "bad.json").write_text(content(VERIFY.read_text()))
    code, out, err = command("report", tmp_path)
    assert code == 2
    assert re.search(rf"bad\.json {message}", err)
    assert re.search(r"good .* pass 2/2", out)


def test_a_report_that_another_system_saved_again_reads_the_same(command, tmp_path):
    expected = command("report", VERIFY)
    for encoding in "utf-8-sig", "utf-16":
        (tmp_path / "copy.json").write_text(VERIFY.read_text(), encoding=encoding, newline="\r\n")
        (tmp_path / "._copy.json").write_bytes(b"\0\5\26\7")
        assert command("report", tmp_path) == expected


def test_nothing_to_read_is_no_pass(command, tmp_path):
    assert command("report", tmp_path)[0] == command("report", tmp_path / "typo")[0] == 2


def test_junit_has_a_case_for_each_result_and_shows_what_was_absent(command, tmp_path):
    arguments = "verify", "--backend", "cpu", "--op", "dcnv3", "--case", "plain", "--junit", tmp_path / "junit.xml"
    assert command(*arguments)[0] == 0
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    passed = [case.get("name") for case in root.iter("testcase") if not len(case)]
    assert passed == [f"plain[{dtype}]" for dtype in ("float64", "float32", "float16", "bfloat16")]
    assert int(root.get("tests")) - int(root[0].get("skipped")) == 4
    assert int(root[0].get("skipped")) >= 2
    assert root.attrib.keys() <= {
        "name",
        "time",
        "tests",
        "failures",
        "errors",
    }  # Jenkins' xunit schema has only these.
    assert command(*arguments, "--require", "accelerator")[0] == 2
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize("results", [lambda all: [], lambda all: [each | {"status": "skip"} for each in all]])
def test_a_report_in_which_nothing_ran_is_no_pass(command, save, tmp_path, results):
    save("good")
    save("idle", change=lambda report: report.update(results=results(report["results"])))
    code, out, _ = command("report", tmp_path)
    assert code == 2
    assert "idle: no case ran" in out


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({}, 0, "PASS: 1 node"),
        ({"status": "error"}, 2, "the job of node01 ended with the status 'error'"),
        ({"status": "mismatch"}, 2, "the job of node01 ended with the status 'mismatch'"),
        ({"status": "error", "problems": ["rank 0 could not meet"]}, 2, "rank 0 could not meet"),
        ({"reports": []}, 2, "holds no rank's report"),
    ],
)
def test_a_fleet_files_own_verdict_counts(command, tmp_path, changes, code, message):
    fleet = {"format": "accelops-fleet", "version": 1, "status": "pass", "reports": [json.loads(VERIFY.read_text())]}
    (tmp_path / "fleet.json").write_text(json.dumps(fleet | changes))
    verdict, out, _ = command("report", tmp_path)
    assert verdict == code
    assert message in out


@pytest.mark.parametrize("time", ["2026-03-01T01:30:00+08:00", "2026-02-28T17:30:00Z", "2026-02-28T17:30:00"])
def test_times_are_shown_in_utc(command, save, tmp_path, time):
    report = save("a", change=lambda report: report.update(created=time))
    save("later", "a", lambda report: report.update(created="2026-02-28T12:00:00-08:00"))
    assert "2026-02-28T20:00\n" in command("report", tmp_path)[1]
    assert "2026-02-28T17:30\n" in command("report", tmp_path / "a.json")[1]
    assert 'timestamp="2026-02-28T17:30:00"' in _junit.document([report])


def test_a_doctors_report_is_not_called_timings(command, tmp_path):
    command("doctor", "--json", tmp_path / "doctor.json")
    assert "No verify report was given: doctor found no problem on" in command("report", tmp_path)[1]
    assert "timings only" in command("report", BENCH)[1]
