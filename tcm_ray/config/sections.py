"""Every setting of a training stage, as one flat value. A field is a flag and a YAML key of the same name."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt, MinLen

T_MIN, T_MAX = 0.002, 80.0

StageName = Literal["pretrain", "stage1", "stage2"]
BackboneName = Literal["ddpmpp", "edm2", "mlp"]
FeatureName = Literal["inception", "dinov2", "resnet", "random"]
SamplingPrecision = Literal["float32", "bfloat16", "float16"]
Precision = Literal["auto", "float32", "paired", "bfloat16", "float16"]
STAGES: tuple[StageName, ...] = ("pretrain", "stage1", "stage2")

Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
Time = Annotated[float, Ge(T_MIN), Le(T_MAX)]


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Settings that also hold for earlier stages, when a command has to train those first."""

    data: str | None = None
    """Shards, or any source that `tcm prepare` reads."""
    run: str = "runs/digits"
    """The run folder: a local path or an s3:// URI."""
    seed: Annotated[int, Ge(0), Lt(2**32)] = 0
    """With the step, it fixes every row, time, noise and dropout mask."""
    size: Count | None = None
    """The image size when --data has to be prepared. Shards bring their own."""
    exact: bool = False
    """Follow the paper's ImageNet recipe to the letter when --data has to be prepared."""
    conditional: bool = True
    """Give a new network the data's classes, if it has any."""

    backbone: BackboneName = "ddpmpp"
    """A new network's kind. A model given by --init brings its own shape."""
    width: Count = 128
    """A new network's base channels."""
    multipliers: tuple[Count, ...] = (2, 2, 2)
    """A new U-Net's channels at each resolution, in widths."""
    blocks: Count = 4
    """A new network's blocks at each resolution."""
    attention: tuple[Count, ...] = (16,)
    """The resolutions at which a new U-Net has attention."""
    head_channels: Count = 64
    """Channels in each of a new EDM2's attention heads."""

    ray: bool = True
    """--no-ray runs the same loop in this process."""
    workers: Count | None = None
    """DDP workers. By default one for each GPU that the cluster can have, or one on CPUs."""
    min_workers: Count | None = None
    """Makes the run elastic: it goes on with as few workers as this."""
    max_failures: Annotated[int, Ge(0)] = 50
    """How often failed workers are restarted."""
    micro_batch: Count | None = None
    """Rows in one pass. By default as many as fit."""
    precision: Precision = "auto"
    """`paired` is bfloat16 that keeps the residual; `auto` takes it where it is faster than float32."""
    compile: bool | None = None
    """Compile the blocks. By default on GPUs, for stages long enough to pay for it."""
    shard_state: bool | None = None
    """Share optimizer state and averages out over the workers. By default above 200 million parameters."""
    recompute: bool = False
    """Activation checkpointing: less memory for one more forward pass."""
    cache_gb: Annotated[float, Ge(0)] = 32
    """The most disk that decoded shards may take on each node."""

    checkpoint_every: Count = 5000
    """Steps between checkpoints."""
    checkpoint_minutes: Positive = 15
    """The longest time between checkpoints."""
    log_every: Count = 100
    """Steps between rows of metrics.jsonl."""
    wandb: str | None = None
    """Log to this Weights & Biases project."""

    features: FeatureName = "random"
    """The features in which samples are scored. Only `inception` gives FID."""
    feature_weights: str | None = None
    """The feature network's weights, where they cannot be downloaded."""
    eval_samples: Annotated[int, Ge(2), Le(1_000_000)] = 2000
    """Samples for each score."""
    dfid_times: tuple[Time, ...] = ()
    """Times at which each evaluation also takes the denoising distance."""


