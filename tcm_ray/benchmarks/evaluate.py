"""Scoring beside torch-fidelity, and the Fréchet distance beside SciPy's `sqrtm`."""

import warnings
from collections.abc import Iterator
from unittest import mock

import numpy as np
import scipy.linalg
import torch
import torch_fidelity
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from tcm_ray.benchmarks import Inputs, Result, fixtures, seconds
from tcm_ray.data.shards import Shards
from tcm_ray.evaluation.distances import Gaussian, frechet
from tcm_ray.evaluation.features import extractor, load_extractor
from tcm_ray.evaluation.scorer import Scorer
from tcm_ray.runtime.distributed import ProcessGroup


def write_random_inception(path: str) -> str:
    """Weights of the right shapes, scaled so that features neither die nor blow up. They do not give FID."""
    with mock.patch("torch.load"), mock.patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        network = FeatureExtractorInceptionV3("inception", ["2048"], "unread")
    random = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        if weight.ndim > 1:
            torch.nn.init.kaiming_normal_(weight, generator=random)
        elif "bn" in name:
            weight += 0.1 * torch.randn(weight.shape, generator=random)
        else:
            weight.zero_()
    torch.save(network.state_dict(), path)
    return path


class Pixels(torch.utils.data.Dataset[torch.Tensor]):
    """uint8 (N, H, W, C), as torch-fidelity takes it."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = torch.tensor(images).permute(0, 3, 1, 2).contiguous()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.images[index]


def _scoring(inputs: Inputs) -> Result:
    """Both sides have the reference's statistics cached, and load their network once."""
    group = ProcessGroup.alone()
    count = 10_000 if group.device.type == "cuda" else 256
    shards = Shards(fixtures.shards(inputs.scratch, None, 64))
    real = shards.rows(0, 64).images
    images = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
    weights = write_random_inception(f"{inputs.scratch}/inception.pth")

    def theirs(count: int) -> None:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        torch_fidelity.calculate_metrics(
            input1=Pixels(images[:count]),
            input2=Pixels(real),
            input2_cache_name="real",
            cache_root=inputs.scratch,
            feature_extractor_weights_path=weights,
            fid=True,
            cuda=group.device.type == "cuda",
            verbose=False,
        )

    def ours(count: int) -> None:
        load_extractor.cache_clear()
        scorer = Scorer(shards, [extractor("inception", weights, group.device)], group)
        scorer.of_images(lambda start, stop: images[start:stop], count)

    ours(8)
    theirs(8)
    return Result("inception", count / seconds(lambda: ours(count)), count / seconds(lambda: theirs(count)), "images/s")


def _distance() -> Result:
    random = np.random.default_rng(0)
    mean = np.zeros(2048)
    (a, b) = (np.cov(random.standard_normal((2048, 4096))) for _ in range(2))
    ours = seconds(lambda: frechet(*(Gaussian(torch.tensor(mean), torch.tensor(c)) for c in (a, b))), 3)
    baseline = seconds(lambda: np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real))
    return Result("frechet", ours, baseline, "s", lower_is_better=True)


def run(inputs: Inputs) -> Iterator[Result]:
    """Yields the rates of scoring."""
    if "inception" in inputs.names:
        yield _scoring(inputs)
    if "frechet" in inputs.names:
        yield _distance()
