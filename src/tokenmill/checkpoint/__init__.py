"""Finds and reads a model: JSON, safetensors and GGUF only, so nothing in a checkpoint is ever executed."""

from pathlib import Path

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.checkpoint.folder import Folder
from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.layouts import BareConfig
from tokenmill.checkpoint.tasks import task_of
from tokenmill.errors import CheckpointError
from tokenmill.models.families import read_spec
from tokenmill.models.spec import ModelSpec
from tokenmill.settings.tasks import NOUNS

__all__ = ["Checkpoint", "open_checkpoint", "read_model_spec"]


def open_checkpoint(path: Path) -> Checkpoint:
    if path.is_dir():
        return Folder(path)
    if path.suffix == ".json":
        return BareConfig(path)
    return Gguf.open(path)


def read_model_spec(checkpoint: Checkpoint) -> ModelSpec:
    """Refuses whatever can be refused without the weights."""
    if isinstance(checkpoint, Gguf) and checkpoint.is_mtp_head:
        raise CheckpointError(f"{checkpoint.path} has only an MTP head. Name the model's own file.")
    task = task_of(checkpoint)
    if task != "generate":
        raise CheckpointError(f"{checkpoint.path} is {NOUNS[task]}, not a language model. `tokenmill serve` runs it.")
    spec = read_spec(checkpoint.config)
    checkpoint.check_format()
    return spec
