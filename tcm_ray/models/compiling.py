"""Blocks under `torch.compile`. Blocks of one shape share a graph, and several processes can compile at once."""

import copy
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tcm_ray.errors import TcmError
from tcm_ray.models.backbone import Backbone, RunBlock
from tcm_ray.models.blocks import Block, run_block
from tcm_ray.runtime import torch_internals
from tcm_ray.runtime.hardware import without_tf32
from tcm_ray.runtime.parallel import cores
from tcm_ray.runtime.torch_internals import tree_map_only

REHEARSAL_ROWS = 2
_EXERCISE_ELEMENTS = 1 << 25  # in a block's input: enough for kernels to be tuned as for a full pass
_HELPER_BYTES = 3 << 30  # of a GPU's memory
_exercised: set[bytes] = set()


def check_has_blocks(network: Backbone, setting: str) -> None:
    """Refuses a setting that works block by block, for a backbone that is not laid out in blocks."""
    if not network.has_blocks:
        raise TcmError(f"{setting} works on the built-in backbones only, and this is a {network.spec.kind}")


def compiled_run_block(**options: Any) -> RunBlock:
    """One graph for each shape of block and kind of target, whatever the number of rows."""
    # Kernels without their graph's numbering in their names are built once for all graphs.
    options = options or {"options": {"triton.unique_kernel_names": False}}
    compiled = torch.compile(run_block, fullgraph=True, dynamic=False, **options)

    def run(blocks: Any, xs: Any, skips: Any, embeddings: Any, masking: Any, precision: str) -> list[Tensor]:
        if len(xs[0]) == 1:  # a lone row would be compiled as a case of its own
            return run_block(blocks, xs, skips, embeddings, masking, precision)
        for tensor in (*xs, *(skips or ()), *embeddings, *(masking[1:2] if masking else ())):
            torch_internals.mark_rows_dynamic(tensor)
        with torch_internals.compiling_blocks():
            return compiled(blocks, xs, skips, embeddings, masking, precision)

    return run


class _Call(NamedTuple):
    """A call of `run_block`, with shapes but no memory."""

    blocks: list[Block]
    arguments: tuple[Any, ...]
    trains: bool


def compile_ahead(rehearse: Callable[[RunBlock], object], rows: int, device: torch.device) -> None:
    """Compiles, on all cores, the graphs that `rehearse` needs when it runs REHEARSAL_ROWS with the given function.

    Tracing is serial within a process, so helpers fill torch's cache on disk and this process loads from it.
    """
    calls: dict[bytes, None] = {}

    def record(blocks: list[Block], *arguments: Any) -> list[Tensor]:
        hollow = [block.to("meta") for block in copy.deepcopy(blocks)]
        shapes = tree_map_only(Tensor, lambda x: x.detach().to("meta").requires_grad_(x.requires_grad), arguments)
        calls[pickle.dumps(_Call(hollow, shapes, torch.is_grad_enabled()))] = None
        return run_block(blocks, *arguments)

    rehearse(record)
    new = [call for call in calls if call not in _exercised]
    helpers = cores() - 1
    if device.type == "cuda":
        helpers = min(helpers, torch.cuda.mem_get_info(device)[0] // _HELPER_BYTES - 1)
    if min(helpers, len(new)) < 2:
        return
    import joblib  # whose processes, unlike multiprocessing's, do not run the caller's script again

    pool = joblib.Parallel(min(helpers, len(new)), return_as="generator_unordered", batch_size=1, idle_worker_timeout=5)
    for call in pool(joblib.delayed(_help)(call, rows, device, torch.get_num_threads()) for call in new):
        _exercise(call, rows, device)


def _help(call: bytes, rows: int, device: torch.device, threads: int) -> bytes:
    torch_internals.compile_in_one_thread()
    torch.set_num_threads(threads)  # this and TF32 are in the cache's key
    _exercise(call, rows, device)
    return call


@without_tf32
def _exercise(call: bytes, rows: int, device: torch.device) -> None:
    blocks, arguments, trains = pickle.loads(call)  # written by `compile_ahead` a moment ago
    rows = max(min(rows, _EXERCISE_ELEMENTS // arguments[0][0][0].numel()), REHEARSAL_ROWS)

    def filled(x: Tensor) -> Tensor:
        shape = (rows if len(x) == REHEARSAL_ROWS else len(x), *x.shape[1:])
        tensor = torch.empty_strided(shape, x.stride(), dtype=x.dtype, device=device)
        return tensor.fill_(1).requires_grad_(x.requires_grad)

    with torch.set_grad_enabled(trains):
        blocks = [block.to_empty(device=device) for block in blocks]
        output = compiled_run_block()(blocks, *tree_map_only(Tensor, filled, arguments))[0]
        if trains:
            output.backward(output.detach())
    del blocks, output
    torch.cuda.empty_cache()
    _exercised.add(call)
