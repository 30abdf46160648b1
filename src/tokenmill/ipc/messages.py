"""The plain data that passes between a frontend and its engine."""

from typing import Literal

import msgspec

from tokenmill.backends.step import Sampling
from tokenmill.ipc.link import Address
from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.scheduler.delta import Tile
from tokenmill.scheduler.output import EngineOutput, SchedulerEvents
from tokenmill.scheduler.request import Caller
from tokenmill.telemetry.kernel_check import KernelCheck
from tokenmill.telemetry.timeline import Transfer
from tokenmill.text.grammar.rules import Rules


class EngineRequest(msgspec.Struct, tag=True):
    """One prompt, run once for each seed as the requests numbered from `first_request_id`."""

    first_request_id: int
    prompt_token_ids: list[int]
    sampling: Sampling
    seeds: list[int]
    max_tokens: int
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    priority: int = 0
    cache_salt: str | None = None
    owner: str | None = None
    """A digest of the API key. No two owners share cached blocks."""
    caller: Caller = ("", "")
    gateway_caller: str = ""
    """Whom a gateway sends it for. No two of those share suffix drafts, even where they share cached blocks."""
    eviction_priority: EvictionPriority = EvictionPriority.ONE_OFF
    arrival_time: float = 0
    is_first_prompt: bool = True
    """Whether this is its API request's first prompt, whose first choice is shed or served for them all."""
    rules: Rules | None = None
    resumed_token_ids: dict[int, list[int]] = {}
    """By choice, the tokens that another engine has generated already."""
    finished_choices: list[int] = []
    """The choices that those have finished, which are not run."""
    kv_source: Address | None = None
    """An engine that has computed the prompt."""
    tiles: list[Tile] = []
    message_boundaries: list[int] = []
    """Positions in the prompt at which a recurrent state is worth a snapshot, or a window worth keeping."""
    ends_with_query: bool = False
    """Whether the prompt's last message is the user's, rather than a tool's result."""

    @property
    def marked(self) -> list[int]:
        """For saying where prompts differ: each tile's first token gives way to some of its digest."""
        tokens = list(self.prompt_token_ids) if self.tiles else self.prompt_token_ids
        for tile in self.tiles:
            tokens[tile.start] = int.from_bytes(tile.digest[:4])
        return tokens

    @property
    def request_ids(self) -> range:
        return range(self.first_request_id, self.first_request_id + len(self.seeds))

    def finish_reason(self, last_token_id: int, num_output_tokens: int) -> Literal["stop", "length"] | None:
        """For output that another engine generated."""
        if last_token_id in self.stop_token_ids:
            return "stop"
        if num_output_tokens == self.max_tokens:
            return "length"
        return None


class Abort(msgspec.Struct, tag=True):
    request_ids: list[int]


class AskProfile(msgspec.Struct, tag=True):
    pass


class EngineLoad(msgspec.Struct, array_like=True):
    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0


class DeviceUse(msgspec.Struct, array_like=True):
    used_bytes: int
    total_bytes: int
    busy_seconds: float
    """In one step."""


class RankUse(msgspec.Struct, array_like=True):
    """In one step."""

    seconds: float
    expert_tokens: list[int] = []


class EngineOutputs(msgspec.Struct, array_like=True, tag=True):
    """One step. The times are the monotonic clock's, which all processes of a machine share."""

    started_at: float
    ended_at: float
    model_seconds: float
    """The seconds of it that went to models."""
    num_commands: int
    """How many commands the engine has ever taken in."""
    num_tokens: int
    num_requests: int
    num_draft_tokens: int
    prefill_share: float
    events: SchedulerEvents | None
    load: EngineLoad
    outputs: list[EngineOutput]
    device: DeviceUse | None = None
    ranks: list[RankUse] = []
    transfers: list[Transfer] = []


class Admitted(msgspec.Struct, array_like=True, tag=True):
    """Sent before a step that admits requests. The step's outputs come too late to bill one that is aborted in it."""

    started_at: float
    events: SchedulerEvents


class Ready(msgspec.Struct, array_like=True, tag=True):
    blocks: int
    device: DeviceUse | None
    rank_weights: list[int] = []
    identity: str = ""
    transfer_port: int = 0
    kernel_check: KernelCheck | None = None
    notices: list[str] = []


Command = EngineRequest | Abort
