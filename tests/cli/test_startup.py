"""The command line on a node where `import torch` fails."""

import json

from samples import plugin, python


def test_doctor_answers_where_torch_npu_breaks_the_import_of_torch(tmp_path):
    plugin(
        tmp_path, "torch_npu", "raise ImportError('libhccl.so: no such file')", "torch.backends", "torch_npu:_autoload"
    )
    environment = {"PYTHONPATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
    assert "Failed to load the backend extension" in python("-c", "import accelops", **environment).stderr
    process = python("-m", "accelops", "doctor", "--json", **environment)
    report = json.loads(process.stdout)
    assert (process.returncode, report["format"], report["version"]) == (2, "accelops-doctor", 1)
    assert "cpu" in [facts["name"] for facts in report["backends"]]
    for part in "torch-npu cannot load without CANN (libhccl.so", "set_env.sh", "TORCH_DEVICE_BACKEND_AUTOLOAD=0":
        assert part in report["problems"][0]


def test_a_torch_that_cannot_be_imported_at_all_exits_2(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: no such file')")
    for arguments in ["verify"], ["doctor", "--json"]:
        process = python("-m", "accelops", *arguments, PYTHONPATH=str(tmp_path))
        assert process.returncode == 2
        assert "`import torch` fails (OSError: libcudnn.so.9" in process.stderr
    assert "libcudnn" in json.loads(process.stdout)["problems"][0]
