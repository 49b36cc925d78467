"""Every setting, by section. A field is a flag, a YAML key and a keyword argument of the same name."""

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt, MinLen

from tcm_ray.method import objectives
from tcm_ray.method.objectives import Objective
from tcm_ray.method.times import T_MAX, T_MIN

FeatureName = Literal["inception", "dinov2", "resnet", "random"]
SamplingPrecision = Literal["float32", "bfloat16", "float16"]
Precision = Literal["auto", "float32", "paired", "bfloat16", "float16"]
Settings = dict[str, Any]

Count = Annotated[int, Ge(1)]
Positive = Annotated[float, Gt(0)]
Time = Annotated[float, Ge(T_MIN), Le(T_MAX)]


@dataclass(frozen=True, kw_only=True)
class RunSection:
    """Where a run lies, and what it writes there."""

    run: str = "runs/digits"
    """The run folder: a local path or an s3:// URI."""
    seed: Annotated[int, Ge(0), Lt(2**32)] = 0
    """With the step, it fixes every row, time, noise and dropout mask."""
    train_earlier: bool = True
    """Train the earlier stages that are missing. The paper's presets do not, since theirs take days."""
    precision: Precision = "auto"
    """`paired` is bfloat16 that keeps the residual; `auto` takes it where it is faster than float32."""
    checkpoint_every: Count = 5000
    """Steps between checkpoints."""
    checkpoint_minutes: Positive = 15
    """The longest time between checkpoints."""
    log_every: Count = 100
    """Steps between rows of metrics.jsonl."""
    wandb: str | None = None
    """Log to this Weights & Biases project."""


@dataclass(frozen=True, kw_only=True)
class DataSection:
    """The images."""

    data: str | None = None
    """Shards, or any source that `tcm prepare` reads."""
    size: Count | None = None
    """The image size when --data has to be prepared. Shards bring their own."""
    exact: bool = False
    """Follow the paper's ImageNet recipe to the letter when --data has to be prepared."""
    conditional: bool = True
    """Give a new network the data's classes, if it has any."""


@dataclass(frozen=True, kw_only=True)
class ModelSection:
    """A new network. A starting model brings its own."""

    backbone: str = "ddpmpp"
    """A new network's kind: ddpmpp, edm2, mlp, unet2d, or one that is registered."""
    backbone_arguments: str = "{}"
    """A registered backbone's keyword arguments, as a JSON object."""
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
    sigma_data: Annotated[float, Ge(0.01), Le(100)] | None = None
    """σ_data of a new network's preconditioner. By default the root mean square of the data's pixels."""


@dataclass(frozen=True, kw_only=True)
class ResourceSection:
    """The machines, and how the work is cut. They do not change the result, and a run does not remember them."""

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
    compile: bool | None = None
    """Compile the blocks. By default on GPUs, for stages long enough to pay for it."""
    shard_state: bool | None = None
    """Share optimizer state and averages out over the workers. By default above 200 million parameters."""
    recompute: bool = False
    """Activation checkpointing: less memory for one more forward pass."""
    cache_gb: Annotated[float, Ge(0)] = 32
    """The most disk that decoded shards may take on each node."""


@dataclass(frozen=True, kw_only=True)
class EvaluationSection:
    """How checkpoints are scored."""

    features: FeatureName = "random"
    """The features in which samples are scored. Only `inception` gives FID."""
    feature_weights: str | None = None
    """The feature network's weights, where they cannot be downloaded."""
    eval_samples: Annotated[int, Ge(2), Le(1_000_000)] = 2000
    """Samples for each score."""
    dfid_times: tuple[Time, ...] = ()
    """Times at which each evaluation also takes the denoising distance."""


