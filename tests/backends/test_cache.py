"""`accelops build`, its cache, and the libraries that must not be opened."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import accelops
from accelops._core import backends
from accelops_backends.builder import _build, _cache
from accelops_backends.cpu import Cpu
from accelops_backends.runtime import _store

# One rank. Its compiler notes each call, and waits while the file `hold` exists.
RANK = """
import sys, pathlib
from accelops_backends.builder import _build, _cache
folder = pathlib.Path(sys.argv[1])
compiler = ["sh", "-c", 'echo >>"$0/calls"; while [ -e "$0/hold" ]; do sleep 0.05; done; c++ -fPIC "$@"', str(folder)]
print(*_cache.cached([_build.Target("libone.so", {folder / "source/one.cpp": compiler}, ["c++"], "c++", {})]))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELOPS_CACHE_DIR", str(tmp_path / "the cache"))
    (tmp_path / "source").mkdir()
    (tmp_path / "source/one.cpp").write_text("int one() { return 1; }")
    return tmp_path / "the cache"


@pytest.fixture
def target(tmp_path):
    return _build.Target("libone.so", {tmp_path / "source/one.cpp": ["c++", "-fPIC"]}, ["c++"], "a compiler", {})


def rank(folder):
    return subprocess.Popen([sys.executable, "-c", RANK, folder], stdout=subprocess.PIPE, start_new_session=True)


def test_eight_ranks_at_once_build_once(tmp_path):
    (library,) = {process.communicate()[0].decode().strip() for process in [rank(tmp_path) for _ in range(8)]}
    assert _store.manifest(Path(library))
    assert (tmp_path / "calls").read_text() == "\n"


def test_a_killed_build_leaves_no_lock_and_no_library(tmp_path, cache):
    (tmp_path / "hold").touch()
    first = rank(tmp_path)
    while not (tmp_path / "calls").exists():
        assert first.poll() is None
        time.sleep(0.02)
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()
    assert not list(cache.rglob("*.so"))
    (tmp_path / "hold").unlink()
    library = Path(rank(tmp_path).communicate(timeout=60)[0].decode().strip())
    assert sorted(os.listdir(library.parent)) == ["libone.json", "libone.so", "lock"]


def test_the_key_has_the_sources_the_compiler_and_the_architecture(target):
    variants = [{}, {"compiler": "c++ 99"}, {"architectures": ["sm_90"]}, {"machine": "other"}]
    paths = {_cache.cached([target._replace(manifest=facts)])[0] for facts in variants}
    next(iter(target.compilers)).write_text("int two() { return 2; }")
    assert len({*paths, *_cache.cached([target])}) == 5


def test_a_corrupt_library_in_the_cache_is_built_again(target):
    (library,) = _cache.cached([target])
    library.write_bytes(library.read_bytes()[:1000])
    assert _cache.cached([target]) == [library]
    assert not _store.faults([library])


def test_a_failed_build_leaves_no_library_and_an_unwritable_cache_is_named(target, cache, monkeypatch):
    next(iter(target.compilers)).write_text("not C++")
    with pytest.raises(RuntimeError, match="the native build failed"):
        _cache.cached([target])
    assert not list(cache.rglob("*.so"))
    monkeypatch.setenv("ACCELOPS_CACHE_DIR", __file__)
    with pytest.raises(RuntimeError, match=r"cannot build in .*set ACCELOPS_CACHE_DIR"):
        _cache.cached([target])


@pytest.fixture
def install(tmp_path):
    """A copy of the installed library that runs anywhere."""
    library = [*Cpu()._built.values()][-1][0]
    for file in library, library.with_suffix(".json"):
        shutil.copy(file, tmp_path)
    return tmp_path / library.name


def of_another_release(library):
    path = library.with_suffix(".json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sources": "0" * 16}))


def of_another_processor(library):
    content = bytearray(library.read_bytes())
    content[18] = 21  # the ELF header's machine: ppc64
    library.write_bytes(content)
    _store.write_manifest(library, {"machine": "ppc64"})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:20000]), "is corrupt"),
        (lambda path: path.with_suffix(".json").unlink(), "or its manifest is unreadable"),
        (lambda path: path.with_suffix(".json").write_text("[1]"), "or its manifest is unreadable"),
        (of_another_release, "was built from other sources"),
        (of_another_processor, "built for ppc64, does not load"),
    ],
)
def test_a_corrupt_or_mismatched_library_is_named_with_the_remedy(install, spoil, message, monkeypatch, command):
    spoil(install)
    backend = Cpu(install.parent)
    for table in backends.AVAILABLE, backends.KNOWN, backends._BY_DEVICE:
        monkeypatch.setitem(table, "cpu", backend)
    monkeypatch.setattr(backends, "_natives", {})
    with pytest.raises(RuntimeError) as error:
        accelops.correlation(*torch.ones(2, 1, 2, 3, 3))
    code, out, _ = command("doctor")
    assert code == 2
    for text in str(error.value), out:
        assert all(part in text for part in (str(install), message, "run `accelops build cpu`"))


def test_what_build_prints_is_what_a_node_without_a_compiler_then_loads(install, tmp_path, monkeypatch, command):
    """Of the sources, only the file that the loader speaks to."""
    whole = _build.cpu_targets()[0]
    small = whole._replace(compilers={path: line for path, line in whole.compilers.items() if path.stem == "library"})
    monkeypatch.setattr(_build, "cpu_targets", lambda: [small])
    assert "holds no library; run `accelops build cpu`" in Cpu(tmp_path / "source").probe()
    code, out, _ = command("build", "cpu")
    monkeypatch.setenv("PATH", "")
    for directory in tmp_path / "source", install.parent:
        assert Cpu(directory).probe() is None
        assert (code, out.splitlines()[0]) == (0, f"cpu: {Cpu(directory).library.path}")
    assert whole.manifest["compiler"] in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["npu"], "'npu' has no library to build; choose from cpu, cuda"),
        (["--arch", "9.0"], "needs one backend before it"),
        (["cuda", "rocm", "--arch", "9.0"], "needs one backend before it"),
        (["cpu", "--arch", "avx2"], "'avx2' is not a processor family; choose x86_64 or aarch64"),
        (["cuda-emulated", "--arch", "9.0"], "leave out --arch"),
    ],
)
def test_build_refuses_what_it_cannot_do(command, cache, arguments, message):
    code, _, err = command("build", *arguments)
    assert (code, cache.exists()) == (2, False)
    assert message in err