@dataclass(frozen=True, kw_only=True)
class StageSettings:
    """Settings of one stage alone."""

    init: str | None = None
    """The model to start from. By default the run folder's previous stage."""
    init_step: Annotated[int, Ge(0)] | None = None
    """The step at which --init was taken, for an import that does not say."""
    max_steps: Count = 1000
    """The length of this stage."""
    eval_every: Count = 10_000
    """Steps between evaluations. The last step is always evaluated."""
    batch: Annotated[int, Ge(1), Le(65_536)] = 512
    """The global batch, whatever the number of workers."""

    optimizer: Literal["adam", "radam"] = "adam"
    learning_rate: Positive = 1e-4
    beta2: Annotated[float, Gt(0), Lt(1)] = 0.999
    decay_from: Count | None = None
    """The step from which the rate falls as 1/√step."""
    warmup: Annotated[int, Ge(0)] = 0
    """Steps over which the rate rises from zero."""
    dropout: Annotated[float, Ge(0), Le(0.9)] = 0
    dropout_up_to: Count | None = None
    """The highest resolution with dropout."""
    average: Literal["exponential", "power"] = "power"
    """The kind of weight average."""
    average_rates: Annotated[tuple[Annotated[float, Ge(0)], ...], MinLen(1)] = (16.97,)
    """Decays (exponential) or exponents γ (power). One average is kept for each, and the best is chosen."""

    time_mean: Annotated[float, Ge(-10), Le(10)] = -1.1
    """The mean of ln t, where it is normal."""
    time_deviation: Positive = 2.0
    """The deviation of ln t, where it is normal."""
    gap_base: Annotated[float, Gt(1)] = 2
    """q: the gap is divided by it once a period."""
    gap_period: Count = 25_000
    gap_min: Annotated[float, Ge(1e-5), Lt(1)] = 0.001
    huber_c: Annotated[float, Ge(0)] = 1e-8
    """c in the distance √(‖a − b‖² + c²) − c."""
    weighting: Literal["gap", "c_out"] = "gap"
    """A row's weight: 1/Δt or 1/c_out²."""
    distill: bool = False
    """Stage 1: take the target's input along the diffusion model's flow."""

    t_prime: Annotated[float, Gt(T_MIN), Lt(T_MAX)] = 1.0
    """Stage 2: t′, below which the teacher is kept."""
    rho: Annotated[float, Gt(0), Lt(1)] = 0.25
    """Stage 2: ρ, the share of boundary rows."""
    w_b: Annotated[float, Ge(0)] = 0.1
    """Stage 2: the weight of the boundary loss."""
    time_distribution: Literal["student", "normal"] = "student"
    """Stage 2: the distribution of ln t above t′."""
    student_scale: Positive = 0.2
    student_freedom: Positive = 0.01
    mid_time: Time | None = None
    """The time of the second sampling step. By default --mid-ratio times t′."""
    mid_ratio: Annotated[float, Ge(1)] = 1.0


@dataclass(frozen=True, kw_only=True)
class StageConfig(StageSettings, RunSettings):
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False, "coerce_numbers_to_str": True}  # noqa: RUF012

    stage: StageName

    @property
    def folder(self) -> str:
        return f"{self.run}/{self.stage}"

    @property
    def boundary_rows(self) -> int:
        """⌊ρB⌋ of the global batch, where 0.29 × 100 is 29."""
        return math.floor(round(self.rho * self.batch, 9)) if self.stage == "stage2" else 0

    @property
    def second_time(self) -> float:
        return self.mid_time or min(self.mid_ratio * self.t_prime, T_MAX)

    def conflict(self) -> str | None:
        """What is wrong with settings that are each valid alone."""
        if self.stage == "stage2":
            if not 0 < self.boundary_rows < self.batch:
                missing = "consistency" if self.boundary_rows else "boundary"
                return f"rho {self.rho} leaves no {missing} rows in a batch of {self.batch}"
            if self.second_time < self.t_prime:
                return f"mid_time {self.mid_time} is below t_prime {self.t_prime}, where the model is untrained"
        if self.distill and self.stage != "stage1":
            return "distill is a way of training stage1 only"
        if self.average == "exponential" and max(self.average_rates) >= 1:
            return f"average_rates {max(self.average_rates)} must be below 1 for an exponential average"
        if not self.ray and (self.workers or 1) > 1:
            return f"--no-ray runs one process, not {self.workers} workers"
        if self.workers and (self.min_workers or 1) > self.workers:
            return f"min_workers {self.min_workers} is more than workers {self.workers}"
        return None

    def mathematics(self) -> dict[str, Any]:
        """The settings that decide this stage's weights, or which of them count as best."""
        unused = {"pretrain": _CONSISTENCY_ONLY | _STAGE2_ONLY, "stage1": _STAGE2_ONLY, "stage2": set()}[self.stage]
        names = field_names(StageSettings) - unused - _FREE_ON_RESUME | {"seed", "features", "eval_samples"}
        return {name: getattr(self, name) for name in sorted(names)}


_STAGE2_ONLY = {"t_prime", "rho", "w_b", "time_distribution", "student_scale", "student_freedom"}
_CONSISTENCY_ONLY = {"gap_base", "gap_period", "gap_min", "huber_c", "weighting", "distill"}
_FREE_ON_RESUME = {"init", "max_steps", "eval_every", "mid_time", "mid_ratio"}


def field_names(settings: type) -> set[str]:
    return {field.name for field in dataclasses.fields(settings)}
