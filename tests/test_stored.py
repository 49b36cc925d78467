"""What earlier releases stored must keep opening. Add a folder for each new format version; never regenerate one."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, departure, run_process

from tcm_ray import Generator
from tcm_ray.data.shards import Shards
from tcm_ray.tuning.history import TrialHistory

VERSIONS = sorted((ROOT / "tests" / "stored").iterdir())


@pytest.mark.parametrize("stored", VERSIONS, ids=lambda path: path.name)
def test_shards_generators_and_checkpoints_open(stored, tcm, tmp_path):
    stored, expected = shutil.copytree(stored, tmp_path / "copy"), np.load(stored / "expected.npz")
    images, labels = Shards(f"{stored}/shards").rows(0, 12)
    assert np.array_equal(images, expected["images"]) and np.array_equal(labels, expected["labels"])
    for kind in ("ddpmpp", "edm2", "mlp"):
        assert np.abs(Generator.load(stored / kind).sample(range(4), 2) - expected[kind].astype(int)).max() <= 1
    places = ["--data", stored / "shards", "--run", stored / "run", "--init", stored / "mlp"]
    assert "resuming at step 2" in tcm("stage2", "--config", stored / "config.yaml", *places, "--max-steps", 4)
    # A GPU draws other noise from the same seed.
    assert torch.cuda.is_available() or departure(stored / "run/stage2/last", stored / "step-4", stored / "mlp") < 1e-2


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def copy(request, tmp_path, monkeypatch):
    """The runs name the folder in which they were made, so this also shows that a run can be moved."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy") / "unfinished")


@pytest.mark.parametrize("command", ["stage2 --config chain.yaml", "stage2", "train"])
def test_a_half_finished_run_ends_as_it_did(command, copy, tcm):
    assert "pretrain: resuming at step 2" in tcm(*command.split(), "--run", "chain", "--no-ray")
    assert Generator.load("chain/stage2/generator").info.preconditioner.sigma_data == 0.5
    assert torch.cuda.is_available() or departure("chain/stage2/last", "ends/chain", "ends/chain-stage1") < 0.05


@pytest.mark.slow
def test_a_half_finished_sweep_ends_as_it_did(copy, on_cluster, tmp_path):
    flags = "--config ../config.yaml --ray --data ../shards --init ../mlp --run swept --max-steps 4 --eval-every 2"
    flags += " --search random --no-early-stopping --ranges w_b=0.1..2 --workers 1 --trials 2"
    assert "1 trials to run" in run_process(tmp_path / "log", "sweep", *flags.split())
    with open("ends/sweep.json") as file:
        expected = json.load(file)
    record = TrialHistory("swept").record
    assert [trial.point for trial in record.trials] == [trial["point"] for trial in expected["trials"]]
    assert {str(number): score for number, score in record.rescored.items()} == pytest.approx(
        expected["rescored"], 1e-3
    )
    assert departure("swept/sweep/trials/001/stage2/last", "ends/trial-1", "../mlp") < 1e-2
