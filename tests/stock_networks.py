"""Backbones of stock layers, as users write them: sound ones, and ones that must be refused."""

import numpy as np
import torch
from torch import nn

import tcm_ray


@tcm_ray.register_backbone("stock")
class Stock(nn.Module):
    """Dropout of each kind, attention, buffers, in-place layers, `view`, and tied, frozen and unused weights."""

    def __init__(self, size, channels, classes, width=16, dropout=0.1):
        super().__init__()
        self.register_buffer("frequencies", torch.randn(width), persistent=False)
        self.register_buffer("order", torch.tensor(np.random.permutation(width)))
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask((size // 2) ** 2))
        self.label = nn.Embedding(max(classes, 1), width)
        self.down = nn.Conv2d(channels, width, 4, 2, 1)
        self.norm = nn.BatchNorm2d(width).eval()
        self.fixed = nn.Linear(width, width).requires_grad_(False)
        self.first = nn.Conv2d(width, width, 3, padding=1, padding_mode="circular", groups=2)
        self.second = nn.Conv2d(width, width, 3, padding=1, groups=2)
        self.second.weight = self.first.weight
        self.body = nn.Sequential(
            self.first, nn.InstanceNorm2d(width), nn.SiLU(inplace=True), nn.Dropout2d(dropout), self.second
        )
        self.attention = nn.TransformerEncoderLayer(width, 2, 32, dropout, "gelu", batch_first=True)
        self.unused = nn.Linear(2, 2)
        self.up = nn.ConvTranspose2d(width, channels, 4, 2, 1)

    def forward(self, x, noise_label, labels):
        embedding = (noise_label[:, None] * self.frequencies).cos()[:, self.order]
        embedding = embedding if labels is None else embedding + self.label(labels)
        embedding += self.fixed(embedding)
        h = self.norm(self.down(x)) + embedding[:, :, None, None]
        h = h + self.body(h)
        tokens = self.attention(h.view(*h.shape[:2], -1).transpose(1, 2), self.causal, is_causal=True)
        return self.up(tokens.transpose(1, 2).reshape(h.shape))


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.randn(1)

    def forward(self, x):
        return x * self.scale


def unseeded():
    layer = nn.Conv2d(3, 3, 1)
    layer.bias.data = torch.tensor(np.random.default_rng().random(3)).float()
    return layer


FAULTS = {
    "batch norm": (lambda: nn.BatchNorm2d(3), "inner is a BatchNorm2d"),
    "noise": (Noise, r"inner \(Noise\) draws random numbers"),
    "alpha dropout": (lambda: nn.AlphaDropout(0.5), "AlphaDropout"),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Conv2d(3, 3, 1)), "changes the buffer inner.weight_u"),
    "mixing": (Centre, "depends on the others in its batch"),
    "loose tensor": (Loose, "inner.scale is random and would not be saved"),
    "unseeded": (unseeded, "inner.bias starts differently"),
    "lazy": (lambda: nn.LazyConv2d(3, 1), "LazyConv2d"),
    "shape": (lambda: nn.MaxPool2d(2), "must return a tensor of shape"),
    "crash": (lambda: nn.Linear(5, 5), "shapes cannot be multiplied"),
}


@tcm_ray.register_backbone("faulty")
class Faulty(nn.Module):
    def __init__(self, size, channels, classes, fault):
        super().__init__()
        self.inner = FAULTS[fault][0]()
        self.last = nn.Conv2d(3, 3, 1)
        nn.init.zeros_(self.last.weight)

    def forward(self, x, noise_label, labels):
        return self.last(self.inner(x))
