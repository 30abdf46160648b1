"""Tells whether the files behind an engine are still those that made some stored results."""

import xxhash

from tokenmill.checkpoint.layouts import BareConfig
from tokenmill.checkpoint.source import SMALL_FILES, Source
from tokenmill.files import content_digest
from tokenmill.settings import EngineSettings


def model_files(source: Source, with_weights: bool = True) -> str:
    """A Hub model's commit, or a digest of a local one. Names and times would not tell two fine-tunes apart."""
    if source.commit:
        return f"{source.name}@{source.commit}"
    if isinstance(source.checkpoint, BareConfig):
        return content_digest([source.checkpoint.path])
    paths = source.checkpoint.weight_files() if with_weights else []
    if source.checkpoint.path.is_dir():
        templates = sorted(source.folder.glob("additional_chat_templates/*.jinja"))
        paths = [*paths, *(source.folder / name for name in SMALL_FILES), *templates]
    return content_digest(path for path in paths if path.exists())


def engine_files(source: Source, settings: EngineSettings) -> dict[str, str]:
    """The model, and each file that a setting names."""
    found = {"model": model_files(source, with_weights=not settings.simulate)}
    for name in ("chat_template", "simulate_script"):
        given = getattr(settings, name)
        if isinstance(given, str):
            found[name] = xxhash.xxh3_64_hexdigest(given.encode(errors="replace"))
        elif given:
            found[name] = content_digest([given])
    return found
