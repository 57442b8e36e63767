"""Write libraries that do nothing in CANN's place, so that the real torch_npu and mx_driving load, with no device.

python ci/npu_stubs.py WHEEL_FOLDER DIRECTORY
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path


def main(wheel: Path, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for old in directory.glob("*.so"):
        old.unlink()
    torch = Path(find_spec("torch").origin).parent / "lib"
    environment = os.environ | {"LD_LIBRARY_PATH": f"{torch}:{wheel / 'torch_npu/lib'}"}
    libraries = [*wheel.glob("torch_npu/_C*.so"), wheel / "torch_npu/lib/libtorch_npu.so"]
    libraries += wheel.glob("mx_driving/_C*.so")  # It is built for an older torch, and misses two of its symbols.
    report = subprocess.run(["ldd", "-r", *libraries], env=environment, capture_output=True, text=True, check=True)
    symbols = set(re.findall(r"undefined symbol: (?!_?Py)(\w+)", report.stdout + report.stderr))
    source = "".join(f"int {name}() {{ return 0; }}\n" for name in sorted(symbols))
    for name in set(re.findall(r"(\S+) => not found", report.stdout)):
        subprocess.run(
            ["cc", "-xc", "-shared", "-fPIC", "-", "-o", directory / name], input=source, text=True, check=True
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
