"""`tcm_ray.evaluate`."""

import contextlib
import tempfile
import uuid
from dataclasses import dataclass
from typing import Annotated, Any, get_args

from annotated_types import Ge, Le

from tcm_ray.api.calling import call, checked
from tcm_ray.config.sections import Count, FeatureName, SamplingPrecision, Time
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.io.console import say, warn
from tcm_ray.models import model_folder
from tcm_ray.models.model_folder import ModelInfo

_STANDARD_SAMPLES = 50_000
_RANDOM_FEATURE_SAMPLES = 10_000


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings:
    """The keyword arguments of `evaluate`, which are the command's flags."""

    features: tuple[FeatureName, ...] = ()
    """One or more. By default those that the model was scored with in training, or else inception."""
    feature_weights: str | None = None
    """The first feature network's weights: a location, or for dinov2 and resnet also a Hugging Face name."""
    samples: Annotated[int, Ge(2), Le(10_000_000)] | None = None
    """By default 50,000, or 10,000 in random features; of a set of images, all."""
    steps: int | None = None
    """Network calls for each image. By default 1, or 35 for a diffusion model."""
    first_seed: Annotated[int, Ge(0)] = 0
    repeats: Annotated[int, Ge(1), Le(100)] = 1
    """Score again on further seeds, for a mean and a spread."""
    dfid_times: tuple[Time, ...] = ()
    """Times at which to take the paper's denoising distance."""
    search_mid_time: bool = False
    """Find the second step's best time, and store it in the generator."""
    precision: SamplingPrecision = "float32"
    """Of the generator."""
    feature_precision: SamplingPrecision = "float32"
    """Of the feature networks. Only float32 gives FID."""
    compile: bool = False
    """Compile the generator and the feature networks, which pays for long jobs only."""
    workers: Count | None = None
    """Score on this many Ray workers. By default on the cluster if there is one, and else in this process."""
    ray: bool = True
    """--no-ray scores in this process even where there is a cluster."""


def evaluate(
    model: storage.Location, data: storage.Location, *, progress: bool = False, **settings: Any
) -> dict[str, Any]:
    """Scores a generator folder, or a folder or .npz file of images, against real images.

    Returns what `tcm evaluate --json` prints.
    """
    if isinstance(settings.get("features"), str):
        settings["features"] = [settings["features"]]
    options = checked(EvaluateSettings, settings)
    with call(progress), contextlib.ExitStack() as scratch:
        score = _evaluate(storage.text(model), storage.text(data), options, scratch)
        if "fd_inception" in score:
            say("only the standard Inception weights in float32 give FID, so this score is called fd_inception")
        return score


def _usual_features(info: ModelInfo | None) -> FeatureName:
    used = ((info and info.score) or {}).get("extractor", "")
    return next((name for name in get_args(FeatureName) if used.startswith(name)), "inception")


def _is_reference(location: str) -> bool:
    import zipfile

    if not storage.exists(location):
        return False
    with storage.open_read(location) as file:
        return zipfile.is_zipfile(file) and "mu.npy" in zipfile.ZipFile(file).namelist()


def _check(options: EvaluateSettings, info: ModelInfo | None, reference: str | None) -> None:
    if not options.ray and (options.workers or 1) > 1:
        raise TcmError(f"--no-ray runs one process, not {options.workers} workers")
    for_models = options.steps or options.repeats > 1 or options.dfid_times or options.search_mid_time
    if info is None and for_models:
        raise TcmError("--steps, --repeats, --dfid-times and --search-mid-time need a generator, not images")
    if options.search_mid_time and info and info.is_diffusion:
        raise TcmError("a diffusion model has no mid time to search")
    if reference and (options.dfid_times or len(set(options.features)) > 1):
        raise TcmError(f"{reference}: holds statistics only; --dfid-times and several --features need the images")


