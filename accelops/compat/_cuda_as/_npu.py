"""On an Ascend NPU, torch-npu's own `transfer_to_npu` does all the work."""

import warnings
from importlib import import_module


def install() -> None:
    with warnings.catch_warnings(record=True):  # It would announce itself in every worker.
        import_module("torch_npu.contrib.transfer_to_npu")
