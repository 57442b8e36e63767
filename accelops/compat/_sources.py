"""Tells from its C++ and CUDA sources which extension a program wants to build. Names of files prove nothing.

Like the finder, this file imports neither torch nor accelops.
"""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Extension(NamedTuple):
    file: str  #: This file here has its stand-in.
    entries: dict[str, str]  #: The parameters of each function that it binds.
    published: str  #: The `digest` of each file, in each version that its authors have published.


_DCN_V1 = (
    "int kW, int kH, int dW, int dH, int padW, int padH, int dilationW, int dilationH, int group, int deformable_group"
)
_DCN_V2 = (
    "int kernel_h, int kernel_w, int stride_h, int stride_w, int pad_h, int pad_w, int dilation_h, int dilation_w, "
    "int group, int deformable_group, bool with_bias"
)
EXTENSIONS = [
    Extension(
        file="_fused_act_ext",
        entries={
            "fused_bias_act": "Tensor input, Tensor bias, Tensor refer, int act, int grad, float alpha, float scale"
        },
        published="6083e37a2b da4f2d9af3 156b7c2d47 58c9ae5e13",
    ),
    Extension(
        file="_upfirdn2d_ext",
        entries={
            "upfirdn2d": "Tensor input, Tensor kernel, int up_x, int up_y, int down_x, int down_y, "
            "int pad_x0, int pad_x1, int pad_y0, int pad_y1"
        },
        published="eca1f1e203 f8b833ea43 0d048b722f 54c9cf4972 8242702804",
    ),
    Extension(
        file="_upfirdn2d_plugin",
        entries={
            "upfirdn2d": "Tensor x, Tensor f, int upx, int upy, int downx, int downy, "
            "int padx0, int padx1, int pady0, int pady1, bool flip, float gain"
        },
        published="11623be8c4 725ebb034c 37809f3d6b 37bd52cf1a 5932f4c9b1",
    ),
    Extension(
        file="_bias_act_plugin",
        entries={
            "bias_act": "Tensor x, Tensor b, Tensor xref, Tensor yref, Tensor dy, int grad, int dim, int act, "
            "float alpha, float gain, float clamp"
        },
        published="b23f741fb4 168e9c2dd7 029ec3eea6",
    ),
    Extension(
        file="_filtered_lrelu_plugin",
        entries={
            "filtered_lrelu": "Tensor x, Tensor fu, Tensor fd, Tensor b, Tensor si, int up, int down, "
            "int px0, int px1, int py0, int py1, int sx, int sy, float gain, float slope, float clamp, "
            "bool flip_filters, bool writeSigns",
            "filtered_lrelu_act_": "Tensor x, Tensor si, int sx, int sy, float gain, float slope, float clamp, "
            "bool writeSigns",
        },
        published="e57b78150d 52553bcf1a 160c69da99 e26ed47848 3e81e7a49a 3bf8bdcc16",
    ),
    Extension(
        file="_deform_conv_ext",
        entries={
            "deform_conv_forward": "Tensor input, Tensor weight, Tensor offset, Tensor output, Tensor columns, "
            f"Tensor ones, {_DCN_V1}, int im2col_step",
            "deform_conv_backward_input": "Tensor input, Tensor offset, Tensor gradOutput, Tensor gradInput, "
            f"Tensor gradOffset, Tensor weight, Tensor columns, {_DCN_V1}, int im2col_step",
            "deform_conv_backward_parameters": "Tensor input, Tensor offset, Tensor gradOutput, Tensor gradWeight, "
            f"Tensor columns, Tensor ones, {_DCN_V1}, float scale, int im2col_step",
            "modulated_deform_conv_forward": "Tensor input, Tensor weight, Tensor bias, Tensor ones, Tensor offset, "
            f"Tensor mask, Tensor output, Tensor columns, {_DCN_V2}",
            "modulated_deform_conv_backward": "Tensor input, Tensor weight, Tensor bias, Tensor ones, Tensor offset, "
            "Tensor mask, Tensor columns, Tensor grad_input, Tensor grad_weight, Tensor grad_bias, Tensor grad_offset, "
            f"Tensor grad_mask, Tensor grad_output, {_DCN_V2}",
        },
        published="4920c2a4f2 b9195b5965 e22f2147c9 329011b922 dd141bf669",
    ),
]

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_MODULE = re.compile(r"\bPYBIND11_MODULE\s*\([^()]*\)\s*\{([^{}]*)\}")
_BINDING = re.compile(r'\s*\w+\s*\.\s*def\s*\(\s*"(\w+)"\s*,\s*&?\s*(\w+)\s*(?:,\s*"[^"]*"\s*)?\)\s*;\s*')
#: Copies differ in these without differing in what they compute: layout, headers, and spellings that torch has retired.
_IMMATERIAL = re.compile(r"#\s*include\s*<[^>]*>|\\$|\s|(?<=\.data)_ptr|\.type\(\)(?=\.is_cuda)", re.MULTILINE)


class Match(NamedTuple):
    extension: Extension
    edited: list[Path]  #: These files are not as in any published version.


def recognised(sources: Sequence[Path]) -> Match | None:
    """The extension that has exactly the same entries, if the sources are for CUDA."""
    if not any(source.suffix == ".cu" for source in sources):
        return None
    try:
        texts = _with_headers(sources)
    except OSError:
        return None
    entries = _entries("\n".join(texts.values()))
    for each in EXTENSIONS:
        if each.entries == entries:
            return Match(each, [path for path, text in texts.items() if digest(text) not in each.published.split()])
    return None


def digest(text: str) -> str:
    return hashlib.sha256(_IMMATERIAL.sub("", text).encode()).hexdigest()[:10]


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or " ", text)


def _with_headers(sources: Sequence[Path]) -> dict[Path, str]:
    """Each file without its comments, and likewise the files beside it that it includes."""
    texts: dict[Path, str] = {}
    unread = list(sources)
    while unread:
        path = unread.pop().resolve()
        if path not in texts:
            texts[path] = without_comments(path.read_text(encoding="utf-8-sig", errors="replace"))
            included = [path.parent / name for name in re.findall(r'#\s*include\s*"([^"\n]+)"', texts[path])]
            unread += filter(Path.is_file, included)
    return texts


def _entries(text: str) -> dict[str, str] | None:
    """None if the extension does anything but bind plain functions."""
    bodies = _MODULE.findall(text)
    if len(bodies) != 1 or _BINDING.sub("", bodies[0]) or re.search("TORCH_LIBRARY|RegisterOperators", text):
        return None
    return {name: _parameters(function, text) for name, function in _BINDING.findall(bodies[0])}


def _parameters(function: str, text: str) -> str:
    definitions = re.findall(rf"\b{function}\s*\(([^()]*)\)\s*\{{", text)
    plain = re.sub(r"\bconst\b|\b(?:torch|at)::|&", " ", ";".join(definitions))
    return ", ".join(" ".join(parameter.split()) for parameter in plain.split(","))
