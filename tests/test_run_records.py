"""A run knows what it was made from, and a setting takes effect or is refused."""

import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
import yaml
from support import brief, contents, image_file, make_model, make_shards, noise_images, weights_of, write_files

import tcm_ray
from tcm_ray import Config, Generator, TcmError
from tcm_ray.cluster import launch
from tcm_ray.config import config as configs
from tcm_ray.config.sections import SETTING_NAMES
from tcm_ray.evaluation import records
from tcm_ray.evaluation.job import Evaluation
from tcm_ray.models import model_folder
from tcm_ray.training import commits, run_folder
from tcm_ray.training.step import Stepper

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.fixture(scope="module")
def trained(shards, tmp_path_factory):
    return tcm_ray.train(brief(shards, tmp_path_factory.mktemp("trained") / "run")).run


@pytest.fixture
def run(trained, tmp_path):
    """Three finished stages of three steps."""
    return str(shutil.copytree(trained, tmp_path / "run"))


@pytest.fixture
def refused(tcm, run):
    def refuse(command, *flags):
        before = contents(run)
        message = tcm.refuses(command, "--run", run, "--no-ray", *flags)
        assert contents(run) == before
        return message

    return refuse


def rows(run):
    return records.read_rows(f"{run}/stage2")


def info(run):
    return model_folder.read_info(f"{run}/stage2/generator")


def checkpoint_steps(run):
    return [commits.read(folder).step for folder in commits.committed(f"{run}/stage2")]


REFUSED = {
    "seed": 1, "features": "inception", "feature_weights": "weights.pth", "data": "other", "size": 4, "exact": True,
    "conditional": False, "backbone": "ddpmpp", "backbone_arguments": {"a": 1}, "width": 12, "multipliers": [2],
    "blocks": 2, "attention": [4], "head_channels": 8, "sigma_data": 0.1, "init": "model", "init_step": 50, "batch": 12,
    "optimizer": "radam", "earlier_rates": [[2, 0.5]], "beta2": 0.9, "decay_from": 2, "warmup": 2, "dropout": 0.1,
    "dropout_up_to": 4, "average": "exponential", "average_rates": [1], "time_mean": 0, "time_deviation": 1,
    "gap_base": 3, "gap_period": 2, "gap_min": 0.1, "huber_c": 0.1, "weighting": "c_out", "distill": True,
    "t_prime": 0.5, "rho": 0.5, "w_b": 2, "time_distribution": "student", "student_scale": 1, "student_freedom": 1,
}  # fmt: skip
# The value, and what shows that it took effect: in the run, or in the stepper that trained it.
TAKEN = {
    "max_steps": (7, lambda run, stepper: rows(run)[-1]["step"] == 7),
    "learning_rate": (1e-5, lambda run, stepper: [row["learning_rate"] for row in rows(run)] == [3e-4, 1e-5]),
    "eval_samples": (6, lambda run, stepper: info(run).score["samples"] == 6),
    "eval_every": (2, lambda run, stepper: [row["step"] for row in rows(run) if "fd_random" in row] == [3, 4, 6]),
    "dfid_times": ([1], lambda run, stepper: list(rows(run)[-1]["denoising"]) == ["1"]),
    "log_every": (1, lambda run, stepper: len(rows(run)) == 4),
    "checkpoint_every": (5, lambda run, stepper: checkpoint_steps(run) == [6, 5]),
    "checkpoint_minutes": (1e-9, lambda run, stepper: checkpoint_steps(run) == [6, 5]),
    "mid_time": (2, lambda run, stepper: info(run).mid_time == 2),
    "mid_ratio": (10, lambda run, stepper: info(run).mid_time == 3),
    "wandb": ("tests", lambda run, stepper: os.path.exists(f"{run}/stage2/wandb.json")),
    "precision": ("bfloat16", lambda run, stepper: stepper.precision == "bfloat16"),
    "micro_batch": (2, lambda run, stepper: stepper.micro_batch == 2),
}
# These have no work in a short resumed stage on one CPU. Other tests show their effects, and here they must arrive.
PASSED_ON = {
    "ray": True, "workers": 1, "min_workers": 1, "max_failures": 2, "compile": False, "shard_state": True,
    "recompute": True, "cache_gb": 0, "fine_tune": True, "train_earlier": False,
}  # fmt: skip


