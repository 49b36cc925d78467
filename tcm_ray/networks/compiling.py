"""Blocks under `torch.compile`. Blocks of one shape share a graph, so a network compiles in a fraction of the time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tcm_ray.networks.backbone import advance


def compiled_advance(**options: Any) -> Callable[..., list[Tensor]]:
    """One graph for each shape of block and kind of target, whatever the number of rows."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    torch._dynamo.config.optimize_ddp = False  # a graph is one block, so communication overlaps as it is
    compiled = torch.compile(advance, fullgraph=True, dynamic=False, **options)

    def run(blocks: Any, xs: Any, skips: Any, embeddings: Any, masking: Any, precision: str) -> list[Tensor]:
        if len(xs[0]) == 1:  # a lone row would be compiled as a case of its own
            return advance(blocks, xs, skips, embeddings, masking, precision)
        for tensor in (*xs, *(skips or ()), *embeddings, *(masking[1:2] if masking else ())):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(blocks, xs, skips, embeddings, masking, precision)

    return run
