"""The Python API, and adding an objective."""

import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from servers import free_port
from support import ROOT, brief, noise_images

import tcm_ray
from tcm_ray import Config, Generator, TcmError
from tcm_ray.config.config import PRESETS
from tcm_ray.method import objectives
from tcm_ray.models import model_folder
from tcm_ray.training import commits


def global_state():
    backends = torch.backends
    switches = (backends.cudnn.allow_tf32, torch.get_float32_matmul_precision(), backends.cudnn.conv.fp32_precision)
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, switches, torch.get_num_threads(), torch.get_rng_state().tolist()


def test_from_images_to_scores_in_silence_and_without_a_trace(tcm, tmp_path, caplog):
    np.savez(tmp_path / "images.npz", noise_images(40), np.arange(40) % 2)
    before = global_state()
    with caplog.at_level(logging.INFO, "tcm_ray"), torch.no_grad():
        assert tcm_ray.prepare([tmp_path / "images.npz"], tmp_path / "shards", size=8).count == 40
        result = tcm_ray.train(brief(tmp_path / "shards", tmp_path / "run", stage1={"max_steps": 5}))
        scores = tcm_ray.evaluate(result.generator, tmp_path / "shards", samples=16)
    assert global_state() == before and "stage1: starting" in caplog.text
    assert tcm.capsys.readouterr() == ("", "")
    assert result.generator == f"{tmp_path}/run/generator" and result.metrics["total_step"] == 5 + 3
    assert scores == tcm.json("evaluate", result.generator, "--data", tmp_path / "shards", "--samples", 16)
    tcm("stage2", "--run", tmp_path / "run", "--no-ray", "--max-steps", 9, "--learning-rate", 1e-2)
    assert model_folder.read_info(result.generator) == model_folder.read_info(f"{tmp_path}/run/stage2/generator")


def test_training_in_a_thread(shards, tmp_path, no_reports):
    thread = threading.Thread(target=tcm_ray.train, args=[brief(shards, tmp_path), "pretrain"])
    thread.start()
    thread.join()
    assert (tmp_path / "pretrain/finished.json").exists()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Config.from_preset("smal"), "did you mean small"),
        (lambda: Config.from_preset("small", learning_rat=1), "did you mean learning_rate"),
        (lambda: Config.from_preset("small", stage1={"batch": 0}), "batch"),
        (lambda: Config.from_preset("small", stage1=3), "stage1 must hold"),
        (lambda: tcm_ray.train("small"), "expected a tcm_ray.Config"),
        (lambda: tcm_ray.train(Config.from_preset("small"), "stage3"), "unknown stage"),
        (lambda: tcm_ray.evaluate(3, "digits"), "expected a path"),
        (lambda: tcm_ray.prepare("digits", "shards", sise=8), "did you mean size"),
        (lambda: tcm_ray.sweep(Config.from_preset("digits"), ranges={"t_prime": (2, 1)}), "lower number"),
        (lambda: tcm_ray.register_backbone("mlp"), "comes with the package"),
    ],
)
def test_mistakes_raise_tcm_error(call, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TcmError, match=cause):
        call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", PRESETS)
def test_a_copy_of_a_preset_is_the_preset(name, tmp_path):
    copy = Config.from_file(shutil.copy(ROOT / f"tcm_ray/config/presets/{name}.yaml", tmp_path))
    assert all(copy.stage(stage) == Config.from_preset(name).stage(stage) for stage in objectives.stages())
    is_fixed = name != "small"
    assert copy.stage("pretrain").sigma_data == (0.5 if is_fixed else None)


def test_sigma_data_is_measured_stored_and_used(tmp_path, no_reports):
    images = noise_images(64) // 8
    np.savez(tmp_path / "dark.npz", images)
    generator = Generator.load(
        tcm_ray.train(brief(tmp_path / "dark.npz", tmp_path / "run", size=8, sigma_data=None)).generator, "cpu"
    )
    sigma = np.sqrt(np.square(images / 127.5 - 1).mean())
    assert generator.info.preconditioner.sigma_data == pytest.approx(sigma, abs=1e-3)
    for weight in generator.network.parameters():
        weight.data.zero_()
    assert generator.denoise(torch.ones(1, 3, 8, 8), sigma).mean() == pytest.approx(0.5, abs=1e-3)


