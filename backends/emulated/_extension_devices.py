"""Making an extension's own text take CPU tensors for CUDA tensors. Torch's headers keep their meaning.

One tensor cannot be on both devices, and yet an extension may demand `is_cuda()` of one argument and `is_cpu()` of the
next. So an assertion about a device passes whichever it demands, while every other question is answered with "CUDA".
"""

import re
from functools import lru_cache

from ._translation import code_of

_ASSERTION = re.compile(r"\b(?:\w*(?:CHECK|ASSERT)\w*|assert)\s*\(")
_REGISTRATION = re.compile(r"(?:\.\s*impl|\bdispatch)\s*\(")
_SCOPE = r"(?:::)?(?:\w+::)*"
_QUESTION = re.compile(r"(?:\.|->)\s*is_(cuda|cpu)(?=\s*\(\s*\))")
_NEGATION = re.compile(r"![\s(]*(?:[\w:]|\.|->|\([^()]*\)|\[[^\[\]]*\])+\s*\Z")
_DEVICE = re.compile(
    rf"(?P<before>[=!]=\s*|\bcase\s+)?(?<![\w:]){_SCOPE}(?:k|(?:DeviceType|Device::Type|Backend)::)"
    r"(?P<device>CUDA|CPU)\b(?=(?P<after>\s*[=!]=)?)"
)
_OTHER = {"cuda": "cpu", "cpu": "cuda", "CUDA": "CPU", "CPU": "CUDA"}

# The CPU's implementation of an operator is set aside, under a dispatch key that no tensor has.
SET_ASIDE = "PrivateUse3"
_KEYS = {
    "CUDA": "CPU",
    "CPU": SET_ASIDE,
    "AutogradCUDA": "AutogradCPU",
    "AutogradCPU": f"Autograd{SET_ASIDE}",
}
_KEY = re.compile(rf"(?:\bTORCH_LIBRARY_IMPL\w*\s*\(\s*\w+\s*,\s*)({'|'.join(_KEYS)})\b")
_NAMED_KEY = re.compile(rf"\bDispatchKey::({'|'.join(_KEYS)})\b")
_MMCV_KEY = re.compile(r"\bREGISTER_DEVICE_IMPL\s*\(\s*\w+\s*,\s*(CUDA|CPU)\b")
_NAMED_DEVICE = re.compile(r'\b(?:[dD]evice(?:\s+\w+)?|to)\s*[({]\s*"(cuda(?::0)?)"')

# The group of each pattern gives way to the text beside it.
_SPELLINGS = {
    r"\.\s*(cuda)\(\)": "cpu",
    rf"\.\s*(?:cpu\(|to\(\s*{_SCOPE}kCPU\s*)(\))": ").clone()",  # From a GPU, this is a copy.
    r"\.\s*(pin_memory)\(\)": "clone",
    r"\.\s*pinned_memory\((true)\)": "false",
    r"\.\s*(?:get_device|device\(\)\.index)\((\))": ") * 0",  # The CPU's index is -1.
    rf"\b({_SCOPE}globalContext\(\)\.(?:lazyInitCUDA|getTHCState))\(\)": "emulator::thc_state",
    rf"\b({_SCOPE}RegisterOperators)\b": "emulator::RegisterOperators",
    r"\b(C10_LAUNCH_BOUNDS_[12])\s*\(": "__launch_bounds__",
    r"\b(PyObject)\s*\*\s*PyInit_": '__attribute__((visibility("default"))) PyObject',
}

# Every pattern above has one of these words. Most headers of a large library have none, and looking is quick.
_ANY_OF_THESE = re.compile(r"CUDA|CPU|cuda|cpu|_memory|device|THC|C10_|PyInit_|RegisterOperators")


@lru_cache(maxsize=2048)  # An extension's sources share their headers.
def on_cpu_tensors(text: str) -> str:
    """The same lines, with the devices changed."""
    if not _ANY_OF_THESE.search(text):
        return text
    code = code_of(text)
    assertions = _calls(_ASSERTION, code)
    registrations = _calls(_REGISTRATION, code)
    edits: dict[tuple[int, int], str] = {}

    for found in _QUESTION.finditer(code):
        if any(found.start() in call for call in assertions):
            negated = _NEGATION.search(code, max(0, found.start() - 200), found.start())
            edits[found.span(1)] = "cuda" if negated else "cpu"
        else:
            edits[found.span(1)] = _OTHER[found[1]]

    for found in _DEVICE.finditer(code):
        comparison = (found["before"] or found["after"] or "").strip()
        if any(found.start() in call for call in assertions) and comparison:
            edits[found.span("device")] = "CUDA" if comparison == "!=" else "CPU"
        elif comparison:
            edits[found.span("device")] = _OTHER[found["device"]]
        elif found["device"] == "CPU" and any(found.start() in call for call in registrations):
            edits[found.span()] = f"c10::DispatchKey::{SET_ASIDE}"
        else:
            edits[found.span("device")] = "CPU"

    edits |= {found.span(1): _KEYS[found[1]] for found in _KEY.finditer(code)}
    for found in _NAMED_KEY.finditer(code):
        if found[1] != "CPU" or any(found.start() in call for call in registrations):
            edits[found.span(1)] = _KEYS[found[1]]
    edits |= {found.span(1): _OTHER[found[1]] for found in _MMCV_KEY.finditer(code)}
    edits |= {found.span(1): "cpu" for found in _NAMED_DEVICE.finditer(text) if code[found.start()] != " "}
    for pattern, spelling in _SPELLINGS.items():
        edits |= {found.span(1): spelling for found in re.finditer(pattern, code)}

    for (start, end), spelling in sorted(edits.items(), reverse=True):
        text = text[:start] + spelling + text[end:]
    return text


def _calls(opening: re.Pattern[str], code: str) -> list[range]:
    """Where the arguments of these calls lie, up to the first statement in them, such as a lambda has."""
    spans = []
    for found in opening.finditer(code):
        depth = 1
        for mark in re.compile(r"[();]").finditer(code, found.end()):
            depth += {"(": 1, ")": -1, ";": 0}[mark[0]]
            if depth == 0 or mark[0] == ";":
                spans.append(range(found.end(), mark.start()))
                break
    return spans
