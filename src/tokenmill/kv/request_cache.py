"""One request as the cache sees it: its keys, and its block tables."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.kv.block_tables import TableChanges
from tokenmill.kv.spec import BLOCK_SIZE


def root_key(fingerprint: str, key_digest: str | None, salt: str | None) -> bytes:
    """Where a chain of keys starts, so that no other engine, API key or salt can match it."""
    return hashlib.sha256(repr((fingerprint, key_digest, salt)).encode()).digest()


def extras_by_block(digests: Iterable[tuple[int, bytes]]) -> dict[int, bytes]:
    """Each digest comes with the first position that depends on it."""
    extras: dict[int, bytes] = {}
    for position, digest in digests:
        index = position // BLOCK_SIZE
        extras[index] = extras.get(index, b"") + position.to_bytes(4) + digest
    return extras


def part_key(key: bytes, part: int) -> bytes:
    """Each block table, and each block of a snapshot, is a `part` of what the tokens with this key have cached."""
    return (int.from_bytes(key) ^ part).to_bytes(32)


class Fork(IntEnum):
    """Why a later prompt may part from a request's tokens at some position. The surest reason is the last."""

    PASSED = 0
    """A tip of the turn before, which this request has gone past."""
    GUESS = 1
    """Near the end of a long text, where another prompt's question about it might begin."""
    BOUNDARY = 2
    """Between two messages, for a history that is edited."""
    TIP = 3
    """Where the next turn goes on: the start of the assistant's turn, or the end of a raw prompt or of a reply."""
    QUERY = 4
    """After the user's last message. The next such message makes a template drop all the thoughts since."""
    SYSTEM = 5
    """After the system prompt and the tools."""
    SHARED = 6
    """Where it was seen to part from another conversation."""


@dataclass(eq=False, slots=True)
class RequestCache:
    """Only `kv` writes to this."""

    request_id: int
    token_ids: list[int]
    """The scheduler's own list, to which it appends."""
    root_key: bytes | None = None
    """None keeps the request out of the prefix cache."""
    eviction_priority: EvictionPriority = EvictionPriority.ONE_OFF
    extras: dict[int, bytes] = field(default_factory=dict)
    """By block, digests of what its tokens leave unsaid, such as the image that they stand for."""
    message_boundaries: Sequence[int] = ()
    """Ascending positions where later prompts are likely to fork. The first and the last are the likeliest."""
    ends_with_query: bool = False
    """Whether its last message is the user's, rather than a tool's result."""

    # Set on arrival.
    num_prompt_tokens: int = field(init=False)
    num_expected_tokens: int = 0
    """Prompt tokens that the cache held."""
    num_matched_tokens: int = 0
    """Prompt tokens that an earlier request also had, even if they could not be reused."""
    forks: dict[int, Fork] = field(default_factory=dict)
    """By position, a multiple of the block size. Most are added on its first admission."""
    leader: "RequestCache | None" = None
    """An earlier request that is about to compute most of this prompt."""
    num_leader_tokens: int = 0
    is_dropped: bool = False
    """Whether it left before its first token."""

    # Set on its first admission.
    has_planned_forks: bool = False
    is_next_turn: bool = False
    """Whether it goes on from the tip of a request that has finished."""
    superseded_keys: Sequence[bytes] = ()
    """The keys at that request's tips."""

    # Set on each admission.
    is_admitted: bool = False
    block_tables: list[list[int]] = field(default_factory=list)
    first_changed_index: int | None = None
    num_slots: int = 0
    """Every group has blocks for this many tokens."""
    num_computed_tokens: int = 0
    num_published_blocks: int = 0
    max_hit_blocks: int = 0
    """A hit stops short of any position whose logits are wanted, which must run to produce them."""
    goal_blocks: int | None = None
    """How far it is skipping, through blocks that are not all in memory or not all needed."""

    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def num_known_tokens(self) -> int:
        """Those of the computed tokens that can be hashed. Under async scheduling, the last may not be sampled yet."""
        return min(self.num_computed_tokens, len(self.token_ids))

    @property
    def num_promised_tokens(self) -> int:
        """Prompt tokens that the cache had on arrival, or that the leader will compute."""
        if self.leader and not self.leader.is_dropped:
            return max(self.num_expected_tokens, self.num_leader_tokens)
        return self.num_expected_tokens

    @property
    def reuse_priority(self) -> EvictionPriority:
        """For blocks that it reused, since what has been reused once probably will be again."""
        if self.eviction_priority is EvictionPriority.BATCH:
            return EvictionPriority.ONE_OFF
        return EvictionPriority.CONTINUING

    @property
    def is_offloaded(self) -> bool:
        return self.root_key is not None and self.eviction_priority is not EvictionPriority.BATCH

    @property
    def has_reached_tip(self) -> bool:
        """Whether it has got as far as its reply, but for a block at most."""
        return self.num_known_tokens + BLOCK_SIZE >= self.num_prompt_tokens

    def add_fork(self, position: int, fork: Fork) -> None:
        """At the end of the last whole block before `position`."""
        position -= position % BLOCK_SIZE
        if position > 0:
            self.forks[position] = max(fork, self.forks.get(position, fork))

    def fork_before(self, position: int) -> int:
        """The last that is meant to stay cached, or else 0."""
        return max((at for at, fork in self.forks.items() if at < position and fork >= Fork.BOUNDARY), default=0)

    def fork_priority(self, fork: Fork) -> EvictionPriority:
        """For what a hit at such a fork needs."""
        if fork <= Fork.GUESS:
            return EvictionPriority.BATCH
        priority = self.eviction_priority
        if fork is Fork.SHARED or self.is_next_turn:
            priority = self.reuse_priority
        # Few histories are ever edited.
        return min(priority, EvictionPriority.ONE_OFF) if fork is Fork.BOUNDARY else priority

    def key_at(self, position: int) -> bytes:
        """Stands for the tokens before a multiple of the block size."""
        return self.key(position // BLOCK_SIZE - 1)

    def key(self, index: int, part: int = 0) -> bytes:
        """Stands for the tokens up to the end of block `index`."""
        keys = self._keys
        while len(keys) <= index:
            assert self.root_key is not None
            parent = keys[-1] if keys else self.root_key
            start = len(keys) * BLOCK_SIZE
            tokens = array("I", self.token_ids[start : start + BLOCK_SIZE]).tobytes()
            keys.append(hashlib.sha256(parent + tokens + self.extras.get(len(keys), b"")).digest())
        if not part:
            return keys[index]
        return part_key(keys[index], part)

    def note_change(self, index: int) -> None:
        if self.first_changed_index is None or index < self.first_changed_index:
            self.first_changed_index = index

    def take_table_changes(self) -> TableChanges | None:
        """Since the last call. Entries that a window has passed are never read again, so they do not count."""
        first = self.first_changed_index
        if first is None:
            return None
        self.first_changed_index = None
        return TableChanges(first_index=first, blocks=[table[first:] for table in self.block_tables])
