"""What the tests of ONNX export share."""

import pytest
import torch


def runtime_for(route):
    """onnxruntime, or a skip where this route of export cannot be checked."""
    if route != "TorchScript" and torch.__version__ < "2.8":
        pytest.skip("this torch's newer exporter does not say that it is running")
    pytest.importorskip("onnx")
    return pytest.importorskip("onnxruntime")


def standard_operators(path):
    """The kind of each node of a saved model, which must be valid and have none but ONNX's own."""
    import onnx

    onnx.checker.check_model(saved := onnx.load(path), full_check=True)
    assert {node.domain for node in saved.graph.node} == {""}
    return [node.op_type for node in saved.graph.node]
