"""Scores of a generator, or of a set of images, against real ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tcm_ray.data.shards import Shards
from tcm_ray.evaluation import distances, reference
from tcm_ray.evaluation.features import Extractor
from tcm_ray.evaluation.summary import Images, summarise
from tcm_ray.method.preconditioners import from_pixels, to_pixels
from tcm_ray.models.generator import Generator, SampleRequest
from tcm_ray.runtime.distributed import ProcessGroup

Score = dict[str, Any]
# Models are chosen on these seeds, so that `tcm evaluate`, which starts at 0, does not reward the choice.
CHOOSING_SEEDS = 10**9


class Scorer:
    """`real` is shards or a published reference file. Every worker makes the same calls."""

    def __init__(
        self,
        real: Shards | str,
        extractors: Sequence[Extractor],
        group: ProcessGroup,
        all_metrics: bool = False,
        on_progress: Callable[[str, int, int], None] = lambda title, done, count: None,
    ) -> None:
        self.real = real
        self.extractors = extractors
        self.group = group
        self.all_metrics = all_metrics
        self.on_progress = on_progress
        self.metric = extractors[0].metric
        progress = functools.partial(on_progress, "reference statistics")
        self.references = [
            reference.published(real, extractor)
            if isinstance(real, str)
            else reference.of_shards(real, extractor, group, all_metrics, progress)
            for extractor in extractors
        ]

    def of_images(self, images: Images, count: int) -> Score:
        """A Fréchet distance for each extractor, and the other metrics in the first."""
        progress = functools.partial(self.on_progress, "scoring")
        summaries = summarise(images, count, self.extractors, self.group, self.all_metrics, progress)
        score: Score = {
            extractor.metric: distances.frechet(summary.gaussian, real.summary.gaussian)
            for extractor, summary, real in zip(self.extractors, summaries, self.references, strict=True)
        }
        ours = summaries[0].vectors
        theirs = self.references[0].summary.vectors
        if ours is not None and theirs is not None:
            ours = ours.to(self.group.device)
            theirs = theirs.to(self.group.device)
            score["kid"], score["kid_subset_std"] = distances.kid(ours, theirs)
            score["precision"] = distances.coverage(ours, theirs)
            score["recall"] = distances.coverage(theirs, ours)
        for summary in summaries:
            if self.all_metrics and summary.inception_score:
                score["inception_score"], score["inception_score_split_std"] = summary.inception_score
        identities = ",".join(extractor.identity for extractor in self.extractors)
        score |= {"extractor": identities, "samples": count, "reference": self.references[0].fingerprint}
        return self.group.gather(score)[0]  # the same to the last bit everywhere, since choices are made on it

    def of_generator(self, generator: Generator, count: int, steps: int | None = None, first_seed: int = 0) -> Score:
        info = generator.info
        calls = info.usual_steps if steps is None else steps
        seeds = range(first_seed, first_seed + count)
        return self.of_images(lambda start, stop: generator.sample(seeds[start:stop], calls), count) | {
            "seeds": [seeds[0], seeds[-1]],
            "steps": calls,
            "mid_times": [] if info.is_diffusion else generator.times(calls)[1:],
            "arithmetic": generator.precision,
        }

    def of_denoising(self, generator: Generator, t: float, count: int, first_seed: int = 0) -> float:
        """The paper's dFID: the distance of f(x₀ + tε, t) over real x₀."""
        shards = self.real
        assert isinstance(shards, Shards)

        @torch.no_grad()
        def denoised(start: int, stop: int) -> np.ndarray:
            real = shards.rows(start, stop)
            noise, _ = generator.randomness([SampleRequest(first_seed + row, 1, 0) for row in range(start, stop)])
            x = from_pixels(torch.tensor(real.images, device=generator.device)) + t * noise[0]
            parts = [slice(row, row + generator.batch_size) for row in range(0, len(x), generator.batch_size)]
            labelled = bool(generator.info.class_names)
            results = [
                generator.denoise(x[part], t, real.labels[part].tolist() if labelled else None) for part in parts
            ]
            return to_pixels(torch.cat(results)).cpu().numpy()

        (summary,) = summarise(denoised, min(count, shards.manifest.count), self.extractors[:1], self.group)
        return distances.frechet(summary.gaussian, self.references[0].summary.gaussian)
