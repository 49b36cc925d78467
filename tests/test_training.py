"""Whole stages through the command line, in one process."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import REFERENCE, Process, config_of, departure, make_model, make_shards, noise_images, quick, weights_of

from tcm_ray import Generator
from tcm_ray.data import manifest
from tcm_ray.errors import DivergedError
from tcm_ray.evaluation import records
from tcm_ray.io import lease, storage
from tcm_ray.models import model_folder
from tcm_ray.training import commits, health
from tcm_ray.training.step import Stepper

TINY = """
width: 32
blocks: 1
eval_samples: 64
log_every: 10
pretrain: {max_steps: 60, batch: 32, warmup: 0}
stage1: {max_steps: 40, batch: 32, eval_every: 20, gap_period: 10}
stage2: {max_steps: 20, batch: 32, eval_every: 10, gap_period: 10}
"""


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.yaml").write_text(TINY)
    return ["--config", tmp_path / "tiny.yaml", "--run", tmp_path / "run", "--no-ray"]


def steps_logged(folder):
    return [row["step"] for row in records.read_rows(str(folder))]


def test_all_stages_from_nothing_and_then_a_third(tcm, tiny, tmp_path, browser):
    tcm("stage2", *tiny, "--average-rates", "1", "16")
    run = tmp_path / "run"
    first, second = (model_folder.read_info(f"{run}/{stage}/generator") for stage in ("stage1", "stage2"))
    rows = records.read_rows(f"{run}/stage2")
    assert [row["step"] for row in rows] == [10, 20]
    assert [row["total_step"] for row in rows] == [first.step + 10, first.step + 20]
    assert all(row["boundary_loss"] > 0 and row["consistency_loss"] > 0 and row["gap"] <= first.gap for row in rows)
    best = min(rows, key=lambda row: row["fd_random"])
    assert (second.step, second.score["fd_random"]) == (best["total_step"], min(best["by_average"].values()))
    assert model_folder.read_info(f"{run}/stage2/last").step == first.step + 20
    assert [stage["stage"] for stage in second.lineage] == ["pretrain", "stage1", "stage2"]
    assert "finished already" in tcm("stage2", *tiny, "--average-rates", "1", "16")

    third = [*tiny, "--run", tmp_path / "third", "--init", run / "stage2/generator"]
    assert "larger --t-prime" in tcm.refuses("stage2", *third)
    tcm("stage2", *third, "--t-prime", 4, "--mid-ratio", 1)
    assert Generator.load(tmp_path / "third/stage2/generator").info.mid_time == 4

    with browser() as page:
        page.goto(f"file://{run}/report.html")
        assert page.locator("tr").count() == 4
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 16


@pytest.mark.parametrize("kind", ["ddpmpp", "edm2"])
def test_a_stopped_run_ends_as_an_unbroken_one(kind, tcm, shards, models, tmp_path):
    tcm("stage2", *quick(shards, tmp_path / "whole", models[kind], steps=8), "--no-ray")
    for steps in (3, 8):
        said = tcm("stage2", *quick(shards, tmp_path / "broken", models[kind], steps=steps), "--no-ray")
    assert "resuming at step 3" in said
    assert torch.equal(*(weights_of(tmp_path / run / "stage2/generator") for run in ("whole", "broken")))
    assert steps_logged(tmp_path / "broken/stage2") == [2, 3, 4, 6, 8]


def test_data_run_and_model_on_s3(tcm, models, bucket, tmp_path):
    data, start = make_shards(tmp_path, 300, destination=f"{bucket}/data"), f"{bucket}/start"
    model_folder.copy(models["mlp"], start)
    tcm("stage2", *quick(data, tmp_path / "local", start), "--no-ray", "--checkpoint-every", 1)
    for steps in (4, 6):
        tcm("stage2", *quick(data, f"{bucket}/run", start, steps=steps), "--no-ray", "--checkpoint-every", 1)
    assert torch.equal(weights_of(f"{bucket}/run/stage2/generator"), weights_of(tmp_path / "local/stage2/generator"))
    assert [commits.read(folder).step for folder in commits.committed(f"{bucket}/run/stage2")] == [6, 5]
    assert len([name for name in storage.list_files(f"{bucket}/run") if "/step-0000000" in name]) == 6


def test_missing_bucket_or_credentials(tcm, shards, models, s3_server, tmp_path):
    assert "bucket absent does not exist" in tcm.refuses("stage2", *quick(shards, "s3://absent/run", models["mlp"]))
    command = [sys.executable, "-m", "tcm_ray", "stage2", "--run", "s3://tests/run"]
    bare = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": s3_server.url, "HOME": str(tmp_path)}
    assert "no AWS credentials" in subprocess.run(command, env=bare, capture_output=True, text=True).stderr


@pytest.mark.parametrize("damage", ["flip", "cut", "remove", "commit"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, tcm, shards, models, tmp_path):
    flags = ["--no-ray", "--checkpoint-every", 2]
    tcm("stage2", *quick(shards, tmp_path / "whole", models["mlp"]), *flags)
    tcm("stage2", *quick(shards, tmp_path / "run", models["mlp"], steps=4), *flags)
    (newest,) = (tmp_path / "run/stage2/checkpoints").glob("step-000000004-*")
    part = newest / ("commit.json" if damage == "commit" else "optimizer-0.safetensors")
    content = part.read_bytes()
    part.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flip" else content[:100])
    if damage == "remove":
        part.unlink()
    said = tcm("stage2", *quick(shards, tmp_path / "run", models["mlp"]), *flags)
    assert "damaged" in said and "resuming at step 2" in said
    assert torch.equal(*(weights_of(tmp_path / run / "stage2/generator") for run in ("whole", "run")))
    assert steps_logged(tmp_path / "run/stage2") == [2, 4, 6]


def test_a_resume_that_changes_the_mathematics_is_refused(tcm, shards, models, tmp_path):
    flags = [*quick(shards, tmp_path / "run", models["mlp"], steps=2), "--no-ray"]
    tcm("stage2", *flags)
    assert "w_b was" in tcm.refuses("stage2", *flags, "--w-b", 7)
    assert "seed was 0, not 1" in tcm.refuses("stage2", *flags, "--seed", 1)
    assert "the data differs" in tcm.refuses("stage2", *flags, "--data", make_shards(tmp_path, 50))
    assert "starting model differs" in tcm.refuses(
        "stage2", *flags, "--init", make_model(tmp_path / "m", "mlp", seed=1)
    )
    assert "resuming" in tcm("stage2", *flags, "--max-steps", 3, "--micro-batch", 2)
    assert "starting with" in tcm("stage2", *flags, "--w-b", 7, "--restart")
    shutil.rmtree(tmp_path / "run/stage2/checkpoints")
    assert "no checkpoint to go on from" in tcm.refuses("stage2", *flags, "--max-steps", 9)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first_and_a_second_job_is_kept_out(number, tcm, shards, models, tmp_path):
    flags = [*quick(shards, tmp_path / "run", models["mlp"], steps=10**6), "--no-ray", "--eval-every", 10**6]
    flags += ["--checkpoint-every", 10**6, "--checkpoint-minutes", 0.005, "--learning-rate", 1e-5]
    with Process(tmp_path / "log", "stage2", *flags) as job:
        job.until(lambda: commits.committed(f"{tmp_path}/run/stage2"))
        assert "another job is using" in tcm.refuses("stage2", *flags)
        job.process.send_signal(number)
        said = job.finish(130)
    step = commits.read(commits.committed(f"{tmp_path}/run/stage2")[0]).step
    assert f"saved at step {step:,}" in said and steps_logged(tmp_path / "run/stage2")[-1] == step
    assert not (tmp_path / "run" / lease.NAME).exists()


def test_a_lease_from_another_machine_holds_only_while_it_is_renewed(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    with lease.hold(str(tmp_path)):
        left_behind = (tmp_path / lease.NAME).read_bytes()
        monkeypatch.setattr(lease, "_host", lambda: "elsewhere")
        with pytest.raises(ValueError, match="another job"), lease.hold(str(tmp_path)):
            pass
    (tmp_path / lease.NAME).write_bytes(left_behind)
    with lease.hold(str(tmp_path)):
        assert lease.Lease.read(str(tmp_path / lease.NAME)).host == "elsewhere"


def test_a_diverging_run_stops_and_names_the_settings(tcm, shards, models, tmp_path):
    flags = [*quick(shards, tmp_path, models["mlp"], steps=200), "--no-ray", "--optimizer", "adam"]
    message = tcm.refuses("stage2", *flags, "--learning-rate", 3, "--checkpoint-every", 2)
    assert "exploded" in message and "--w-b" in message and "--learning-rate" in message


def test_a_run_that_stays_non_finite_keeps_its_last_good_checkpoint(tcm, shards, models, tmp_path, monkeypatch):
    def poisoned(self, *arguments):
        rows, calls[0] = honest(self, *arguments), calls[0] + 1
        return rows._replace(noise=rows.noise * np.nan) if calls[0] > 5 else rows

    honest, calls = Stepper.rows, [0]
    monkeypatch.setattr(Stepper, "rows", poisoned)
    flags = [*quick(shards, tmp_path, models["mlp"], steps=200), "--no-ray", "--checkpoint-every", 4]
    assert "not been finite since step 6" in tcm.refuses("stage2", *flags)
    saved = model_folder.read_tensors(commits.committed(f"{tmp_path}/stage2")[0] + "/weights-0.safetensors")
    assert all(tensor.isfinite().all() for tensor in saved.values())
    assert "NaN" not in (tmp_path / "stage2/metrics.jsonl").read_text()


def test_only_a_spread_that_was_there_can_collapse(shards):
    data = manifest.read(shards)
    blurred = health.Health(config_of("stage1"), data, (0.2, 0.01))
    assert blurred.check_samples([{"step": 5}], 0.2, 0.02)["sample_spread"] < 0.1
    with pytest.raises(DivergedError, match="collapsed by step 9"):
        blurred.check_samples([{"step": 5, "sample_spread": 0.9}, {"step": 9}], 0.2, 0.02)


def test_training_from_imports(tcm, tmp_path):
    np.savez(tmp_path / "images.npz", noise_images(20, 16), np.arange(20) % 10)
    for name in ("edm2-edm2", "tcm-edm2-stage1"):
        tcm("import", REFERENCE / f"{name}.pkl", tmp_path / name)
    flags = ["--preset", "imagenet64-s", "--data", tmp_path / "images.npz", "--size", 16, "--run", tmp_path / "run"]
    flags += ["--no-ray", "--max-steps", 2, "--batch", 4, "--features", "random", "--eval-samples", 4]
    tcm("stage1", *flags, "--init", tmp_path / "edm2-edm2", "--distill")
    assert model_folder.read_info(f"{tmp_path}/run/stage1/generator").licence == "CC-BY-NC-SA-4.0"
    assert "--init-step" in tcm.refuses("stage2", *flags, "--init", tmp_path / "tcm-edm2-stage1")
    tcm("stage2", *flags, "--init", tmp_path / "tcm-edm2-stage1", "--init-step", 32_000)
    row = records.read_rows(f"{tmp_path}/run/stage2")[-1]
    assert (row["gap"], row["learning_rate"]) == pytest.approx((0.0039, 2.5e-4), rel=1e-3)
    assert model_folder.read_info(f"{tmp_path}/run/stage2/generator").mid_time == 1.526
    assert "is for 16×16" in tcm.refuses("stage2", *flags, "--size", 8)


def test_wandb_gets_each_step_once(shards, models, tmp_path, tcm):
    from wandb.proto import wandb_internal_pb2

    flags = ["--no-ray", "--wandb", "tests", "--checkpoint-every", 2]
    tcm("stage2", *quick(shards, tmp_path, models["mlp"], steps=4), *flags)
    shutil.rmtree(commits.committed(f"{tmp_path}/stage2")[0])  # so that steps 3 and 4 are taken twice
    tcm("stage2", *quick(shards, tmp_path, models["mlp"], steps=8), *flags)
    logged = []
    for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")):
        content, offset = file.read_bytes(), 7  # a LevelDB log; these records are short and in its first block
        while offset + 7 < min(len(content), 32768):
            length, kind = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
            record = wandb_internal_pb2.Record.FromString(content[offset + 7 :][:length] if kind == 1 else b"")
            logged.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
            offset += 7 + length
    assert [row["step"] for row in logged if "loss" in row] == [2, 4, 6, 8]
    assert any("samples/calls-2" in row for row in logged) and any("report" in row for row in logged)


def test_training_and_sampling_need_no_ray(shards, models, tmp_path):
    arguments = ["stage2", *quick(shards, tmp_path, models["mlp"], steps=2), "--no-ray"]
    program = f"""
import sys
sys.modules["ray"] = None
import tcm_ray, tcm_ray.cli
assert tcm_ray.cli.main({arguments!r}) == 0
assert tcm_ray.Generator.load({str(tmp_path / "stage2/generator")!r}).sample([1]).shape == (1, 8, 8, 3)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_another_seed_gives_other_weights(tcm, shards, models, tmp_path):
    """A control for the comparisons of weights elsewhere: another seed is far from rounding."""
    for seed in (0, 1):
        tcm("stage2", *quick(shards, tmp_path / str(seed), models["ddpmpp"]), "--no-ray", "--seed", seed)
    assert departure(tmp_path / "0/stage2/last", tmp_path / "1/stage2/last", models["ddpmpp"]) > 0.3
