"""`verify` reports as JUnit XML, with a suite for each rank."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from .._fleet.record import Record, in_utc, rank_in_a_job
from .._fleet.render import printable
from .._fleet.summary import paths

_TAGS = {"mismatch": "failure", "error": "error", "skip": "skipped"}


def document(reports: Sequence[Record], problems: Sequence[str] = ()) -> str:
    root = Element("testsuites", name="accelops verify")
    for report in reports:
        name = _rank_name(report)
        started = in_utc(report["created"]).strftime("%Y-%m-%dT%H:%M:%S")
        suite = SubElement(root, "testsuite", name=printable(name), timestamp=started)
        emulated = {facts["name"] for facts in report["backends"] if facts["execution"] != "hardware"}
        for each in report["results"]:
            device = f"{each['device']}, emulated" if each["backend"] in emulated else each["device"]
            group = f"{name}.{each['backend']} ({device}).{each['op']}"
            others = "".join(f" ({path})" for path in paths([each]) if path != "kernel")
            case = f"{each['case']}[{each['dtype']}]{others}"
            _case(suite, group, case, each["status"], each["message"], each["repeat"])
        for backend, reason in report["unavailable"].items():
            _case(suite, f"{name}.{backend}", "available", "skip", reason)
        for number, problem in enumerate([*report["problems"], *problems], 1):
            _case(suite, name, f"problem {number}", "error", problem)
    for element in *root, root:
        counts = Counter(inner.tag for inner in element.iter())
        tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        element.attrib |= {key: str(counts[tag]) for key, tag in tags.items()}
    del root.attrib["skipped"]  # The schema of Jenkins' xunit plugin allows it on a suite only.
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _rank_name(report: Record) -> str:
    node = report["node"]
    rank = rank_in_a_job(rank=node.get("rank", 0), ranks=node.get("ranks", 1))
    return str(node["host"]) if rank is None else f"{node['host']} rank {rank}"


def _case(suite: Element, group: str, name: str, status: str, message: str, repeat: str = "") -> None:
    case = SubElement(suite, "testcase", classname=printable(group), name=printable(name))
    if status in _TAGS:
        SubElement(case, _TAGS[status], message=printable(message)).text = printable(repeat or message)
