"""The source pass: it rewrites the parts of CUDA that are not C++, and keeps every line where it was.

It runs before the preprocessor, so it reads macros and branches that may never be used. It therefore refuses nothing
itself: what it cannot rewrite becomes an error of the compiler, if that ever reaches it.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

_NOT_CODE = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|(?<![0-9A-Fa-f])'(?:\\.|[^'\\\n])+'""",
    re.DOTALL,
)
_GAP = r"(?:\s|\\\n)*"  # A macro's lines end in a backslash.
_REVERSED_GAP = re.compile(r"[\s\\]*")
_REST_OF_A_MACRO = re.compile(r"(?:\\\n|.)*")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_NVCC_MACRO = re.compile(r"\b__(CUDACC|NVCC|CUDA_ARCH|CUDACC_VER_MAJOR|CUDACC_VER_MINOR)__\b")

_REGISTERS = {
    "laneid": "emulator::lane()",
    "lanemask_eq": "1ull << emulator::lane()",
    "lanemask_lt": "(1ull << emulator::lane()) - 1",
    "lanemask_le": "(2ull << emulator::lane()) - 1",
    "lanemask_gt": "~((2ull << emulator::lane()) - 1)",
    "lanemask_ge": "~((1ull << emulator::lane()) - 1)",
}
_APPROXIMATE = {"ex2": "exp2f", "lg2": "log2f", "rcp": "1.0f / ", "rsqrt": "1.0f / sqrtf", "sqrt": "sqrtf"}
_APPROXIMATE |= {"tanh": "tanhf", "sin": "sinf", "cos": "cosf"}


class _Edit(NamedTuple):
    begin: int
    end: int
    text: str


def code_of(text: str) -> str:
    """The text with spaces in place of its comments and literals."""
    return _NOT_CODE.sub(lambda match: re.sub(r"\\\n|(.)", lambda m: " " if m[1] else m[0], match[0]), text)


@lru_cache(maxsize=4096)  # The sources of one extension share their headers.
def translated(text: str) -> str:
    code = code_of(text)
    edits = [*_launches(code), *_shared(code), *_bounds(code), *_assembly(text, code), *_words(code), *_casts(code)]
    parts, place = [], 0
    for edit in sorted(edits):
        if edit.begin >= place:
            line_breaks = re.findall(r"\\?\n", text[edit.begin : edit.end])
            parts += [text[place : edit.begin], edit.text, *line_breaks]
            place = edit.end
    return "".join([*parts, text[place:]])


def _after(pattern: re.Pattern[str], code: str, begin: int) -> int:
    """The place after what the pattern matches at `begin`."""
    found = pattern.match(code, begin)
    return found.end() if found else begin


def _after_group(code: str, begin: int) -> int:
    """The place after the bracket that closes the one at `begin`."""
    depth = 0
    for match in re.compile(f"[{re.escape(code[begin] + _CLOSERS[code[begin]])}]").finditer(code, begin):
        depth += 1 if match[0] == code[begin] else -1
        if not depth:
            return match.end()
    return len(code)


def _outside_groups(code: str, begin: int, end: int) -> Iterator[int]:
    """Each place that no bracket encloses. A bracket that opens is one of them."""
    while begin < end:
        yield begin
        begin = _after_group(code, begin) if code[begin] in _CLOSERS else begin + 1


def _launches(code: str) -> Iterator[_Edit]:
    """`kernel<<<grid, block>>>(x)` becomes `EMULATOR_LAUNCH((kernel), grid, block)(x)`."""
    closing = re.compile(r">[ \t]*>[ \t]*>(?!\s*>)")
    for opening in re.finditer(r"<[ \t]*<[ \t]*<", code):
        begin = _start_of_kernel(code, opening.start())
        places = _outside_groups(code, opening.end(), len(code))
        last = next((place for place in places if code[place] == ";" or closing.match(code, place)), None)
        end = closing.match(code, last) if last else None
        if end is None or code[begin : opening.start()].strip() in ("", "operator"):
            continue
        yield _Edit(begin, begin, "EMULATOR_LAUNCH((")
        yield _Edit(opening.start(), opening.end(), "), ")
        yield _Edit(end.start(), end.end(), ")")
        # The arguments pass through a template, where NULL would become an integer.
        if arguments := re.compile(rf"{_GAP}\(").match(code, end.end()):
            nulls = re.compile(r"\bNULL\b").finditer(code, arguments.end(), _after_group(code, arguments.end() - 1))
            yield from (_Edit(*null.span(), "nullptr") for null in nulls)


