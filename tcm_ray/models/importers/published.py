"""From a published checkpoint's records to our backbone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

from tcm_ray.errors import TcmError
from tcm_ray.io import pickles, storage
from tcm_ray.models import building
from tcm_ray.models.backbone import Backbone
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.models.spec import BuiltInSpec

LICENCE = "CC-BY-NC-SA-4.0"
_IMAGENET_MID_TIME = 1.526
_WRAPPERS = ("EDMPrecond", "Precond", "ECMPrecond")
_UNETS = ("SongUNet", "UNet", "EDM2UNet")
# Settings that change a network without changing its tensors, with the values that ours implement.
_FIXED_SETTINGS = {
    "sigma_data": 0.5,
    "label_balance": 0.5,
    "concat_balance": 0.5,
    "res_balance": 0.3,
    "attn_balance": 0.3,
    "clip_act": 256,
    "emb_norm": False,
    "adaptive_scale": False,
}
_DROPPED = re.compile(r"^logvar_|\.map_augment\.weight$|\.resample_filter$")
_RENAMED = (
    (r"^(model|unet)\.", ""),
    (r"^(enc\.\d+x\d+_conv)\.", r"\1.conv."),
    (r"^dec\.\d+x\d+_aux_", "head."),
    (r"^out_", "head."),
)


@dataclass(frozen=True)
class Published:
    """A checkpoint's network, and what it says of its training."""

    network: Backbone
    stage: str  # pretrain, stage1 or stage2
    t_prime: float | None = None
    gap: float | None = None


def our_name(published_name: str) -> str:
    """The name that a published tensor has in our backbones."""
    for pattern, replacement in _RENAMED:
        published_name = re.sub(pattern, replacement, published_name)
    return published_name


def read_model(location: str) -> tuple[ModelInfo, Backbone]:
    """Reads a checkpoint of EDM, EDM2, ECT or TCM."""
    with storage.reading(location) as path, open(path, "rb") as file:
        found = read(file, location)
        digest = storage.sha256(path)
    spec = found.network.spec
    papers_mid_time = _IMAGENET_MID_TIME if spec.kind == "edm2" else 1.0
    info = ModelInfo.checked(
        location,
        stage=found.stage,
        backbone=spec,
        t_prime=found.t_prime,
        mid_time=max(papers_mid_time, found.t_prime or 0),
        class_names=tuple(map(str, range(spec.classes))),
        gap=found.gap,
        licence=LICENCE,
        lineage=({"stage": found.stage, "imported": storage.name(location), "sha256": digest},),
    )
    return info, found.network


def read(file: BinaryIO, name: str) -> Published:
    """Reads an open checkpoint. `name` says whose it is in an error."""
    content = pickles.load(file, name)
    try:
        if isinstance(content, dict) and content and all(map(torch.is_tensor, content.values())):
            return Published(_network(content, None, name), "pretrain")
        return _from_records(content, name)
    except (KeyError, TypeError, AttributeError, IndexError, ZeroDivisionError, RecursionError) as error:
        raise TcmError(f"{name}: not laid out like a checkpoint of EDM, EDM2, ECT or TCM ({error!r})") from error


def _from_records(content: dict[str, Any], name: str) -> Published:
    wrapper = content["ema"]
    modules = dict(_modules(wrapper, "", set()))
    unet = modules.get("model.") or modules.get("unet.")
    for record, known in ((wrapper, _WRAPPERS), (unet, _UNETS)):
        if record is None or record["class_name"] not in known:
            raise TcmError(f"{name}: holds a {record and record['class_name']}; only {', '.join(known)} are read")
    tensors = {}
    head_channels = None
    for prefix, module in modules.items():
        if module.get("class_name") == "FourierEmbedding":
            raise TcmError(f"{name}: holds a Fourier-embedded SongUNet (NCSN++), which is not DDPM++")
        for setting, value in _FIXED_SETTINGS.items():
            if module.get(setting, value) != value:
                raise TcmError(f"{name}: {prefix}{setting} is {module[setting]}; only {value} is implemented")
        if module.get("num_heads"):
            head_channels = module["out_channels"] // module["num_heads"]
        own = {**module["_parameters"], **module["_buffers"]}
        tensors.update({prefix + key: tensor for key, tensor in own.items() if tensor is not None})
    network = _network(tensors, head_channels, name)
    if wrapper["class_name"] != "ECMPrecond":
        return Published(network, "pretrain")
    loss = content.get("loss_fn") or {}
    gap = round(1 - loss["ratio"], 9) if 0 < loss.get("ratio", 0) < 1 else None
    if loss.get("tdist") == "t":
        return Published(network, "stage2", float(loss["t_lower"]), gap)
    return Published(network, "stage1", None, gap)


def _modules(record: Mapping[str, Any], prefix: str, seen: set[int]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if id(record) in seen:
        raise TypeError("a module appears twice")
    seen.add(id(record))
    yield prefix, record
    for name, child in record["_modules"].items():
        if child is not None:
            yield from _modules(child, f"{prefix}{name}.", seen)


def _network(published: Mapping[str, torch.Tensor], head_channels: int | None, name: str) -> Backbone:
    """The tensors' names and shapes give the architecture; loading them back checks every one."""
    tensors = {our_name(key): tensor for key, tensor in published.items() if not _DROPPED.search(key)}
    is_edm2 = "emb_noise.weight" in tensors
    sizes = sorted({int(found[1]) for key in tensors if (found := re.match(r"enc\.(\d+)x", key))}, reverse=True)
    if not sizes:
        raise TcmError(f"{name}: has no U-Net tensors under model. or unet.")
    last_conv, qkv = ("conv_res1", "attn_qkv") if is_edm2 else ("conv1", "qkv")
    widths = [len(tensors[f"enc.{size}x{size}_block0.{last_conv}.weight"]) for size in sizes]
    first = f"enc.{sizes[0]}x{sizes[0]}"
    width = len(tensors[f"{first}_conv.conv.weight"])
    labels = tensors.get("emb_label.weight" if is_edm2 else "map_label.weight")
    spec = BuiltInSpec.checked(
        name,
        kind="edm2" if is_edm2 else "ddpmpp",
        size=sizes[0],
        channels=len(tensors["head.conv.weight"]),
        classes=0 if labels is None else labels.shape[1],
        width=width,
        multipliers=tuple(wide // width for wide in widths),
        blocks=sum(bool(re.fullmatch(rf"{first}_block\d+\.{last_conv}\.weight", key)) for key in tensors),
        attention=tuple(size for size in sizes if f"enc.{size}x{size}_block0.{qkv}.weight" in tensors),
        head_channels=head_channels if is_edm2 and head_channels else 64,
    )
    return building.from_tensors(spec, tensors, name)
