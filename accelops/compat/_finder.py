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
from types import ModuleType

from . import _loading, _stand_in, _stylegan_modules
from ._amending import Amender, Amendment, ends_in, lazily
from ._stand_in import ORIGIN as ORIGIN

#: For each name, the files here whose `__all__` it gets.
_STAND_INS = {
    "spatial_correlation_sampler": "_spatial_correlation_sampler",
    "spatial_correlation_sampler.spatial_correlation_sampler": "_spatial_correlation_sampler",
    "spatial_correlation_sampler_backend": "_sampler_backend",
    "correlation_cuda": "_correlation_cuda",
    "DCNv3": "_dcnv3",
    **dict.fromkeys(["DCNv4", "DCNv4.ext", "DCNv4.functions", "DCNv4.functions.dcnv4_func"], "_dcnv4"),
    **dict.fromkeys(["DCNv4.modules", "DCNv4.modules.dcnv4"], "_dcnv4"),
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
        elif force and name in finder.files and name != "pkg_resources" and not _is_ours(name):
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


class _Finder(Amender):
    origin = ORIGIN

    def __init__(self, force: bool, files: dict[str, str]) -> None:
        super().__init__(_AMENDED)
        self.force = force
        self.files = files

    def _files_for(self, name: str) -> list[str]:
        """A package that is copied into another one keeps the end of its name, as `third_party.groundingdino._C`."""
        end = ".".join(name.split(".")[-2:]) if name.endswith(("._C", ".fused_act_ext", ".upfirdn2d_ext")) else name
        return self.files.get(name, self.files.get(end, "")).split()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if _replacement(name):
            wanted = True
        elif not self._files_for(name):
            return super().find_spec(name, path, target)
        elif name == "pkg_resources":  # only for InternImage and StyleGAN3: other code must still find it missing
            wanted = (_is_ours("DCNv3") or _stylegan_modules.wants_pkg_resources()) and not self._installed(name, path)
        elif package != name and package in _STAND_INS and name != "DCNv4.ext":  # a clone lacks only that
            wanted = _is_ours(package)
        else:
            wanted = self.force or not self._installed(name, path)
        return ModuleSpec(name, self, origin=ORIGIN, is_package=True) if wanted else None  # type: ignore[arg-type]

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
