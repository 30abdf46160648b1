"""What every format of model gives. A GGUF file answers as a Hugging Face folder would."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.overrides import overridden
from tokenmill.checkpoint.weights import Weights
from tokenmill.json_config import Config

CONFIG = "config.json"


class Checkpoint(ABC):
    path: Path
    overrides: Mapping[str, Any] = {}
    """Changes to its config."""

    @abstractmethod
    def document(self, name: str, required: bool = True) -> Config: ...

    @abstractmethod
    def tokenizer(self) -> tuple[str, Path]:
        """The text of tokenizer.json, and the file to blame for it."""

    @abstractmethod
    def weight_files(self) -> list[Path]: ...

    @abstractmethod
    def weights(self) -> Weights: ...

    @abstractmethod
    def check_format(self) -> None:
        """Refuses a quantization that cannot be read, with no need for the weights."""

    @property
    @abstractmethod
    def quantization(self) -> str | None:
        """How the publisher chose to store it, unless as plain safetensors."""

    @property
    @abstractmethod
    def licence(self) -> str | None: ...

    @property
    def config(self) -> Config:
        config = self.document(CONFIG)
        if not self.overrides:
            return config
        return Config(overridden(config.values, self.overrides), f"{self.path}, with --hf-overrides: ")


def describe_licence(name: object, link: object) -> str | None:
    if not name:
        return None
    if isinstance(name, list):
        name = " or ".join(map(str, name))
    if link:
        return f"{name} ({link})"
    return str(name)
