"""Feature networks. Each takes uint8 (N, H, W, C) and runs in float32."""

import functools
import io
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from tcm_ray.config import FeatureName
from tcm_ray.errors import TcmError
from tcm_ray.evaluation import weights as weight_files
from tcm_ray.hardware import turn_off_tf32
from tcm_ray.method.preconditioning import from_pixels


class Features(NamedTuple):
    vectors: Tensor
    logits: Tensor | None = None  # Inception's, for its score


@dataclass(frozen=True)
class Extractor:
    identity: str  # names the network and its weights
    metric: str  # what its Fréchet distance is called
    width: int
    batch: int
    run: Callable[[np.ndarray], Features]

    @torch.inference_mode()
    def __call__(self, images: np.ndarray) -> Features:
        coloured = np.broadcast_to(images, (*images.shape[:3], 3))
        parts = [self.run(coloured[start : start + self.batch].copy()) for start in range(0, len(images), self.batch)]
        logits = [part.logits for part in parts if part.logits is not None]
        return Features(torch.cat([part.vectors for part in parts]), torch.cat(logits) if logits else None)


def _random(path: None, device: torch.device) -> Extractor:
    """Three fixed random convolutions: the first two averaged over the image, the last over its quarters."""
    kernels = []
    for layer, shape in enumerate([(32, 3, 3, 3), (64, 32, 3, 3), (64, 64, 3, 3)]):
        uniform = np.random.Philox(key=layer).random_raw(math.prod(shape)).reshape(shape) / 2.0**63 - 1
        kernel = torch.tensor(uniform * math.sqrt(6 / math.prod(shape[1:])), dtype=torch.float32, device=device)
        kernels.append(kernel.contiguous(memory_format=torch.channels_last))

    def run(images: np.ndarray) -> Features:
        x, pooled = from_pixels(torch.from_numpy(images).to(device)), []
        for layer, kernel in enumerate(kernels):
            x = F.conv2d(F.avg_pool2d(x, 2, ceil_mode=True) if layer else x, kernel, padding=1).relu_()
            pooled.append(F.adaptive_avg_pool2d(x, 2 if layer == 2 else 1).flatten(1))
        return Features(10 * torch.cat(pooled, dim=1))

    return Extractor("random-1", "fd_random", 352, 128, run)


def _inception(path: str, device: torch.device) -> Extractor:
    from torch.nn.utils.fusion import fuse_conv_bn_eval
    from torch_fidelity.feature_extractor_inceptionv3 import BasicConv2d, FeatureExtractorInceptionV3

    try:
        # torch-fidelity would unpickle the file without limits, so it gets a copy that holds tensors only.
        tensors = io.BytesIO()
        torch.save(torch.load(path, "cpu", weights_only=True), tensors)
        tensors.seek(0)
        network = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], tensors)
    except Exception as error:  # a foreign or damaged file can raise nearly anything
        raise TcmError(f"{path}: not weights of torch-fidelity's Inception network") from error
    for module in list(network.modules()):
        if isinstance(module, BasicConv2d):
            module.conv, module.bn = fuse_conv_bn_eval(module.conv, module.bn), torch.nn.Identity()
    network = network.to(device, memory_format=torch.channels_last)
    digest = weight_files.sha256(path)

    def run(images: np.ndarray) -> Features:
        return Features(*network(torch.from_numpy(images).to(device).permute(0, 3, 1, 2)))

    metric = "fid" if digest == weight_files.INCEPTION_SHA256 else "fd_inception"
    return Extractor(f"inception-{digest[:8]}", metric, 2048, 128 if device.type == "cuda" else 4, run)


def _dinov2(path: str, device: torch.device) -> Extractor:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.Dinov2Model.from_pretrained(path, use_safetensors=True, output_loading_info=True)
        network, found = loaded
    except Exception as error:  # as above
        raise TcmError(f"{path}: not a DINOv2 model") from error
    if found["missing_keys"]:
        raise TcmError(f"{path}: not a DINOv2 model; {sorted(found['missing_keys'])[0]} is missing")
    network = network.to(device, torch.float32).eval()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)

    def run(images: np.ndarray) -> Features:
        large = np.array([Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC) for image in images])
        x = (torch.from_numpy(large).to(device) / 255 - mean) / deviation
        return Features(network(pixel_values=x.permute(0, 3, 1, 2)).pooler_output)

    identity = f"dinov2-{network.config.hidden_size}-{weight_files.sha256(f'{path}/model.safetensors')[:8]}"
    return Extractor(identity, "fd_dinov2", network.config.hidden_size, 128 if device.type == "cuda" else 8, run)


_EXTRACTORS: dict[str, Callable[[Any, torch.device], Extractor]] = {
    "random": _random,
    "inception": _inception,
    "dinov2": _dinov2,
}


@functools.lru_cache(maxsize=3)
def extractor(name: FeatureName, weights: str | None, device: torch.device) -> Extractor:
    turn_off_tf32()
    return _EXTRACTORS[name](weight_files.locate(name, weights), device)
