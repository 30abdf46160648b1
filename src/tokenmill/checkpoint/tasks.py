"""Tells from a model's files what work it does, and which files that needs."""

import re

from tokenmill.checkpoint.base import Checkpoint
from tokenmill.checkpoint.folder import Folder
from tokenmill.checkpoint.layouts import Diffusion, Voice
from tokenmill.errors import CheckpointError
from tokenmill.json_config import Config
from tokenmill.settings.tasks import Task

MODULES = "modules.json"
ENCODERS = ("bert", "camembert", "distilbert", "roberta", "xlm-roberta")

_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_COMPANIONS = {
    **dict.fromkeys(ENCODERS, ("vocab.txt",)),
    **dict.fromkeys(("idefics3", "smolvlm"), (*_PROCESSOR, "chat_template.json")),
    "whisper": (*_PROCESSOR, "vocab.json", "merges.txt", "normalizer.json", "added_tokens.json"),
}
_MOVING = re.compile(r"Video|3D|Motion|AnimateDiff")


def task_of(checkpoint: Checkpoint, convert: str = "auto") -> Task:
    if isinstance(checkpoint, Voice):
        return "speak"
    config = checkpoint.config
    if isinstance(checkpoint, Diffusion):
        if _MOVING.search(" ".join([config.text("_class_name"), *checkpoint.components.values()])):
            return "video"
        return "image"
    if config.values.get("model_type") == "whisper":
        return "transcribe"
    if convert == "auto" and any(
        str(name).endswith("ForSequenceClassification") for name in config.items("architectures")
    ):
        if len(labels_of(config)) == 1:
            return "rerank"
        return "classify"
    pools = convert == "embed" or config.values.get("model_type") in ENCODERS or modules_of(checkpoint)
    if pools:
        return "embed"
    return "generate"


def labels_of(config: Config) -> list[str]:
    names = config.section("id2label")
    count = len(names.values) or config.count("num_labels", 2)
    return [names.text(str(index), f"LABEL_{index}") for index in range(count)]


def modules_of(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The kind and the folder of each step of a sentence-transformers model."""
    path = checkpoint.path / MODULES
    if not path.is_file():
        return []
    modules = [(entry.text("type").rpartition(".")[2], entry.text("path", "")) for entry in Config.read_list(path)]
    for _, folder in modules:
        if not re.fullmatch(r"[\w-]*", folder):
            raise CheckpointError(f"{path} names {folder!r}, which is not a folder beside it.")
    return modules


def optional_companions(checkpoint: Folder) -> list[str]:
    """Small files that a language model needs only for images."""
    if "vision_config" in checkpoint.config:
        return list(_PROCESSOR)
    return []


def companions(checkpoint: Folder) -> list[str]:
    """Small files that this kind of model may have, beyond those of a language model."""
    if isinstance(checkpoint, Diffusion):
        return checkpoint.small_files()
    names = list(_COMPANIONS.get(str(checkpoint.config.values.get("model_type")), ()))
    modules = modules_of(checkpoint)
    if modules:
        names += ["sentence_bert_config.json", "config_sentence_transformers.json"]
        names += [
            f"{folder}/{name}" for _, folder in modules if folder for name in ("config.json", "model.safetensors")
        ]
    return names
