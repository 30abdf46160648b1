"""Finds a model's multi-token prediction (MTP) head: in its own files, or in a GGUF file beside them."""

import logging
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError, SettingsError
from tokenmill.models.drafters.mtp import MtpSpec, read_mtp_file, read_own_mtp
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings, ServeSettings
from tokenmill.worker.platforms.base import Platform

log = logging.getLogger(__name__)


class MtpHead(NamedTuple):
    source: Source
    spec: MtpSpec


def wants_mtp(settings: EngineSettings, platform: Platform, source: Source, model_spec: ModelSpec) -> bool:
    """Whether to look for a head. Under `--speculate mtp`, raises if there can be none. It needs no weights."""
    if settings.speculate not in ("auto", "mtp") or not platform.speculates(settings):
        return False
    reason = None
    if not read_own_mtp(source.checkpoint, model_spec):
        reason = f"no MTP head is known for {model_spec.family} models"
    elif not platform.has_weights:
        reason = "--simulate loads no weights"
    elif settings.ranks > 1 and platform.name != "cpu":
        reason = f"on the {platform.name} backend, an MTP head works on one rank only"
    elif isinstance(settings, ServeSettings) and settings.profile:
        reason = "--profile times one model"
    if settings.speculate == "mtp" and reason:
        raise SettingsError(f"--speculate mtp cannot be used, as {reason}.")
    # A random head is never right.
    return not reason and (settings.speculate == "mtp" or not settings.has_random_weights)


def find_mtp_head(settings: EngineSettings, source: Source, model_spec: ModelSpec) -> MtpHead | None:
    """Once the model's weights have been fetched."""
    own = read_own_mtp(source.checkpoint, model_spec)
    if own and (settings.has_random_weights or own.is_in(source.checkpoint)):
        return MtpHead(source=source, spec=own)
    # Another machine fetches only the model's own files.
    if isinstance(source.checkpoint, Gguf) and settings.distributed_executor_backend != "ray":
        heads = [head for each in source.mtp_heads() if (head := _matching_head(each, model_spec))]
        if heads:
            return max(heads, key=lambda head: _likeness(head.source.checkpoint.path, source.checkpoint.path))
    if settings.speculate == "mtp":
        raise SettingsError(f"--speculate mtp needs an MTP head, and there is none in or beside {settings.model}.")
    return None


def _matching_head(source: Source, model_spec: ModelSpec) -> MtpHead | None:
    """A folder may hold several models, each with its head."""
    try:
        spec = read_mtp_file(source.checkpoint, model_spec)
    except CheckpointError as error:
        log.info("Not drafting with %s: %s", source.checkpoint.path.name, error)
        return None
    return MtpHead(source=source, spec=spec) if spec else None


def _likeness(head: Path, model: Path) -> float:
    """Of their names, which end in their types."""
    name = head.name.lower().removeprefix("mtp-")
    return SequenceMatcher(a=name, b=model.name.lower()).ratio()
