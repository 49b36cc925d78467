"""The record that makes a folder of parts a checkpoint. Light to import, for the checks before a run."""

import re
from typing import Any

from tcm_ray.errors import TcmError, UnreachableError
from tcm_ray.io import storage
from tcm_ray.io.documents import Document, Record

FOLDER = "checkpoints"
NAME = "commit.json"
CHECKPOINT_NAME = re.compile(r"step-\d+-\w+")


class Part(Record):
    """One file of a checkpoint."""

    checksum: int  # CRC-32 of the file
    tensors: tuple[str, ...]


class Receipt(Document):
    """One worker's finished uploads, by file name."""

    parts: dict[str, Part]


class Commit(Receipt):
    """commit.json."""

    step: int
    identity: dict[str, Any]  # everything that must stay the same for the run to go on
    loss_scale: float | None


def committed(stage_folder: str) -> list[str]:
    """The checkpoints' folders, newest first."""
    root = storage.join(stage_folder, FOLDER)
    folders = [name.removesuffix(f"/{NAME}") for name in storage.list_files(root) if name.endswith(f"/{NAME}")]
    return [storage.join(root, folder) for folder in sorted(filter(CHECKPOINT_NAME.fullmatch, folders), reverse=True)]


def read(checkpoint: str) -> Commit:
    """Reads a checkpoint's commit."""
    return Commit.read(storage.join(checkpoint, NAME))


def newest(stage_folder: str) -> Commit | None:
    """The newest commit that can be read. The loop says so where one cannot, and falls back."""
    for checkpoint in committed(stage_folder):
        try:
            return read(checkpoint)
        except UnreachableError:
            raise
        except TcmError:
            continue
    return None
