"""The HCCL path, on a stand-in torch_npu that is checked against the real wheel."""

import ast
import json
import os
import re
import zipfile

import pytest

from dist_support import STAND_IN, python

pytest_plugins = ["pytester"]


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.delenv("HF_DIST_BACKEND")
    monkeypatch.setenv("PYTHONPATH", str(STAND_IN))
    monkeypatch.setenv("TILE_FWK_DEVICE_ID_LIST", "4,5")


def test_hccl_is_detected_selects_the_listed_devices_and_names_communicators(stand_in, pytester):
    pytester.makepyfile("""
        import pytest, torch
        from hf_dist_npu import DistributedConfig

        @pytest.mark.distributed(2)
        def test_names(dist_rank, dist_device):
            assert str(dist_device) == f"npu:{4 + dist_rank}"
            assert torch.distributed.get_backend() == "hccl"
            names = DistributedConfig().init_hccl_comm(dist_rank, {"all": [0, 1], "last": [1]})
            expected = [["hccl-of-2-for-0-on-4"], ["hccl-of-2-for-1-on-5", "hccl-of-1-for-1-on-5"]]
            assert names == expected[dist_rank]

        def test_more_than_the_machine_has(monkeypatch):
            monkeypatch.delenv("TILE_FWK_DEVICE_ID_LIST")
            with pytest.raises(ValueError, match="only 6 are visible"):
                DistributedConfig(7)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=2)


def test_the_stand_in_refuses_what_torch_npu_refuses(stand_in, pytester):
    pytester.makepyfile("""
        import multiprocessing, pytest, torch, torch.distributed as dist, torch_npu

        def test_cpu_tensors():
            dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
            for collective in (dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0)):
                with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                    collective(torch.ones(1))
            dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))

        @pytest.mark.parametrize(("visible", "count"), [("1,3", 2), ("3,1", 0), ("0,6,7", 1), ("0,1;2", 2)])
        def test_devices_that_are_not_visible(monkeypatch, visible, count):
            monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
            assert (torch.npu.device_count(), torch.npu.is_available()) == (count, count > 0)
            with pytest.raises(RuntimeError, match="107001"):
                torch.npu.set_device(count)

        def test_a_device_of_another_kind():
            with pytest.raises(ValueError, match="Expected a npu device"):
                torch.npu.set_device(torch.device("cpu"))

        def test_a_fork_after_the_device_was_used():
            torch.npu.set_device("npu:1")
            assert torch.npu.current_device() == 1
            child = multiprocessing.get_context("fork").Process(target=torch.npu.set_device, args=(0,))
            child.start()
            child.join()
            assert child.exitcode == 1
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=7)


def test_importing_the_package_leaves_torch_npu_alone(stand_in):
    assert python("-c", "import sys, hf_dist_npu; sys.exit('torch_npu' in sys.modules)").returncode == 0


def test_doctor_names_a_mismatched_torch_npu_that_breaks_the_import_of_torch(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.1.0.post3\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    doctor = python("-m", "hf_dist_npu", "doctor", "--json")
    failed = {
        check["name"]: check["detail"] for check in json.loads(doctor.stdout)["checks"] if not check["ok"]
    }
    assert doctor.returncode == 1
    assert "does not match torch" in failed["torch_npu"]
    assert "set_env.sh" in failed["CANN folder"]
    assert "libhccl.so" in failed["runtime"]


def test_doctor_reads_the_cann_and_driver_versions(stand_in):
    checks = json.loads(python("-m", "hf_dist_npu", "doctor", "--json").stdout)["checks"]
    details = {check["name"]: check["detail"] for check in checks}
    assert (details["backend"], details["CANN"], details["driver"]) == ("hccl", "9.1.0", "25.2.0")


def signatures(source):
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return {node.name: ast.unparse(node.args) for node in functions if not node.name.startswith("_")}


@pytest.mark.stress
def test_the_stand_in_has_the_names_and_signatures_of_the_real_wheel(tmp_path):
    """The wheel is only read: installed without CANN, it would break torch."""
    if not (path := os.environ.get("TORCH_NPU_WHEEL")):
        download = python(
            "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", tmp_path, "torch_npu"
        )
        assert download.returncode == 0, download.stderr
        (path,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(path) as wheel:
        sources = {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py")}
    exported = sources["torch_npu/npu/__init__.py"]
    for file in (STAND_IN / "torch_npu/npu").glob("*.py"):
        ours = signatures(file.read_text())
        assert ours.items() <= signatures(sources[f"torch_npu/npu/{file.name}"]).items()
        assert all(f'"{name}"' in exported for name in ours.keys() - {"get_cann_version"})
    # These two are native, so the wheel's own calls are the evidence.
    everything = "".join("".join(sources.values()).split())
    assert '._get_backend(torch.device("npu")).get_hccl_comm_name(rank)' in everything
    assert re.search(r'Backend.register_backend\("hccl",.{,200}?devices=\["npu"\]', everything)
    assert "Cannotre-initializeNPUinforkedsubprocess" in everything
    assert "Expectedanpudevice" in everything
