import json
import shlex
import subprocess
import sys

import pytest

from dist_support import python
from hf_dist_npu import _cli
from hf_dist_npu._checks import software


@pytest.mark.parametrize(
    ("args", "named"),
    [
        ("bench --ranks 1", "--ranks"),
        ("bench --max-bytes lots", "--max-bytes"),
        ("bench --max-bytes 1T", "16G"),
        ("bench --min-bytes 2M --max-bytes 1MiB", "--min-bytes"),
        ("bench --output /no/such/folder/x.json", "--output"),
        ("bench --backend hccl", "torch_npu"),
        ("doctor --tolerance 0.5", "--tolerance"),
        ("doctor --tolerance inf", "--tolerance"),
        ("doctor --load-seconds 0", "--load-seconds"),
        ("doctor --device H100", "h100-pcie-80gb, h100-sxm-80gb"),
        ("doctor --device h100-sxm-80gb --baseline old.json", "not allowed with"),
        ("doctor --baseline /no/such/report.json", "cannot be read"),
        ("doctor --network-gbps nan", "--network-gbps"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(args, named, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(_cli.main(args.split()))
    assert named in capsys.readouterr().err


def test_the_output_file_is_written_though_nobody_reads_the_text(tmp_path):
    command = [
        sys.executable,
        "-m",
        "hf_dist_npu",
        "bench",
        "--ranks=2",
        "--max-bytes=1K",
        "--output=out.json",
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as bench:
        bench.stdout.close()
    assert bench.returncode == 0
    assert json.loads((tmp_path / "out.json").read_text())["results"]


def test_bench_fails_when_a_collective_gives_wrong_numbers(tmp_path):
    (tmp_path / "broken.py").write_text(
        "import sys, torch.distributed as dist, hf_dist_npu._cli as cli\n"
        "dist.broadcast = lambda tensor, source: None\n"
        "sys.exit(cli.main(['bench', '--max-bytes', '1K']))"
    )
    run = python("-m", "hf_spawn", "--nproc-per-node=2", tmp_path / "broken.py")
    assert run.returncode == 1
    assert "broadcast of 1024 bytes is wrong on ranks [1]" in run.stderr


def test_nodes_with_different_versions_are_named():
    nodes = [[software.Check("CANN", True, version)] for version in ("8.0", "8.0", "9.1")]
    assert [check.detail for check in software.merge(nodes) if not check.ok] == [
        "9.1 on the node of rank 2, but 8.0 on the first"
    ]


def test_doctor_names_the_rank_with_one_wrong_bit_in_a_product(tmp_path):
    (tmp_path / "flawed.py").write_text(
        "import os, sys, torch, hf_dist_npu._cli as cli\n"
        "def mm(a, b):\n"
        "    product = a @ b\n"
        "    if not a.equal(a.round()):  # whole numbers come out right, so only a comparison can tell\n"
        "        product.view(torch.int32)[17, 3] ^= 1\n"
        "    return product\n"
        "if os.environ['RANK'] == '1':\n"
        "    torch.mm = mm\n"
        "torch.distributed.distributed_c10d._unpickler = None  # whoever reaches the store can be a rank\n"
        "sys.exit(cli.main(['doctor', '--quick', '--tolerance=1000', '--json']))"
    )
    run = python("-m", "hf_spawn", "--nproc-per-node=3", tmp_path / "flawed.py")
    assert run.returncode == 1
    findings = json.loads(run.stdout)["findings"]
    assert [(found["kind"], found["ranks"]) for found in findings] == [("corruption", [1])]


def test_as_a_health_check_doctor_stops_a_node_that_has_become_slow(tmp_path):
    """The first attempt passes, and forges a baseline that the check before the second cannot meet."""
    (tmp_path / "train.py").write_text(
        "import json, pathlib\n"
        "report = json.loads(pathlib.Path('now.json').read_text())\n"
        "report['links'][0]['bandwidth_gb_s'] *= 1e6\n"
        "pathlib.Path('old.json').write_text(json.dumps(report))\n"
        "print('trained')\n"
        "raise SystemExit(3)"
    )
    doctor = f"{shlex.quote(sys.executable)} -m hf_dist_npu doctor --quick --tolerance 1000 --output now.json"
    in_a_job = "SLURM_NODEID=1 SLURM_NNODES=4 SLURM_NODELIST=localhost HF_SPAWN_HISTORY_DIR=history"
    check = f"{in_a_job} {doctor} $(test -e old.json && echo --baseline old.json)"
    flags = ["--no-preload", "--max-restarts=2", "--health-check", check]
    run = python("-m", "hf_spawn", *flags, "train.py", cwd=tmp_path)
    assert (run.returncode, run.stdout.count("trained")) == (1, 1), run.stderr
    assert "failed its health check" in run.stderr
    assert "slow cluster: 1 of 1 links within nodes fall short" in run.stderr
    assert not (tmp_path / "history").exists()
