"""Many reports as one document."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from .._core.execution import DEFINITION
from ._render import Cell, Document, Notes, Table
from ._report import Record, in_utc, status

_FAILURES_SHOWN = 5  # of each rank


def worst_status(results: Iterable[Record]) -> str:
    return str(min((result["status"] for result in results), key=["mismatch", "error", "pass", "skip"].index))


def worst_share(results: Iterable[Record]) -> float | None:
    shares = (float(t["tolerance_share"]) for r in results if r["rule"] != "exact" for t in r["tensors"])
    return max(shares, default=None)


def paths(results: Iterable[Record]) -> list[str]:
    """What ran: a "kernel" of the backend's own, or else the "portable" kernel or the "definition"."""
    found = set()
    for result in results:
        for backend, _, name in (kernel.partition(":") for kernel in result.get("kernels", ())):
            if name.startswith(DEFINITION):
                found.add("definition")
            elif name != "empty":
                found.add("kernel" if backend == result["backend"] else backend)
    return sorted(found, key=lambda path: (path != "kernel", path))


def rank_name(report: Record) -> str:
    node = report["node"]
    return f"{node['host']}{f' rank {rank}' if (rank := node.get('rank', 0)) or node.get('ranks', 1) > 1 else ''}"


def count_nodes(reports: Sequence[Record]) -> int:
    """A host counts once, however many ranks and runs it had, unless one job took it for several nodes."""
    seen = {(node["host"], node.get("job", ""), node.get("node_index", 0)) for node in (r["node"] for r in reports)}
    most: Counter[str] = Counter()
    for (host, _), count in Counter(each[:2] for each in seen).items():
        most[host] = max(most[host], count)
    return sum(most.values())


def missing_ranks(reports: Sequence[Record]) -> Iterator[str]:
    jobs = defaultdict(set)
    for node in (report["node"] for report in reports):
        jobs[node.get("job", ""), node.get("ranks", 1)].add(node.get("rank", 0))
    for (job, ranks), seen in jobs.items():
        if ranks > 1 and (absent := list(islice((rank for rank in range(ranks) if rank not in seen), 20))):
            yield f"job {job!r} had {ranks} ranks, and there is no report of rank {', '.join(map(str, absent))}"


def of_a_fleet(checks: Sequence[Record], problems: Sequence[str]) -> Document:
    verdict = status(checks, problems)
    counts = Counter(result["status"] for report in checks for result in report["results"])
    nodes = count_nodes(checks)
    figures = f"{nodes} node{'s' * (nodes != 1)}, {counts['pass']} agree, {counts['mismatch']} mismatch, "
    figures += f"{counts['error']} could not run, {counts['skip']} skipped"
    notes = [*problems, *(line for report in checks for line in _failures(report))]
    sections: list[Table | Notes] = [_backends(checks), Notes("Failures", notes), _other_paths(checks)]
    return Document(Cell(f"{verdict.upper()}: {figures}", verdict), sections)


def of_reports(
    checks: Sequence[Record], benches: Sequence[Record], doctors: Sequence[Record], problems: Sequence[str], wide: bool
) -> Document:
    document = of_a_fleet(checks, problems)
    if not checks and not problems:
        hosts = ", ".join(sorted({report["node"]["host"] for report in doctors}))
        given = f"doctor found no problem on {hosts}" if doctors else "these are timings only"
        document = Document(Cell(f"No verify report was given: {given}"), [])
    return document._replace(sections=[*document.sections, _grid(checks, wide), *_speed(benches)])


def _by_node(reports: Sequence[Record]) -> dict[str, list[Record]]:
    hosts = defaultdict(list)
    for report in sorted(reports, key=lambda each: (each["node"]["host"], each["node"].get("rank", 0))):
        hosts[report["node"]["host"]].append(report)
    nodes = defaultdict(list)
    for host, group in hosts.items():
        several = count_nodes(group) > 1
        for report in group:
            nodes[f"{host} (node {report['node'].get('node_index', 0)})" if several else host].append(report)
    return nodes


def _results(reports: Iterable[Record]) -> Iterator[tuple[str, Record]]:
    """Each with its backend's name, which says so if no such device ran it."""
    for report in reports:
        emulated = {facts["name"] for facts in report["backends"] if facts["execution"] != "hardware"}
        for result in report["results"]:
            name = result["backend"]
            yield name + " (emulated)" * (name in emulated and "emulated" not in name), result


def _backends(checks: Sequence[Record]) -> Table:
    columns = sorted({name for name, _ in _results(checks)})
    rows = []
    for node, reports in _by_node(checks).items():
        groups = defaultdict(list)
        for name, result in _results(reports):
            groups[name].append(result)
        started = min(in_utc(report["created"]) for report in reports).strftime("%Y-%m-%dT%H:%M")
        facts = ", ".join(sorted({r["node"]["torch"] for r in reports})), started
        cells = [_tally(groups[name]) if name in groups else Cell("-") for name in columns]
        rows.append([*map(Cell, (node, *facts)), *cells, _verdict(status(reports))])
    return Table("Nodes and backends", ["node", "torch", "started (UTC)", *columns, "result"], rows, 3)


