"""Reads tensors from one or several safetensors files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokenmill.errors import CheckpointError
from tokenmill.sizing.config import Config

INDEX_FILE = "model.safetensors.index.json"
_WIDTHS = {"BF16": 2, "F16": 2, "F32": 4}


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


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except FileNotFoundError:
        pickles = any(path.parent.glob("*.bin")) or any(path.parent.glob("*.pth"))
        hint = " Pickled weights are never loaded, since they can run code; convert them." if pickles else ""
        raise CheckpointError(f"{path} is missing. Weights must be in safetensors files.{hint}") from None
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Delete it and fetch it again.") from None


class Weights:
    """Checks every file's header at once, and reads one tensor at a time to keep the peak low."""

    def __init__(self, folder: Path, on_read: Callable[[float], None] | None = None) -> None:
        self._folder = folder
        self._on_read = on_read
        self._entries: dict[str, _Entry] = {}
        for path in (folder / name for name in weight_files(folder)):
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (not a dict)
                    if name in self._entries:
                        raise CheckpointError(f"Tensor {name} is in both {self._entries[name].path} and {path}.")
                    view = file.get_slice(name)
                    self._entries[name] = _Entry(path, view.get_dtype(), tuple(view.get_shape()))
        # Old checkpoints store the rotary frequencies, which follow from the config.
        self._unread = {name for name in self._entries if not name.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def stored_bytes(self) -> int:
        """The width of the widest matrix's elements."""
        return max((_WIDTHS.get(e.dtype, 2) for e in self._entries.values() if len(e.shape) == 2), default=2)

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"Tensor {name} is missing from the weights in {self._folder}.")
        if entry.shape != shape:
            raise CheckpointError(f"{entry.path}: tensor {name} is {entry.shape}, but config.json implies {shape}.")
        if entry.dtype not in _WIDTHS:
            raise CheckpointError(f"{entry.path}: tensor {name} is {entry.dtype}; {', '.join(_WIDTHS)} are supported.")
        with _open(entry.path) as file:
            tensor: NDArray[Any] = file.get_tensor(name)
        self._unread.discard(name)
        if self._on_read:
            self._on_read(1 - len(self._unread) / len(self._entries))
        return tensor

    def check_all_read(self) -> None:
        """A tensor that nothing asked for means that we would run a different model from the one stored."""
        if self._unread:
            name = min(self._unread)
            raise CheckpointError(f"{self._entries[name].path}: tensor {name} has no place in config.json's model.")
