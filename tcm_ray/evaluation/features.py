"""Feature networks. Each takes uint8 (N, H, W, C)."""

import functools
import io
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

from tcm_ray.config.sections import FeatureName, SamplingPrecision
from tcm_ray.errors import TcmError
from tcm_ray.evaluation import weights as weight_files
from tcm_ray.io import pickles, storage
from tcm_ray.method.preconditioners import from_pixels
from tcm_ray.models.model_folder import read_tensors
from tcm_ray.runtime.hardware import seeded, without_tf32


class Features(NamedTuple):
    """What a feature network gives for each image."""

    vectors: Tensor
    logits: Tensor | None = None  # Inception's, for its score


@dataclass(frozen=True)
class Extractor:
    """A feature network, called with images in any number."""

    identity: str  # names the network and its weights
    metric: str  # what its Fréchet distance is called
    width: int
    batch: int
    run: Callable[[Tensor], Features]  # of pixels on the host

    @without_tf32
    @torch.inference_mode()
    def __call__(self, images: np.ndarray) -> Features:
        coloured = np.broadcast_to(images, (*images.shape[:3], 3))
        batches = (coloured[start : start + self.batch].copy() for start in range(0, len(images), self.batch))
        parts = [self.run(torch.from_numpy(pixels)) for pixels in batches]
        logits = [part.logits.float() for part in parts if part.logits is not None]
        return Features(torch.cat([part.vectors.float() for part in parts]), torch.cat(logits) if logits else None)

    def in_precision(self, precision: SamplingPrecision, device: torch.device) -> "Extractor":
        """Rounded features are other features: they get statistics of their own, and never give FID."""
        if precision == "float32":
            return self
        run = torch.autocast(device.type, getattr(torch, precision))(self.run)
        metric = "fd_inception" if self.metric == "fid" else self.metric
        return replace(self, identity=f"{self.identity}-{precision}", metric=metric, run=run)

    def compiled(self) -> "Extractor":
        return replace(self, run=torch.compile(self.run))


def _random(path: None, device: torch.device) -> Extractor:
    """Three fixed random convolutions: the first two averaged over the image, the last over its quarters."""
    kernels = []
    for layer, shape in enumerate([(32, 3, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3)]):
        uniform = np.random.Philox(key=layer).random_raw(math.prod(shape)).reshape(shape) / 2.0**63 - 1
        kernel = torch.tensor(uniform * math.sqrt(6 / math.prod(shape[1:])), dtype=torch.float32, device=device)
        kernels.append(kernel.contiguous(memory_format=torch.channels_last))

    def run(images: Tensor) -> Features:
        x = from_pixels(images.to(device))
        pooled = []
        for layer, kernel in enumerate(kernels):
            x = F.conv2d(F.avg_pool2d(x, 2, ceil_mode=True) if layer else x, kernel, padding=1).relu_()
            pooled.append(F.adaptive_avg_pool2d(x, 2 if layer == 2 else 1).flatten(1))
        return Features(10 * torch.cat(pooled, dim=1))

    return Extractor("random-1", "fd_random", 352, 128, run)


def _fold_norms(network: torch.nn.Module) -> None:
    """Each batch norm goes into the convolution that was registered just before it."""
    for module in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(module.named_children())):
            if isinstance(conv, torch.nn.Conv2d) and isinstance(norm, torch.nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, torch.nn.Identity())


def _as_imagenet(x: Tensor) -> Tensor:
    """Pixel values (N, C, H, W), standardised as networks trained on ImageNet expect."""
    mean, deviation = x.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (x / 255 - mean) / deviation


def _inception(path: str, device: torch.device) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    try:
        # torch-fidelity would unpickle the file without limits, so it gets a copy that holds tensors only.
        tensors = io.BytesIO()
        with open(path, "rb") as file:
            torch.save(dict(pickles.load(file, path)), tensors)
        tensors.seek(0)
        network = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], tensors)
    except Exception as error:  # a foreign or damaged file can raise nearly anything
        raise TcmError(f"{path}: not weights of torch-fidelity's Inception network") from error
    _fold_norms(network)
    network = network.to(device, memory_format=torch.channels_last)
    digest = storage.sha256(path)

    def run(images: Tensor) -> Features:
        return Features(*network(images.to(device).permute(0, 3, 1, 2)))

    metric = "fid" if digest == weight_files.INCEPTION_SHA256 else "fd_inception"
    return Extractor(f"inception-{digest[:8]}", metric, 2048, 128 if device.type == "cuda" else 4, run)


def _dinov2(path: str, device: torch.device) -> Extractor:
    import transformers

    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.Dinov2Model.from_pretrained(path, use_safetensors=True, output_loading_info=True)
        network, found = loaded
    except Exception as error:  # as above
        raise TcmError(f"{path}: not a DINOv2 model") from error
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()
    if found["missing_keys"]:
        raise TcmError(f"{path}: not a DINOv2 model; {sorted(found['missing_keys'])[0]} is missing")
    network = network.to(device, torch.float32).eval()

    @torch.compiler.disable
    def enlarged(images: Tensor) -> Tensor:
        large = [Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC) for image in images.numpy()]
        return torch.from_numpy(np.array(large))

    def run(images: Tensor) -> Features:
        x = enlarged(images).to(device).permute(0, 3, 1, 2).float()
        return Features(network(pixel_values=_as_imagenet(x)).pooler_output)

    identity = f"dinov2-{network.config.hidden_size}-{storage.sha256(f'{path}/{weight_files.TENSORS}')[:8]}"
    return Extractor(identity, "fd_dinov2", network.config.hidden_size, 128 if device.type == "cuda" else 8, run)


def _resnet(path: str, device: torch.device) -> Extractor:
    """Learnt features that a CPU can afford: ResNet-18's last layer, on images resized to 64×64."""
    from torchvision.models import resnet18

    network = resnet18().eval()
    file = f"{path}/{weight_files.TENSORS}"
    try:
        network.load_state_dict(read_tensors(file))
    except RuntimeError as error:
        raise TcmError(f"{file}: not weights of a ResNet-18") from error
    network.fc = torch.nn.Identity()
    _fold_norms(network)
    network = network.to(device, memory_format=torch.channels_last)

    def run(images: Tensor) -> Features:
        x = images.to(device).permute(0, 3, 1, 2).float()
        return Features(network(_as_imagenet(F.interpolate(x, 64, mode="bilinear", antialias=True))))

    return Extractor(f"resnet-{storage.sha256(file)[:8]}", "fd_resnet", 512, 512 if device.type == "cuda" else 32, run)


_EXTRACTORS: dict[str, Callable[[Any, torch.device], Extractor]] = {
    "random": _random,
    "inception": _inception,
    "dinov2": _dinov2,
    "resnet": _resnet,
}


def extractor(name: FeatureName, weights: str | None, device: torch.device) -> Extractor:
    """Loads a feature network, unless the same file was loaded before."""
    file = weight_files.tensor_file(name, weights)
    return load_extractor(name, weights, device, file and storage.revision(file))


@functools.lru_cache(maxsize=3)
def load_extractor(name: FeatureName, weights: str | None, device: torch.device, revision: str | None) -> Extractor:
    """Loads a feature network. `revision` only keys the cache."""
    with seeded(0):  # building one would use up the caller's random numbers
        return _EXTRACTORS[name](weight_files.locate(name, weights), device)
