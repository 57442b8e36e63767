"""Nodes' names, and Slurm's lists of them, such as `gpu[001-016],login1`.

ClusterShell reads and writes the lists. It is imported on use, so that every other command works without it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

_MOST_HOSTS = 100_000
_LONGEST = 120  # A list is cut after this many characters.


def is_plain(name: str) -> bool:
    """Whether a shell and `scontrol` both take it for one node. To `scontrol`, ALL is every node."""
    return bool(re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}", name)) and name.upper() != "ALL"


def expand(text: str) -> list[str]:
    try:
        from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
    except ImportError:
        raise ValueError("needs ClusterShell to be read; run `pip install clustershell`") from None

    unreadable = "is neither a number nor a host list; write it as in 16 or 'gpu[001-016],login1'"
    too_long = f"has more than {_MOST_HOSTS:,} hosts; check its ranges"
    # Slurm also separates names by spaces and lines, and lacks ClusterShell's groups, steps and operators.
    text = re.sub(r"[\s,]+", ",", text).strip(",")
    # What starts with a dash, or reads as 1.5 or 1,000, was meant for a number.
    if not re.fullmatch(r"(?!-|\d+[.,]\d+$)([A-Za-z0-9_.,-]|\[[0-9,-]+\])+", text):
        raise ValueError(unreadable)
    ranges = re.findall(r"(\d+)-(\d+)", ",".join(re.findall(r"\[.*?\]", text)))
    if sum(abs(int(last) - int(first)) for first, last in ranges) > _MOST_HOSTS:
        raise ValueError(too_long)
    try:
        names = NodeSet(text, resolver=RESOLVER_NOGROUP)
    except NodeSetException as error:
        raise ValueError(f"{unreadable} ({error})") from None
    if len(names) > _MOST_HOSTS:  # Several ranges in one name multiply, and are counted without being expanded.
        raise ValueError(too_long)
    return list(names)


def fold(names: Collection[str]) -> str:
    """A short list for people to read."""
    plain = [name for name in names if is_plain(name)] if len(names) > 1 else []
    others = sorted(set(names) - set(plain))
    text = ",".join([*_ranges(plain), *others])
    if len(names) == 1 or len(text) <= _LONGEST:
        return text
    start = text[:_LONGEST].rsplit(",", 1)[0]
    is_in_brackets = start.count("[") > start.count("]")
    return f"{start},...]" if is_in_brackets else f"{start},..."


def _ranges(names: list[str]) -> list[str]:
    """Only the last number of a name is folded. Folding several at once takes minutes on a thousand names."""
    try:
        from ClusterShell.RangeSet import RangeSet
    except ImportError:
        return sorted(names)
    groups = defaultdict(list)
    for name in sorted(names):
        parts = re.fullmatch(r"(.*?)(\d{1,9})(\D*)", name)
        prefix, number, suffix = parts.groups() if parts else (name, "", "")
        groups[prefix, suffix].append(number)
    folded = []
    for (prefix, suffix), numbers in groups.items():
        if len(numbers) > 1 and all(numbers):
            folded.append(f"{prefix}[{RangeSet.fromlist(numbers)}]{suffix}")
        else:
            folded += [f"{prefix}{number}{suffix}" for number in numbers]
    return folded


def in_order(name: str) -> list[str]:
    """A key by which node9 comes before node10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def names(seen: Iterable[tuple[str, str]], expected: Collection[str]) -> dict[str, str]:
    """Each host's name as the scheduler knows it, given the hosts with the names that Slurm gave them, if any.

    The spelling of `expected` comes first, then Slurm's, and then the host's name without its domain. A name that would
    stand for two machines is not used.
    """
    seen = sorted(set(seen))
    domains = defaultdict(set)
    for host, _ in seen:
        if _short(host) != host:
            domains[_short(host)].add(host)
    own = {host: _short(host) if len(domains[_short(host)]) < 2 else host for host, _ in seen}
    claims = defaultdict(set)  # mpiexec may hand one node's variables to every rank.
    for host, slurm_name in seen:
        claims[slurm_name or own[host]].add(own[host])
    by_slurm = {own[host]: name for host, name in seen if name and len(claims[name]) == 1}
    spellings = defaultdict(list)
    for name in expected:
        spellings[_short(name)].append(name)

    def name_of(host: str) -> str:
        usual = by_slurm.get(own[host], own[host])
        listed = [name for name in (usual, host, own[host]) if name in expected]
        if not listed and _short(host) == host and len(spellings[host]) == 1:  # Only the list has the domain.
            return spellings[host][0]
        return listed[0] if listed else usual

    return {host: name_of(host) for host in own}


def _short(host: str) -> str:
    first = host.partition(".")[0]
    return first if is_plain(host) and not first.isdecimal() else host
