"""Every use of torch's private or newest APIs, so that an upgrade of torch has one place to look."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

# Calls a function so that the calls which it makes reach the active mode too. Torch 2.11 lacks it.
redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)


def add_each(tensors: list[Tensor], others: Any) -> None:
    """Adds to each tensor, in few kernels."""
    torch._foreach_add_(tensors, others)


def copy_each(tensors: list[Tensor], sources: list[Tensor]) -> None:
    """Copies into each tensor, in few kernels."""
    torch._foreach_copy_(tensors, sources)


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Moves each tensor towards its end, in few kernels."""
    torch._foreach_lerp_(tensors, ends, weight)


def zero_each(tensors: list[Tensor]) -> None:
    """Clears each tensor, in few kernels."""
    torch._foreach_zero_(tensors)


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has instructions for bfloat16 products."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def turn_off_tf32() -> Callable[[], None]:
    """Returns a function that puts the settings back.

    Torch has older and newer switches for this, and refuses to read the older while the two disagree. So both are set.
    """
    backends: Any = torch.backends
    newer = [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    precisions = [switch.fp32_precision for switch in newer]
    # the defaults, which a caller who uses the newer switches has left alone
    matmul = "highest"
    cudnn = True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32

    def set_all(matmul: str, cudnn: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, precision in zip(newer, precisions, strict=True):
            switch.fp32_precision = precision

    set_all("highest", False, ["ieee"] * len(newer))
    return functools.partial(set_all, matmul, cudnn, precisions)


def skip_if(optimizer: torch.optim.Optimizer, overflowed: Tensor, loss_scale: Tensor | None) -> None:
    """Sets the two attributes through which torch's GradScaler drives a fused optimizer."""
    vars(optimizer).update(found_inf=overflowed.float(), grad_scale=loss_scale)


def compiling_blocks() -> AbstractContextManager[Any]:
    """Allows a graph for each shape of block. A graph is one block, so DDP's communication overlaps as it is."""
    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024, optimize_ddp=False)


def mark_rows_dynamic(tensor: Tensor) -> None:
    """Has the compiler make one graph for any number of rows."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def compile_in_one_thread() -> None:
    """Keeps Inductor from starting processes of its own."""
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1
