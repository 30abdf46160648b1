"""Which weights to load, and how to hold them."""

from pathlib import Path

import msgspec

from tokenmill.backends.precision import Precision
from tokenmill.checkpoint import Checkpoint, open_checkpoint
from tokenmill.checkpoint.options import LoadOptions
from tokenmill.checkpoint.source import Source
from tokenmill.settings import Quantization


class ModelConfig(msgspec.Struct, frozen=True):
    name: str
    commit: str | None
    path: str
    precision: Precision
    patterns: tuple[tuple[str, Quantization], ...] = ()
    cached: bool = False
    options: LoadOptions = LoadOptions()

    @classmethod
    def of(cls, source: Source, precision: Precision) -> "ModelConfig":
        return cls(source.name, source.commit, str(source.checkpoint.path), precision)

    def open(self) -> Checkpoint:
        path = Path(self.path)
        # Random weights need only a GGUF file's header, which is read from the Hub without the rest.
        if self.options.is_dummy and self.commit and not path.exists():
            return self.options.apply(Source(self.name, self.commit).checkpoint)
        return self.options.apply(open_checkpoint(path))

    @property
    def form(self) -> str:
        return " ".join([self.precision, *map("=".join, self.patterns)])