OBJECTIVE = """
from dataclasses import dataclass

from tcm_ray.method.objectives.consistency import Consistency


@dataclass(frozen=True, kw_only=True)
class Polish(Consistency):
    stage = "polish"
    title = "Polish"
    follows = "stage2"
    seed_stream = 7

    def refusal(self, start):
        return None

    def auxiliary(self):
        import torch

        return torch.nn.Linear(1, 1)

    def loss(self, networks, rows, teacher):
        uncertainty = networks.auxiliary(rows.t.log()[:, None])[:, 0]
        return super().loss(networks, rows, teacher) / uncertainty.exp() + uncertainty
"""


def test_a_new_objective_is_one_file(shards, tmp_path):
    package = shutil.copytree(ROOT / "tcm_ray", tmp_path / "tcm_ray")
    (package / "method/objectives/polish.py").write_text(OBJECTIVE)
    program = f"""
import tcm_ray, tcm_ray.cli
short = dict(ray=False, max_steps=2, batch=8, eval_samples=4, dfid_times=[], width=8, data={shards!r})
tcm_ray.train(tcm_ray.Config.from_preset("digits", run="run", polish=dict(max_steps=1), **short))
assert tcm_ray.cli.main("polish --run run --no-ray --max-steps 3".split()) == 0
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    generator = Generator.load(tmp_path / "run/generator")  # which needs none of the objective's code
    assert [entry["stage"] for entry in generator.info.lineage][-2:] == ["stage2", "polish"]
    assert "Polish" in (tmp_path / "run/report.html").read_text()
    new, old = (
        model_folder.read_tensors(f"{c}/weights-0.safetensors") for c in commits.committed(f"{tmp_path}/run/polish")
    )
    assert 0 < (new["weight/(auxiliary).bias"] - old["weight/(auxiliary).bias"]).abs() < 1e-3


def test_the_training_package_asks_no_stages_name():
    asking = re.compile(r"[\"'](pretrain|stage1|stage2)[\"']")
    assert not [path.name for path in (ROOT / "tcm_ray/training").glob("*.py") if asking.search(path.read_text())]


ON_RAY = """
import os, signal, sys, urllib.request
import ray, stock_networks, tcm_ray
from support import brief

shards, port, own_cluster = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
if own_cluster:
    ray.init()
before = dict(os.environ), signal.getsignal(signal.SIGTERM)
config = brief(shards, "run", backbone="stock", ray=True, stage1={"max_steps": 2}, pretrain={"max_steps": 2})
found = tcm_ray.sweep(config, ranges={"t_prime": (0.5, 2.0)}, trials=2)
table = found.results.get_dataframe()
assert sorted(table["config/t_prime"]) == sorted(trial.point["t_prime"] for trial in found.record.trials)
assert found.results.get_best_result().metrics["best_score"] == min(trial.best for trial in found.record.trials)
assert tcm_ray.train(tcm_ray.Config.from_file("run/sweep/best/config.yaml", ray=False), "stage2").metrics["step"] == 3
with tcm_ray.serve(found.generator, port=port) as address:
    assert urllib.request.urlopen(f"{address}/image?seed=1").read().startswith(b"\\x89PNG")
assert before == (dict(os.environ), signal.getsignal(signal.SIGTERM)) and ray.is_initialized() == own_cluster
"""


@pytest.mark.slow
@pytest.mark.parametrize("own_cluster", [True, False])
def test_a_registered_backbone_is_swept_and_served(own_cluster, shards, tmp_path, request):
    if own_cluster:
        request.getfixturevalue("on_cluster")
    program = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n{ON_RAY}"
    command = [sys.executable, "-c", program, shards, str(free_port()), str(own_cluster)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert own_cluster or not done.stdout + done.stderr
