"""One choice of one prompt, as the scheduler sees it. Only the scheduler writes to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from tokenmill.backends.step import Sampling
from tokenmill.kv.request_cache import RequestCache
from tokenmill.scheduler.delta import Tile
from tokenmill.sizing.cost import StepCost

Caller = tuple[str, str]
"""A tenant, and a user within it."""


class PriorityClass(IntEnum):
    ON_TIME = 0
    LATE = 1
    """Interactive, but unable to meet the TTFT target."""
    BATCH = 2


class Grammar(Protocol):
    """What the scheduler needs of a `GrammarMatcher`."""

    masks: list[bytes | None]
    fault: str

    def begin(self) -> None: ...

    def forced_token(self, mask: bytes) -> tuple[int, int] | None: ...

    def extend(self, draft: int) -> bool: ...

    def accept(self, tokens: Sequence[int]) -> int: ...


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    id: int
    """Rises with arrival."""
    kv: RequestCache
    """Its tokens and blocks, which `KVCacheManager` looks after."""

    # What to generate.
    max_tokens: int
    min_tokens: int = 0
    num_resumed_tokens: int = 0
    """This many of its first tokens are output that another engine generated."""
    stop_token_ids: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    tiles: list[Tile] = field(default_factory=list)
    grammar: Grammar | None = None
    history_key: bytes | None = None
    """As in `NewRequest`."""

    # Its place in the queue.
    caller: Caller = ("", "")
    priority: int = 0
    priority_class: PriorityClass = PriorityClass.ON_TIME
    sheddable: bool = True
    arrival_time: float = 0
    arrival_step: int = 0
    due_time: float = 0
    """Among equals, the earliest goes first."""

    # Its progress.
    token_ids: list[int] = field(init=False)
    """The prompt, and then each output token once it is known."""
    num_prompt_tokens: int = field(init=False)
    num_pending_tokens: int = 0
    """Tokens that steps in flight are sampling for it."""
    pending_row: int = -1
    """The row of logits that samples the last of those, in its step."""
    next_logit_position: int = field(init=False)
    """The first position whose logits are wanted and have not been scheduled. A cache hit must stop short of it."""
    peak_computed_tokens: int = 0
    """The most that it had computed before a preemption."""
    num_sent_tokens: int = 0
    """Tokens that its slot in the runner has. It has no slot while this is 0."""
    has_first_token: bool = False
    last_scheduled_step: int = 0

    def __post_init__(self) -> None:
        self.token_ids = self.kv.token_ids
        self.num_prompt_tokens = len(self.token_ids) - self.num_resumed_tokens
        scores_prompt = self.sampling.prompt_logprobs is not None
        self.next_logit_position = 0 if scores_prompt else len(self.token_ids) - 1

    @property
    def tenant(self) -> str:
        return self.caller[0]

    @property
    def is_batch(self) -> bool:
        return self.priority_class is PriorityClass.BATCH

    @property
    def is_running(self) -> bool:
        return self.kv.is_admitted

    @property
    def num_tokens(self) -> int:
        """Known and pending."""
        return len(self.token_ids) + self.num_pending_tokens

    @property
    def num_computed_tokens(self) -> int:
        """Tokens whose KV is stored, or will be by the steps that have been scheduled. Drafts count once accepted."""
        return self.kv.num_computed_tokens if self.kv.is_admitted else 0

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def num_settled_tokens(self) -> int:
        """Tokens that it will probably not have to compute from here on."""
        return max(self.num_computed_tokens, self.peak_computed_tokens, self.kv.num_promised_tokens)

    @property
    def is_decoding(self) -> bool:
        """Whether it needs only its next token. One that is recomputed after a preemption is a prefill again."""
        if not (self.kv.is_admitted and (self.has_first_token or self.num_pending_tokens)):
            return False
        return len(self.token_ids) + self.num_pending_tokens - self.kv.num_computed_tokens <= 1

    @property
    def is_finishing(self) -> bool:
        """Whether its last token is pending, so that no later step will compute anything for it."""
        return self.num_pending_tokens > 0 and self.num_tokens - self.num_prompt_tokens >= self.max_tokens

    def prefill_seconds(self, cost: StepCost) -> float:
        return cost.prompt(self.num_settled_tokens, self.num_tokens)
