"""Named starting points. A preset gives the settings of any stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tcm_ray.config.sections import StageName

Settings = dict[str, Any]


@dataclass(frozen=True)
class Preset:
    shared: Settings
    stages: dict[StageName, Settings]
    trains_earlier_stages: bool  # those of the paper take days, so nobody should start them by accident
    grace: float = 0.25  # the share of stage 2 in which it may get worse before it gets better


def _digits() -> Preset:
    shared = {"data": "digits", "backbone": "mlp", "width": 256, "blocks": 4, "multipliers": (1,), "attention": ()}
    shared |= {"batch": 256, "checkpoint_every": 1000, "eval_samples": 5000, "dfid_times": (0.3, 1.0, 3.0)}
    consistency = {"gap_period": 300, "gap_min": 0.001, "huber_c": 1e-8}
    # At the paper's t′ = 1 the teacher's own error is nearly all of the score, and stage 2 has nothing to gain.
    truncation = {"t_prime": 0.3, "w_b": 0.3, "time_distribution": "normal", "mid_ratio": 3}
    stages: dict[StageName, Settings] = {
        "pretrain": {
            "max_steps": 4000,
            "eval_every": 4000,
            "learning_rate": 2e-3,
            "warmup": 100,
            "time_mean": -0.8,
            "time_deviation": 1.4,
        },
        "stage1": consistency | {"max_steps": 3000, "eval_every": 500, "learning_rate": 5e-4},
        "stage2": consistency | truncation | {"max_steps": 2000, "eval_every": 200, "learning_rate": 3e-4},
    }
    return Preset(shared, stages, trains_earlier_stages=True, grace=0.1)


def _small() -> Preset:
    shared = {"size": 32, "width": 32, "multipliers": (1, 2, 2), "blocks": 1, "attention": (), "batch": 32}
    shared |= {"checkpoint_every": 500, "log_every": 50, "eval_samples": 1000, "dfid_times": (0.3, 3.0)}
    consistency = {"gap_period": 250, "gap_min": 0.002}
    stages: dict[StageName, Settings] = {
        "pretrain": {
            "max_steps": 3000,
            "eval_every": 3000,
            "learning_rate": 1e-3,
            "warmup": 100,
            "time_mean": -0.8,
            "time_deviation": 1.6,
        },
        "stage1": consistency | {"max_steps": 3000, "eval_every": 500, "learning_rate": 3e-4},
        # Too small a w_b explodes, while a large one costs next to nothing.
        "stage2": consistency | {"max_steps": 1500, "eval_every": 250, "learning_rate": 5e-5, "w_b": 0.5},
    }
    return Preset(shared, stages, trains_earlier_stages=True)


_PAPER_EVALUATION: Settings = {"features": "inception", "eval_samples": 50_000, "dfid_times": (0.2, 1.0, 5.0)}


def _cifar10() -> Preset:
    shared = _PAPER_EVALUATION | {"data": "cifar10", "size": 32, "conditional": False}
    shared |= {"backbone": "ddpmpp", "width": 128, "multipliers": (2, 2, 2), "blocks": 4, "attention": (16,)}
    stage1: Settings = {"max_steps": 250_000, "batch": 512, "optimizer": "radam", "learning_rate": 1e-4, "dropout": 0.2}
    stage1 |= {"gap_base": 2, "gap_period": 25_000, "gap_min": 0.001, "huber_c": 1e-8, "weighting": "gap"}
    stage1 |= {"time_mean": -1.1, "time_deviation": 2.0, "average": "exponential", "average_rates": (0.9999,)}
    pretrain = {"max_steps": 400_000, "eval_every": 50_000, "batch": 512, "learning_rate": 1e-3, "warmup": 20_000}
    stages: dict[StageName, Settings] = {
        "pretrain": pretrain | {"dropout": 0.13, "time_mean": -1.2, "time_deviation": 1.2},
        "stage1": stage1,
        "stage2": stage1 | {"max_steps": 200_000, "batch": 1024, "learning_rate": 5e-5},
    }
    return Preset(shared, stages, trains_earlier_stages=False)


def _imagenet64(width: int) -> Preset:
    shared = _PAPER_EVALUATION | {"size": 64, "exact": True, "mid_ratio": 1.526}
    shared |= {"backbone": "edm2", "width": width, "multipliers": (1, 2, 3, 4), "blocks": 3, "attention": (16, 8)}
    shared |= {"batch": 2048, "beta2": 0.99, "time_mean": -0.8, "time_deviation": 1.6}
    shared |= {"average": "power", "average_rates": (16.97,)}
    stage1: Settings = {
        "max_steps": 150_000,
        "learning_rate": 1e-3,
        "decay_from": 2000,
        "dropout": 0.4,
        "dropout_up_to": 16,
    }
    stage1 |= {"gap_base": 4, "gap_period": 10_000, "gap_min": 0.0039, "huber_c": 0.06, "weighting": "c_out"}
    pretrain = {"max_steps": 500_000, "eval_every": 50_000, "learning_rate": 1e-2, "decay_from": 35_000, "warmup": 5000}
    stages: dict[StageName, Settings] = {
        "pretrain": pretrain,
        "stage1": stage1,
        "stage2": stage1 | {"max_steps": 120_000, "batch": 1024, "learning_rate": 5e-4, "decay_from": 8000},
    }
    return Preset(shared, stages, trains_earlier_stages=False)


PRESETS: dict[str, Callable[[], Preset]] = {
    "digits": _digits,
    "small": _small,
    "cifar10": _cifar10,
    "imagenet64-s": lambda: _imagenet64(192),
    "imagenet64-xl": lambda: _imagenet64(384),
}
