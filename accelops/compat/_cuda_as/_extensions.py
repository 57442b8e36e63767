"""`torch.utils.cpp_extension` builds the program's CUDA extensions for the emulator.

For a `setup.py`, the library stays in accelops' cache, and the file that is installed is `NAME.py`. That imports the
library only under `accelops run --cuda-as`, and a real `NAME.so` beside it always wins.
"""

import hashlib
import inspect
import os
import pprint
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import extend
from .. import _loading
from . import _device, _toolkit
from ._patch import Function, around, caller, is_program, refuse, replace, show

_OPTIONS = "extra_cflags", "extra_cuda_cflags", "extra_ldflags", "extra_include_paths"
_STUB = '''"""`accelops run --cuda-as` built this extension for an emulator. It is not a CUDA build."""

import os
import sys

if os.environ.get("_ACCELOPS_CUDA_AS", "npu") == "npu":
    raise ImportError(
        f"{{__name__}} was built for an emulator, and works only under `accelops run --cuda-as`; "
        f"for a GPU, delete {{__file__}} and build it again"
    )

from accelops.compat._cuda_as._extensions import imported

sys.modules[__name__] = imported(**{record})
'''


def install() -> None:
    module = import_module("torch.utils.cpp_extension")
    show(module, "CUDA_HOME", lambda: os.environ.get("CUDA_HOME"))
    _route(module, "load", lambda given: _loading.stand_in(given, can_build=True) or _load(given))
    setattr(module.load, _loading.ASKS, True)
    _route(module, "load_inline", _load_inline)
    replace(module, "CUDAExtension", _cuda_extension)
    around(module.BuildExtension, "run", _run)
    around(module.BuildExtension, "build_extensions", _build_extensions)
    around(module.BuildExtension, "get_ext_filename", _filename)


def _emulator() -> ModuleType:
    return import_module("accelops_backends.emulated._extension")  # The backends import accelops.


def _has_cuda(sources: Sequence[object]) -> bool:
    return any(str(source).endswith(".cu") for source in sources)


def _listed(values: Any) -> list[str]:
    return [os.fspath(each) for each in ([values] if isinstance(values, str | os.PathLike) else values or [])]


def _route(module: ModuleType, name: str, emulate: Function) -> None:
    """An extension with no CUDA in it is torch's to build."""
    original = getattr(module, name)

    def load(*args: object, **kwargs: object) -> object:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        has_cuda = given["with_cuda"] or given.get("cuda_sources") or _has_cuda(_listed(given.get("sources")))
        return emulate(given) if has_cuda and is_program(caller()) else original(*args, **kwargs)

    replace(module, name, load)


def _load(given: dict[str, Any]) -> object:
    if given.get("is_standalone"):
        refuse("a standalone CUDA program", "build a module instead")
    module = extend.load_extension(
        given["name"],
        _listed(given["sources"]),
        backend=_device.emulator(),
        is_python_module=given["is_python_module"],
        verbose=given["verbose"],
        **{option: _listed(given[option]) for option in _OPTIONS},  # type: ignore[arg-type]
    )
    if not given["is_python_module"]:
        return module.__file__
    sys.modules[given["name"]] = module  # Some programs import it by its name afterwards.
    return module


def _load_inline(given: dict[str, Any]) -> object:
    """The sources get the headers and the bindings that torch documents."""
    host, device = _listed(given["cpp_sources"]), _listed(given["cuda_sources"])
    if not given.get("no_implicit_headers"):
        host.insert(0, "#include <torch/extension.h>")
        device.insert(0, "#include <torch/types.h>\n#include <cuda.h>\n#include <cuda_runtime.h>")
    if (functions := given["functions"]) is not None:
        described = functions if isinstance(functions, dict) else {name: name for name in _listed(functions)}
        host.append("PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {")
        for name, description in described.items():
            function = f"torch::wrap_pybind_function({name})" if given["with_pytorch_error_handling"] else name
            host.append(f'm.def("{name}", {function}, "{description}");')
        host.append("}")
    texts = {"main.cpp": "\n".join(host), "cuda.cu": "\n".join(device)}
    digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:16]
    folder = Path(given["build_directory"] or _toolkit.home() / "inline" / digest)
    for file, text in texts.items():
        _toolkit.write(folder / file, text)
    return _load(given | {"sources": [folder / file for file in texts]})


