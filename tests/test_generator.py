import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import make_model

from tcm_ray import Generator, TcmError
from tcm_ray.method.preconditioners import to_pixels
from tcm_ray.models import model_folder


def assert_same_pictures(a, b):
    assert a.shape == b.shape and np.abs(a.astype(int) - b).max() <= 1


@pytest.mark.parametrize("kind", ["ddpmpp", "edm2", "mlp"])
def test_a_seed_fixes_the_image_whatever_else_is_in_the_batch(kind, models):
    generator = Generator.load(models[kind])
    wanted = [(5, 1, None), (2**63 - 1, 3, 1), (5, 2, None), (7, 1, 2), (8, 3, None)]
    mixed = generator.draw([generator.requests([seed], steps, label)[0] for seed, steps, label in wanted])
    assert_same_pictures(mixed, np.concatenate([generator.sample([s], steps, label) for s, steps, label in wanted]))
    assert len({image.tobytes() for image in mixed}) == 5


def test_sampling_is_f_at_80_and_then_at_the_mid_time(models):
    generator = Generator.load(models["ddpmpp"])
    (first, second), labels = generator.randomness(generator.requests([3, 4], 2))
    one_step = generator.denoise(80 * first, 80, labels)
    assert_same_pictures(generator.sample([3, 4]), to_pixels(one_step).cpu().numpy())
    two_steps = generator.denoise(one_step + second, torch.ones(2), labels)
    assert_same_pictures(generator.sample([3, 4], steps=2), to_pixels(two_steps).cpu().numpy())


def test_labels_follow_the_datas_frequencies(models):
    info, network = model_folder.load(models["mlp"])
    generator = Generator(info.changed(class_counts=(1, 0, 3)), network)
    _, labels = generator.randomness(generator.requests(range(4000)))
    assert (labels.bincount() / 4000).tolist() == pytest.approx([0.25, 0, 0.75], abs=0.02)


def test_text_is_a_name_before_it_is_a_number(tmp_path):
    generator = Generator.load(make_model(tmp_path, "mlp", names=("2", "cat", "dog")))
    assert [request.label for request in generator.requests(range(4), 1, ["2", 2, "cat", "1"])] == [0, 2, 1, 1]
    assert generator.sample([]).shape == (0, 8, 8, 3)


@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ((5,), "seeds"),
        (([-1],), "seeds"),
        (([1.5],), "seeds"),
        (([1], 0), "steps"),
        (([1], 1, [3]), "labels"),
        (([1], 1, "bird"), "labels"),
        (([1, 2, 3], 1, [0, 1]), "labels"),
    ],
)
def test_bad_orders_name_their_field(arguments, field, models):
    with pytest.raises(TcmError, match=f"^{field}"):
        Generator.load(models["mlp"]).sample(*arguments)


def test_the_command_writes_grids_arrays_and_folders(tcm, models, tmp_path, bucket):
    expected = Generator.load(models["edm2"]).sample([0, 1, 2, 9], 2, 1)
    for out in (tmp_path / "grid.png", tmp_path / "samples.npz", tmp_path / "folder", f"{bucket}/folder"):
        tcm("sample", models["edm2"], "--seeds", "0-2, 9", "--steps", 2, "--label", 1, "--out", out)
    assert_same_pictures(np.load(tmp_path / "samples.npz")["arr_0"], expected)
    assert_same_pictures(np.stack([Image.open(file) for file in sorted((tmp_path / "folder").iterdir())]), expected)
    assert_same_pictures(np.asarray(Image.open(tmp_path / "grid.png"))[72:136:8, 72:136:8], expected[3])
    assert model_folder.storage.read(f"{bucket}/folder/000009.png") == (tmp_path / "folder/000009.png").read_bytes()


@pytest.mark.parametrize("seeds", ["", "5-2", "a", "0-99999999999", "1.5"])
def test_bad_seeds(seeds, tcm, models, tmp_path):
    assert "seeds" in tcm.refuses("sample", models["mlp"], "--seeds", seeds, "--out", tmp_path / "samples.npz")


def test_damaged_and_future_folders(tcm, tmp_path):
    model = make_model(tmp_path, "mlp")
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    assert "damaged" in tcm.refuses("sample", model)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 3, "novelty": 1}))
    assert "upgrade tcm-ray" in tcm.refuses("sample", model)
