"""Answers the imports of the original extensions.

`accelops run` loads this file without the package around it as each Python starts. So neither it nor the files that it
imports may import torch or accelops until one of those names is asked for: a program may still have environment
variables to set for torch.
"""

import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType, ModuleType

from . import _loading, _stand_in, _stylegan_modules
from ._amending import Amender, Amendment, ends_in, lazily
from ._stand_in import ORIGIN as ORIGIN

#: DCNv2's `_ext` is loaded under this name. It never holds its own in `sys.modules`, where others would find it.
_DCNV2 = "dcn_v2_ext"
#: These are served in any package, since a package that is copied into another one keeps the end of its name.
_COPIED = "._C", ".fused_act_ext", ".upfirdn2d_ext", ".deform_conv_ext", ".deform_conv_cuda"
#: For each name, the files here whose `__all__` it gets.
_STAND_INS = {
    "spatial_correlation_sampler": "_spatial_correlation_sampler",
    "spatial_correlation_sampler.spatial_correlation_sampler": "_spatial_correlation_sampler",
    "spatial_correlation_sampler_backend": "_sampler_backend",
    "correlation_cuda": "_correlation_cuda",
    "resample2d_cuda": "_resample2d_cuda",
    "channelnorm_cuda": "_channelnorm_cuda",
    "alt_cuda_corr": "_alt_cuda_corr",
    "corr_sampler": "_corr_sampler",
    "softsplat": "_softsplat",
    "dcn.deform_conv_ext": "_deform_conv_ext",
    "dcn.deform_conv_cuda": "_deform_conv_cuda",
    _DCNV2: "_dcnv2_ext",
    "DCNv3": "_dcnv3",
    **dict.fromkeys(["DCNv4", "DCNv4.ext", "DCNv4.functions", "DCNv4.modules"], "_dcnv4 _flash_deform_attn"),
    **dict.fromkeys(["DCNv4.functions.dcnv4_func", "DCNv4.modules.dcnv4"], "_dcnv4"),
    "DCNv4.functions.flash_deform_attn_func": "_flash_deform_attn",
    "DCNv4.modules.flash_deform_attn": "_flash_deform_attn",
    "MultiScaleDeformableAttention": "_ms_deform_attn",
    **dict.fromkeys(["groundingdino._C", "adet._C", "deta._C"], "_ms_deform_attn"),
    "detrex._C": "_ms_deform_attn _dcnv3",
    "dynamicconv_cuda": "_dynamicconv_cuda",
    "lightconv_cuda": "_lightconv_cuda",
    "depthwise_conv2d_implicit_gemm": "_implicit_gemm",
    "_depthwise_conv2d_implicit_gemm_C": "_implicit_gemm_c",
    "fused_act.fused_act_ext": "_fused_act_ext",
    "upfirdn2d.upfirdn2d_ext": "_upfirdn2d_ext",
    "mmcv._ext": "_mmcv_ext",
    "pkg_resources": "_pkg_resources",
}
#: For each end of a name, the module that takes its place, even if the original is there.
_REPLACED = {**_stylegan_modules.REPLACED, "mmcv.ops.conv2d_gradfix": "accelops.conv2d_gradfix"}
_AMENDED = [
    Amendment("torch.utils.cpp_extension", ("load",), _loading.amend),
    Amendment("*upfirdn*", ("upfirdn2d", "UpFirDn2d"), lazily("_rosinality", "amend_upfirdn2d")),
    Amendment(
        "*fused_*act*", ("fused_leaky_relu", "FusedLeakyReLUFunction"), lazily("_rosinality", "amend_activation")
    ),
    Amendment(
        "conv2d_gradfix",
        ("conv2d", "conv_transpose2d", "no_weight_gradients", "enabled", "weight_gradients_disabled", "could_use_op"),
        lazily("_rosinality", "amend_gradfix"),
    ),
    Amendment(
        "mmcv.ops.fused_bias_leakyrelu",
        ("fused_bias_leakyrelu", "FusedBiasLeakyReLUFunction"),
        lazily("_rosinality", "amend_mmcv_activation"),
    ),
    *[
        Amendment(f"mmcv.ops.{name}", (name, "ext_module"), lazily("_mmcv_ops", "amend"))
        for name in ("upfirdn2d", "bias_act", "filtered_lrelu")
    ],
    *[
        Amendment(suffix, (function,), lazily("_functions", "amend"))
        for suffix, function in [
            ("deform_conv", "DeformConvFunction"),
            ("mmcv.ops.deform_conv", "DeformConv2dFunction"),
            ("mmcv.ops.modulated_deform_conv", "ModulatedDeformConv2dFunction"),
            ("dcn_v2", "_DCNv2"),
            ("resample2d", "Resample2dFunction"),
            ("channelnorm", "ChannelNormFunction"),
        ]
    ],
    Amendment("archs.arch_util", ("DCNv2Pack", "torchvision"), lazily("_callees", "amend_basicsr")),
    Amendment("archs.basicvsrpp_arch", ("BasicVSRPlusPlus", "torchvision"), lazily("_callees", "amend_basicsr")),
    *_stylegan_modules.AMENDED,
]


