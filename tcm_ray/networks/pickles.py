"""Reads the pickles of EDM, EDM2, ECT and TCM as inert data. The source code inside them is never run."""

import collections
import io
import pickle
from typing import Any, BinaryIO

import numpy as np
import torch

from tcm_ray.errors import TcmError


class Inert(dict[str, Any]):
    """Stands in for any object: it keeps the state it is given and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        self.update(state)


class _NumberType:
    """Stands in for numpy.dtype, whose own state could describe Python objects."""

    def __init__(self, code: str, *options: Any) -> None:
        self.code = code

    def __setstate__(self, state: Any) -> None:
        pass


def _scalar(number_type: _NumberType, content: bytes) -> Any:
    return np.frombuffer(content, number_type.code).item()


def _persistent_object(description: dict[str, Any]) -> Inert:
    record = Inert()
    record.update(description["state"] or {}, class_name=description["class_name"])
    return record


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Any) -> torch.Tensor:
    flat = torch.empty(0, dtype=storage.dtype).set_(storage._untyped_storage)
    tensor = flat.as_strided(shape, strides, offset)
    if tensor.numel() > flat.numel():
        raise ValueError("a tensor is larger than its storage")
    return tensor


_ADMITTED: dict[str, Any] = {
    "torch_utils.persistence._reconstruct_persistent_obj": _persistent_object,
    "torch.nn.modules.container.ModuleDict": Inert,
    "dnnlib.util.EasyDict": Inert,
    "builtins.getattr": Inert,
    "collections.OrderedDict": collections.OrderedDict,
    "numpy.dtype": _NumberType,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch.storage._load_from_bytes": lambda content: torch.load(io.BytesIO(content), "cpu", weights_only=True),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ADMITTED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no published checkpoint needs")
        return _ADMITTED[f"{module}.{name}"]


def load(file: BinaryIO, name: str) -> Any:
    """A plain pickle, or what `torch.save` writes."""
    start = file.read(16)
    file.seek(0)
    from_torch = start.startswith(b"PK") or b"\x8a\x0a\x6c\xfc\x9c\x46" in start  # a zip, or the older magic number
    try:
        return torch.load(file, "cpu", weights_only=True) if from_torch else _Unpickler(file).load()
    except TcmError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = "damaged, or more than tensors" if from_torch else str(error).partition(". ")[0] or "damaged"
        raise TcmError(f"{name}: not a checkpoint that can be read safely: {reason}") from error
