"""Checkpoints of named tensors, which any number of workers can write or read, sharded or not.

Each worker uploads its parts in the background and then a receipt. The leader commits when it has every receipt, and
only then removes older checkpoints.
"""

import functools
import time
import uuid
import zlib
from collections.abc import Callable
from typing import Any

import torch
from safetensors import safe_open

from tcm_ray.errors import LeaseLostError, TcmError, UnreachableError
from tcm_ray.io import storage
from tcm_ray.models import model_folder
from tcm_ray.training import commits
from tcm_ray.training.background import Background
from tcm_ray.training.commits import Commit, Part, Receipt
from tcm_ray.training.state import State

_RECEIPT_SECONDS = 1800


def _checksum(path: str) -> int:
    with open(path, "rb") as file:
        return functools.reduce(lambda total, piece: zlib.crc32(piece, total), iter(lambda: file.read(1 << 24), b""), 0)


class Checkpoints:
    """Saves and restores one stage's state. Every worker makes the same calls."""

    def __init__(self, stage_folder: str, identity: dict[str, Any], state: State) -> None:
        self._stage_folder = stage_folder
        self._identity = identity
        self._state = state
        self._group = state.group
        self._root = storage.join(stage_folder, commits.FOLDER)
        self._attempt = self._group.on_leader(lambda: uuid.uuid4().hex[:8])  # keeps a dead attempt's parts apart
        self._previous: str | None = None
        self._upload = Background()

    def restore(self, note: Callable[[str], None]) -> int:
        """Loads the newest sound checkpoint and returns its step, or 0 if there has been none."""
        folders = self._group.on_leader(commits.committed, self._stage_folder)
        for folder in folders:
            try:
                step = self._group.each(functools.partial(self._load, folder))[0]
            except (UnreachableError, LeaseLostError):
                raise
            except TcmError as error:
                if folder == folders[-1]:
                    raise TcmError(f"no checkpoint can be read ({error}); pass --restart to begin again") from error
                note(f"the newest checkpoint is damaged ({error}); falling back to the one before")
            else:
                self._previous = folder
                return step
        return 0

    @torch.no_grad()
    def _load(self, folder: str) -> int:
        state = self._state
        commit = commits.read(folder)
        wanted = {name: tensor for part in state.named(state.weights).values() for name, tensor in part.items()}
        for file, part in commit.parts.items():
            if names := wanted.keys() & part.tensors:
                location = storage.join(folder, file)
                with storage.reading(location) as path:
                    if _checksum(path) != part.checksum:
                        raise TcmError(f"{location}: wrong checksum")
                    with safe_open(path, "pt") as tensors:
                        for name in names:
                            wanted.pop(name).copy_(tensors.get_tensor(name))
        if wanted:
            raise TcmError(f"{folder}: lacks {next(iter(wanted))}")
        if state.scaled and commit.loss_scale:
            state.loss_scale.fill_(commit.loss_scale)
        state.network.weights_changed()
        return commit.step

    def save(self, step: int, before_commit: Callable[[], None]) -> None:
        """Copies the state and returns; `wait` sees the checkpoint committed."""
        self.wait()
        state = self._state
        group = self._group
        if not (state.sharded or group.is_leader):
            return
        folder = storage.join(self._root, f"step-{step:09d}-{self._attempt}")
        files = {
            f"{part}-{group.rank}.safetensors": {
                name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
                for name, tensor in live.items()
            }
            for part, live in state.named(state.own).items()
        }
        scale = float(state.loss_scale) if state.scaled else None

        def upload() -> None:
            parts = {name: _write_part(storage.join(folder, name), tensors) for name, tensors in files.items()}
            files.clear()
            if not group.is_leader:
                Receipt(parts=parts).write(storage.join(folder, f"receipt-{group.rank}.json"))
                return
            for rank in range(1, group.size if state.sharded else 1):
                parts |= _await_receipt(storage.join(folder, f"receipt-{rank}.json")).parts
            before_commit()
            commit = Commit(parts=parts, step=step, identity=self._identity, loss_scale=scale)
            commit.write(storage.join(folder, commits.NAME))
            self._prune(folder)

        self._upload.start(upload)

    def wait(self) -> None:
        self._group.each(self._upload.wait)

    def finish_upload(self) -> None:
        """Like `wait`, for a worker that may be the only one left. A leader would wait for the others' receipts."""
        if not self._state.sharded:
            self._upload.wait()

    def _prune(self, newest: str) -> None:
        present = {name.partition("/")[0] for name in storage.list_files(self._root)}
        for name in filter(commits.CHECKPOINT_NAME.fullmatch, present):
            folder = storage.join(self._root, name)
            if folder not in (newest, self._previous):
                storage.remove(storage.join(folder, commits.NAME))
                storage.remove(folder)
        self._previous = newest


def _write_part(location: str, tensors: dict[str, torch.Tensor]) -> Part:
    with storage.writing(location) as path:
        model_folder.save_tensors(path, tensors)
        return Part(checksum=_checksum(path), tensors=tuple(tensors))


def _await_receipt(location: str) -> Receipt:
    deadline = time.monotonic() + _RECEIPT_SECONDS
    while not storage.exists(location):
        if time.monotonic() > deadline:
            raise UnreachableError(f"{location}: a worker did not finish its upload")
        time.sleep(0.05)
    return Receipt.read(location)
