"""Models whose files are not laid out as transformers saves them."""

import re
from pathlib import Path, PurePosixPath

from tokenmill.checkpoint.base import CONFIG
from tokenmill.checkpoint.folder import Folder
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config

MODEL_INDEX = "model_index.json"

# Any other name would be imported, or run from the model's own folder. The last two have safety checkers.
_LIBRARIES = ("diffusers", "transformers", "stable_diffusion", "deepfloyd_if")
_WEIGHTS = re.compile(r"[^.]+(\.fp16)?(-\d+-of-\d+)?\.safetensors")


class BareConfig(Folder):
    """A config.json by itself, under any name. The path is that file's."""

    def document(self, name: str, required: bool = True) -> Config:
        if name == CONFIG:
            return Config.read(self.path)
        return Config({}, f"{self.path}: ")

    def tokenizer(self) -> tuple[str, Path]:
        raise self._only_a_config()

    def weight_files(self) -> list[Path]:
        raise self._only_a_config()

    @property
    def licence(self) -> None:
        return None

    def _only_a_config(self) -> CheckpointError:
        return CheckpointError(f"{self.path} is only a config. Name the model's folder, or add --load-format dummy.")


class Voice(Folder):
    """A Piper voice: an ONNX file, with its settings beside it. The path is that file's."""

    @property
    def config(self) -> Config:
        return Config.read(self.path.with_name(f"{self.path.name}.json"))

    def weight_files(self) -> list[Path]:
        return [self.path]


class Diffusion(Folder):
    """A pipeline as diffusers saves it, with a folder for each component."""

    def __init__(self, path: Path, listed: list[str] | None) -> None:
        """`listed` has the files that are on the Hub."""
        super().__init__(path)
        self.components: dict[str, str] = {}
        for name, entry in self.config.values.items():
            if isinstance(entry, list) and len(entry) == 2 and entry[0] and not name.startswith("_"):
                if entry[0] not in _LIBRARIES:
                    raise self.config.fault(name, f"needs code from {entry[0]!r}, and a model's own code is never run")
                self.components[name] = str(entry[1])
        self.config.text("_class_name")
        names = listed or [file.relative_to(path).as_posix() for file in path.glob("*/*")]
        self._files = [file for file in map(PurePosixPath, names) if str(file.parent) in self.components]

    @property
    def config(self) -> Config:
        return self.document(MODEL_INDEX)

    @property
    def variant(self) -> str | None:
        """Some repositories have only halves."""
        whole = {file.parent for file in self._weights() if ".fp16" not in file.name}
        if any(file.parent not in whole for file in self._weights()):
            return "fp16"
        return None

    def small_files(self) -> list[str]:
        return [str(file) for file in self._files if file.suffix in (".json", ".txt", ".model", ".jinja")]

    def weight_files(self) -> list[Path]:
        halved = {file.parent for file in self._weights() if ".fp16" in file.name and self.variant}
        files = [file for file in self._weights() if (".fp16" in file.name) == (file.parent in halved)]
        if not files:
            raise CheckpointError(f"{self.path} has no safetensors weights, and pickled ones are never loaded.")
        return [self.path / file for file in files]

    def _weights(self) -> list[PurePosixPath]:
        return [file for file in self._files if _WEIGHTS.fullmatch(file.name)]
