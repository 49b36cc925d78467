"""Nothing is destroyed before its replacement exists: other people's files, full disks, and two writers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from support import ROOT, Process, brief, contents, quick, write_files

import tcm_ray
from tcm_ray.errors import LeaseLostError
from tcm_ray.evaluation import records
from tcm_ray.io import fences, lease, storage
from tcm_ray.runtime.distributed import ProcessGroup
from tcm_ray.training import commits
from tcm_ray.training.metrics_log import MetricsLog


def test_a_folder_of_samples_has_one_origin(tcm, models, tmp_path):
    out = ["--out", tmp_path, "--seeds"]
    write_files(tmp_path, {"000001.png": b"mine", "notes.txt": b"mine"})
    assert "000001.png" in tcm.refuses("sample", models["mlp"], *out, "0-1")
    tcm("sample", models["mlp"], *out, "0-1", "--overwrite")
    tcm("sample", models["mlp"], *out, "1-2")
    before = contents(tmp_path)
    for other in ([models["edm2"]], [models["mlp"], "--steps", 2], [models["edm2"], "--overwrite"]):
        assert "did not draw" in tcm.refuses("sample", *other, *out, "2-5")
    assert contents(tmp_path) == before and len(before) == 4


def test_an_interrupted_write_leaves_the_old_file_and_nothing_like_it(tmp_path):
    storage.write(f"{tmp_path}/a.png", b"old")
    with pytest.raises(KeyboardInterrupt), storage.writing(f"{tmp_path}/a.png"):
        assert [path.name for path in tmp_path.glob("*.png")] == ["a.png"]
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a.png": b"old"}


def test_metrics_are_appended_and_a_cut_row_is_left_out(tmp_path, monkeypatch):
    written = []
    write, write_from = storage.write, storage.write_from
    monkeypatch.setattr(storage, "write", lambda *given: written.append(len(given[-1])) or write(*given))
    monkeypatch.setattr(storage, "write_from", lambda *given: written.append(len(given[-1])) or write_from(*given))
    log = MetricsLog(str(tmp_path), 0, ProcessGroup.alone())
    for step in range(100):
        log.add({"step": step})
        log.write()
        log.extend_last({"score": 1})
    log.write()
    log.finish_writing()
    assert sum(written) < 2 * (tmp_path / records.METRICS).stat().st_size
    with open(tmp_path / records.METRICS, "a") as file:
        file.write('{"step": 1')
    assert records.read_rows(str(tmp_path)) == [{"step": step, "score": 1} for step in range(100)]


@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.parametrize("change", ["write", "upload", "remove"])
def test_a_job_that_is_paused_after_its_check_cannot_write(change, on_s3, request, tmp_path):
    folder = request.getfixturevalue("bucket") if on_s3 else str(tmp_path)
    file, checks = f"{folder}/file", []
    storage.write(file, b"first")

    def check():
        if checks:
            raise LeaseLostError
        checks.append("passed")
        with fences.around(folder, lambda: None):
            storage.remove_partial_files(folder)
            storage.write(file, b"the successor's")
        fences.adopt({folder: check})

    with pytest.raises(LeaseLostError), fences.around(folder, check):
        if change == "upload":
            with storage.writing(file) as path, open(path, "wb") as large:
                large.truncate(9 << 20)  # which goes up in parts
        else:
            storage.write(file, b"stale") if change == "write" else storage.remove(file)
    assert storage.read(file) == b"the successor's"


def test_a_suspended_process_wakes_to_find_the_run_finished(tcm, shards, models, tmp_path, monkeypatch, no_reports):
    run = tmp_path / "run"
    flags = [
        *quick(shards, run, models["mlp"], steps=10**6),
        "--no-ray",
        "--checkpoint-every",
        5,
        "--learning-rate",
        1e-5,
    ]
    with Process(tmp_path / "log", "stage2", *flags) as job:
        job.until(lambda: commits.committed(f"{run}/stage2"))
        job.process.send_signal(signal.SIGSTOP)
        monkeypatch.setattr(lease, "_host", lambda: "elsewhere")
        monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
        tcm("stage2", *flags, "--max-steps", commits.newest(f"{run}/stage2").step + 2)
        finished = contents(run)
        job.process.send_signal(signal.SIGCONT)
        assert "another job took this folder over" in job.finish(1)
    assert contents(run) == finished


def test_a_lease_that_cannot_be_renewed_says_so_and_goes_on(tmp_path, monkeypatch, caplog):
    def full(*arguments):
        raise tcm_ray.TcmError("No space left on device")

    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.01)
    with lease.hold(str(tmp_path)):
        with monkeypatch.context() as patch:
            patch.setattr(storage, "write", full)
            time.sleep(0.2)
        renewals = lease.Lease.read(f"{tmp_path}/lease.json").renewals
        time.sleep(0.2)
        assert lease.Lease.read(f"{tmp_path}/lease.json").renewals > renewals
    assert caplog.text.count("cannot be renewed") == 1


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path, monkeypatch, no_reports):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TCM_CACHE", f"{tmp_path}/file/cache")
    assert tcm_ray.train(brief("digits", tmp_path / "run"), "pretrain").metrics["step"] == 3


ON_A_FULL_DISK = """
import contextlib, io, json, os, shutil, sys
import numpy as np, tcm_ray.cli
from support import REFERENCE, contents, make_shards, noise_images, quick
from pathlib import Path
from tcm_ray.data.shards import Shards

