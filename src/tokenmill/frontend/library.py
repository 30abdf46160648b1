"""The models on this machine: fetching and pinning one, listing them, and removing one."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tokenmill.checkpoint import read_model_spec
from tokenmill.checkpoint.folder import CARD, licence_in
from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.names import canonical, tag_of
from tokenmill.checkpoint.packed import packed_files
from tokenmill.checkpoint.pins import pin, pinned, pinned_models, unpin
from tokenmill.checkpoint.source import SMALL_FILES, Source
from tokenmill.checkpoint.tasks import task_of
from tokenmill.errors import CheckpointError
from tokenmill.frontend.mtp_support import find_mtp_head
from tokenmill.frontend.vision_support import find_mmproj
from tokenmill.models.drafters import needs_target
from tokenmill.models.pooled import read_pooled
from tokenmill.settings import EngineSettings
from tokenmill.settings.tasks import POOLED
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms.cpu import CpuPlatform

LEFTOVERS = "leftovers"


class ModelPull:
    """Refuses a model that cannot be served before its weights download."""

    def __init__(self, model: str, revision: str | None) -> None:
        if Path(model).expanduser().exists():
            raise CheckpointError(f"{model} is on this machine already. `pull` takes a Hub id.")
        source = Source(model, revision, [*SMALL_FILES, CARD], refresh=True)
        self._source = source
        self._model_spec = None
        task = task_of(source.checkpoint)
        self._is_drafter = task == "generate" and needs_target(source.checkpoint)
        if task == "generate" and not self._is_drafter:
            self._model_spec = read_model_spec(source.checkpoint)
            Tokenizer(source.checkpoint)
        elif task in POOLED:
            read_pooled(source.checkpoint, task)
        self.commit = str(source.commit)
        self.size = source.weight_bytes()
        self.licence = licence_in(source.folder / CARD) or source.checkpoint.licence

    def finish(self) -> None:
        """The earlier pin stands unless the new files are whole."""
        source = self._source
        source.fetch_weights()
        if self._is_drafter:
            # Its tensors can be checked only against a target, but this shows a file that is damaged.
            source.checkpoint.weights()
        if self._model_spec:
            settings = EngineSettings(model=source.name)
            platform = CpuPlatform.select(settings, reason="")
            platform.measure(ModelConfig.of(source, "none"), source.checkpoint, self._model_spec)
            mmproj = find_mmproj(source, self._model_spec) if isinstance(source.checkpoint, Gguf) else None
            if mmproj:
                source.fetch_file(mmproj.path)
            head = find_mtp_head(settings, source, self._model_spec)
            if head:
                head.source.fetch_weights()
        pin(source.name, self.commit)


@dataclass
class CachedModel:
    model: str
    """As `serve` takes it."""
    pinned: str | None = None
    downloaded_bytes: int = 0
    packed_bytes: int = 0
    packed: list[str] = field(default_factory=list)


def held_models() -> list[CachedModel]:
    held: dict[str, CachedModel] = {}

    def of(model: str) -> CachedModel:
        return held.setdefault(canonical(model), CachedModel(model))

    for repository in _hub_models():
        for model, files in _files_by_model(repository).items():
            of(model).downloaded_bytes = sum({file.blob_path: file.size_on_disk for file in files}.values())
    for model in pinned_models():
        with contextlib.suppress(CheckpointError):
            of(model).pinned = pinned(model)
    for path, label in packed_files().items():
        with contextlib.suppress(FileNotFoundError):
            num_bytes = path.stat().st_size
            cached = of(label.model if label else LEFTOVERS)
            cached.packed_bytes += num_bytes
            if label:
                cached.packed.append(label.form)
    return [held[name] for name in sorted(held)]


def remove(model: str, packed_only: bool) -> int:
    """Returns the bytes freed. A folder or file of the user's own is never touched, and running engines go on."""
    names = {canonical(model), str(Path(model).expanduser().absolute())}
    before = held_models()
    found = [each for each in before if canonical(each.model) in names]
    if not found:
        raise CheckpointError(f"Nothing is cached for {model}. `tokenmill models` lists what is.")
    try:
        for path, label in packed_files().items():
            if canonical(label.model if label else LEFTOVERS) in names:
                path.unlink(missing_ok=True)
        if not packed_only:
            unpin(model)
            _remove_downloads(model)
    except OSError as error:
        raise CheckpointError(f"Cannot remove {error.filename}: {error.strerror}.") from None
    return sum(each.packed_bytes + (0 if packed_only else each.downloaded_bytes) for each in found)


def _remove_downloads(model: str) -> None:
    import huggingface_hub

    for repository in _hub_models():
        models = {canonical(name): files for name, files in _files_by_model(repository).items()}
        files = models.pop(canonical(model), None)
        if not files:
            continue
        if not models:
            commits = [revision.commit_hash for revision in repository.revisions]
            cache = huggingface_hub.scan_cache_dir()
            # Another repository may have the same commit, as a copy of this one does.
            replace(cache, repos=frozenset([repository])).delete_revisions(*commits).execute()
            continue
        kept = {file.blob_path for others in models.values() for file in others}
        for file in files:
            for path in {file.file_path, file.blob_path} - kept:
                path.unlink(missing_ok=True)


def _hub_models() -> list[Any]:
    import huggingface_hub

    try:
        return [each for each in huggingface_hub.scan_cache_dir().repos if each.repo_type == "model"]
    except huggingface_hub.CacheNotFound:
        return []


def _files_by_model(repository: Any) -> dict[str, list[Any]]:
    """Each GGUF model and each voice counts apart, and the card that comes with one counts for none."""
    found: dict[str, list[Any]] = {}
    for revision in repository.revisions:
        for file in revision.files:
            name = file.file_path.relative_to(revision.snapshot_path).as_posix()
            is_apart = name.endswith((".gguf", ".onnx.json")) or file.file_path.with_suffix(".onnx.json").exists()
            found.setdefault(repository.repo_id + f":{tag_of(name)}" * is_apart, []).append(file)
    if len(found) > 1 and all(file.file_name == CARD for file in found.get(repository.repo_id, ())):
        found.pop(repository.repo_id, None)
    return found
