"""Any `nn.Module` as a backbone."""

import os
import subprocess
import sys

import numpy as np
import pytest
import stock_networks
import torch
from support import ROOT, brief, departure, edm, noise_images
from test_step import pair_of, rows_of, stepper_of, update_after

import tcm_ray
from tcm_ray import Generator, TcmError
from tcm_ray.benchmarks import faithfulness
from tcm_ray.benchmarks.plain import PlainStepper
from tcm_ray.data.blocks import Samples
from tcm_ray.models import building, model_folder
from tcm_ray.models.spec import RegisteredSpec


def stock(classes=3, **arguments):
    return RegisteredSpec(kind="stock", size=8, channels=3, classes=classes, arguments=arguments)


def test_a_seed_fixes_the_first_weights_and_leaves_the_callers_generators():
    state = torch.get_rng_state()
    first, again, other = (building.fresh(stock(), seed).tensors() for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first["down.weight"], other["down.weight"]) and not torch.equal(
        first["order"], other["order"]
    )
    assert torch.equal(state, torch.get_rng_state())


def test_a_step_is_the_plain_step_of_the_bare_module():
    ours = stepper_of(stock(dropout=0), optimizer="radam", micro_batch=5, learning_rate=1e-3)
    plain = PlainStepper(ours.config, ours.losses.student, ours.group.device)
    start = torch.nn.utils.parameters_to_vector(plain.student.parameters()).detach()
    for step in range(3):
        rows = rows_of(ours, step)
        plain(step, rows.images, rows.labels, rows.noise)
    expected = torch.nn.utils.parameters_to_vector(plain.student.parameters()) - start
    assert (update_after(ours) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("teacher", [False, True])
def test_its_own_dropout_is_shared_by_both_passes(teacher):
    stepper = stepper_of(stock())
    rows = rows_of(stepper)
    rows = rows._replace(r=rows.t)
    prediction, target = pair_of(stepper, rows, teacher)
    _, unshared = pair_of(stepper, rows._replace(keys=rows.keys.roll(1, 0)), teacher)
    assert (prediction - target).abs().max() < 1e-4 < 0.05 < (prediction - unshared).abs().max()


def test_micro_batches_change_nothing_and_the_setting_overrides_its_rates():
    usual = {"optimizer": "radam", "learning_rate": 1e-2}
    expected = update_after(stepper_of(stock(), **usual))
    for same in (stepper_of(stock(), micro_batch=1, **usual), stepper_of(stock(dropout=0.5), dropout=0.1, **usual)):
        assert (update_after(same) - expected).norm() < 2e-3 * expected.norm()
    assert (update_after(stepper_of(stock(), dropout=0, **usual)) - expected).norm() > 0.1 * expected.norm()


@pytest.mark.parametrize("drift", [None, 1e-3])
def test_paired_bfloat16_keeps_its_residual(drift):
    student = edm(building.fresh(stock(), 0))
    teacher = drift and student.copy()
    for weight in teacher.parameters() if teacher else ():
        weight.data *= 1 + drift * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    found = faithfulness.cosines(
        student, teacher, Samples(noise_images(3), np.arange(3)), 0.001, ("paired", "bfloat16")
    )
    assert min(found["paired"]) > 0.99 and min(found["bfloat16"]) < 0.9


@pytest.mark.parametrize("fault", stock_networks.FAULTS)
def test_what_cannot_be_right_is_refused_by_name(fault, shards, tmp_path):
    with pytest.raises(TcmError, match=stock_networks.FAULTS[fault][1]):
        tcm_ray.train(brief(shards, tmp_path / "run", backbone="faulty", backbone_arguments={"fault": fault}))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backbone": "stok"}, "did you mean stock"),
        ({"width": 20}, "has no width"),
        ({"backbone_arguments": {"depth": 2}}, "unexpected keyword argument 'depth'"),
        ({"recompute": True}, "built-in backbones only"),
        ({"backbone": "mlp", "backbone_arguments": {"depth": 2}}, "backbone_arguments"),
    ],
)
def test_settings_that_do_not_apply(settings, cause, shards, tmp_path):
    with pytest.raises(TcmError, match=cause):
        tcm_ray.train(brief(shards, tmp_path, **{"backbone": "stock"} | settings))


def test_all_stages_resuming_sampling_and_export(shards, tmp_path, no_reports):
    config = brief(shards, tmp_path / "whole", backbone="stock", backbone_arguments={"width": 8}, precision="paired")
    whole = tcm_ray.train(config)
    for stage in ("pretrain", "stage1", "stage2"):
        for steps in (1, 3):
            broken = tcm_ray.train(config.changed(run=tmp_path / "broken", max_steps=steps), stage)
    torch.testing.assert_close(*(model_folder.load(r.generator)[1].tensors() for r in (whole, broken)), atol=0, rtol=0)
    generator = Generator.load(whole.generator)
    assert generator.info.backbone == stock(width=8)
    images = generator.sample(range(4), 2)
    assert np.abs(generator.sample([2], 2).astype(int) - images[2]).max() <= 1  # so dropout is off
    tcm_ray.export(whole.generator, tmp_path / "export", steps=2)
    noise, labels = generator.randomness(generator.requests(range(4), 2))
    exported = torch.export.load(tmp_path / "export/model.pt2").module()(torch.stack(noise, 1).cpu(), labels.cpu())
    assert np.abs(exported.numpy().astype(int) - images).max() <= 1


def test_an_entry_point_gives_the_commands_a_backbone(shards, tmp_path, no_reports):
    model = tcm_ray.train(brief(shards, tmp_path / "run", backbone="stock"), "pretrain").generator
    command = [sys.executable, "-m", "tcm_ray", "sample", model, "--seeds", "0", "--out", tmp_path / "grid.png"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}:{tmp_path}"}
    refused = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert refused.returncode == 1 and "tcm_ray.backbones" in refused.stderr
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[tcm_ray.backbones]\nstock = stock_networks:Stock\n")
    subprocess.run(command, env=environment, check=True)
    assert (tmp_path / "grid.png").exists()


def test_the_example_gives_the_same_weights_on_one_worker_and_two(on_cluster, tmp_path):
    example = ROOT / "examples" / "own_network.py"
    assert len(example.read_text().splitlines()) < 40
    for workers in "12":
        done = subprocess.run([sys.executable, example, workers, "6"], cwd=tmp_path, capture_output=True, text=True)
        assert f"{workers} × " in done.stderr and "fd_random" in done.stdout, done.stderr
    one, two = (tmp_path / f"runs/convnet-{workers}" for workers in "12")
    assert departure(two / "generator", one / "generator", one / "pretrain/generator") < 0.01
