"""The device, and the settings of this process that decide speed and precision."""

import contextlib
import ctypes
import platform
import random
import threading
from collections.abc import Callable, Iterator

import numpy as np
import torch

from tcm_ray.runtime import torch_internals

# mallopt's parameters
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3


def best_device() -> torch.device:
    """This process's GPU, or else the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device has units for bfloat16 products."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch_internals.cpu_has_bfloat16()


class _WithoutTf32(contextlib.ContextDecorator):
    """Turns TF32 off while any thread is inside. cuDNN uses it by default, which drowns the residual and moves FID."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._restore: Callable[[], None] = lambda: None

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._restore = torch_internals.turn_off_tf32()
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._restore()


without_tf32 = _WithoutTf32()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators that stock layers draw their first weights from, and then puts them back."""
    states = (random.getstate(), np.random.get_state(), torch.get_rng_state())
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and every pass on a CPU then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_TRIM_THRESHOLD, 2**31 - 1), (_TOP_PAD, 64 << 20), (_MMAP_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(parameter, value)
