"""`--load-format dummy`: a model's config and tokenizer, with random weights in place of its own."""

from functools import cached_property
from pathlib import Path

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.checkpoint.dummy.forms import DeclaredForms
from tokenmill.checkpoint.dummy.tokenizer import TOKENIZER_CONFIG, made_up_tokenizer
from tokenmill.checkpoint.dummy.weights import RandomWeights, RandomWeightsLike
from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.weights import Weights
from tokenmill.json_config import Config
from tokenmill.models.families import read_spec


class Dummy(Checkpoint):
    """It has no weight files, so none is downloaded or read."""

    def __init__(self, real: Checkpoint) -> None:
        self.path = real.path
        self.real = real

    @cached_property
    def has_own_tokenizer(self) -> bool:
        return isinstance(self.real, Gguf) or (self.path / "tokenizer.json").exists()

    @property
    def config(self) -> Config:
        return self.real.config

    def document(self, name: str, required: bool = True) -> Config:
        if not self.has_own_tokenizer and name in ("tokenizer_config.json", "special_tokens_map.json"):
            return Config(TOKENIZER_CONFIG if name == "tokenizer_config.json" else {}, f"{self.path}: ")
        return self.real.document(name, required)

    def tokenizer(self) -> tuple[str, Path]:
        if self.has_own_tokenizer:
            return self.real.tokenizer()
        return made_up_tokenizer(read_spec(self.config).vocab_size), self.path

    def weight_files(self) -> list[Path]:
        return []

    def weights(self) -> Weights:
        model = read_spec(self.config)
        if isinstance(self.real, Gguf):
            return RandomWeightsLike(model, self.real.declared_weights())
        return RandomWeights(model, DeclaredForms(self.config))

    def check_format(self) -> None:
        self.real.check_format()

    @property
    def quantization(self) -> str | None:
        return self.real.quantization

    @property
    def licence(self) -> str | None:
        return self.real.licence
