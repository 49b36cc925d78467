"""CUDA graphs make the plain step's update. Without a GPU, a stand-in with the same rules takes their place."""

import contextlib
from unittest import mock

import pytest
import torch
from test_step import stepper_of, update_after
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tcm_ray.training import resources


class Recording(TorchDispatchMode):
    """Runs the same operations on the same memory again, with no Python between them and nothing from the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(name in str(operation) for name in ("lift_fresh", "_local_scalar_dense", "nonzero")), operation
        # Recording changes nothing that was there before, which here means the gradients.
        result = None if "_foreach_add_" in str(operation) else operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.operations:
            again = operation(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if old is not None and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(resources, "uses_cuda_graphs", lambda *arguments: True)
        for name in ("graph_pool_handle", "Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, mock.Mock)
        monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, *arguments, **options: graph)


@pytest.mark.parametrize("kind", ["ddpmpp", "edm2", "mlp"])
@pytest.mark.parametrize(("stage", "precision"), [("pretrain", "float32"), ("stage2", "paired")])
def test_cuda_graphs_change_nothing(kind, stage, precision, graphs):
    usual = {"dropout": 0.3, "optimizer": "radam", "learning_rate": 1e-2, "batch": 24, "micro_batch": 8}
    replayed, plain = (stepper_of(kind, stage, precision=precision, **usual) for _ in range(2))
    plain._graphs = None
    network = replayed.state.network

    def addresses():
        return [t.data_ptr() for t in (*network.buffers(), *(t for w in network.parameters() for t in (w, w.grad)))]

    before, expected = addresses(), update_after(plain)
    assert (update_after(replayed) - expected).norm() < 0.01 * expected.norm()
    assert 0 < len(replayed._graphs._recordings) < 9  # of at least nine passes
    assert addresses() == before