def _cuda_extension(name: str, sources: Sequence[str], *args: object, **kwargs: Any) -> object:
    """It adds neither torch's nor CUDA's libraries and headers, since the emulator's build has its own."""
    for option in "dlink", "dlink_libraries":
        kwargs.pop(option, None)
    extension = import_module("setuptools").Extension(name, _listed(sources), *args, **kwargs)
    extension.for_cuda = True
    # `setup.py develop` starts pip, whose isolated build would have no torch. To pip, 0 here means no isolation.
    os.environ.setdefault("PIP_NO_BUILD_ISOLATION", "0")
    return extension


def _is_emulated(extension: Any) -> bool:
    return getattr(extension, "for_cuda", False) or _has_cuda(extension.sources)


def _filename(original: Function, command: Any, name: str) -> object:
    """setuptools asks with the whole name, and also with its last part alone."""
    asking = [each for each in command.extensions or () if name in (each.name, command.get_ext_fullname(each.name))]
    asking = asking or [each for each in command.extensions or () if each.name.rpartition(".")[2] == name]
    if asking and all(map(_is_emulated, asking)):
        return os.path.join(*name.split(".")) + ".py"
    return original(command, name)


def _stub(command: Any, extension: Any) -> Path:
    return Path(command.get_ext_fullpath(extension.name)).with_name(f"{extension.name.rpartition('.')[2]}.py")


def _run(original: Function, command: Any) -> None:
    """Only here does the command tell where a file ends up, since it builds elsewhere and then copies it there."""
    for stub in (_stub(command, each) for each in command.extensions or () if _is_emulated(each)):
        if stub.exists() and not stub.read_bytes().startswith(_STUB.partition("\n")[0].encode()):
            raise RuntimeError(f"accelops run --cuda-as would overwrite {stub} with the extension; rename that file")
        if real := next(filter(Path.exists, map(stub.with_suffix, EXTENSION_SUFFIXES)), None):
            raise RuntimeError(f"{real} would hide what accelops run --cuda-as builds; delete it, or use a fresh copy")
    original(command)


def _build_extensions(original: Function, command: Any) -> None:
    extensions = command.extensions
    for extension in filter(_is_emulated, extensions):
        _build(command, extension)
    command.extensions = [each for each in extensions if not _is_emulated(each)]
    try:
        if command.extensions:
            original(command)
    finally:
        command.extensions = extensions


def _build(command: Any, extension: Any) -> None:
    name = command.get_ext_fullname(extension.name)
    stub = _stub(command, extension)
    sources = [os.path.abspath(source) for source in extension.sources]
    options = _options(extension)
    library = _emulator().build(name.rpartition(".")[2], sources, _device.emulator(), **options)
    record = {"name": name, "built": {_device.emulator(): str(library)}, "sources": sources, "options": options}
    stub.parent.mkdir(parents=True, exist_ok=True)
    stub.write_text(_STUB.format(record=pprint.pformat(record)), encoding="utf-8")


def _options(extension: Any) -> dict[str, list[str]]:
    flags = extension.extra_compile_args
    host, device = (flags.get("cxx", []), flags.get("nvcc", [])) if isinstance(flags, dict) else (flags, flags)
    macros = [f"-D{name}" if value is None else f"-D{name}={value}" for name, value in extension.define_macros]
    macros += [f"-U{name}" for name in extension.undef_macros]
    linked = [os.path.abspath(each) for each in extension.extra_objects]
    linked += [f"-L{os.path.abspath(folder)}" for folder in extension.library_dirs]
    linked += [f"-l{library}" for library in extension.libraries]
    return {
        "extra_cflags": [*macros, *map(_absolute, host)],
        "extra_cuda_cflags": [*macros, *map(_absolute, device)],
        "extra_ldflags": [*linked, *extension.extra_link_args],
        "extra_include_paths": [os.path.abspath(folder) for folder in extension.include_dirs],
    }


def _absolute(flag: str) -> str:
    return f"-I{os.path.abspath(flag[2:])}" if flag.startswith("-I") and flag != "-I" else flag


def imported(name: str, built: dict[str, str], sources: list[str], options: dict[str, list[str]]) -> ModuleType:
    """The module of an installed `NAME.py`. It is built again for the other emulator, or if the cache has lost it."""
    library = built.get(_device.emulator())
    if library is None or not os.path.exists(library):
        if missing := [source for source in sources if not os.path.exists(source)]:
            raise ImportError(
                f"{name} has no build for {_device.emulator()}, and its source {missing[0]} is gone; "
                "install it again under this `accelops run --cuda-as`"
            )
        library = _emulator().build(name.rpartition(".")[2], sources, _device.emulator(), **options)
    is_python_module = b"PyInit_" + name.rpartition(".")[2].encode() in Path(library).read_bytes()
    module: ModuleType = _emulator().load(name, Path(library), is_python_module=is_python_module)
    return module
