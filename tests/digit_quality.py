"""How well samples pass for scikit-learn's digits, with pixels in 0..1."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestNeighbors
from sklearn.svm import SVC

from tcm_ray.evaluation.distances import Gaussian, frechet


def gaussian(vectors):
    return Gaussian(torch.tensor(vectors.mean(0)), torch.tensor(np.cov(vectors.T)))


def measure(generator):
    digits = load_digits()
    real, drawn = digits.data / 16, generator.sample(range(2000)).reshape(2000, -1) / 255
    neighbours = NearestNeighbors().fit(real)
    between_real = np.median(neighbours.kneighbors(n_neighbors=1)[0])
    return {
        "rarest_class": np.bincount(SVC().fit(real, digits.target).predict(drawn), minlength=10).min() / len(drawn),
        "pixel_distance": frechet(gaussian(drawn), gaussian(real)),
        "nearest_ratio": np.median(neighbours.kneighbors(drawn, 1)[0]) / between_real,
    }
