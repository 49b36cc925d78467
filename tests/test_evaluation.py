import dataclasses
import io
import os
import pickle
import tarfile
import urllib.error
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import torch
import torch_fidelity
import torchvision
import torchvision.transforms.functional as transforms
from conftest import USERS_CACHE
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from sklearn.datasets import load_sample_images
from support import INPUTS, image_file, make_shards, noise_images, write_files

from tcm_ray import Generator, TcmError
from tcm_ray.benchmarks.evaluate import Pixels
from tcm_ray.data.shards import Shards
from tcm_ray.evaluation import distances, neighbours, reference, weights
from tcm_ray.evaluation.features import extractor
from tcm_ray.evaluation.summary import summarise
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.reports import pages
from tcm_ray.runtime.distributed import ProcessGroup

REAL_WEIGHTS = Path(USERS_CACHE, "weights", storage.name(weights.INCEPTION_URL))


def photographs(count, seed=0):
    """CIFAR-10 images where the sample files are at hand, and patches of scikit-learn's two photographs where not."""
    random = np.random.default_rng(seed)
    if INPUTS.exists():
        with tarfile.open(INPUTS / "cifar10-jpeg/ship.tar.xz") as archive:
            members = [member for member in archive if member.isfile()][seed * count :][:count]
            return np.stack([Image.open(io.BytesIO(archive.extractfile(member).read())) for member in members])
    places = zip(
        random.integers(0, 2, count), random.integers(0, 290, count), random.integers(0, 500, count), strict=True
    )
    photos = load_sample_images().images
    return np.stack([photos[photo][top::4, left::4][:32, :32] for photo, top, left in places])


def blurred(images, radius):
    return np.stack([Image.fromarray(image).filter(ImageFilter.GaussianBlur(radius)) for image in images])


def gaussian(vectors):
    return distances.Gaussian(torch.tensor(vectors.mean(0)), torch.tensor(np.cov(vectors.T)))


@given(st.integers(2, 24), st.integers(0, 99))
def test_frechet_agrees_with_sqrtm(width, seed):
    random = np.random.default_rng(seed)
    a, b = (random.normal(size=(200, width)) @ random.normal(size=(width, width)) + shift for shift in (0, 1))
    expected = np.square(a.mean(0) - b.mean(0)).sum() + a.var(0, ddof=1).sum() + b.var(0, ddof=1).sum()
    expected -= 2 * np.trace(scipy.linalg.sqrtm(np.cov(a.T) @ np.cov(b.T)).real)
    assert distances.frechet(gaussian(a), gaussian(b)) == pytest.approx(expected, rel=1e-5)


def test_frechet_is_sound_for_fewer_images_than_features():
    vectors = np.random.default_rng(0).normal(size=(100, 512))
    assert distances.frechet(gaussian(vectors), gaussian(vectors + 0.5)) == pytest.approx(128, abs=1e-4)


@pytest.mark.parametrize("standard", [False, True])
def test_every_metric_agrees_with_torch_fidelity(standard, inception_weights, tcm, tmp_path):
    if standard and not REAL_WEIGHTS.exists():
        pytest.skip("the standard Inception weights are not in the cache")
    path = str(REAL_WEIGHTS) if standard else inception_weights
    for name, images in (("real", photographs(60)), ("drawn", blurred(photographs(60, seed=1), 0.6))):
        np.savez(tmp_path / f"{name}.npz", images)
        tcm("prepare", tmp_path / f"{name}.npz", tmp_path / name)
    ours = tcm.json("evaluate", tmp_path / "drawn", "--data", tmp_path / "real", "--feature-weights", path)
    drawn, real = (Pixels(Shards(str(tmp_path / name)).rows(0, 60).images) for name in ("drawn", "real"))
    theirs = torch_fidelity.calculate_metrics(
        input1=drawn, input2=real, fid=True, kid=True, isc=True, prc=True, kid_subset_size=60, kid_subsets=1,
        feature_layer_prc="2048", feature_extractor="inception-v3-compat", feature_extractor_weights_path=path,
        samples_shuffle=False, cuda=False, cache=False, verbose=False, save_cpu_ram=True, batch_size=10,
    )  # fmt: skip
    assert ("fid" in ours) == standard
    assert ours["fid" if standard else "fd_inception"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-3)
    assert ours["kid"] == pytest.approx(theirs["kernel_inception_distance_mean"], rel=1e-2)
    assert ours["inception_score"] - 1 == pytest.approx(theirs["inception_score_mean"] - 1, rel=1e-3)
    assert (ours["precision"], ours["recall"]) == pytest.approx((theirs["precision"], theirs["recall"]))
    assert 0 < ours["precision"] < 1 or 0 < ours["recall"] < 1


