"""The device, and the settings of this process that decide speed and precision."""

import ctypes
import platform

import torch

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # mallopt's parameters


def best_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def turn_off_tf32() -> None:
    """cuDNN rounds float32 convolutions to TF32 by default, which drowns the residual and moves FID."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the kernel, and every pass on a CPU then faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_TRIM_THRESHOLD, 2**31 - 1), (_TOP_PAD, 64 << 20), (_MMAP_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(parameter, value)
