"""Finds a model's multi-token prediction (MTP) head: in its own files, or in a GGUF file beside them."""

import logging
from difflib import SequenceMatcher
from pathlib import Path
from typing import NamedTuple

from tokenmill.checkpoint.gguf import Gguf
from tokenmill.checkpoint.source import Source
from tokenmill.errors import CheckpointError, HubAwayError, SettingsError
from tokenmill.models.drafters.mtp import MtpSpec, read_mtp_file, read_own_mtp
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import EngineSettings, ServeSettings
from tokenmill.worker.platforms.base import Platform

log = logging.getLogger(__name__)

# Where memory limits the context, a head that was not asked for must leave this share of it, or this many tokens.
_MIN_CONTEXT_SHARE = 3 / 4
_AMPLE_CONTEXT = 65_536


class MtpHead(NamedTuple):
    source: Source
    spec: MtpSpec


def wants_mtp(settings: EngineSettings, platform: Platform, source: Source, model_spec: ModelSpec) -> bool:
    """Whether to look for a head. Under `--speculate mtp`, raises if there can be none. It needs no weights."""
    if settings.speculate not in ("auto", "mtp"):
        return False
    reason = _why_unusable(settings, platform)
    if not read_own_mtp(source.checkpoint, model_spec):
        reason = f"no MTP head is known for {model_spec.family} models"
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
    if own and isinstance(source.checkpoint, Gguf) and settings.distributed_executor_backend != "ray":
        head = _find_head_file(source, model_spec)
        if head:
            return head
    if settings.speculate == "mtp":
        raise SettingsError(f"--speculate mtp needs an MTP head, and there is none in or beside {settings.model}.")
    return None


def check_context_left(settings: EngineSettings, without_head: int, with_head: int) -> None:
    """Raises if a head that was not asked for takes too much of the context that memory allows."""
    if settings.speculate != "mtp" and with_head < min(_MIN_CONTEXT_SHARE * without_head, _AMPLE_CONTEXT):
        raise SettingsError(
            f"it would shorten the context from {without_head:,} to {with_head:,} tokens. "
            "--speculate mtp uses it anyway"
        )


def describe_left_out(reason: object) -> str:
    return f"Drafts: not from the model's MTP head: {reason}"


def describe_unusable_head(
    settings: EngineSettings, platform: Platform, source: Source, model_spec: ModelSpec
) -> list[str]:
    """For a model whose own files, once fetched, have a head that `auto` cannot use."""
    reason = _why_unusable(settings, platform)
    if not reason or settings.speculate != "auto" or settings.has_random_weights or not platform.has_weights:
        return []
    own = read_own_mtp(source.checkpoint, model_spec)
    if own and own.is_in(source.checkpoint):
        return [describe_left_out(reason)]
    return []


def _why_unusable(settings: EngineSettings, platform: Platform) -> str | None:
    if not platform.has_weights:
        return "--simulate loads no weights"
    if settings.ranks > 1 and platform.name != "cpu":
        return f"on the {platform.name} backend, an MTP head works on one rank only"
    if isinstance(settings, ServeSettings) and settings.profile:
        return "--profile times one model"
    if not platform.speculates(settings):
        return f"the {platform.name} backend uses it only with --speculate mtp"
    return None


def _find_head_file(source: Source, model_spec: ModelSpec) -> MtpHead | None:
    """A folder may hold several models, each with its head."""

    def order(path: Path) -> tuple[bool, float]:
        # What is here already comes first, so that a start does not wait for the network.
        return not path.exists(), -_likeness(path, source.checkpoint.path)

    for path in sorted(source.mtp_head_paths(), key=order):
        try:
            head = source.beside(path)
            head.checkpoint.check_format()
            spec = read_mtp_file(head.checkpoint, model_spec)
        except HubAwayError:
            raise
        except CheckpointError as error:
            log.info("Not drafting with %s: %s", path.name, error)
            continue
        if spec:
            return MtpHead(source=head, spec=spec)
    return None


def _likeness(head: Path, model: Path) -> float:
    """Of their names, which end in their types."""
    name = head.name.lower().removeprefix("mtp-")
    return SequenceMatcher(a=name, b=model.name.lower()).ratio()
