"""From a diffusers pipeline with a `UNet2DModel`, in a folder or on the Hub, to a model of ours."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
import yaml

from tcm_ray.errors import MissingError, TcmError, describe
from tcm_ray.io import hub, pickles, storage
from tcm_ray.io.documents import parse_json
from tcm_ray.models import building, model_folder, registry
from tcm_ray.models.backbone import Backbone
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.models.spec import DiscreteSpec, RegisteredSpec

_MAX_CONFIG_BYTES = 4 << 20
_MAX_LAYERS = 64
_MAX_LEVELS = 10
_WEIGHTS = [f"diffusion_pytorch_model{kind}" for kind in (".safetensors", ".bin", ".fp16.safetensors")]
# The schedulers that only sample a model which was trained on a schedule of betas.
_SCHEDULERS = re.compile(
    r"(DDPM(Parallel)?|DDIM(Parallel)?|PNDM|DEISMultistep|DPMSolver(Multistep|Singlestep|SDE)|UniPCMultistep|SASolver|"
    r"RePaint|(Euler|KDPM2)(Ancestral)?Discrete|HeunDiscrete|LMSDiscrete)Scheduler"
)
_SCHEDULE = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
)
# Settings that give the network's inputs another meaning, with the values that are implemented.
_FIXED_SETTINGS = {"time_embedding_type": "positional", "class_embed_type": None}
_FIXED_SCHEDULE = {"timestep_type": "discrete", "use_flow_sigmas": False}
_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def read(source: str) -> tuple[ModelInfo, Backbone]:
    """`source` is a location or a Hub name. Nothing that the pipeline names is imported."""
    files = _Files(source)
    try:
        _check_components(files)
        schedule = files.config("scheduler/scheduler_config.json", "scheduler_config.json")
        preconditioner = _preconditioner(source, schedule)
        spec = _backbone(source, files.config("unet/config.json", "config.json"), schedule)
        with files.open(*(f"{folder}{name}" for name in _WEIGHTS for folder in ("unet/", ""))) as path:
            _check_size(source, spec, storage.size(path) or 0)
            network = building.from_tensors(spec, _tensors(path), source)
            digest = storage.sha256(path)
    except TcmError:
        raise
    except Exception as error:  # diffusers can raise nearly anything on a config that it does not like
        raise TcmError(f"{source}: its configs describe no working UNet2DModel ({describe(error)})") from error
    info = ModelInfo.checked(
        source,
        stage="pretrain",
        backbone=spec,
        preconditioner=preconditioner,
        mid_time=min(1.0, preconditioner.time_range.highest),
        class_names=tuple(map(str, range(spec.classes))),
        licence=_licence(files),
        lineage=(
            {"stage": "pretrain", "imported": source if files.on_hub else storage.name(source), "sha256": digest},
        ),
    )
    return info, network


class _Files:
    def __init__(self, source: str) -> None:
        self.source = source
        self.on_hub = hub.is_name(source)

    @contextlib.contextmanager
    def open(self, *names: str) -> Iterator[str]:
        """A local path to the first of these that there is. Early pipelines have no subfolders."""
        with storage.reading(self._find(names)) as path:
            yield path

    def _find(self, names: tuple[str, ...]) -> str:
        failure: TcmError = MissingError(f"{self.source}: has no {names[0]}")
        for name in names:
            if not self.on_hub and storage.exists(storage.join(self.source, name)):
                return storage.join(self.source, name)
            try:
                if self.on_hub:
                    return hub.download(self.source, name)
            except MissingError:
                continue
            except TcmError as error:  # without the Hub, a later name may still be in the cache
                failure = error
        raise failure

    def config(self, *names: str) -> dict[str, Any]:
        with self.open(*names) as path:
            content = parse_json(storage.read(path, length=_MAX_CONFIG_BYTES + 1), path, _MAX_CONFIG_BYTES)
        if not isinstance(content, dict):
            raise TcmError(f"{self.source}: {names[0]} is not a JSON object")
        return content


def _check_components(files: _Files) -> None:
    try:
        index = files.config("model_index.json")
    except MissingError as error:
        found = ""
        with contextlib.suppress(MissingError):
            config = files.config("config.json")
            found = f"holds a lone {config.get('_class_name') or config.get('model_type') or 'model'}, which "
        raise MissingError(
            f"{files.source}: {found}is not a diffusers pipeline (it has no model_index.json); give the folder that "
            "a pipeline's save_pretrained wrote, since the schedule is needed too"
        ) from error
    parts = {name: part[1] for name, part in index.items() if isinstance(part, list) and len(part) == 2 and part[1]}
    if parts.get("unet") != "UNet2DModel" or parts.keys() - {"unet", "scheduler"}:
        others = ", ".join(f"{kind} as its {name}" for name, kind in parts.items() if name != "scheduler")
        raise TcmError(
            f"{files.source}: is a {index.get('_class_name')} with {others}; only a UNet2DModel on pixels, with "
            "nothing but a scheduler beside it, is read"
        )


def _check_fixed(source: str, config: dict[str, Any], fixed: dict[str, Any]) -> None:
    for name, value in fixed.items():
        if config.get(name, value) != value:
            raise TcmError(f"{source}: its {name} is {config[name]}; only {value} is implemented")


def _preconditioner(source: str, config: dict[str, Any]) -> DiscreteSpec:
    import diffusers

    kind = str(config.get("_class_name"))
    if not _SCHEDULERS.fullmatch(kind):
        raise TcmError(f"{source}: has a {kind}; only diffusion models on a schedule of betas, as in DDPM, are read")
    _check_fixed(source, config, _FIXED_SCHEDULE)
    if config.get("num_train_timesteps", 0) > 100_000:
        raise TcmError(f"{source}: has more than the limit of 100,000 timesteps")
    given = {name: config[name] for name in _SCHEDULE if config.get(name) is not None}
    signal = diffusers.DDPMScheduler(**given).alphas_cumprod.double()  # type: ignore[attr-defined]
    signal = signal[signal > 0]  # with none left, the last time is infinite
    return DiscreteSpec.checked(
        source,
        prediction=config.get("prediction_type") or ("epsilon" if config.get("predict_epsilon", True) else "sample"),
        times=[float(f"{t:.9g}") for t in ((1 - signal) / signal).sqrt().tolist()],
    )


def _backbone(source: str, config: dict[str, Any], schedule: dict[str, Any]) -> RegisteredSpec:
    from tcm_ray.models.backbones.unet2d import ARGUMENTS

    _check_fixed(source, config, {"_class_name": "UNet2DModel"} | _FIXED_SETTINGS)
    arguments = {name: value for name, value in config.items() if name in ARGUMENTS}
    size = arguments.pop("sample_size", None)
    sides = set(size if isinstance(size, list) else [size])
    if len(sides) != 1 or None in sides:
        raise TcmError(f"{source}: its sample_size is {size}; only square images of a stated size are implemented")
    channels = arguments.pop("in_channels", 3)
    outputs = arguments.setdefault("out_channels", 3)
    has_variance = str(schedule.get("variance_type")).startswith("learned")
    if channels not in (1, 3) or outputs not in (channels, channels * (1 + has_variance)):
        raise TcmError(f"{source}: maps {channels} channels to {outputs}; only grey and RGB pixels are implemented")
    classes = arguments.pop("num_class_embeds", None) or 0
    return RegisteredSpec.checked(
        source, kind=registry.UNET2D, size=sides.pop(), channels=channels, classes=classes, arguments=arguments
    )


def _check_size(source: str, spec: RegisteredSpec, file_bytes: int) -> None:
    """Before any memory is taken for what the config asks for."""
    arguments: dict[str, Any] = spec.arguments
    if arguments.get("layers_per_block", 0) > _MAX_LAYERS or len(arguments.get("down_block_types", ())) > _MAX_LEVELS:
        raise TcmError(f"{source}: has more than the limit of {_MAX_LEVELS} levels of {_MAX_LAYERS} layers")
    with torch.device("meta"):
        outline = registry.builder(spec.kind)(spec.size, spec.channels, spec.classes, **arguments)
    if sum(weight.numel() for weight in outline.parameters()) > file_bytes:
        raise TcmError(f"{source}: its weights are too small for its config; a git clone needs `git lfs pull`")


def _tensors(path: str) -> dict[str, torch.Tensor]:
    def our_name(name: str) -> str:
        return "unet." + re.sub(
            r"(attentions\.\d+\.)(query|key|value|proj_attn)\b", lambda m: m[1] + _OLD_ATTENTION_NAMES[m[2]], name
        )

    if path.endswith(".safetensors"):
        tensors = model_folder.read_tensors(path)
    else:
        with open(path, "rb") as file:
            tensors = pickles.load(file, path)
    return {our_name(name): tensor for name, tensor in tensors.items()}


def _licence(files: _Files) -> str:
    """What the front matter of the model card says."""
    card = None
    with contextlib.suppress(MissingError, yaml.YAMLError, RecursionError), files.open("README.md") as path:
        text = storage.read(path, length=_MAX_CONFIG_BYTES).decode("utf-8-sig", "replace")
        front = re.match(r"\s*---\s*\n(.*?)\n---", text, re.DOTALL)
        card = yaml.load(front[1], yaml.BaseLoader) if front else None
    named = (card.get("license_name") or card.get("license")) if isinstance(card, dict) else None
    names = [name for name in (named if isinstance(named, list) else [named]) if name and isinstance(name, str)]
    return ", ".join(names)[:200] or "not stated"
