"""Everything that an engine needs to start. The frontend resolves it, and sends it as the first message."""

import msgspec

from tokenmill.kv.spec import MAX_DRAFT_TOKENS
from tokenmill.kv.transfer.config import KVTransferConfig
from tokenmill.scheduler.targets import LatencyTargets
from tokenmill.sizing.limits import Limits
from tokenmill.sizing.parallel import Split
from tokenmill.text.grammar.rules import Lexicon
from tokenmill.worker.model_config import ModelConfig
from tokenmill.worker.platforms import AnyPlatform


class ScriptedReply(msgspec.Struct, frozen=True):
    """What a simulated model does when its prompt contains `match`."""

    match: str
    tokens: list[int]
    stall_after: int = 0
    stall_seconds: float = 0
    crash_after: int | None = None


class SimulationConfig(msgspec.Struct, frozen=True):
    step_seconds: float
    token_seconds: float
    replies: list[ScriptedReply]
    filler: list[int]
    end_token: int | None


class RankMemory(msgspec.Struct, frozen=True):
    """One rank's memory, in bytes."""

    weights: int
    running: int
    block: int


class ParallelConfig(msgspec.Struct, frozen=True):
    split: Split
    needs: list[RankMemory]
    on_ray: bool
    timeout: float
    threads: int | None
    """For each rank. None shares each machine's cores out."""


class EngineConfig(msgspec.Struct, frozen=True, tag=True):
    """Everything that an engine needs to start, with every choice already made."""

    model: ModelConfig
    platform: AnyPlatform
    threads: int
    fingerprint: str
    limits: Limits
    prefix_caching: bool
    simulation: SimulationConfig | None = None
    targets: LatencyTargets = LatencyTargets()
    ngram: bool = False
    suffix: bool = False
    suffix_cache_bytes: int = 0
    max_draft_tokens: int = MAX_DRAFT_TOKENS
    draft: ModelConfig | None = None
    disk_folder: str | None = None
    disk_bytes: int = 0
    profile_bytes: int = 0
    """The memory that a profile may use to measure bandwidth; 0 for no profile."""
    lexicon: Lexicon | None = None
    weight_bytes: int = 0
    vision_bytes: int = 0
    """What the vision encoder will take of the device's memory, once the engine has started."""
    parallel: ParallelConfig | None = None
    role: KVTransferConfig | None = None
