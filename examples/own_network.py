"""Trains a network of stock layers to draw digits in one step: python examples/own_network.py [WORKERS] [STEPS]."""

import sys

import torch
from torch import Tensor, nn

import tcm_ray


@tcm_ray.register_backbone("convnet")
class ConvNet(nn.Module):
    def __init__(self, size: int, channels: int, classes: int) -> None:
        super().__init__()
        self.time = nn.Sequential(nn.Linear(1, 48), nn.SiLU(), nn.Linear(48, 48))
        self.label = nn.Embedding(max(classes, 1), 48)
        self.first = nn.Conv2d(channels, 48, 3, padding=1)
        self.position = nn.Parameter(torch.zeros(48, size, size))
        layers = ([nn.GroupNorm(4, 48), nn.SiLU(), nn.Dropout(0.05), nn.Conv2d(48, 48, 3, padding=1)] for _ in range(4))
        self.blocks = nn.ModuleList(nn.Sequential(*block) for block in layers)
        self.last = nn.Conv2d(48, channels, 3, padding=1)

    def forward(self, x: Tensor, noise_label: Tensor, labels: Tensor | None) -> Tensor:
        embedding = self.time(noise_label[:, None]) + (0 if labels is None else self.label(labels))
        h = self.first(x) + self.position
        for block in self.blocks:
            h = h + block(h + embedding[:, :, None, None])
        return self.last(h)


workers = int(sys.argv[1]) if sys.argv[1:] else 1
steps = int(sys.argv[2]) if sys.argv[2:] else 2000
settings = {"ray": workers > 1, "workers": workers, "max_steps": steps, "batch": 64, "eval_samples": min(steps, 2000)}
config = tcm_ray.Config.from_preset("digits", backbone="convnet", run=f"runs/convnet-{workers}", **settings)
result = tcm_ray.train(config, progress=True)
print(tcm_ray.evaluate(result.generator, "digits", samples=min(steps, 2000), ray=False))
