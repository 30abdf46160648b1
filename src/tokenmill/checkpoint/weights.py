"""Reads tensors from one or several safetensors files."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from tokenmill.arrays import BFLOAT16, Array
from tokenmill.errors import CheckpointError
from tokenmill.sizing.config import Config

INDEX_FILE = "model.safetensors.index.json"
_TYPES = {"BF16": BFLOAT16, "F16": np.dtype("<f2"), "F32": np.dtype("<f4")}


def weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX_FILE).exists():
        return ["model.safetensors"]
    index = Config.read(folder / INDEX_FILE)
    files = index.section("weight_map")
    names = sorted({files.text(tensor) for tensor in files.values})
    if not names:
        raise index.fault("weight_map", "is missing")
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise index.fault("weight_map", f"names {name}, which is not a safetensors file in the same folder")
    return names


@dataclass(frozen=True)
class _Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        # The library checks the header against the file. It would copy each tensor, so we map them ourselves.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except FileNotFoundError:
        pickles = any(path.parent.glob("*.bin")) or any(path.parent.glob("*.pth"))
        hint = " Pickled weights are never loaded, since they can run code; convert them." if pickles else ""
        raise CheckpointError(f"{path} is missing. Weights must be in safetensors files.{hint}") from None
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Delete it and fetch it again.") from None
    header.pop("__metadata__", None)
    return {
        name: _Entry(path, entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
    }


class Weights:
    """Checks every file's header at once, and maps one tensor at a time to keep the peak low."""

    def __init__(self, folder: Path, on_read: Callable[[float], None] | None = None) -> None:
        self._folder = folder
        self._on_read = on_read
        self._entries: dict[str, _Entry] = {}
        for path in (folder / name for name in weight_files(folder)):
            for name, entry in _read_header(path).items():
                if self._entries.setdefault(name, entry) is not entry:
                    raise CheckpointError(f"Tensor {name} is in both {self._entries[name].path} and {path}.")
        # Old checkpoints store the rotary frequencies, which follow from the config.
        self._unread = {name for name in self._entries if not name.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def stored_bytes(self) -> int:
        """The width of the widest matrix's elements."""
        return 4 if any(entry.dtype == "F32" and len(entry.shape) == 2 for entry in self._entries.values()) else 2

    def read(self, name: str, *shape: int) -> Array:
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"Tensor {name} is missing from the weights in {self._folder}.")
        if entry.shape != shape:
            raise CheckpointError(f"{entry.path}: tensor {name} is {entry.shape}, but config.json implies {shape}.")
        if entry.dtype not in _TYPES:
            raise CheckpointError(f"{entry.path}: tensor {name} is {entry.dtype}; {', '.join(_TYPES)} are supported.")
        tensor = np.asarray(np.memmap(entry.path, _TYPES[entry.dtype], "r", entry.offset, shape))
        self._unread.discard(name)
        if self._on_read:
            self._on_read(1 - len(self._unread) / len(self._entries))
        return tensor if tensor.ctypes.data % tensor.itemsize == 0 else tensor.copy()

    def check_all_read(self) -> None:
        """A tensor that nothing asked for means that we would run a different model from the one stored."""
        if self._unread:
            name = min(self._unread)
            raise CheckpointError(f"{self._entries[name].path}: tensor {name} has no place in config.json's model.")