@pytest.mark.parametrize(
    ("name", "source", "count"),
    [
        ("random", None, 300),
        pytest.param("resnet", None, 300, marks=pytest.mark.slow),
        pytest.param("dinov2", "facebook/dinov2-small", 100, marks=pytest.mark.slow),
    ],
)
def test_the_distance_grows_with_blur_and_noise(name, source, count):
    group = ProcessGroup.alone()
    features, real, other = extractor(name, source, group.device), photographs(count), photographs(count, seed=1)

    def statistics(images):
        return summarise(lambda start, stop: images[start:stop], count, [features], group)[0].gaussian

    noise, target = np.random.default_rng(0).normal(size=other.shape), statistics(real)
    noisy = [(other + level * noise).clip(0, 255).astype(np.uint8) for level in (10, 25, 60)]
    halves = distances.frechet(statistics(other), target)
    for series in (noisy, [blurred(other, radius) for radius in (1, 2, 4)]):
        found = [halves, *(distances.frechet(statistics(images), target) for images in series)]
        print(name, np.round(found, 1))
        assert found == sorted(set(found))


def test_resnet_features_are_torchvisions(resnet_weights, models):
    images, network = photographs(4), torchvision.models.resnet18().eval()
    network.load_state_dict(model_folder.read_tensors(f"{resnet_weights}/model.safetensors"))
    network.fc = torch.nn.Identity()
    x = transforms.resize(torch.tensor(images).permute(0, 3, 1, 2) / 255, [64, 64])
    expected = network(transforms.normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    found = extractor("resnet", resnet_weights, torch.device("cpu"))(images).vectors
    assert (found - expected).norm() < 1e-4 * expected.norm()
    with pytest.raises(TcmError, match="not weights of a ResNet-18"):
        extractor("resnet", models["mlp"], torch.device("cpu"))


def test_rounded_features_have_their_own_statistics_and_are_not_fid(tcm, models, shards):
    flags = ["evaluate", models["mlp"], "--data", shards, "--features", "random", "--samples", 300]
    exact, rounded = tcm.json(*flags), tcm.json(*flags, "--feature-precision", "bfloat16")
    assert rounded["extractor"] == "random-1-bfloat16" and tcm.json(*flags) == exact
    assert 0 < abs(rounded["fd_random"] / exact["fd_random"] - 1) < 0.02
    device = torch.device("cpu")
    standard = dataclasses.replace(extractor("random", None, device), metric="fid")
    assert [standard.in_precision(way, device).metric for way in ("float32", "float16")] == ["fid", "fd_inception"]


@pytest.mark.slow
def test_compiling_changes_no_score(tcm, models, shards, resnet_weights):
    flags = ["evaluate", models["mlp"], "--data", shards, "--samples", 300, "--features", "resnet", "random"]
    plain, compiled = (tcm.json(*flags, "--feature-weights", resnet_weights, *more) for more in ([], ["--compile"]))
    for metric in ("fd_resnet", "fd_random"):
        assert compiled[metric] == pytest.approx(plain[metric], rel=1e-3)


def test_a_score_says_how_it_was_taken(tcm, models, shards):
    flags = ["evaluate", models["mlp"], "--data", shards, "--features", "random", "--samples", 600, "--steps", 3]
    score = tcm.json(*flags, "--repeats", 2, "--dfid-times", 0.01, 5)
    first, second = score["repeats"]
    assert (first["seeds"], second["seeds"], score["seeds"]) == ([0, 599], [600, 1199], [0, 1199])
    assert score["fd_random"] == pytest.approx((first["fd_random"] + second["fd_random"]) / 2) and "fid" not in score
    assert score["fd_random_std"] > 0 and score["mid_times"] == pytest.approx([80**0.5, 1])
    assert (score["extractor"], score["reference"]) == ("random-1", Shards(shards).manifest.fingerprint)
    assert score["denoising_fd_random"]["0.01"] < score["denoising_fd_random"]["5"] / 100
    assert f"{first['fd_random']:.5g}" in tcm(*flags)


def test_images_score_as_the_generator_that_drew_them(tcm, models, shards, tmp_path):
    flags = ["--data", shards, "--features", "random"]
    expected = tcm.json("evaluate", models["mlp"], *flags, "--samples", 40)
    for out in ("samples.npz", "folder"):
        tcm("sample", models["mlp"], "--seeds", "0-39", "--out", tmp_path / out)
        found = tcm.json("evaluate", tmp_path / out, *flags)
        assert (found["fd_random"], found["kid"]) == pytest.approx((expected["fd_random"], expected["kid"]), rel=1e-4)
    write_files(tmp_path / "folder", {"large.png": image_file(noise_images(1, 9)[0])})
    assert "is 9×9, not 8×8" in tcm.refuses("evaluate", tmp_path / "folder", *flags)


def test_reference_statistics_are_kept_and_published_ones_load(tcm, models, tmp_path, monkeypatch):
    data, flags = make_shards(tmp_path, 50), ["--features", "random", "--samples", 20]
    expected = tcm.json("evaluate", models["mlp"], "--data", data, *flags)
    monkeypatch.setattr(reference, "summarise", None)
    assert tcm.json("evaluate", models["mlp"], "--data", data, *flags) == expected
    kept = np.load(next(Path(data, "statistics").iterdir()))
    np.savez(tmp_path / "adm.npz", noise_images(3), mu=kept["mu"], sigma=kept["sigma"])
    found = tcm.json("evaluate", models["mlp"], "--data", tmp_path / "adm.npz", *flags)
    assert found["fd_random"] == expected["fd_random"] and "precision" not in found
    np.savez(tmp_path / "edm.npz", mu=np.zeros(2048), sigma=np.eye(2))
    assert "has 2048 features" in tcm.refuses("evaluate", models["mlp"], "--data", tmp_path / "edm.npz", *flags)


def test_the_mid_time_search_stores_its_best(tcm, models, shards, tmp_path):
    model_folder.copy(models["mlp"], str(tmp_path))
    model_folder.read_info(str(tmp_path)).changed(stage="stage2", t_prime=0.7).write(f"{tmp_path}/config.json")
    score = tcm.json(
        "evaluate", tmp_path, "--data", shards, "--features", "random", "--samples", 50, "--search-mid-time"
    )
    tried = {float(t): value for t, value in score["mid_time_search"].items()}
    assert min(tried) == 0.7 and [Generator.load(tmp_path).info.mid_time] == score["mid_times"] == [
        min(tried, key=tried.get)
    ]


def test_missing_inception_weights_are_told_before_training(tcm, shards, tmp_path, monkeypatch):
    def offline(*arguments, **options):
        raise urllib.error.URLError("no route")

    flags = ["pretrain", "--preset", "cifar10", "--data", shards, "--run", tmp_path / "run"]
    (tmp_path / "wrong").write_bytes(b"an error page")
    monkeypatch.setattr(weights, "INCEPTION_URL", (tmp_path / "wrong").as_uri())
    assert "wrong checksum" in tcm.refuses(*flags) and not weights.inception_cache_path().exists()
    monkeypatch.setattr("urllib.request.urlopen", offline)
    assert "--feature-weights" in tcm.refuses(*flags) and not (tmp_path / "run").exists()


def test_weights_come_from_s3_and_never_run_code(tcm, models, shards, inception_weights, bucket, tmp_path):
    storage.write(f"{bucket}/weights.pth", b"content")
    assert Path(weights.locate("inception", f"{bucket}/weights.pth")).read_bytes() == b"content"

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "weights.pth").write_bytes(pickle.dumps(MakesFolder(), 2))
    flags = ["--data", shards, "--feature-weights", tmp_path / "weights.pth"]
    assert "not weights of" in tcm.refuses("evaluate", models["mlp"], *flags) and not (tmp_path / "ran").exists()


def test_a_copied_training_image_is_its_own_nearest(shards):
    copied = Shards(shards).rows(0, 300).images[[5, 290]]
    assert np.array_equal(neighbours.nearest(copied, Shards(shards), ProcessGroup.alone())[:, 0], copied)


def test_users_text_stays_text_in_a_report(tmp_path):
    pages.write_page(str(tmp_path / "page.html"), "<script>", [pages.Section("a", table=[{"<b>": "<img src=x>"}])])
    assert not any(tag in (tmp_path / "page.html").read_text() for tag in ("<script>", "<b>", "<img"))
