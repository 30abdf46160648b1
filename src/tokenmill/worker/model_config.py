"""Which weights to load, and how to hold them."""

from dataclasses import replace
from pathlib import Path

import msgspec
import xxhash

from tokenmill.backends.ops import AnyBackend
from tokenmill.backends.precision import Precision
from tokenmill.checkpoint import Checkpoint, open_checkpoint, read_model_spec
from tokenmill.checkpoint.options import LoadOptions
from tokenmill.checkpoint.source import Source
from tokenmill.models.drafters import read_drafter_spec
from tokenmill.models.drafters.base import DraftNetwork, LoadableDrafterSpec, Target
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import Quantization


class ModelConfig(msgspec.Struct, frozen=True):
    name: str
    commit: str | None
    path: str
    precision: Precision
    patterns: tuple[tuple[str, Quantization], ...] = ()
    cached: bool = False
    options: LoadOptions = LoadOptions()
    calibration: tuple[tuple[int, ...], ...] = ()
    """The sequences of tokens that int4 weights are calibrated on. With none, they are rounded to nearest."""
    drafter: "ModelConfig | None" = None
    """One that reads this model's hidden states or KV. For the model's own MTP head, it names the same files."""

    @classmethod
    def of(cls, source: Source, precision: Precision) -> "ModelConfig":
        return cls(source.name, source.commit, str(source.checkpoint.path), precision)

    def open(self) -> Checkpoint:
        path = Path(self.path)
        # Random weights need only a GGUF file's header, which is read from the Hub without the rest.
        if self.options.is_dummy and self.commit and not path.exists():
            return self.options.apply(Source(self.name, self.commit).checkpoint)
        return self.options.apply(open_checkpoint(path))

    def read_spec(self, checkpoint: Checkpoint, max_model_len: int) -> ModelSpec:
        """With its drafter's."""
        model_spec = read_model_spec(checkpoint).for_context(max_model_len)
        if not self.drafter:
            return model_spec
        drafter_spec = read_drafter_spec(self.drafter.open(), model_spec, is_own=self.drafter.path == self.path)
        return replace(model_spec, drafter=drafter_spec)

    def load_drafter(self, target: Target, backend: AnyBackend) -> DraftNetwork:
        """Also hooks it into the target's forward pass."""
        spec = target.model_spec.drafter
        assert self.drafter is not None
        assert isinstance(spec, LoadableDrafterSpec)
        network = spec.load(self.drafter.open(), backend, target)
        target.decoder.hidden_state_reader = network.read_target
        return network

    @property
    def asks_for_int4(self) -> bool:
        return "int4" in (self.precision, *(precision for _, precision in self.patterns))

    @property
    def calibration_digest(self) -> str:
        """Empty if there is no calibration."""
        return xxhash.xxh32_hexdigest(repr(self.calibration).encode()) if self.calibration else ""

    @property
    def form(self) -> str:
        return " ".join([self.precision, *map("=".join, self.patterns)])