disk, shards, model, other = sys.argv[1:]
np.savez("images.npz", noise_images(400))
commands = {
    "prepare": ["prepare", "images.npz", f"{disk}/shards", "--size", 8, "--overwrite"],
    "import": ["import", REFERENCE / "edm2-edm2.pkl", f"{disk}/imported", "--overwrite"],
    "export": ["export", model, f"{disk}/export", "--overwrite"],
    "grid": ["sample", other, "--seeds", "0-255", "--out", f"{disk}/grid.png"],
    "array": ["sample", model, "--seeds", "0-255", "--out", f"{disk}/samples.npz"],
    "folder": ["sample", model, "--out", f"{disk}/folder"],
    "train": ["stage2", *quick(shards, f"{disk}/run", model), "--no-ray"],
}


def run(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        return tcm_ray.cli.main(list(map(str, arguments))), said.getvalue().splitlines()[-1:]


assert [run(*command)[0] for command in commands.values()] == [0] * len(commands)
commands["train"] += ["--max-steps", 9]
commands["folder"] += ["--seeds", "0-999"]
commands["search"] = ["evaluate", f"{disk}/run/stage2/last", "--data", shards, "--samples", 4, "--search-mid-time"]
before, found = contents(disk), {}
for room in (0, 32 << 10):
    for name, command in commands.items():
        Path(disk, "filler").unlink(missing_ok=True)
        Path(disk, "filler").write_bytes(bytes(max(shutil.disk_usage(disk).free - room, 0)))
        if not (room and name == "search"):
            found[f"{name} with {room} bytes"] = run(*command)
os.remove(f"{disk}/filler")
after = contents(disk)
records = ("run.json", "config.yaml", "metrics.jsonl", "finished.json")
assert [name for name in before if after.get(name) != before[name] and not name.endswith(records)] == []
assert Shards(f"{disk}/shards").rows(0, 400).images.shape[0] == 400
assert run(*commands["train"])[0] == 0

# The cache shares the disk, and would fill it.
os.environ["TCM_CACHE"] = f"{disk}/cache"
large = make_shards(Path.cwd(), 30_000)
Path(disk, "filler").write_bytes(bytes(shutil.disk_usage(disk).free - (3 << 20)))
assert run("stage2", *quick(large, f"{disk}/beside", model, steps=3, batch=8000), "--no-ray")[0] == 0
Path("found.json").write_text(json.dumps(found))
"""


def test_each_command_on_a_full_disk(shards, models, tmp_path):
    (tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=12m small disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], cwd=tmp_path).returncode:
        pytest.skip("a small file system cannot be mounted here")
    command = [*mounted, sys.executable, "-c", ON_A_FULL_DISK, tmp_path / "disk", shards, models["mlp"], models["edm2"]]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    for name, (status, (line,)) in json.loads((tmp_path / "found.json").read_text()).items():
        assert status == 1 and line.startswith(f"error: {tmp_path}/disk") and "No space left" in line, (name, line)


def test_an_exported_program_refuses_labels_that_do_not_exist(models, tmp_path):
    import onnxruntime

    tcm_ray.export(models["mlp"], tmp_path, onnx=True)
    program, session = (
        torch.export.load(tmp_path / "model.pt2").module(),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    noise = torch.zeros(1, 1, 3, 8, 8)
    assert program(noise, torch.tensor([2])).shape == (1, 8, 8, 3)
    for label in (3, -1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            program(noise, torch.tensor([label]))
        with pytest.raises(Exception, match="out of data bounds"):
            session.run(None, {"noise": noise.numpy(), "labels": [label]})


def test_serving_needs_rays_token(tcm, models, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    assert "RAY_AUTH_MODE" in tcm.refuses("serve", models["mlp"])


def test_control_characters_in_a_name_stay_text(tcm, models, tmp_path):
    name = tmp_path / "a\x1b[2J\x9b\r.png"
    for printed in (tcm.refuses("sample", name), tcm("sample", models["mlp"], "--out", name)):
        assert "a\\x1b[2J\\x9b\\r" in printed and printed.strip().isprintable()
