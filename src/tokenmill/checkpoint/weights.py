"""Tensors in mapped files, by the names that they have in transformers' Llama."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.arrays import BFLOAT16, Array, to_float32
from tokenmill.errors import CheckpointError
from tokenmill.stored import Stored

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_TYPES: dict[str, Any] = {"BF16": BFLOAT16, "F16": "<f2", "F32": "<f4", "I32": "<u4", "I64": "<i8"}
_MATRIX_TENSORS = ("weight", "qweight", "weight_packed")
_LAYER_INDEX = re.compile(r"\b(?:layers|blk)\.(\d{1,9})\.")
_TENSOR_NAME = re.compile(r"(model\.layers\.\d+\.|)(.*)")


def rename_tensor(name: str, names: Mapping[str, str]) -> str:
    """Replaces the longest start of `name` that is in `names`: the tensor itself, its module, or a module around that.

    A layer's names are looked up without the layer's prefix.
    """
    match = _TENSOR_NAME.fullmatch(name)
    if not match:
        return name
    layer, path = match.groups()
    start = path
    while start:
        if start in names:
            return f"{layer}{names[start]}{path.removeprefix(start)}"
        start = start.rpartition(".")[0]
    return name


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    kind: str
    shape: tuple[int, ...]
    offset: int
    size: int

    def map(self) -> Array:
        """Its pages leave the process with the array. Blocks and one-byte types come as rows of bytes."""
        try:
            data = np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, (self.size,)))
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read tensor {self.name} of {self.path}: {error}.") from None
        return np.asarray(data.view(_TYPES.get(self.kind, np.uint8))).reshape(*self.shape[:-1], -1)

    def fault(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: tensor {self.name} {reason}.")


class Weights:
    tiles_value_heads = False
    """Whether a delta rule's value head j uses key head j mod the key heads, and not j div the values for each key."""

    def __init__(self, place: Path, entries: list[Entry]) -> None:
        self._place = place
        self._entries: dict[str, Entry] = {}
        for entry in entries:
            first = self._entries.setdefault(entry.name, entry)
            if first is not entry:
                raise CheckpointError(f"Tensor {entry.name} is in both {first.path} and {entry.path}.")
        self._unread = {name for name in self._entries if not self._is_spare(name)}

    def __contains__(self, name: str) -> bool:
        return self._own_name(name) in self._entries

    @property
    def names(self) -> Collection[str]:
        """As they are in the files."""
        return self._entries.keys()

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{tensor}" in self for tensor in _MATRIX_TENSORS)

    def peek(self, name: str) -> Entry:
        name = self._own_name(name)
        entry = self._entries.get(name)
        if entry is None:
            raise CheckpointError(f"Tensor {name} is missing from the weights in {self._place}.")
        return entry

    def entry(self, name: str, kinds: Collection[str], *shape: int) -> Entry:
        """With no `shape` any will do, and so will any size where it has a zero."""
        entry = self.peek(name)
        if entry.kind not in kinds:
            raise entry.fault(f"is {entry.kind}; {', '.join(kinds)} are supported")
        implied = tuple(want or size for want, size in zip(shape, entry.shape, strict=False))
        if not entry.size or (shape and (len(shape) != len(entry.shape) or entry.shape != implied)):
            raise entry.fault(f"is {entry.shape}, but the model's config implies {shape}")
        self._unread.discard(entry.name)
        return entry

    def numbers(self, name: str, *shape: int) -> Array:
        entry = self.entry(name, FLOATS, *shape)
        values = to_float32(entry.map())
        if not np.isfinite(values).all():
            raise CheckpointError(f"Tensor {entry.name} is damaged: a value is not a finite number.")
        return values

    def matrix(self, module: str, rows: int, columns: int) -> Stored:
        return self._stored(f"{module}.weight", rows, columns)

    def matrices(self, name: str, copies: int, rows: int, columns: int) -> list[Stored]:
        """From one tensor of three dimensions."""
        return self._stored(name, copies, rows, columns).split(*[rows] * copies)

    def skip(self, module: str) -> None:
        """For a module that a checkpoint may hold although the model never runs it, in any quantization."""
        for tensor in _MATRIX_TENSORS:
            if f"{module}.{tensor}" in self:
                prefix = self._own_name(f"{module}.{tensor}").removesuffix(tensor)
                self._unread = {name for name in self._unread if not name.startswith(prefix)}

    def skip_layers(self, indexes: Collection[int]) -> None:
        """For the layers that another pipeline stage reads, and so checks."""
        for name in list(self._unread):
            match = _LAYER_INDEX.search(name)
            if match and int(match[1]) in indexes:
                self._unread.discard(name)

    def check_all_read(self, spare: str = "") -> None:
        """A tensor that nothing asked for, unless it matches `spare`, means that we would run a different model."""
        unread = [name for name in self._unread if not re.fullmatch(spare, name)]
        if unread:
            raise self._entries[min(unread)].fault("has no place in the model that its config describes")

    def _stored(self, name: str, *shape: int) -> Stored:
        entry = self.entry(name, FLOATS, *shape)
        count = math.prod(shape[:-1])
        name = entry.name.removesuffix(".weight")
        return Stored(
            name=name,
            rows=count,
            columns=shape[-1],
            scheme=FLOATS[entry.kind],
            read=lambda rows: entry.map().reshape(count, -1)[rows],
        )

    def _own_name(self, name: str) -> str:
        return name

    def _is_spare(self, name: str) -> bool:
        return False
