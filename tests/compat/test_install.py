"""What `compat.install()` and `accelops run` make importable, and what they leave alone."""

import importlib
import signal
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from samples import python

import accelops
from accelops.compat import _finder
from accelops.compat._catalogue import STAND_INS


def test_nothing_is_importable_until_it_is_asked_for(repository):
    names = [name for name in STAND_INS if "." not in name and name != "pkg_resources"]
    assert not any(map(find_spec, names))
    accelops.compat.install()
    accelops.compat.install()
    assert all(importlib.import_module(name).__spec__.name == name for name in names)
    assert sum(isinstance(each, _finder._Finder) for each in sys.meta_path) == 1


def test_an_installed_original_wins_unless_forced_and_a_clones_folder_never_does(repository):
    repository({"correlation_cuda.py": "original = True", "DCNv3/README.md": ""})
    accelops.compat.install()
    assert importlib.import_module("correlation_cuda").original
    assert importlib.import_module("DCNv3").dcnv3_forward
    with pytest.warns(UserWarning, match="already imported correlation_cuda keeps the original"):
        accelops.compat.install(force=True)
    assert not hasattr(importlib.import_module("correlation_cuda"), "original")


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_a_finder_that_has_only_find_module_as_in_old_six_is_passed_over(repository):
    sys.meta_path.append(SimpleNamespace(find_module=lambda name, path=None: None))
    accelops.compat.install()
    assert importlib.import_module("correlation_cuda").__spec__.origin == _finder.ORIGIN


def test_an_extension_that_is_built_inside_a_package_is_served_there(repository):
    packages = "groundingdino", "detrex", "vendored/groundingdino", "DCNv4"
    repository({f"{package}/__init__.py": "own = True" for package in packages})
    accelops.compat.install()
    from DCNv4 import ext, own
    from detrex import _C as both
    from groundingdino import _C as attention
    from vendored.groundingdino import _C as copied

    assert own
    assert ext.dcnv4_forward
    assert attention.ms_deform_attn_backward is copied.ms_deform_attn_backward is both.ms_deform_attn_backward
    assert both.dcnv3_forward


def test_any_other_name_takes_one_line(repository, tmp_path):
    repository({"vendored/__init__.py": "", "use.py": "from vendored import ops; print(ops.dcnv3_forward.__name__)"})
    accelops.compat.install(aliases={"vendored.ops": "DCNv3"})
    accelops.compat.install()
    assert importlib.import_module("vendored.ops").dcnv3_forward
    process = python("-m", "accelops", "run", "--alias", "vendored.ops=DCNv3", tmp_path / "use.py")
    assert process.stdout == "dcnv3_forward\n", process.stderr
    with pytest.raises(ValueError, match="is for 'DCNv2', which is unknown; choose from spatial_correlation_sampler,"):
        accelops.compat.install(aliases={"ops": "DCNv2"})
    with pytest.raises(ValueError, match="the alias 'my ops' is not a module's name"):
        accelops.compat.install(aliases={"my ops": "DCNv3"})


@pytest.mark.filterwarnings("ignore:pkg_resources is deprecated")
@pytest.mark.parametrize("setuptools", ["as installed", "without pkg_resources"])
def test_internimage_finds_version_1_1(repository, monkeypatch, setuptools):
    monkeypatch.delitem(sys.modules, "pkg_resources", raising=False)
    accelops.compat.install()
    if setuptools != "as installed":
        monkeypatch.setattr(_finder._Finder, "_installed", lambda *args: False)
        assert sys.meta_path[0].find_spec("pkg_resources", None) is None
    importlib.import_module("DCNv3")
    resources = importlib.import_module("pkg_resources")
    monkeypatch.syspath_prepend("anywhere")  # This calls into the module, once it is imported.
    assert float(resources.get_distribution("DCNv3").version) == 1.1
    assert resources.get_distribution("accelops").version == accelops.__version__


def test_mmcv_lite_gets_its_ext_and_both_copies_of_gradfix_are_ours(repository):
    files = [f"{folder}/conv2d_gradfix.py" for folder in ("mmcv/ops", "torch_utils/ops", "vendored/torch_utils/ops")]
    repository(
        dict.fromkeys(files, "raise SystemExit") | {"mmcv/ops/__init__.py": "from .conv2d_gradfix import conv2d"}
    )
    accelops.compat.install()
    extension = importlib.import_module("mmcv._ext")
    assert find_spec("mmcv._ext").loader
    with pytest.raises(NotImplementedError, match=r"no stand-in for mmcv\._ext\.softnms; install the full mmcv"):
        extension.softnms()
    assert importlib.import_module("mmcv.ops").conv2d is accelops.conv2d_gradfix.conv2d
    for package in "torch_utils.ops", "vendored.torch_utils.ops":
        assert __import__(package, fromlist=["conv2d_gradfix"]).conv2d_gradfix is accelops.conv2d_gradfix
    assert accelops.conv2d_gradfix.__spec__.name == "accelops.conv2d_gradfix"


def test_a_gradfix_that_came_first_is_a_warning(repository):
    repository({"torch_utils/ops/conv2d_gradfix.py": ""})
    importlib.import_module("torch_utils.ops.conv2d_gradfix")
    with pytest.warns(UserWarning, match="is already imported, and stays"):
        accelops.compat.install()


PROGRAM = """
import multiprocessing, sys
import beside

def worker():
    import correlation_cuda
    print("worker", hasattr(correlation_cuda, "original"), flush=True)

if __name__ == "__main__":
    print(sys.argv[1:], "torch" in sys.modules, sys.modules["sitecustomize"].mine, flush=True)
    process = multiprocessing.get_context("spawn").Process(target=worker)
    process.start()
    process.join()
    sys.exit(7)
"""


def test_run_passes_on_arguments_and_the_exit_code_and_reaches_spawned_workers(repository, tmp_path):
    repository({"a b/train.py": PROGRAM, "a b/beside.py": "", "sitecustomize.py": "mine = 1"})
    repository({"correlation_cuda.py": "original = True"})
    arguments = ["--force", "-m", "--", "-h", "two words"]
    process = python("-m", "accelops", "run", tmp_path / "a b/train.py", *arguments, PYTHONPATH=str(tmp_path))
    assert (process.returncode, process.stdout) == (7, f"{arguments} False 1\nworker True\n"), process.stderr
    process = python("-m", "accelops", "run", "--force", "-m", "train", "-x", PYTHONPATH=f"{tmp_path}:{tmp_path}/a b")
    assert (process.returncode, process.stdout) == (7, "['-x'] False 1\nworker False\n"), process.stderr


def test_a_signal_ends_run_as_it_ends_the_program(tmp_path, command):
    (tmp_path / "ends.py").write_text("import os; os.kill(os.getpid(), 15)")
    assert python("-m", "accelops", "run", tmp_path / "ends.py").returncode == -signal.SIGTERM
    assert command("run")[0] == 2