def _resizing(first_size: int, size: int) -> dict[str, str]:
    """Resizing moves a score, so the score says how real images from a raw source came to the samples' size."""
    if first_size == size:
        return {"real_images": f"any that were not {size}×{size} were resized to it"}
    warn(f"the real images were resized to the samples' {size}×{size}; the first is {first_size} wide")
    return {"real_images": f"resized to {size}×{size}; the first was {first_size} wide"}


def _evaluate(model: str, real_images: str, options: EvaluateSettings, scratch: contextlib.ExitStack) -> dict[str, Any]:
    from tcm_ray.cluster import connection, launch
    from tcm_ray.data import manifest, named, prepare
    from tcm_ray.data.pixels import Recipe
    from tcm_ray.data.shards import Shards
    from tcm_ray.evaluation import fit, weights

    subject = storage.absolute(model)
    real = storage.absolute(real_images)
    is_model = any(storage.exists(storage.join(subject, name)) for name in (model_folder.CONFIG, model_folder.WEIGHTS))
    looks_like_a_run = any(
        storage.exists(storage.join(subject, name)) for name in ("metrics.jsonl", "report.html", "model_index.json")
    )
    info = model_folder.read_info(subject) if is_model or looks_like_a_run else None
    is_reference = _is_reference(real)
    _check(options, info, real if is_reference else None)
    features = tuple(dict.fromkeys(options.features)) or (_usual_features(info),)
    own_weights = weights.anchored(options.feature_weights)
    for index, name in enumerate(features):
        weights.locate(name, None if index else own_weights)
    use_ray = options.ray and ((options.workers or 1) > 1 or connection.existing_address() is not None)

    def as_shards(source: str, recipe: Recipe, labels: bool = False) -> Shards:
        location = storage.absolute(source)
        if named.is_named(source) or not manifest.holds_shards(location):
            if use_ray and storage.is_remote(real):  # where every node can read them
                location = storage.join(storage.parent(real), f"scratch-{uuid.uuid4().hex[:8]}")
                scratch.callback(storage.remove, location)
            else:
                location = scratch.enter_context(tempfile.TemporaryDirectory(dir=storage.cache_folder("scratch")))
            with connection.decoding_pool(use_ray) as pool:
                prepare.prepare([source], location, recipe, pool, labels=labels)
        shards = Shards(location)
        shards.verify_sizes()
        return shards

    data = None
    resizing: dict[str, str] = {}
    if not is_reference and manifest.holds_shards(real):
        size = manifest.read(real).size
    else:
        size = info.backbone.size if info else prepare.first_image_size(subject)
    if not is_reference:
        data = as_shards(real_images, Recipe(size), bool(info and info.class_names and options.dfid_times))
        if data.folder != real and not named.is_named(real_images):
            resizing = _resizing(prepare.first_image_size(real), size)
        real = data.folder
    samples = options.samples or (_RANDOM_FEATURE_SAMPLES if features == ("random",) else _STANDARD_SAMPLES)
    if info and data:
        fit.check_pixels(info, data.manifest, subject)
        if options.dfid_times:
            fit.check_classes(info, data.manifest, subject)
    elif not info:
        images = as_shards(subject, Recipe(size, resize=False))  # resizing would change the score
        if images.manifest.size != size or (options.samples or 0) > images.manifest.count:
            raise TcmError(f"{subject}: has {prepare.describe(images.manifest)}, which is not what was asked for")
        subject = images.folder
        samples = options.samples or images.manifest.count
    from tcm_ray.evaluation.job import Evaluation

    job = Evaluation(
        subject,
        info is not None,
        real,
        data is not None,
        features,
        own_weights,
        samples,
        2 if options.search_mid_time and options.steps is None else options.steps,
        options.first_seed,
        options.repeats,
        options.dfid_times,
        options.search_mid_time,
        options.precision,
        options.feature_precision,
        options.compile,
    )
    paths = [storage.join(subject, model_folder.CONFIG if info else manifest.NAME)]
    paths.append(storage.join(real, manifest.NAME) if data else real)
    score = launch.run_distributed(
        lambda group, channel: job.run(group, channel.progress), use_ray, options.workers, paths
    )
    return score | resizing