@dataclass(frozen=True, kw_only=True)
class SpanSection:
    """Where a stage starts and ends."""

    init: str | None = None
    """The model to start from: a generator folder, or anything that `tcm import` reads. By default the stage before."""
    init_step: Annotated[int, Ge(0)] | None = None
    """The step at which --init was taken, for an import that does not say."""
    fine_tune: bool = False
    """Allow a starting model that was trained on other data, of the same size and number of classes."""
    max_steps: Count = 1000
    """The length of this stage."""
    eval_every: Count = 10_000
    """Steps between evaluations. The last step is always evaluated."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSection:
    """How a stage's gradients become weights."""

    batch: Annotated[int, Ge(1), Le(65_536)] = 512
    """The global batch, whatever the number of workers."""

    optimizer: Literal["adam", "radam"] = "adam"
    learning_rate: Positive = 1e-4
    earlier_rates: tuple[tuple[Count, Positive], ...] = ()
    """Pairs of a step and the rate that held until then. A run fills these in when its rate is changed."""
    beta2: Annotated[float, Gt(0), Lt(1)] = 0.999
    decay_from: Count | None = None
    """The step from which the rate falls as 1/√step."""
    warmup: Annotated[int, Ge(0)] = 0
    """Steps over which the rate rises from zero."""
    dropout: Annotated[float, Ge(0), Le(0.9)] | None = None
    """By default none in a built-in backbone, and in any other the rates that its layers have."""
    dropout_up_to: Count | None = None
    """The highest resolution with dropout."""
    average: Literal["exponential", "power"] = "power"
    """The kind of weight average."""
    average_rates: Annotated[tuple[Annotated[float, Ge(0)], ...], MinLen(1)] = (16.97,)
    """Decays (exponential) or exponents γ (power). One average is kept for each, and the best is chosen."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveSection:
    """The settings of the objectives. Each takes those that it has a field for."""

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
class SharedSettings(EvaluationSection, ResourceSection, ModelSection, DataSection, RunSection):
    """Settings that also hold for earlier stages, when a command has to train those first."""


@dataclass(frozen=True, kw_only=True)
class StageSettings(ObjectiveSection, OptimizerSection, SpanSection):
    """Settings of one stage alone."""


@dataclass(frozen=True, kw_only=True)
class StageConfig(StageSettings, SharedSettings):
    """Every setting of one stage."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False, "coerce_numbers_to_str": True}  # noqa: RUF012

    stage: str

    @property
    def folder(self) -> str:
        return f"{self.run}/{self.stage}"

    @property
    def objective(self) -> Objective:
        kind = objectives.of_stage(self.stage, self)
        return kind(**self.values(field_names(kind) & SETTING_NAMES))

    @property
    def second_time(self) -> float:
        return self.mid_time or min(self.mid_ratio * self.t_prime, T_MAX)

    def values(self, names: Iterable[str]) -> Settings:
        return {name: getattr(self, name) for name in sorted(names)}

    def rate_at(self, step: int) -> float:
        """The learning rate in force at a step of this stage, before warm-up and decay."""
        return next((rate for until, rate in self.earlier_rates if step < until), self.learning_rate)

    def conflict(self) -> str | None:
        """What is wrong with settings that are each valid alone."""
        objective = self.objective
        if self.second_time < (objective.truncation or 0):
            return f"mid_time {self.mid_time} is below t_prime {self.t_prime}, where the model is untrained"
        if self.average == "exponential" and max(self.average_rates) >= 1:
            return f"average_rates {max(self.average_rates)} must be below 1 for an exponential average"
        if any(later <= earlier for (earlier, _), (later, _) in itertools.pairwise(self.earlier_rates)):
            return "the steps of earlier_rates must rise"
        if not self.ray and (self.workers or 1) > 1:
            return f"--no-ray runs one process, not {self.workers} workers"
        if not self.ray and (self.min_workers or 1) > 1:
            return f"--no-ray runs one process, not {self.min_workers} or more workers"
        if self.workers and (self.min_workers or 1) > self.workers:
            return f"min_workers {self.min_workers} is more than workers {self.workers}"
        return objective.conflict()

    def unused(self) -> set[str]:
        """The settings that only other objectives have. t′ is not among them, since it sets every mid time."""
        return field_names(ObjectiveSection) - field_names(type(self.objective)) - MID_TIME_SETTINGS

    def mathematics(self) -> Settings:
        """The settings that decide this stage's weights, or which of them count as best."""
        own = field_names(OptimizerSection) | field_names(type(self.objective)) & SETTING_NAMES
        return self.values(own | {"init_step", "seed", "features", "eval_samples"})


def field_names(settings: type) -> set[str]:
    """The names of a dataclass's fields."""
    return {field.name for field in dataclasses.fields(settings)}


SETTING_NAMES = field_names(StageConfig) - {"stage"}
SHARED = field_names(SharedSettings)
RESOURCES = field_names(ResourceSection)
MID_TIME_SETTINGS = {"t_prime", "mid_time", "mid_ratio"}
