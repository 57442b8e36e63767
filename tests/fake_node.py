"""The files and the tools by which a machine shows its accelerators, in a temporary folder."""

from accelops_backends import npu
from accelops_backends.builder import _toolkits
from accelops_backends.runtime import _kfd, _nvidia, _pci


class Node:
    def __init__(self, root, monkeypatch):
        self.root = root
        for folder in "bin", "dev", "pci":
            (root / folder).mkdir()
        (root / "bin/env").symlink_to("/usr/bin/env")
        monkeypatch.setenv("PATH", str(root / "bin"))
        for name in "ACCELOPS_BUILD", "TORCH_CUDA_ARCH_LIST", "PYTORCH_ROCM_ARCH", "CUDA_HOME", "ROCM_PATH":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(_kfd, "_NODES", root / "kfd")
        monkeypatch.setattr(_pci, "_DEVICES", root / "pci")
        monkeypatch.setattr(_nvidia, "_DRIVER", root / "nvidia")
        monkeypatch.setattr(_nvidia, "_NODES", root / "dev")
        monkeypatch.setattr(npu, "_DEVICES", root / "dev")
        monkeypatch.setattr(_toolkits, "site_folders", lambda: [root / "site"])
        monkeypatch.setattr(_toolkits, "versions", lambda home, oldest: [root / home.lstrip("/")])

    def script(self, path, body):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def tool(self, name, text, code=0, home="."):
        """A program that prints this text. Without a home it is on the PATH."""
        return self.script(f"{home}/bin/{name}", f"printf '{text}\\n'; exit {code}")

    def nvidia(self, capability="9.0", driver="580.65.06"):
        self.script("bin/nvidia-smi", f"case $1 in *compute_cap) echo {capability} ;; *) echo {driver} ;; esac")

    def amd(self, *versions):
        """As the kernel lists them: 90010 for gfx90a, and 0 for a processor."""
        for index, version in enumerate([0, *versions]):
            folder = self.root / "kfd" / str(index)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")

    def pci(self, vendor, kind, product, driver=None):
        folder = self.root / "pci" / f"{vendor}:{product}"
        folder.mkdir()
        for name, number in {"vendor": vendor, "class": kind, "device": product}.items():
            (folder / name).write_text(f"{number:#06x}\n")
        if driver:
            (folder / "driver").symlink_to(f"../drivers/{driver}")
