"""Finds and reads a model: JSON, safetensors and GGUF only, so nothing in a checkpoint is ever executed."""

from pathlib import Path

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.checkpoint.folder import Folder
from tokenmill.checkpoint.gguf import Gguf

__all__ = ["Checkpoint", "open_checkpoint"]


def open_checkpoint(path: Path) -> Checkpoint:
    return Folder(path) if path.is_dir() else Gguf.open(path)