def _other_paths(checks: Sequence[Record]) -> Table:
    groups = defaultdict(list)
    for node, reports in _by_node(checks).items():
        for name, result in _results(reports):
            groups[node, name, result["op"]].append(result)
    ran = {key: paths(results) for key, results in groups.items()}
    rows = [[*map(Cell, key), Cell(", ".join(each))] for key, each in ran.items() if set(each) - {"kernel"}]
    return Table("Operators that lack a kernel of the backend's own", ["node", "backend", "operator", "ran"], rows, 4)


def _verdict(word: str) -> Cell:
    return Cell(word if word == "pass" else word.upper(), word)


def _tally(results: Sequence[Record]) -> Cell:
    counts, devices = Counter(result["status"] for result in results), len({result["device"] for result in results})
    text = f"{counts['pass']}/{len(results) - counts['skip']}" + f" on {devices} devices" * (devices > 1)
    verdict = _verdict(worst_status(results))
    return verdict._replace(text=f"{verdict.text} {text}" + f", {counts['skip']} skipped" * bool(counts["skip"]))


def _failures(report: Record) -> Iterator[str]:
    name = rank_name(report)
    yield from (f"{name}: {problem}" for problem in report["problems"])
    failed = [result for result in report["results"] if result["status"] in ("mismatch", "error")]
    for result in failed[:_FAILURES_SHOWN]:
        case = "{backend} ({device}) {op} {dtype} {case}: {message}; repeat: {repeat}".format(**result)
        yield f"{name}: {result['status'].upper()} {case}"
    if len(failed) > _FAILURES_SHOWN:
        yield f"{name}: and {len(failed) - _FAILURES_SHOWN} more, which its JSON report lists"


def _grid(checks: Sequence[Record], wide: bool) -> Table:
    """A page has room for every operator side by side; text has a line for each."""
    groups: dict[tuple[str, ...], dict[tuple[str, str], list[Record]]] = defaultdict(lambda: defaultdict(list))
    for node, reports in _by_node(checks).items():
        for name, result in _results(reports):
            row = node, name, *[result["op"]] * (not wide)
            groups[row][result["op"] * wide, result["dtype"]].append(result)
    seen = [column for row in groups.values() for column in row]
    ops, dtypes = (list(dict.fromkeys(column[axis] for column in seen)) for axis in (0, 1))
    columns = sorted(set(seen), key=lambda column: (ops.index(column[0]), dtypes.index(column[1])))
    rows = [
        [*map(Cell, key), *(_share(groups[key].get(column, [])) for column in columns)]
        for key in sorted(groups, key=lambda key: key[:2])
    ]
    labels = ["node", "backend", *["operator"] * (not wide)]
    header = [*labels, *(dtype.replace("float", "f") if wide else dtype for _, dtype in columns)]
    title = "Worst error as a share of its tolerance (above 1 fails; rounding to a half type alone reaches 0.99)"
    return Table(title, header, rows, len(labels), [*[""] * len(labels), *(op for op, _ in columns)])


def _share(results: Sequence[Record]) -> Cell:
    if not results:
        return Cell("-")
    word, share = worst_status(results), worst_share(results)
    if word == "pass":
        return Cell("exact" if share is None else f"{share:.2f}", "share", share or 0)
    return Cell(f"MISMATCH {share:.3g}", word) if word == "mismatch" and 1 < (share or 0) < math.inf else _verdict(word)


def _speed(benches: Sequence[Record]) -> list[Table]:
    def bar(ratio: float | str) -> Cell:
        return Cell(f"{float(ratio):.2f}x", "bar", float(ratio))

    means, rows = [], []
    for node, reports in _by_node(benches).items():
        for report in reports:
            where = node, report["backends"][0]["name"]
            for mean in report["means"]:
                names = *where, mean["family"], mean["dtype"], mean["layout"], mean["pass"]
                means.append([*map(Cell, names), bar(mean["ratio"])])
            timed = [(step | {"layout": "", "pass": "step"}, step["peer"], step["ratio"]) for step in report["steps"]]
            for each in report["results"]:
                if peers := [peer for peer in each["peers"] if "ratio" in peer]:
                    best = min(peers, key=lambda peer: float(peer["ratio"]))
                    timed.append((each, best["name"], best["ratio"]))
            for each, peer, ratio in timed:
                names = *where, each["row"], each["dtype"], each["layout"], each["pass"]
                rows.append([*map(Cell, (*names, peer, f"{float(each['seconds']) * 1e3:.2f}")), bar(ratio)])
    keys = "dtype", "layout", "pass"
    return [
        Table("Mean speed-up over eager PyTorch", ["node", "backend", "family", *keys, "speed-up"], means, 6),
        Table("Speed-up over the best peer", ["node", "backend", "row", *keys, "peer", "ms", "speed-up"], rows, 7),
    ]
