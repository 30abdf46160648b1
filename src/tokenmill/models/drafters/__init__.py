"""Drafters that read the target's hidden states or KV. To add a kind, list its reader here."""

from collections.abc import Callable

from tokenmill.checkpoint import Checkpoint
from tokenmill.models.drafters.base import LoadableDrafterSpec
from tokenmill.models.drafters.kinds import read_separate_drafter, supported_kind
from tokenmill.models.drafters.mtp import is_mtp_file, read_mtp_file, read_own_mtp
from tokenmill.models.spec import ModelSpec

READERS: list[Callable[[Checkpoint, ModelSpec], LoadableDrafterSpec | None]] = [read_mtp_file, read_separate_drafter]
"""Each needs no weights, and returns None for another kind. It raises if the drafter does not match the target."""


def read_drafter_spec(checkpoint: Checkpoint, target: ModelSpec, is_own: bool = False) -> LoadableDrafterSpec | None:
    """None for a plain draft model. If it `is_own`, the checkpoint is the target's, and its MTP head is meant."""
    if is_own:
        return read_own_mtp(checkpoint, target)
    return next(filter(None, (read(checkpoint, target) for read in READERS)), None)


def needs_target(checkpoint: Checkpoint) -> bool:
    """Whether it is such a drafter, and no model of its own. Refuses a drafter of another kind."""
    return is_mtp_file(checkpoint) or supported_kind(checkpoint.config) is not None
