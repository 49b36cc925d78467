"""What earlier releases stored must keep opening. Add a folder for each new format version; never regenerate one."""

import shutil

import numpy as np
import pytest
import torch
from support import ROOT, departure

from tcm_ray import Generator
from tcm_ray.data.shards import Shards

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
