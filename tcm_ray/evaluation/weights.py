"""Finds a feature network's weights. Light to import, so that their absence is told before anything starts."""

import hashlib
import shutil
import urllib.request
from pathlib import Path

from filelock import FileLock

from tcm_ray.config.sections import FeatureName
from tcm_ray.errors import TcmError, require
from tcm_ray.io import hub, storage

INCEPTION_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
TENSORS = "model.safetensors"
# The usual model on the Hugging Face hub, and the files that are needed of it.
_ON_THE_HUB = {
    "dinov2": ("facebook/dinov2-large", ("config.json", TENSORS)),
    "resnet": ("timm/resnet18.a1_in1k", (TENSORS,)),
}


def _is_location(weights: str) -> bool:
    """As opposed to the name of a model on the Hugging Face hub."""
    return not hub.is_name(weights)


def anchored(weights: str | None) -> str | None:
    """The same weights from any working directory."""
    return storage.absolute(weights) if weights and _is_location(weights) else weights


def locate(features: FeatureName, weights: str | None) -> str | None:
    """A path on this node: Inception's file, or another's folder. What is remote is fetched once."""
    if features == "random":
        if weights:
            raise TcmError("random features have no weights; give --features as well as --feature-weights")
        return None
    if features == "inception":
        return _on_this_node(storage.absolute(weights)) if weights else _download_inception()
    if features == "dinov2":
        require("transformers", "dinov2", "DINOv2")
    usual, files = _ON_THE_HUB[features]
    if weights and _is_location(weights):
        folder = storage.absolute(weights)
        version = storage.revision(storage.join(folder, TENSORS))
        paths = [_on_this_node(storage.join(folder, name), version) for name in files]
        return storage.parent(paths[0])
    return _download_from_hub(weights or usual, files)


def tensor_file(features: FeatureName, weights: str | None) -> str | None:
    """The file that holds a feature network's tensors on this node."""
    path = locate(features, weights)
    return path if path is None or features == "inception" else storage.join(path, TENSORS)


def _on_this_node(location: str, version: str | None = None) -> str:
    version = version or storage.revision(location)
    if not storage.is_remote(location):
        return location
    copy = storage.cache_folder("weights", hashlib.sha256(version.encode()).hexdigest()[:16]) / storage.name(location)
    with FileLock(f"{copy}.lock"):
        if not copy.exists():
            storage.copy(location, str(copy))
    return str(copy)


def inception_cache_path() -> Path:
    """Where the standard Inception weights are kept once fetched."""
    return storage.cache_folder("weights") / storage.name(INCEPTION_URL)


def _download_inception() -> str:
    path = inception_cache_path()
    with FileLock(f"{path}.lock"):
        if path.exists() and storage.sha256(path) == INCEPTION_SHA256:
            return str(path)
        try:
            with storage.writing(str(path)) as partial:
                with urllib.request.urlopen(INCEPTION_URL, timeout=20) as response, open(partial, "wb") as file:
                    shutil.copyfileobj(response, file)
                if storage.sha256(partial) != INCEPTION_SHA256:
                    raise OSError("the download has the wrong checksum")
        except OSError as error:
            raise TcmError(
                f"FID needs the Inception weights, which could not be fetched ({error}); download {INCEPTION_URL} "
                "elsewhere and pass --feature-weights PATH, or choose another metric with --features random"
            ) from error
    return str(path)


def _download_from_hub(name: str, files: tuple[str, ...]) -> str:
    try:
        paths = [hub.download(name, file) for file in files]
    except TcmError as error:
        raise TcmError(
            f"{error}; pass --feature-weights with a "
            f"folder that holds {' and '.join(files)}, or choose another metric with --features random"
        ) from error
    return storage.parent(paths[0])
