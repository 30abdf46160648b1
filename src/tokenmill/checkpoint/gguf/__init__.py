"""A model in one or several GGUF files."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from tokenmill.checkpoint.base import CONFIG, Checkpoint, describe_licence
from tokenmill.checkpoint.gguf.blocks import SIZES
from tokenmill.checkpoint.gguf.config import format_of, generation_config, model_config
from tokenmill.checkpoint.gguf.header import Header, Short, parse
from tokenmill.checkpoint.gguf.ollama import restate_ollama_header
from tokenmill.checkpoint.gguf.tensors import GgufWeights
from tokenmill.checkpoint.gguf.vocabulary import Vocabulary
from tokenmill.checkpoint.weights import Entry, Weights
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
# Headers of the largest vocabularies take about 15 MB.
_HEADER_SIZES = (2 << 20, 16 << 20, 128 << 20)

Fetch = Callable[[Path, int, int], bytes]
"""Gives up to so many bytes of a file, from an offset."""


class Gguf(Checkpoint):
    def __init__(self, path: Path, fetch: Fetch) -> None:
        self._paths = split_files(path)
        self.path = self._paths[0]
        self._fetch = fetch
        headers = [read_header(each, fetch) for each in self._paths]
        entries = [entry for header in headers for entry in header.entries]
        restated = restate_ollama_header(Config(headers[0].values, f"{self.path}: "), entries)
        self._file = Config(restated.values, f"{self.path}: ")
        self._entries = restated.entries
        count = self._file.count("split.count", 1, least=0) or 1
        if count != len(headers):
            raise self._file.fault("split.count", f"is {count}, so its name should end in -00001-of-{count:05}.gguf")
        for number, (each, header) in enumerate(zip(self._paths, headers, strict=True)):
            expected = {"split.no": number, "split.tensors.count": len(entries)}
            if any(header.values.get(key, value) != value for key, value in expected.items()):
                raise CheckpointError(f"{each} does not belong with the model's other files.")

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, read_file)

    def document(self, name: str, required: bool = True) -> Config:
        values: dict[str, Any] = {}
        if name == CONFIG:
            values = self._config
        elif name == "generation_config.json":
            values = generation_config(self._file) | {"eos_token_id": self._vocabulary.end_tokens()}
        elif name == "tokenizer_config.json":
            values = self._vocabulary.config()
        return Config(values, f"{self.path}: ")

    def tokenizer(self) -> tuple[str, Path]:
        return msgspec.json.encode(self._vocabulary.tokenizer()).decode(), self.path

    def weight_files(self) -> list[Path]:
        return self._paths

    def weights(self) -> Weights:
        self.check_format()
        for path in self._paths:
            end = 0
            size = path.stat().st_size
            for entry in sorted((each for each in self._entries if each.path == path), key=lambda each: each.offset):
                if entry.offset < end:
                    raise entry.fault("overlaps another, so the file is damaged")
                end = entry.offset + entry.size
            if end > size:
                raise CheckpointError(
                    f"{path} is truncated, at {size:,} of {end:,} bytes. Delete it and fetch it again."
                )
        return self.declared_weights()

    def declared_weights(self) -> Weights:
        """Their names, types and shapes need only the headers."""
        _, gguf = format_of(self._file)
        return GgufWeights(self.path, self._entries, gguf, self.config)

    def check_format(self) -> None:
        for entry in self._entries:
            if entry.kind not in SIZES:
                reason = f"is {entry.kind}; supported: {', '.join(SIZES)}"
                raise self._file.unsupported(f"tensor {entry.name}", reason)

    @property
    def quantization(self) -> str:
        sizes: Counter[str] = Counter()
        for entry in self._entries:
            if len(entry.shape) > 1:
                sizes[entry.kind] += entry.size
        return "GGUF " + " + ".join(kind for kind, size in sizes.most_common() if size > sizes.total() / 50)

    @property
    def is_mtp_head(self) -> bool:
        """Whether it has a multi-token prediction head, without the model's own layers."""
        names = {entry.name for entry in self._entries}
        return any(name.endswith(".nextn.eh_proj.weight") for name in names) and "blk.0.attn_norm.weight" not in names

    @property
    def name(self) -> str:
        return str(self._file.values.get("general.name", ""))

    @property
    def licence(self) -> str | None:
        values = self._file.values
        name = values.get("general.license.name") or values.get("general.license")
        return describe_licence(name, values.get("general.license.link"))

    @cached_property
    def _config(self) -> dict[str, Any]:
        return model_config(self._file, {entry.name: entry for entry in self._entries}, self._factors)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._file)

    def _factors(self, entry: Entry) -> list[float]:
        data = b""
        if entry.kind == "F32" and 0 < entry.size <= 4096 and entry.offset < 1 << 62:
            data = self._fetch(entry.path, entry.offset, entry.size)
        if not data or len(data) != entry.size:
            raise entry.fault("is truncated or damaged")
        return list(np.frombuffer(data, "<f4").tolist())


def read_header(path: Path, fetch: Fetch) -> Header:
    data = b""
    for size in _HEADER_SIZES:
        data += fetch(path, len(data), size - len(data))
        try:
            return parse(data, path)
        except Short:
            if len(data) < size:
                break
    raise CheckpointError(f"{path} is truncated or damaged (its header has no end). Delete it and fetch it again.")


def split_files(path: Path) -> list[Path]:
    """All the files of a model, given any of them."""
    match = SPLIT.search(path.name)
    if not match or not int(match[2]):
        return [path]
    stem = path.name[: match.start()]
    return [path.with_name(f"{stem}-{number:05}-of-{match[2]}.gguf") for number in range(1, int(match[2]) + 1)]


def read_file(path: Path, offset: int, size: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