def install(force: bool = False, aliases: Mapping[str, str] | None = None) -> None:
    """Make the original extensions' names importable, and serve the copies of StyleGAN's operators in a program.

    Call it before the code that imports them. An original that is installed wins, unless `force` is true. `aliases`
    serves an extension that was built under another name, as in `{"my_package._C": "MultiScaleDeformableAttention"}`.

    >>> install()
    >>> from spatial_correlation_sampler import SpatialCorrelationSampler
    """
    earlier = _stand_in.finders()
    files = dict(_STAND_INS)
    for each in earlier:
        files |= each.files
    finder = _Finder(force or any(each.force for each in earlier), files | aliased(aliases or {}))
    sys.meta_path[:] = [finder, *(each for each in sys.meta_path if each not in earlier)]
    for name, module in list(sys.modules.items()):
        if (replacement := _replacement(name)) and module.__name__ != replacement:
            warnings.warn(f"{name} is already imported, and stays; call install() before that", stacklevel=2)
        elif force and name in finder.files and name not in ("pkg_resources", "softsplat") and not _is_ours(name):
            warnings.warn(f"the code that has already imported {name} keeps the original", stacklevel=2)
            del sys.modules[name]
    finder.amend_imported()


def aliased(aliases: Mapping[str, str]) -> dict[str, str]:
    """The files for each of a user's names."""
    if not isinstance(aliases, Mapping):
        raise TypeError(f"aliases is {aliases!r}; pass a dict from each module's name to the extension that it is")
    known = [name for name in _STAND_INS if name != "pkg_resources" and name.rpartition(".")[0] not in _STAND_INS]
    for name, original in aliases.items():
        if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("."))):
            raise ValueError(f"the alias {name!r} is not a module's name; pass one such as 'my_package._C'")
        if original not in known:
            raise ValueError(
                f"the alias {name!r} is for {original!r}, which is unknown; choose from {', '.join(known)}"
            )
    return {name: _STAND_INS[original] for name, original in aliases.items()}


def _replacement(name: str) -> str | None:
    return next((ours for suffix, ours in _REPLACED.items() if ends_in(name, suffix)), None)


def _is_ours(name: str) -> bool:
    return _stand_in.is_ours(sys.modules.get(name))


def _dcnv2_is_importing() -> bool:
    """Whether the module that is running imports `_ext` itself, and has code that calls DCNv2's entry."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and "_ext" in frame.f_code.co_names and _mentions(frame.f_code, "dcn_v2_forward")


def _mentions(code: CodeType, name: str) -> bool:
    return name in code.co_names or any(_mentions(each, name) for each in code.co_consts if isinstance(each, CodeType))


class _Finder(Amender):
    origin = ORIGIN

    def __init__(self, force: bool, files: dict[str, str]) -> None:
        super().__init__(_AMENDED)
        self.force = force
        self.files = files

    def _files_for(self, name: str) -> list[str]:
        end = ".".join(name.split(".")[-2:]) if name.endswith(_COPIED) else name
        return self.files.get(name, self.files.get(end, "")).split()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if _replacement(name):
            wanted = True
        elif self._may_need_cupy(name) and (spec := self._file_with_cupy(name, path, target)):
            return spec
        elif name == "_ext" and not self._files_for(name):
            wanted = _dcnv2_is_importing() and (self.force or not self._installed(name, path))
            name = _DCNV2
        elif not self._files_for(name):
            return super().find_spec(name, path, target)
        elif name == "pkg_resources":  # only for InternImage and StyleGAN3: other code must still find it missing
            wanted = (_is_ours("DCNv3") or _stylegan_modules.wants_pkg_resources()) and not self._installed(name, path)
        elif package != name and package in _STAND_INS and name != "DCNv4.ext":  # a clone lacks only that
            wanted = _is_ours(package)
        else:
            wanted = self.force or not self._installed(name, path)
        return ModuleSpec(name, self, origin=ORIGIN, is_package=True) if wanted else None  # type: ignore[arg-type]

    def _may_need_cupy(self, name: str) -> bool:
        last = name.rpartition(".")[2].lower()
        is_alias = name in self.files and name not in _STAND_INS
        return ("splat" in last or last == "correlation") and not is_alias

    def _file_with_cupy(self, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
        """Whatever has such a name keeps it, even under `force`. Only its source can tell whether it is a copy."""
        if spec := self.ask_the_others(name, path, target):
            from . import _without_cupy  # It would slow the start of every Python.

            _without_cupy.serve(spec, self.force)
        return spec

    def _installed(self, name: str, path: Sequence[str] | None) -> bool:
        """A bare folder of that name, such as a clone, has no origin."""
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        return any(spec and spec.origin for spec in specs)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if replacement := _replacement(name):
            sys.modules[name] = import_module(replacement)
            return
        for file in self._files_for(name):
            source = _stand_in.fill(module, file)
        for child in _STAND_INS:
            if child.rpartition(".")[0] == name:
                import_module(child)
        if name == "DCNv3":
            import_module("accelops.compat._pkg_resources").declare(name, source.VERSION)
