"""A micro-batch's forward and backward pass as a CUDA graph: one launch in place of thousands."""

import gc
from typing import NamedTuple

import torch
from torch import Tensor

from tcm_ray.method.objectives.base import Rows
from tcm_ray.runtime import torch_internals
from tcm_ray.training.row_losses import RowLosses


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    row_losses: Tensor


class GraphCache:
    """Adds a micro-batch's gradients to the weights'. Weights and gradients must stay where they are in memory."""

    def __init__(self, losses: RowLosses) -> None:
        gc.collect()  # an earlier stage's graphs must not be freed while one is being recorded
        self._losses = losses
        self._weights = list(losses.parameters())
        self._gradients = [torch.zeros_like(weight) for weight in self._weights]
        for weight, gradient in zip(self._weights, self._gradients, strict=True):
            weight.grad = gradient
        self._recordings: dict[tuple[int, bool], _Recording] = {}
        # No recording keeps anything from one replay to the next, so all can share their memory.
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, rows: Rows, teacher: bool, row_weights: Tensor) -> Tensor:
        key = (len(row_weights), teacher)
        inputs = [*rows, row_weights]
        if key not in self._recordings:
            self._recordings[key] = self._record([tensor.clone() for tensor in inputs], teacher)
        recording = self._recordings[key]
        torch_internals.copy_each(recording.inputs, inputs)
        recording.graph.replay()
        return recording.row_losses.clone()

    def _record(self, inputs: list[Tensor], teacher: bool) -> _Recording:
        def run() -> tuple[Tensor, tuple[Tensor, ...]]:
            row_losses = self._losses(Rows(*inputs[:-1]), teacher)
            return row_losses.detach(), torch.autograd.grad(row_losses, self._weights, inputs[-1])

        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # libraries choose their kernels in a first call, which cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            row_losses, gradients = run()
            torch_internals.add_each(self._gradients, gradients)
        return _Recording(graph, inputs, row_losses)
