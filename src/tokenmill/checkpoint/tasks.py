"""Tells from a model's files what work it does, and which files that needs."""

import re
from pathlib import Path, PurePosixPath

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.checkpoint.folder import Folder
from tokenmill.errors import CheckpointError
from tokenmill.settings.tasks import Task
from tokenmill.sizing.config import Config

MODULES, MODEL_INDEX = "modules.json", "model_index.json"
ENCODERS = ("bert", "camembert", "distilbert", "roberta", "xlm-roberta")
SEEING = ("idefics3", "smolvlm")

_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_COMPANIONS = {
    **dict.fromkeys(ENCODERS, ("vocab.txt",)),
    **dict.fromkeys(SEEING, (*_PROCESSOR, "chat_template.json")),
    "whisper": (*_PROCESSOR, "vocab.json", "merges.txt", "normalizer.json", "added_tokens.json"),
}
# Any other name would be imported, or run from the model's own folder. The last two have safety checkers.
_LIBRARIES = ("diffusers", "transformers", "stable_diffusion", "deepfloyd_if")
_MOVING = re.compile(r"Video|3D|Motion|AnimateDiff")
_WEIGHTS = re.compile(r"[^.]+(\.fp16)?(-\d+-of-\d+)?\.safetensors")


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
        return "fp16" if any(file.parent not in whole for file in self._weights()) else None

    def small_files(self) -> list[str]:
        return [str(file) for file in self._files if file.suffix in (".json", ".txt", ".model", ".jinja")]

    def weight_files(self) -> list[Path]:
        halved = {file.parent for file in self._weights() if ".fp16" in file.name and self.variant}
        if not (files := [file for file in self._weights() if (".fp16" in file.name) == (file.parent in halved)]):
            raise CheckpointError(f"{self.path} has no safetensors weights, and pickled ones are never loaded.")
        return [self.path / file for file in files]

    def _weights(self) -> list[PurePosixPath]:
        return [file for file in self._files if _WEIGHTS.fullmatch(file.name)]


def task_of(checkpoint: Checkpoint, convert: str = "auto") -> Task:
    if isinstance(checkpoint, Voice):
        return "speak"
    config = checkpoint.config
    if isinstance(checkpoint, Diffusion):
        return (
            "video"
            if _MOVING.search(" ".join([config.text("_class_name"), *checkpoint.components.values()]))
            else "image"
        )
    if config.values.get("model_type") == "whisper":
        return "transcribe"
    if convert == "auto" and any(
        str(name).endswith("ForSequenceClassification") for name in config.items("architectures")
    ):
        return "rerank" if len(labels_of(config)) == 1 else "classify"
    pools = convert == "embed" or config.values.get("model_type") in ENCODERS or modules_of(checkpoint)
    return "embed" if pools else "generate"


def labels_of(config: Config) -> list[str]:
    names = config.section("id2label")
    count = len(names.values) or config.count("num_labels", 2)
    return [names.text(str(index), f"LABEL_{index}") for index in range(count)]


def modules_of(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The kind and the folder of each step of a sentence-transformers model."""
    if not (path := checkpoint.path / MODULES).is_file():
        return []
    modules = [(entry.text("type").rpartition(".")[2], entry.text("path", "")) for entry in Config.read_list(path)]
    for _, folder in modules:
        if not re.fullmatch(r"[\w-]*", folder):
            raise CheckpointError(f"{path} names {folder!r}, which is not a folder beside it.")
    return modules


def companions(checkpoint: Folder) -> list[str]:
    """Small files that this kind of model may have, beyond those of a language model."""
    if isinstance(checkpoint, Diffusion):
        return checkpoint.small_files()
    names = list(_COMPANIONS.get(str(checkpoint.config.values.get("model_type")), ()))
    if modules := modules_of(checkpoint):
        names += ["sentence_bert_config.json", "config_sentence_transformers.json"]
        names += [
            f"{folder}/{name}" for _, folder in modules if folder for name in ("config.json", "model.safetensors")
        ]
    return names