@pytest.mark.parametrize("name", sorted(SETTING_NAMES - {"run"}))
def test_every_setting_takes_effect_or_is_refused(name, run, inception_weights, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, before = Config.from_run(run, ray=False, max_steps=6), contents(run)
    if name in REFUSED:
        make_shards(tmp_path, 20, destination=f"{tmp_path}/other")
        make_model(tmp_path / "model", "mlp")
        along = {"features": {"feature_weights": inception_weights}, "average": {"average_rates": [0.9]}}
        with pytest.raises(TcmError, match=r"new --run|--data|--features|prepare them again|stage1 only"):
            tcm_ray.train(config.changed(**{name: REFUSED[name]} | along.get(name, {})), "stage2")
        assert contents(run) == before
    elif name in TAKEN:
        steppers, step = [], Stepper.__call__
        monkeypatch.setattr(Stepper, "__call__", lambda self, *given: steppers.append(self) or step(self, *given))
        tcm_ray.train(config.changed(**{name: TAKEN[name][0]}), "stage2")
        assert TAKEN[name][1](run, steppers[-1])
        changes = [change["setting"] for change in run_folder.read_log(run).changes]
        assert set(changes) == {name, "max_steps"} - {"micro_batch"}
    else:
        launched = []
        monkeypatch.setattr(launch, "train", lambda configs, opening: launched.extend(configs))
        tcm_ray.train(config.changed(**{name: PASSED_ON[name]}), "stage2")
        assert getattr(launched[0], name) == PASSED_ON[name]


@pytest.mark.parametrize(
    "flags", ["--learning-rate 1", "--eval-samples 9", "--log-every 1", "--max-steps 2", "--width 9"]
)
def test_a_finished_stage_refuses_what_it_can_no_longer_do(flags, refused):
    assert "--run" in refused("stage2", *flags.split())


def test_a_flag_of_another_stage(refused):
    assert "rho has no effect on stage1" in refused("stage1", "--rho", 0.5)


def test_a_finished_stage_takes_a_new_mid_time_and_keeps_a_searched_one(tcm, run, shards):
    tcm("stage2", "--run", run, "--mid-time", 2)
    assert info(run).mid_time == Generator.load(f"{run}/generator").info.mid_time == 2
    info(run).changed(mid_time=5).write(f"{run}/stage2/generator/config.json")
    assert "finished already" in tcm("stage2", "--run", run, "--mid-time", 2) and info(run).mid_time == 5


def test_a_run_resumes_from_its_record_whatever_its_preset_has_become(tcm, run, shards, tmp_path, monkeypatch):
    whole = tcm_ray.train(brief(shards, tmp_path / "whole", stage2={"max_steps": 5}))
    later = configs.preset("digits").changed(width=64, stage2={"w_b": 9, "learning_rate": 1})
    monkeypatch.setattr(configs, "preset", lambda name: later)
    assert "resuming at step 3" in tcm("stage2", "--run", run, "--no-ray", "--max-steps", 5)
    assert torch.equal(weights_of(f"{run}/stage2/generator"), weights_of(whole.generator))
    assert "begun with the preset digits" in tcm.refuses("stage2", "--run", run, "--preset", "small")


def test_a_changed_rate_is_recorded_so_that_a_new_run_repeats_it(tcm, run, tmp_path):
    for steps, rate in ((5, 1e-3), (7, 1e-5)):
        tcm("stage2", "--run", run, "--no-ray", "--max-steps", steps, "--learning-rate", rate)
    assert info(run).lineage[-1]["settings"]["earlier_rates"] == [[3, 3e-4], [5, 1e-3]]
    again = ["--config", f"{run}/stage2/config.yaml", "--run", tmp_path / "again", "--init", f"{run}/stage1/generator"]
    tcm("stage2", *again)
    assert torch.equal(weights_of(f"{run}/stage2/generator"), weights_of(tmp_path / "again/stage2/generator"))


def test_the_best_is_scored_again_when_the_number_of_samples_changes(shards, models, tmp_path):
    config = brief(shards, tmp_path, init=models["mlp"], eval_every=2, max_steps=2, eval_samples=400)
    tcm_ray.train(config, "stage2")
    tcm_ray.train(config.changed(max_steps=3, eval_samples=4), "stage2")  # few samples score far worse
    assert model_folder.read_info(f"{tmp_path}/stage2/checkpoints/best").score["samples"] == 4
    assert info(tmp_path).score["samples"] == 4 and [row["eval_samples"] for row in rows(tmp_path)] == [400, 4]


def test_other_feature_weights_are_refused(shards, models, resnet_weights, tmp_path):
    weights = shutil.copytree(resnet_weights, tmp_path / "weights")
    config = brief(
        make_shards(tmp_path, 8), tmp_path / "run", init=models["mlp"], features="resnet", feature_weights=weights
    )
    tcm_ray.train(config, "stage2")
    tensors = model_folder.read_tensors(f"{weights}/model.safetensors")
    model_folder.write_tensors(f"{weights}/model.safetensors", {name: 2 * t for name, t in tensors.items()})
    with pytest.raises(TcmError, match="feature weights differ"):
        tcm_ray.train(config.changed(max_steps=4), "stage2")


def test_a_teacher_of_other_data_has_to_be_asked_for(tcm, run, refused, tmp_path):
    other = make_shards(tmp_path, 30)
    assert "trained on other data" in refused("stage2", "--data", other, "--restart")
    elsewhere = ["--run", tmp_path / "new", "--init", f"{run}/stage1/generator", "--data", other, "--no-ray"]
    assert "--fine-tune" in tcm.refuses("stage2", *elsewhere)
    tcm("stage2", *elsewhere, "--fine-tune", "--max-steps", 1, "--eval-samples", 4)
    named = make_model(tmp_path / "named", "mlp", names=("cat", "dog", "owl"))
    assert "other names" in refused("stage2", "--init", named, "--restart")


def test_a_teacher_in_use_stays_and_branches_keep_their_own(tcm, run, refused, tmp_path):
    for flags in (["--max-steps", 5], ["--restart"]):
        assert "stage2 has begun from it" in refused("stage1", *flags)
    short = ["--no-ray", "--batch", 8, "--eval-samples", 4, "--init", f"{run}/stage1/generator"]
    for name, steps in (("whole", 4), ("branch", 2)):
        tcm("stage2", "--run", tmp_path / name, *short, "--w-b", 1, "--max-steps", steps)
    shutil.rmtree(f"{run}/stage2")
    tcm("stage1", "--run", run, "--no-ray", "--max-steps", 5)
    assert "starting model differs" in tcm.refuses("stage2", "--run", tmp_path / "branch", *short, "--max-steps", 4)
    tcm("stage2", "--run", tmp_path / "branch", "--no-ray", "--max-steps", 4)
    assert torch.equal(*(weights_of(tmp_path / name / "stage2/generator") for name in ("whole", "branch")))


def test_an_edited_section_of_a_finished_stage(tcm, shards, tmp_path):
    file, run = tmp_path / "run.yaml", tmp_path / "run"

    def write(**stage1):
        short = {"max_steps": 2, "batch": 8}
        shared = {"data": shards, "run": str(run), "ray": False, "width": 8, "eval_samples": 4}
        file.write_text(yaml.safe_dump(shared | {"pretrain": short, "stage1": short | stage1, "stage2": dict(short)}))

    write(learning_rate=1e-3)
    tcm("stage1", "--config", file, "--learning-rate", 1e-4)
    write(learning_rate=1e-3, max_steps=3)
    assert "stage1: resuming at step 2" in tcm("stage2", "--config", file)
    assert records.read_rows(f"{run}/stage1")[-1]["learning_rate"] == 1e-4  # the flag's, since that line is as it was
    write(learning_rate=1e-2, max_steps=3)
    assert "finished with learning_rate 0.0001" in tcm.refuses("stage2", "--config", file)
    write(learning_rate=1e-3, max_steps=4)
    assert "stage2 has begun from it" in tcm.refuses("stage2", "--config", file)


def test_a_raw_folder_that_has_changed(tmp_path):
    images = write_files(
        tmp_path / "images", {f"{n}.png": image_file(image) for n, image in enumerate(noise_images(9))}
    )
    config = brief(images, images / "run", size=8)
    tcm_ray.train(config, "pretrain")
    os.utime(images / "0.png", (1, 1))
    tcm_ray.train(config.changed(max_steps=4), "pretrain")
    (images / "0.png").unlink()
    before = contents(images / "run")
    with pytest.raises(TcmError, match="the data differs"):
        tcm_ray.train(config.changed(max_steps=5), "pretrain")
    assert contents(images / "run") == before
    tcm_ray.train(config, "pretrain", restart=True)
    data = run_folder.read_record(f"{images}/run", "pretrain").settings["data"]
    assert json.loads(contents(data)["manifest.json"])["count"] == 8


def test_a_search_does_not_write_over_a_newer_model(tcm, run, shards, tmp_path, monkeypatch):
    search, model = Evaluation._search, f"{run}/stage1/generator"

    def overtaken(*arguments):
        model_folder.copy(f"{run}/stage2/generator", model)
        return search(*arguments)

    monkeypatch.setattr(Evaluation, "_search", overtaken)
    assert "was replaced" in tcm.refuses("evaluate", model, "--data", shards, "--samples", 4, "--search-mid-time")
    assert model_folder.read_info(model) == info(run)


def test_restart_discards_nothing_until_the_stage_can_begin(run, refused, tmp_path):
    (tmp_path / "weights.pth").write_bytes(b"no weights")
    scoring = ["--features", "inception", "--feature-weights", tmp_path / "weights.pth"]
    assert "not weights" in refused("stage2", "--restart", *scoring)
    (tmp_path / "link").symlink_to(f"{run}/stage1/generator")
    shutil.rmtree(f"{run}/stage2")
    assert "its own starting model" in refused("stage1", "--restart", "--init", tmp_path / "link")
    cut = make_model(tmp_path / "cut", "mlp")
    os.truncate(f"{cut}/model.safetensors", 100)
    assert "damaged" in refused("stage1", "--restart", "--init", cut)


@pytest.mark.parametrize("file", ["report.html", "stage1/config.yaml", "data.json", "generator/notes.txt", "run.json"])
def test_a_folder_that_is_no_run(file, tcm, tmp_path):
    write_files(tmp_path, {file: b"mine"})
    assert "not a run folder" in tcm.refuses("stage2", "--run", tmp_path, "--no-ray")
    assert contents(tmp_path) == {file: b"mine"}


def test_the_advice_after_a_divergence_reaches_the_stage_that_diverged(tcm, shards, tmp_path):
    with pytest.raises(TcmError, match="stage1: samples exploded") as caught:
        earlier = {"pretrain": {"max_steps": 3}, "stage1": {"max_steps": 3, "learning_rate": 10}}
        tcm_ray.train(brief(shards, tmp_path / "a run", **earlier), "stage2")
    message = str(caught.value)
    for _ in range(9):
        again, then = (shlex.split(command) for command in re.findall("`tcm (.*?)`", message))
        status, printed = tcm.run(*again)
        if not status:
            break
        message = printed.err
    assert "stage2: starting" in tcm(*then)


def test_dry_runs_describe_the_run_that_would_be_made(tcm, run, tmp_path):
    assert "for 0 steps" in tcm("stage2", "--run", run, "--dry-run")
    printed = tcm("stage2", "--run", run, "--dry-run", "--restart", "--w-b", 5)
    assert "for 3 steps" in printed and "refused" not in printed and yaml.safe_load(printed)["width"] == 8
    np.savez(tmp_path / "grey.npz", noise_images(6, 12, 1), np.arange(6) % 2)
    raw = ["--data", tmp_path / "grey.npz", "--run", tmp_path / "new", "--dry-run"]
    assert "32×32 grey images, with 2 classes" in tcm("stage2", *raw)
    assert "8×8 grey images, with 10 classes" in tcm("stage2", "--run", tmp_path / "new", "--dry-run")
    assert not (tmp_path / "new").exists()
