import importlib
import sys
from pathlib import Path

import pytest

from accelops.compat._catalogue import STAND_INS


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Writes files where imports find them. Afterwards their modules are forgotten, and so is `compat.install()`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    packages = set()

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
            packages.add(Path(name).parts[0].removesuffix(".py"))
        importlib.invalidate_caches()

    yield write
    for name in list(sys.modules):
        if name in STAND_INS or name.partition(".")[0] in packages:
            del sys.modules[name]