def _start_of_kernel(code: str, end: int) -> int:
    """It is a name, with any scopes, members, template arguments and subscripts, or an expression in parentheses."""
    backwards = code[max(end - 4096, 0) : end][::-1]
    word, joint = re.compile(r"[\s\\]*(?!(?:esle|nruter|od)\b)\w+"), re.compile(r"[\s\\]*(::|##|\.|>-)")
    place = 0
    while True:
        start = _after(_REVERSED_GAP, backwards, place)
        while backwards[start : start + 1] in (">", "]", ")"):
            place = _after_reversed_group(backwards, start)
            if backwards[start] == ")":
                break
            start = _after(_REVERSED_GAP, backwards, place)
        if name := word.match(backwards, place):
            place = name.end()
        link = joint.match(backwards, place)
        if not link:
            return end - place
        place = link.end()
        if not word.match(backwards, place) and not backwards[place:].startswith((">", "]")):
            return end - place


def _after_reversed_group(backwards: str, begin: int) -> int:
    """An angle bracket counts only outside other brackets, where it cannot be a comparison."""
    angles, others = 0, 0
    for place in range(begin, len(backwards)):
        others += (backwards[place] in ")]") - (backwards[place] in "([")
        if not others and backwards[place : place + 2] != ">-":
            angles += (backwards[place] == ">") - (backwards[place] == "<")
        if not angles and not others:
            return place + 1
    return len(backwards)


def _shared(code: str) -> Iterator[_Edit]:
    """`__shared__ float tile[32];` becomes a typedef of that type, and a reference to the emulator's memory."""
    for keyword in re.finditer(r"\b__shared__\b", code):
        line_start = code.rfind("\n", 0, keyword.start()) + 1
        logical_start = line_start
        while code[max(logical_start - 2, 0) : logical_start] == "\\\n":
            logical_start = code.rfind("\n", 0, logical_start - 1) + 1
        in_a_macro = code[logical_start : keyword.start()].lstrip().startswith("#")
        limit = _after(_REST_OF_A_MACRO, code, keyword.end()) if in_a_macro else len(code)
        end = next((place for place in _outside_groups(code, keyword.end(), limit) if code[place] == ";"), None)
        if end is None:
            continue
        begin = max(line_start, *(code.rfind(mark, line_start, keyword.start()) + 1 for mark in ";{}"))
        dropped = list(_storage_words(code, begin, end))
        is_dynamic = any(code[edit.begin : edit.end] == "extern" for edit in dropped)
        macro = "EMULATOR_DYNAMIC_SHARED" if is_dynamic else "EMULATOR_STATIC_SHARED"
        yield from dropped
        yield _Edit(*keyword.span(), "typedef")
        references = ""
        for name in _declared_names(code, keyword.end(), end, dropped):
            alias = f"{name[0]}{'##' * in_a_macro}_emulated"
            yield _Edit(*name.span(), alias)
            references += f" {macro}({alias}, {name[0]})"
        yield _Edit(end, end + 1, f";{references}")


def _storage_words(code: str, begin: int, end: int) -> Iterator[_Edit]:
    """A typedef can have none of these. Every shared variable is aligned to 256 bytes."""
    word = re.compile(r"\b(?:extern|static|__device__)\b|\b(?:alignas|__align__|__attribute__)\s*(?=(\())")
    for place in _outside_groups(code, begin, end):
        if match := word.match(code, place):
            yield _Edit(place, _after_group(code, match.end()) if match[1] else match.end(), "")


def _declared_names(code: str, begin: int, end: int, dropped: list[_Edit]) -> Iterator[re.Match[str]]:
    """Each declarator's name is its last word outside brackets."""
    word = re.compile(r"\b[A-Za-z_]\w*")
    angles, last = 0, None
    for place in _outside_groups(code, begin, end + 1):
        angles += (code[place] == "<") - (code[place] == ">")
        if angles or any(edit.begin <= place < edit.end for edit in dropped):
            continue
        last = word.match(code, place) or last
        if code[place] in ",;" and last:
            yield last


