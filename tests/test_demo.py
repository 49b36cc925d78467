"""The demo at full length, and the ways of starting it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import digit_quality
import numpy as np
import pytest
from servers import RayHead
from support import ROOT, run_process
from test_training import TINY

from tcm_ray import Generator

pytestmark = pytest.mark.slow


def test_the_demo_draws_digits_and_stage_2_improves_on_stage_1(tcm, tmp_path):
    scores = []
    for seed in range(3):
        run = tmp_path / str(seed)
        tcm("stage2", "--no-ray", "--seed", seed, "--run", run)
        stages = [run / stage / "generator" for stage in ("stage1", "stage2")]
        scores.append([tcm.json("evaluate", model, "--data", run / "data")["fd_random"] for model in stages])
        quality = digit_quality.measure(Generator.load(stages[1]))
        assert quality["rarest_class"] >= 0.06 and quality["pixel_distance"] <= 0.1
        assert 0.7 <= quality["nearest_ratio"] <= 1.3
    first, second = np.mean(scores, axis=0)
    assert second < first


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_embedded_cluster_contacts_only_this_machine(tmp_path):
    (tmp_path / "tiny.yaml").write_text(TINY)
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-s", "0", "-o", tmp_path / "trace"]
    # With no switches set, and in a namespace that nothing could leave if the product failed to set them.
    alone = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    environment = {name: value for name, value in os.environ.items() if not re.match("RAY_(?!TMPDIR)|GLOO|AWS", name)}
    run_process(
        tmp_path / "log",
        "stage2",
        "--config",
        "tiny.yaml",
        "--workers",
        2,
        prefix=alone + trace,
        cwd=tmp_path,
        env=environment,
    )
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_ray_job_submit_with_and_without_a_working_directory(tmp_path):
    (tmp_path / "tiny.yaml").write_text(f"{TINY}run: {tmp_path}/run\n")
    with RayHead(2, dashboard=True, environment={"TCM_CONFIG": str(tmp_path / "tiny.yaml")}) as head:
        assert f"{tmp_path}/run/stage2/generator" in head.submit("--", "python", "jobs/stage2.py")
        said = head.submit("--working-dir", ".", "--", "python", "jobs/stage2.py", "--run", "runs/uploaded")
        assert Generator.load(f"{head.home.name}/runs/uploaded/stage2/generator").info.stage == "stage2", said
        uploaded = subprocess.check_output(["find", head.home.name, "-path", "*working_dir_files*"], text=True)
        assert "jobs/stage2.py" in uploaded and not re.search(r"/(\.venv|runs)/", uploaded)


def test_a_wheel_holds_every_file_of_the_package(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "__pycache__", "build")
    )
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {str(path.relative_to(source)) for path in (source / "tcm_ray").rglob("*") if path.is_file()} <= packed
