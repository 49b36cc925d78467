"""A trained model, ready to draw."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tcm_ray.config.sections import SamplingPrecision
from tcm_ray.errors import TcmError
from tcm_ray.io import storage
from tcm_ray.method import preconditioners, samplers
from tcm_ray.models import compiling, model_folder
from tcm_ray.models.backbone import Backbone, RunBlock
from tcm_ray.models.denoiser import Denoiser
from tcm_ray.models.model_folder import ModelInfo
from tcm_ray.runtime.hardware import best_device, without_tf32

Label = int | str
MAX_SEED = 2**63 - 1
MAX_STEPS = 255
BATCHES_IN_FLIGHT = 8


class SampleRequest(NamedTuple):
    """One image to draw, checked. Without a label, the seed picks one."""

    seed: int
    steps: int
    label: int | None


class Generator:
    """A seed fixes the whole image: its noise at each step, and its label if none is given."""

    def __init__(self, info: ModelInfo, network: Backbone, precision: SamplingPrecision = "float32") -> None:
        self.info = info
        self.network = network
        self.precision = precision
        self.denoiser = Denoiser(network, info.preconditioner)
        self.device = next(network.parameters()).device
        self._run_block: RunBlock | None = None
        counts = np.array(info.class_counts or [1] * info.backbone.classes)
        self._class_ends = counts.cumsum() / max(counts.sum(), 1)

    @classmethod
    def load(
        cls,
        location: storage.Location,
        device: str | torch.device | None = None,
        precision: SamplingPrecision = "float32",
        compile: bool = False,
    ) -> "Generator":
        """Reads a generator folder from disk or S3, on to a GPU if there is one. Compiling pays for long jobs only."""
        info, network = model_folder.load(storage.absolute(location))
        return cls(info, network.to(device or best_device()), precision).frozen(compile)

    def frozen(self, compile: bool = False) -> "Generator":
        """Does once what every pass would repeat; the network can then only be run."""
        self.network.fold(None if self.precision == "float32" else getattr(torch, self.precision))

        def rehearse(run_block: RunBlock) -> None:
            self._run_block = run_block
            self.sample(range(compiling.REHEARSAL_ROWS), 1)

        if compile:
            compiling.check_has_blocks(self.network, "compile")
            compiling.compile_ahead(rehearse, self.batch_size, self.device)
            self._run_block = compiling.compiled_run_block()
        return self

    @functools.cached_property
    def batch_size(self) -> int:
        """Rows in one pass. A CPU is fastest while a layer's activations stay in its cache."""
        activations = self.network.footprint().layer
        return int(np.clip((2**26 if self.device.type == "cuda" else 2**20) // activations, 1, 2048))

    def denoise(self, x: Tensor, t: Tensor | float, labels: Tensor | Sequence[int] | None = None) -> Tensor:
        """f(x, t) for images (N, C, H, W) in −1..1 and one time, or one for each. The result is on x's device."""
        spec = self.info.backbone
        if x.ndim != 4 or tuple(x.shape[1:]) != spec.image_shape:
            raise TcmError(f"x: expected shape (N, {', '.join(map(str, spec.image_shape))}), not {tuple(x.shape)}")
        times = torch.as_tensor(t, dtype=torch.float32).reshape(-1)
        if len(times) not in (1, len(x)) or not (times > 0).all():
            raise TcmError("t: expected one positive time, or one for each image")
        if spec.classes and labels is None:
            raise TcmError(f"labels: this model needs one of its {spec.classes} classes for each image")
        rows = None
        if labels is not None:
            checked = self._labels(torch.as_tensor(labels).tolist(), len(x))
            rows = torch.tensor(checked, dtype=torch.int64, device=self.device)
        return self._denoise(x.to(self.device).float(), times.to(self.device).expand(len(x)), rows).to(x.device)

    @without_tf32
    def _denoise(self, x: Tensor, t: Tensor, labels: Tensor | None) -> Tensor:
        return self.denoiser(x, t, None if labels is None else labels[: len(x)], self.precision, self._run_block)

    def sample(
        self, seeds: Iterable[int], steps: int | None = None, labels: Label | Iterable[Label] | None = None
    ) -> np.ndarray:
        """uint8 (N, H, W, C). `steps` counts network calls: by default 1, or 35 for a diffusion model.

        `labels` are class numbers or names: one for all seeds, or one for each.
        """
        return self.draw(self.requests(seeds, steps, labels))

    def requests(
        self, seeds: Iterable[int], steps: int | None = None, labels: Label | Iterable[Label] | None = None
    ) -> list[SampleRequest]:
        """Checks the arguments of `sample`, and makes a request for each seed."""
        if not isinstance(seeds, Iterable):
            raise TcmError(f"seeds: expected a list of whole numbers, not {seeds!r}")
        numbers = [_whole(seed, "seeds", 0, MAX_SEED) for seed in seeds]
        calls = self.info.usual_steps if steps is None else _whole(steps, "steps", 1, MAX_STEPS)
        if self.info.is_diffusion and calls % 2 == 0:
            raise TcmError(f"steps: Heun's method makes an odd number of calls, such as 35, not {calls}")
        classes = [None] * len(numbers) if labels is None else self._labels(labels, len(numbers))
        return [SampleRequest(seed, calls, label) for seed, label in zip(numbers, classes, strict=True)]

    def _labels(self, labels: Label | Iterable[Label], count: int) -> list[int]:
        if not self.info.class_names:
            raise TcmError("labels: this model has no classes")
        if isinstance(labels, Tensor | np.ndarray):
            labels = labels.tolist()
        given = [labels] if isinstance(labels, str) or not isinstance(labels, Iterable) else list(labels)
        if len(given) not in (1, count):
            raise TcmError(f"labels: {len(given)} given for {count} images; give one, or one for each")
        return [self._class_number(label) for label in given] * (count if len(given) == 1 else 1)

    def _class_number(self, label: Label) -> int:
        """Text is a class's name first, and a number only if no class has that name."""
        names = self.info.class_names
        if isinstance(label, str):
            if label in names:
                return names.index(label)
            if not (label.isdecimal() and len(label) < 10):
                known = ", ".join(names[:12]) + (", …" if len(names) > 12 else "")
                raise TcmError(f"labels: no class is named {label[:80]!r}; there are {known}")
            label = int(label)
        return _whole(label, "labels", 0, len(names) - 1)

    def draw(self, requests: Sequence[SampleRequest]) -> np.ndarray:
        """The images of any mix of requests."""
        spec = self.info.backbone
        images = np.empty((len(requests), spec.size, spec.size, spec.channels), np.uint8)
        batches = self._batches(requests)
        # Fetching waits for a GPU, which could be drawing while the host makes the next batch's noise.
        while some := list(itertools.islice(batches, BATCHES_IN_FLIGHT)):
            drawn = [preconditioners.to_pixels(self.unclipped([requests[row] for row in rows])) for rows in some]
            images[np.concatenate(some)] = torch.cat(drawn).cpu().numpy()
        return images

    def _batches(self, requests: Sequence[SampleRequest]) -> Iterator[list[int]]:
        longest_first = sorted(range(len(requests)), key=lambda row: -requests[row].steps)
        groups: dict[int, list[int]] = {}
        for row in longest_first:  # Heun's times depend on the count, so those requests cannot share calls
            groups.setdefault(requests[row].steps if self.info.is_diffusion else 0, []).append(row)
        for rows in groups.values():
            size = math.ceil(len(rows) / math.ceil(len(rows) / self.batch_size))
            yield from (rows[start : start + size] for start in range(0, len(rows), size))

    @torch.no_grad()
    def unclipped(self, requests: Sequence[SampleRequest]) -> Tensor:
        """One batch as floats (N, C, H, W). Requests with more steps come first."""
        noise, labels = self.randomness(requests)
        denoise = functools.partial(self._denoise, labels=labels)
        if self.info.is_diffusion:
            return samplers.heun_sample(
                denoise, noise[0], samplers.heun_times(requests[0].steps, self.denoiser.time_range)
            )
        counts = [request.steps for request in requests]
        schedules = {steps: self.times(steps) for steps in set(counts)}
        times = [
            torch.tensor([schedules[steps][call] for steps in counts[: len(fresh)]], device=self.device)
            for call, fresh in enumerate(noise)
        ]
        return samplers.consistency_sample(denoise, noise, times)

    def times(self, steps: int) -> list[float]:
        """The time of each of a consistency model's calls."""
        return samplers.consistency_times(steps, self.info.mid_time, self.denoiser.time_range.highest)

    def randomness(self, requests: Sequence[SampleRequest]) -> tuple[list[Tensor], Tensor | None]:
        """The noise for each call, and the labels. Drawn on the host, so that every device gets the same."""
        calls = [1 if self.info.is_diffusion else request.steps for request in requests]
        noise = np.empty((len(requests), calls[0], *self.info.backbone.image_shape), np.float32)
        picks = np.empty(len(requests))
        for row, request in enumerate(requests):
            random = np.random.Generator(np.random.PCG64(request.seed))
            picks[row] = random.random()
            random.standard_normal(dtype=np.float32, out=noise[row, : calls[row]])
        rows = (np.array(calls)[:, None] > np.arange(calls[0])).sum(0)
        by_call = [torch.from_numpy(noise[:count, call]).to(self.device) for call, count in enumerate(rows)]
        if not self.info.class_names:
            return by_call, None
        picked = np.searchsorted(self._class_ends, picks, side="right").tolist()
        labels = [
            pick if request.label is None else request.label for request, pick in zip(requests, picked, strict=True)
        ]
        return by_call, torch.tensor(labels, device=self.device)


def _whole(value: object, field: str, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TcmError(f"{field}: {value!r} is not a whole number") from None
    if not lowest <= number <= highest:
        raise TcmError(f"{field}: {number} is outside {lowest}..{highest}")
    return number
