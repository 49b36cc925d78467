"""Distances between sets of feature vectors, in float64."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_KID_SUBSETS = 100
_KID_SUBSET_SIZE = 1000
_NEIGHBOURS = 3
_ROWS_AT_ONCE = 1024
_ROUNDING = 1e-15  # smaller eigenvalues, beside the largest, are noise that a root would magnify


@dataclass(frozen=True)
class Gaussian:
    """The mean and covariance of features."""

    mean: Tensor
    covariance: Tensor

    @functools.cached_property
    def root(self) -> Tensor:
        """R with R·Rᵀ = covariance, which may be singular."""
        root, failed = torch.linalg.cholesky_ex(self.covariance)
        if not failed:
            return root
        values, vectors = torch.linalg.eigh(self.covariance)
        kept = values >= values[-1] * _ROUNDING
        return vectors[:, kept] * values[kept].clamp_min(0).sqrt()


def frechet(samples: Gaussian, reference: Gaussian) -> float:
    """tr √(Σ₁Σ₂) comes from the eigenvalues of the symmetric RᵀΣ₁R."""
    values = torch.linalg.eigvalsh(reference.root.T @ samples.covariance @ reference.root)
    shared = values[values > values[-1] * _ROUNDING].sqrt().sum()
    traces = samples.covariance.trace() + reference.covariance.trace()
    return max(float((samples.mean - reference.mean).square().sum() + traces - 2 * shared), 0.0)


def kid(samples: Tensor, reference: Tensor) -> tuple[float, float]:
    """The unbiased squared MMD with a cubic kernel: its mean and deviation over random subsets."""
    size = min(len(samples), len(reference), _KID_SUBSET_SIZE)
    random = np.random.default_rng(0)

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return ((a @ b.T).double() / a.shape[1] + 1) ** 3

    def within(a: Tensor) -> Tensor:
        return kernel(a, a).fill_diagonal_(0).sum() / (size * (size - 1))

    estimates = []
    for _ in range(_KID_SUBSETS if max(len(samples), len(reference)) > size else 1):
        a, b = (vectors[random.choice(len(vectors), size, replace=False).tolist()] for vectors in (samples, reference))
        estimates.append(float(within(a) + within(b) - 2 * kernel(a, b).mean()))
    return float(np.mean(estimates)), float(np.std(estimates))


def coverage(points: Tensor, centres: Tensor) -> float:
    """The share of points inside some centre's ball, which reaches its third nearest neighbour.

    Precision is the coverage of samples by real images, and recall the reverse.
    """
    points = points.double()
    centres = centres.double()
    nearest = min(_NEIGHBOURS + 1, len(centres))
    radii = [torch.cdist(part, centres).topk(nearest, largest=False)[0][:, -1] for part in centres.split(_ROWS_AT_ONCE)]
    inside = [(torch.cdist(part, centres) <= torch.cat(radii)).any(1) for part in points.split(_ROWS_AT_ONCE)]
    return float(torch.cat(inside).double().mean())


def inception_score(probability_sums: Tensor, entropy_sums: Tensor) -> tuple[float, float]:
    """Mean and deviation over splits, from each split's sum of class probabilities and of entropies."""
    counts = probability_sums.sum(1)
    marginal = torch.special.entr(probability_sums / counts[:, None]).sum(1)
    scores = (marginal - entropy_sums / counts)[counts > 0].exp()
    return float(scores.mean()), float(scores.std(correction=0))
