"""The scheduler's one way to the cache. It gives requests their blocks, from the prefix cache where it can."""

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

from tokenmill.kv.block_pool import BlockPool, EvictionPriority
from tokenmill.kv.block_tables import NULL_BLOCK
from tokenmill.kv.forks import ForkPlanner
from tokenmill.kv.groups import MANAGERS
from tokenmill.kv.groups.base import Entry, GroupContext, HasKey, Hit
from tokenmill.kv.layout import CacheConfig, StateBlocks
from tokenmill.kv.offload import OffloadTier
from tokenmill.kv.request_cache import Fork, RequestCache
from tokenmill.kv.spec import BLOCK_SIZE

Span = tuple[RequestCache, int, int]
"""A request, and the start and end of its tokens in the step being scheduled."""


class Claim(NamedTuple):
    """Blocks that are held while a prompt's KV arrives from another engine."""

    held: list[int]
    """In the prompt's order, cached ones included."""
    lacking: list[tuple[bytes, int]]
    """Keys, each with the block to fill."""


class KVCacheManager:
    """A request goes through `add`, `find_hit` and `admit`; then for each step `allocate`, `mark_computed` and
    `state_blocks`; and last `free`. After a preemption it goes on from `find_hit`.
    """

    def __init__(
        self, config: CacheConfig, num_blocks: int, max_step_tokens: int, offload_tier: OffloadTier | None = None
    ) -> None:
        self.offload_tier = offload_tier
        self.pool = BlockPool(num_blocks, on_allocate=None if offload_tier is None else offload_tier.overwritten)
        self.pinned: Counter[int] = Counter()
        """Blocks that claims hold, which no preemption frees."""
        context = GroupContext(
            config=config, pool=self.pool, offload_tier=offload_tier, max_step_tokens=max_step_tokens
        )
        self._groups = [MANAGERS[type(group)](group, context) for group in config.groups]
        self._snapshot_groups = [group for group in self._groups if group.resumes_from_snapshots]
        self._num_tables = config.num_tables
        self._break_even_tokens = config.break_even_tokens
        self._forks = ForkPlanner(config) if config.break_even_tokens else None
        self._promised: dict[bytes, RequestCache] = {}
        """Keys of the blocks that waiting and running prefills are going to compute."""

    # Arrival

    def add(self, request: RequestCache, max_hit_tokens: int) -> None:
        """Notes how much of a new prompt is cached, or about to be."""
        limit = _max_hit_blocks(request, max_hit_tokens)
        hit = self._longest_hit(request, 0, limit, self._has)
        request.num_expected_tokens = hit.num_tokens
        request.num_matched_tokens = hit.num_matched_blocks * BLOCK_SIZE
        # An interactive prompt must not count on batch work, nor the other way round.
        if request.eviction_priority is EvictionPriority.BATCH:
            return

        num_shared = hit.num_blocks
        leader = None
        while num_shared < limit and request.key(num_shared) in self._promised:
            leader = self._promised[request.key(num_shared)]
            num_shared += 1
        if leader:
            leader.add_fork(num_shared * BLOCK_SIZE, Fork.SHARED)
            request.add_fork(num_shared * BLOCK_SIZE, Fork.SHARED)
        if leader and 2 * (num_shared - hit.num_blocks) >= limit - hit.num_blocks:
            request.leader = leader
            request.num_leader_tokens = num_shared * BLOCK_SIZE
        for index in range(num_shared, limit):
            self._promised[request.key(index)] = request

    def end_prefill(self, request: RequestCache, is_dropped: bool = False) -> None:
        """Withdraws what `add` promised, at the first token or on leaving before it."""
        request.leader = None
        request.is_dropped = is_dropped
        if request.root_key is None:
            return
        for index in range(request.num_prompt_tokens // BLOCK_SIZE):
            if self._promised.get(request.key(index)) is request:
                del self._promised[request.key(index)]

    # Admission

    def find_hit(self, request: RequestCache, max_hit_tokens: int) -> Hit:
        """In memory. It holds nothing, so it is good only until blocks are next allocated."""
        hit = self._longest_hit(request, 0, _max_hit_blocks(request, max_hit_tokens), self.pool.__contains__)
        if self._snapshot_groups and hit.num_blocks and not self.fits(request, hit):
            # A hit needs room for its snapshot too. Only a long one is worth waiting for, if that room can ever come.
            is_worth_waiting = hit.num_tokens > self._break_even_tokens and self.fits_beside(request, hit, others=())
            miss = Hit(num_blocks=0, num_matched_blocks=hit.num_matched_blocks)
            if not is_worth_waiting and self.fits(request, miss):
                return miss
        return hit

    def num_tokens_but_for_snapshot(self, request: RequestCache, max_hit_tokens: int) -> int:
        """How long its hit would be, from any tier, if it needed no snapshot. 0 for a model that has none."""
        if not self._snapshot_groups:
            return 0
        hit = self._longest_hit(request, 0, _max_hit_blocks(request, max_hit_tokens), self._has)
        return hit.num_matched_blocks * BLOCK_SIZE

    def fits(self, request: RequestCache, hit: Hit) -> bool:
        num_held = sum(self.pool.ref_count(block) > 0 for block in self._hit_blocks(request, hit))
        return self._num_blocks_needed(request, hit) - num_held <= self.pool.free

    def fits_beside(self, request: RequestCache, hit: Hit, others: Iterable[RequestCache]) -> bool:
        """Whether it would fit once all running requests but `others` had been preempted."""
        kept = set(self.pinned)
        for other in others:
            kept.update(self.held_blocks(other))
        num_shared = len(kept.intersection(self._hit_blocks(request, hit)))
        return len(kept) + self._num_blocks_needed(request, hit) - num_shared <= self.pool.size

    def admit(self, request: RequestCache, hit: Hit, max_hit_tokens: int) -> None:
        """Takes blocks for all known tokens at once, so a prefill is never started only to be dropped."""
        request.is_admitted = True
        request.block_tables = [[] for _ in range(self._num_tables)]
        request.first_changed_index = 0
        request.max_hit_blocks = _max_hit_blocks(request, max_hit_tokens)
        request.goal_blocks = None
        _move_to(request, hit.num_tokens)
        if self._forks and request.root_key is not None and not request.has_planned_forks:
            request.has_planned_forks = True
            # What it found on arrival includes the offload tier.
            self._forks.plan(
                request,
                num_hit_tokens=max(hit.num_tokens, request.num_expected_tokens),
                num_matched_tokens=max(hit.num_matched_blocks * BLOCK_SIZE, request.num_matched_tokens),
            )
        for group in self._groups:
            group.admit(request, hit)
        self.allocate(request, len(request.token_ids))

    def allocate(self, request: RequestCache, num_tokens: int) -> bool:
        """Returns whether the free blocks were enough: for all these tokens, or in a window for a step of them."""
        is_enough = all(group.allocate(request, num_tokens) for group in self._groups)
        request.num_slots = min(group.num_slots(request) for group in self._groups)
        return is_enough

    # Skipping tokens that were computed elsewhere: by another request since admission, or for an offload tier

    def look_ahead(self, request: RequestCache) -> None:
        """Decides how far to skip. Call it before each run of `loads_to_skip` and `skip`."""
        is_new = request.goal_blocks is None and self.offload_tier is not None
        if not is_new and not (self._snapshot_groups and self.can_compute(request)):
            return
        first = request.num_computed_tokens // BLOCK_SIZE
        request.goal_blocks = 0
        for group in self._snapshot_groups:
            group.share_progress_with(request)
        goal = self._longest_hit(request, first, request.max_hit_blocks, self._has).num_blocks
        if goal <= first or not all(group.reserve_goal(request, goal) for group in self._groups):
            return
        request.goal_blocks = goal
        if self.offload_tier is not None:
            keys = self._hit_keys(request, goal, first)
            self.offload_tier.expect([key for key in keys if key in self.offload_tier])

    def loads_to_skip(self, request: RequestCache) -> int | None:
        """How many blocks must be loaded to skip the next block of tokens. None if it cannot be skipped."""
        entries = self._entries_to_skip(request)
        if entries is None:
            return None
        absent = [entry.key for entry in entries if entry.key not in self.pool]
        return len(absent) if all(map(self._has, absent)) else None

    def skip(self, request: RequestCache) -> bool:
        """Moves the request to the end of its next block of tokens. False if a load failed."""
        index = request.num_computed_tokens // BLOCK_SIZE
        entries = self._entries_to_skip(request)
        assert entries is not None
        request.note_change(index)
        if not all(map(self._fill, entries)):
            return False
        _move_to(request, (index + 1) * BLOCK_SIZE)
        for group in self._groups:
            group.skipped(request, index)
        self.allocate(request, len(request.token_ids))
        return True

    def is_restoring(self, request: RequestCache) -> bool:
        """Whether it should not compute now, because it can skip further in the next step."""
        if self.offload_tier is not None and self.loads_to_skip(request):
            return True
        return any(group.awaits_step(request) for group in self._groups)

    def can_compute(self, request: RequestCache) -> bool:
        """If not, and it is not restoring either, it must be preempted."""
        has_slot = request.num_slots > request.num_computed_tokens
        return has_slot and all(group.can_compute(request) for group in self._groups)

    # Steps

    def begin_step(self) -> None:
        """Gives back what only earlier steps needed. Those must all have been submitted."""
        for group in self._groups:
            group.begin_step()

    def mark_computed(self, request: RequestCache, num_tokens: int) -> None:
        """Call it when tokens are scheduled, and for drafts only when they are accepted.

        Blocks are published before they are computed: a step stores all its KV before it attends, so a request
        admitted later in this very step can share them.
        """
        request.num_computed_tokens = num_tokens
        if num_tokens // BLOCK_SIZE == request.num_published_blocks or request.root_key is None:
            return
        filled = range(request.num_published_blocks, request.num_known_tokens // BLOCK_SIZE)
        for group in self._groups:
            group.publish(request, filled)
        request.num_published_blocks = filled.stop

    def state_blocks(self, request: RequestCache, start: int, end: int) -> StateBlocks | None:
        """Call it once for each chunk, drafts included, when the step has all else that it needs."""
        for group in self._snapshot_groups:
            return group.state_blocks(request, start, end)
        return None

    def abandon(self, spans: list[Span], running: Iterable[RequestCache]) -> set[RequestCache]:
        """Takes back a step that will not finish. Returns the requests that must be preempted for that."""
        spoiled = _unwritten_blocks(spans)
        for block in spoiled:
            self.pool.forget(block)
        broken = set()
        for request, start, _ in spans:
            _move_back(request, start)
            # The step may have failed before the runner took in its changes.
            request.note_change(0)
            for group in self._groups:
                if not group.abandon(request, start):
                    broken.add(request)
        for request in running:
            indices = [index for table in request.block_tables for index, block in enumerate(table) if block in spoiled]
            if indices:
                _move_back(request, min(indices) * BLOCK_SIZE)
                broken.add(request)
        return broken

    # Leaving

    def offload(self, request: RequestCache) -> None:
        """Only when all that counts as computed has been submitted: a tier's copies come after those steps."""
        if self.offload_tier is None or not request.is_offloaded:
            return
        computed = [each for group in self._groups for each in group.computed_blocks(request)]
        computed.sort(key=itemgetter(0))
        self.offload_tier.keep([(key, block) for _, key, block in computed])

    def free(self, request: RequestCache, scheduled: Iterable[Span] = ()) -> None:
        """While a step is being scheduled, `scheduled` is what it has so far."""
        for group in self._groups:
            group.finish(request)
        if self._forks and request.root_key is not None:
            self._forks.remember(request)
        if self.offload_tier is not None and _unwritten_blocks(scheduled).isdisjoint(self.held_blocks(request)):
            self.offload(request)
        blocks = [each for group in self._groups for each in group.free(request)]
        blocks.sort(key=itemgetter(0))
        blocks.reverse()

        # A prompt that mostly extends a reused prefix will probably be reused whole.
        num_reused_blocks = request.num_expected_tokens // BLOCK_SIZE
        if 2 * request.num_expected_tokens >= request.num_computed_tokens:
            self.pool.release([block for _, block in blocks], request.reuse_priority)
        else:
            self.pool.release([block for at, block in blocks if at >= num_reused_blocks], request.eviction_priority)
            self.pool.release([block for at, block in blocks if at < num_reused_blocks], request.reuse_priority)
        request.is_admitted = False
        request.block_tables = []
        request.num_slots = 0

    def held_blocks(self, request: RequestCache) -> list[int]:
        if not request.is_admitted:
            return []
        return [block for group in self._groups for block in group.held_blocks(request)]

    # Transfers from another engine

    def keys_to_skip(self, request: RequestCache, max_hit_tokens: int) -> list[bytes]:
        """Of all the blocks that it would take from a cache that had everything."""
        return self._hit_keys(request, _max_hit_blocks(request, max_hit_tokens))

    def claim(self, keys: list[bytes]) -> Claim | None:
        """None if too few blocks are free."""
        held = self.pool.hold(keys)
        if held is None:
            return None
        self.pinned.update(held)
        lacking = [(key, block) for key, block in zip(keys, held, strict=True) if key not in self.pool]
        return Claim(held=held, lacking=lacking)

    def settle(self, claim: Claim, num_filled: int) -> None:
        """The first `num_filled` of the lacking blocks become cached, and all are let go."""
        for key, block in claim.lacking[:num_filled]:
            self.pool.publish(block, key)
        self.pinned -= Counter(claim.held)
        self.pool.release(reversed(claim.held), EvictionPriority.CONTINUING)

    def _has(self, key: bytes) -> bool:
        return key in self.pool or (self.offload_tier is not None and key in self.offload_tier)

    def _longest_hit(self, request: RequestCache, first: int, limit: int, has: HasKey) -> Hit:
        """The longest that suits every group."""
        strict = [group for group in self._groups if not group.hits_end_anywhere]
        for group in self._groups:
            if group.hits_end_anywhere:
                limit = group.longest_hit(request, first, limit, has)
        num_matched_blocks = limit

        # One group's answer may be a place where another's hit cannot end.
        previous = None
        while limit != previous:
            previous = limit
            for group in strict:
                limit = group.longest_hit(request, first, limit, has)
        if len(strict) == len(self._groups):
            num_matched_blocks = limit
        return Hit(num_blocks=limit, num_matched_blocks=num_matched_blocks)

    def _hit_keys(self, request: RequestCache, num_blocks: int, first: int = 0) -> list[bytes]:
        keys = [each for group in self._groups for each in group.hit_keys(request, num_blocks)]
        keys.sort(key=itemgetter(0))
        return [key for index, key in keys if index >= first]

    def _hit_blocks(self, request: RequestCache, hit: Hit) -> list[int]:
        return [block for group in self._groups for block in group.hit_blocks(request, hit)]

    def _num_blocks_needed(self, request: RequestCache, hit: Hit) -> int:
        return sum(group.num_blocks_needed(request, hit) for group in self._groups)

    def _entries_to_skip(self, request: RequestCache) -> list[Entry] | None:
        index = request.num_computed_tokens // BLOCK_SIZE
        if index >= request.max_hit_blocks or request.num_slots <= request.num_computed_tokens:
            return None
        entries = []
        for group in self._groups:
            own = group.entries_to_skip(request, index)
            if own is None:
                return None
            entries += own
        return entries

    def _fill(self, entry: Entry) -> bool:
        """Swaps the entry's block for the cached one, or else loads into it."""
        own = entry.blocks[entry.position]
        cached = self.pool.find(entry.key)
        if cached is not None:
            self.pool.share([cached])
            self.pool.release([own], EvictionPriority.BATCH)
            entry.blocks[entry.position] = cached
            return True
        if self.offload_tier is None or not self.offload_tier.load(entry.key, own):
            return False
        self.pool.publish(own, entry.key)
        return True


def _max_hit_blocks(request: RequestCache, max_hit_tokens: int) -> int:
    return 0 if request.root_key is None else max_hit_tokens // BLOCK_SIZE


def _move_to(request: RequestCache, num_tokens: int) -> None:
    request.num_computed_tokens = num_tokens
    request.num_published_blocks = num_tokens // BLOCK_SIZE


def _move_back(request: RequestCache, num_tokens: int) -> None:
    request.num_computed_tokens = min(request.num_computed_tokens, num_tokens)
    request.num_published_blocks = min(request.num_published_blocks, num_tokens // BLOCK_SIZE)


def _unwritten_blocks(spans: Iterable[Span]) -> set[int]:
    """Those that the step being scheduled has published, and has yet to compute."""
    blocks = set()
    for request, start, end in spans:
        for table in request.block_tables:
            blocks.update(table[start // BLOCK_SIZE : end // BLOCK_SIZE])
    return blocks - {NULL_BLOCK}
