"""Reads published pickles and `torch.save` files as inert data. The source code inside them is never run."""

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


def _tensor(
    flat: torch.Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: Any
) -> torch.Tensor:
    tensor = flat.as_strided(shape, strides, offset)
    if tensor.numel() > flat.numel():
        raise ValueError("a tensor is larger than its storage")
    return tensor


_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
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
    "torch.storage._load_from_bytes": lambda content: _load_legacy(io.BytesIO(content)),
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGE_TYPES.items()},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ADMITTED:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no published checkpoint needs")
        return _ADMITTED[f"{module}.{name}"]


class _LegacyUnpickler(_Unpickler):
    """Sets memory aside for each storage that a pickle names, up to `room` bytes in all."""

    def __init__(self, file: BinaryIO, room: int) -> None:
        super().__init__(file)
        self.storages: dict[str, torch.Tensor] = {}
        self._room = room

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, dtype, key, _, length, view = identifier
        if key not in self.storages:
            self._room -= length * dtype.itemsize
            if self._room < 0:
                raise pickle.UnpicklingError("its tensors are cut short")
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key][view[1] : view[1] + view[2]] if view else self.storages[key]


def _load_legacy(file: Any) -> Any:
    """Torch's format from before 1.6: five pickles, then each storage's length and bytes.

    Torch itself reads it only without limits on what the pickles may call.
    """
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    magic, _, system = (_Unpickler(file).load() for _ in range(3))
    if magic != _LEGACY_MAGIC or not system["little_endian"]:
        raise pickle.UnpicklingError("its tensors are not in torch's format")
    unpickler = _LegacyUnpickler(file, size)
    content = unpickler.load()
    keys = _Unpickler(file).load()
    if sorted(keys) != sorted(unpickler.storages):
        raise pickle.UnpicklingError("some of its tensors have no data")
    for key in keys:
        storage = unpickler.storages[key]
        has_length = file.read(8) == len(storage).to_bytes(8, "little")
        if not has_length or file.readinto(storage.view(torch.uint8).numpy()) != storage.nbytes:
            raise pickle.UnpicklingError("its tensors are cut short")
    return content


def load(file: BinaryIO, name: str) -> Any:
    """Reads a plain pickle, or what `torch.save` writes in either of its formats."""
    start = file.read(32)
    file.seek(0)
    is_zip = start.startswith(b"PK")
    try:
        if is_zip:
            return torch.load(file, "cpu", weights_only=True)
        return _load_legacy(file) if _LEGACY_MAGIC.to_bytes(10, "little") in start else _Unpickler(file).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        reason = "damaged, or more than tensors" if is_zip else str(error).partition(". ")[0] or "damaged"
        raise TcmError(f"{name}: not a checkpoint that can be read safely: {reason}") from error