def _bounds(code: str) -> Iterator[_Edit]:
    """A kernel with launch bounds checks them first."""
    for match in re.finditer(r"\b(?:__launch_bounds__|C10_LAUNCH_BOUNDS_[12])\s*(?=\()", code):
        after = _after_group(code, match.end())
        body = next((place for place in _outside_groups(code, after, len(code)) if code[place] in "{;#"), None)
        is_defined_here = "define" in code[code.rfind("\n", 0, match.start()) + 1 : match.start()]
        if body and code[body] == "{" and not is_defined_here:
            arguments = _one_line(code[match.end() : after])
            yield _Edit(body, body + 1, f"{{ emulator::launch_bounds{arguments};")


def _assembly(text: str, code: str) -> Iterator[_Edit]:
    for match in re.finditer(rf"\b(?:asm|__asm|__asm__){_GAP}(?:volatile|__volatile__)?{_GAP}(?=\()", code):
        end = _after_group(code, match.end())
        inside = list(_outside_groups(code, match.end() + 1, end - 1))
        first_colon = next((place for place in inside if code[place] == ":"), end)
        strings = re.findall(r'"((?:\\.|[^"\\])*)"', text[match.end() : first_colon])
        instruction = " ".join(re.sub(r"\\[nt]", " ", "".join(strings)).split())
        operands = [text[at : _after_group(code, at)] for at in inside if code[at] == "(" and at > first_colon]
        if not instruction or re.search(r"[a-z]\.[a-z]|trap|exit", instruction):  # Anything else is the host's own.
            yield _Edit(match.start(), end, _ptx(instruction.strip("{}; "), [_one_line(each) for each in operands]))


def _one_line(text: str) -> str:
    return " ".join(text.replace("\\\n", " ").split())


def _ptx(instruction: str, operands: list[str]) -> str:
    if not instruction or instruction.startswith(("membar.", "fence.")):
        return "__threadfence()"
    if instruction == "trap":
        return "__trap()"
    read = re.fullmatch(r"mov\.[usb]32 %0, ?%%?(\w+)", instruction)
    if read and read[1] in _REGISTERS and len(operands) == 1:
        return f"{operands[0]} = {_REGISTERS[read[1]]}"
    function = re.fullmatch(r"(\w+)\.approx(?:\.ftz)?\.f32 %0, ?%1", instruction)
    if function and function[1] in _APPROXIMATE and len(operands) == 2:
        return f"{operands[0]} = {_APPROXIMATE[function[1]]}{operands[1]}"
    name = (re.findall(r"[a-z]\w*(?:\.[\w:]+)+|$", re.sub(r"\.reg[^;]*;", "", instruction))[0]) or "exit"
    refused = "inline_ptx_" + re.sub(r"\W", "_", name)
    return f'do {{ EMULATOR_REFUSES("the inline PTX {name}") void {refused}(); {refused}(); }} while (0)'


def _words(code: str) -> Iterator[_Edit]:
    """The C++ library has an attribute `__noinline__`, so that cannot be a macro."""
    for match in _NVCC_MACRO.finditer(code):
        yield _Edit(*match.span(), f"EMULATED_{match[1]}")
    for match in re.finditer(r"(?<![(,])(?<!define )\b__noinline__\b", code):
        yield _Edit(*match.span(), "")


def _casts(code: str) -> Iterator[_Edit]:
    """A kernel that is cast to a void pointer, for `cudaLaunchKernel`, leaves the types of its parameters behind."""
    kernels = re.findall(r"\b__global__\b[^;{]*?\b(?!__)(\w+)\s*\(", re.sub(r"__launch_bounds__\s*\(.*?\)", "", code))
    for match in re.finditer(r"(\(\s*(?:const\s+)?void\s*\*\s*\))\s*&?\s*(\w+)", code):
        if match[2] in kernels:
            yield _Edit(*match.span(1), "emulator::Eraser() * ")
