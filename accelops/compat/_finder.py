"""Answers the imports of the original extensions, as `_catalogue.py` lists them.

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

from . import _catalogue, _stand_in
from ._amending import Amender, ends_in
from ._catalogue import STAND_INS
from ._stand_in import ORIGIN as ORIGIN

_GRADFIX = "accelops.conv2d_gradfix"


def install(force: bool = False, aliases: Mapping[str, str] | None = None) -> None:
    """Make the original extensions' names importable, and serve the copies of StyleGAN's operators in a program.

    Call it before the code that imports them. An original that is installed wins, unless `force` is true. `aliases`
    serves an extension that was built under another name, as in `{"my_package._C": "MultiScaleDeformableAttention"}`.

    >>> install()
    >>> from spatial_correlation_sampler import SpatialCorrelationSampler
    """
    earlier = _stand_in.finders()
    files = dict(STAND_INS)
    for each in earlier:
        files |= each.files
    finder = _Finder(force or any(each.force for each in earlier), files | aliased(aliases or {}))
    sys.meta_path[:] = [finder, *(each for each in sys.meta_path if each not in earlier)]
    for name, module in list(sys.modules.items()):
        if _is_gradfix(name) and module.__name__ != _GRADFIX:
            warnings.warn(f"{name} is already imported, and stays; call install() before that", stacklevel=2)
        elif force and name in finder.files and name not in ("pkg_resources", "softsplat") and not _is_ours(name):
            warnings.warn(f"the code that has already imported {name} keeps the original", stacklevel=2)
            del sys.modules[name]
    finder.amend_imported()


def aliased(aliases: Mapping[str, str]) -> dict[str, list[str]]:
    """The files for each of a user's names."""
    if not isinstance(aliases, Mapping):
        raise TypeError(f"aliases is {aliases!r}; pass a dict from each module's name to the extension that it is")
    known = [name for name in STAND_INS if name != "pkg_resources" and name.rpartition(".")[0] not in STAND_INS]
    for name, original in aliases.items():
        if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("."))):
            raise ValueError(f"the alias {name!r} is not a module's name; pass one such as 'my_package._C'")
        if original not in known:
            raise ValueError(
                f"the alias {name!r} is for {original!r}, which is unknown; choose from {', '.join(known)}"
            )
    return {name: STAND_INS[original] for name, original in aliases.items()}


def _is_gradfix(name: str) -> bool:
    return any(ends_in(name, suffix) for suffix in _catalogue.GRADFIX_COPIES)


def _is_ours(name: str) -> bool:
    return _stand_in.is_ours(sys.modules.get(name))


def _grid_sample_is_importing() -> bool:
    """Whether a `grid_sample_gradfix` is at its imports. StyleGAN3's compares torch's version with `pkg_resources`."""
    modules = sys.modules.copy().items()
    return any(ends_in(name, _catalogue.GRID_SAMPLE) and not hasattr(each, "grid_sample") for name, each in modules)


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

    def __init__(self, force: bool, files: dict[str, list[str]]) -> None:
        super().__init__(_catalogue.AMENDED)
        self.force = force
        self.files = files

    def _files_for(self, name: str) -> list[str]:
        end = ".".join(name.split(".")[-2:]) if name.endswith(_catalogue.IN_ANY_PACKAGE) else name
        return self.files.get(name, self.files.get(end, []))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if _is_gradfix(name):
            wanted = True
        elif self._may_need_cupy(name) and (spec := self._file_with_cupy(name, path, target)):
            return spec
        elif name == "_ext" and not self._files_for(name):
            wanted = _dcnv2_is_importing() and (self.force or not self._installed(name, path))
            name = _catalogue.DCNV2
        elif not self._files_for(name):
            return super().find_spec(name, path, target)
        elif name == "pkg_resources":  # It is only for InternImage and StyleGAN3. Other code must find it missing.
            wanted = (_is_ours("DCNv3") or _grid_sample_is_importing()) and not self._installed(name, path)
        elif package != name and package in STAND_INS and name != "DCNv4.ext":  # A clone lacks only that.
            wanted = _is_ours(package)
        else:
            wanted = self.force or not self._installed(name, path)
        return ModuleSpec(name, self, origin=ORIGIN, is_package=True) if wanted else None  # type: ignore[arg-type]

    def _may_need_cupy(self, name: str) -> bool:
        last = name.rpartition(".")[2].lower()
        is_alias = name in self.files and name not in STAND_INS
        return ("splat" in last or last == "correlation") and not is_alias

    def _file_with_cupy(self, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
        """Whatever has such a name keeps it, even under `force`. Only its source can tell whether it is a copy."""
        if spec := self.ask_the_others(name, path, target):
            from . import _without_cupy  # It would slow the start of every Python.

            _without_cupy.serve(spec, self.force)
        return spec

    def _installed(self, name: str, path: Sequence[str] | None) -> bool:
        """A bare folder of that name, such as a clone, has no origin."""
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        specs = (finder.find_spec(name, path) for finder in others)
        return any(spec and spec.origin for spec in specs)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if _is_gradfix(name):
            sys.modules[name] = import_module(_GRADFIX)
            return
        for file in self._files_for(name):
            _stand_in.fill(module, file)
        for child in STAND_INS:
            if child.rpartition(".")[0] == name:
                import_module(child)
        if name == "DCNv3":
            import_module("accelops.compat._pkg_resources").declare(name, version="1.1")
