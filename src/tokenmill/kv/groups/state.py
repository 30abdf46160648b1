"""Recurrent state: fixed blocks for each running request, and snapshots where prompts fork.

A state cannot be cut back, so a hit needs a snapshot at exactly its end. The kernels write snapshots in passing, at
multiples of 16 tokens, into blocks that the pool lends and can take back, so snapshots never keep a request from
running. Those at forks then go into the prefix cache.

A reply's end cannot be foreseen, so each request also has a snapshot of its progress, which it overwrites as it goes
and publishes when it leaves. A state can have hundreds of blocks, and no decode step goes through them one by one.
"""

import sys
from dataclasses import dataclass, field

from tokenmill.kv.block_pool import EvictionPriority, Loan
from tokenmill.kv.groups.base import Entry, GroupContext, GroupManager, HasKey, Hit
from tokenmill.kv.layout import StateBlocks, StateGroup
from tokenmill.kv.request_cache import Fork, RequestCache, part_key
from tokenmill.kv.spec import BLOCK_SIZE

# A request waits a step for another's snapshot only if that saves this many tokens.
_MIN_TOKENS_TO_WAIT_FOR = 32
# A snapshot is large if it takes more memory than the keys and values of this many tokens.
_LARGE_SNAPSHOT_TOKENS = 64
# A snapshot every k tokens of an n-token reply costs n/k writes, and leaves the next turn k/2 tokens to recompute.
# Writing a large one takes about as long as prefilling a token, so k = sqrt(2n), which is 32 for 500 tokens.
_LARGE_DECODE_INTERVAL = 32
# A prefill's progress is wanted only if it is preempted or aborted, or by a request that takes turns with it.
_LARGE_PREFILL_INTERVAL = 256
# A tip is all but sure to be hit, so it is worth keeping for this share of what another snapshot must save.
_TIP_SHARE = 1 / 16


@dataclass(slots=True)
class _Snapshot:
    """One that is not in the prefix cache yet."""

    position: int
    loan: Loan


@dataclass(slots=True)
class _State:
    blocks: list[int] = field(default_factory=list)
    source: list[int] = field(default_factory=list)
    """The snapshot that its next chunk starts from, if not from its own blocks."""
    is_source_read: bool = False
    goal: list[int] = field(default_factory=list)
    """The snapshot that it is skipping towards."""
    is_skipping: bool = False
    pending: list[_Snapshot] = field(default_factory=list)
    """Written by the last step, or after tokens that are not known yet: drafts, or a pending token."""
    progress: _Snapshot | None = None
    published: set[int] = field(default_factory=set)
    """Positions of those that it put into the prefix cache, and that no request has hit since."""


class StateManager(GroupManager):
    resumes_from_snapshots = True

    def __init__(self, group: StateGroup, context: GroupContext) -> None:
        super().__init__(group, context)
        config = context.config
        self._num_state_blocks = group.num_state_blocks
        self._parts = range(config.num_tables, config.num_tables + group.num_snapshot_blocks)
        self._break_even_tokens = config.break_even_tokens
        is_large = BLOCK_SIZE * group.num_snapshot_blocks > _LARGE_SNAPSHOT_TOKENS * max(1, config.num_tables)
        self._decode_interval = _LARGE_DECODE_INTERVAL if is_large else BLOCK_SIZE
        self._prefill_interval = _LARGE_PREFILL_INTERVAL if is_large else BLOCK_SIZE
        self._states: dict[RequestCache, _State] = {}
        self._unsettled: dict[RequestCache, None] = {}
        """Requests that hold a snapshot for the last step, or have a pending one."""
        self._due: set[bytes] = set()
        """The keys at the forks that the step being scheduled will reach."""

    def longest_hit(self, request: RequestCache, first: int, limit: int, has: HasKey) -> int:
        for num_blocks in range(limit, first, -1):
            if all(has(request.key(num_blocks - 1, part)) for part in self._parts):
                return num_blocks
        return min(first, limit)

    def hit_keys(self, request: RequestCache, num_blocks: int) -> list[tuple[int, bytes]]:
        if not num_blocks:
            return []
        return [(num_blocks - 1, key) for key in self._keys(request.key(num_blocks - 1))]

    def num_blocks_needed(self, request: RequestCache, hit: Hit) -> int:
        if hit.num_blocks:
            return self._num_state_blocks + len(self._parts)
        return self._num_state_blocks

    def admit(self, request: RequestCache, hit: Hit) -> None:
        source = self.hit_blocks(request, hit)
        self._pool.share(source)
        self._states[request] = _State(source=source)
        if source:
            self._note_hit(request, hit.num_tokens)

    def allocate(self, request: RequestCache, num_tokens: int) -> bool:
        state = self._states[request]
        if not state.blocks:
            state.blocks = self._pool.allocate(self._num_state_blocks)
        return True

    def num_slots(self, request: RequestCache) -> int:
        return sys.maxsize

    def share_progress_with(self, request: RequestCache) -> None:
        reach = range(request.num_computed_tokens + 1, request.max_hit_blocks * BLOCK_SIZE + 1)
        for other, state in self._states.items():
            if state.progress is None or state.progress.position not in reach:
                continue
            position = state.progress.position
            if other.key_at(position) == request.key_at(position):
                self._publish_snapshot(other, state.progress, EvictionPriority.BATCH)
                state.progress = None

    def reserve_goal(self, request: RequestCache, num_blocks: int) -> bool:
        """The snapshot's blocks are taken first, since a request that has begun to skip cannot turn back."""
        state = self._states[request]
        self._release_goal(state)
        state.goal = self._pool.hold(self._keys(request.key(num_blocks - 1))) or []
        return bool(state.goal)

    def entries_to_skip(self, request: RequestCache, index: int) -> list[Entry] | None:
        state = self._states[request]
        if not state.goal or not request.goal_blocks:
            return None
        if index + 1 < request.goal_blocks:
            return []
        keys = self._keys(request.key(request.goal_blocks - 1))
        return [Entry(key, state.goal, position) for position, key in enumerate(keys)]

    def skipped(self, request: RequestCache, index: int) -> None:
        state = self._states[request]
        self._release_source(state)
        state.is_skipping = index + 1 != request.goal_blocks
        if not state.is_skipping:
            state.source = state.goal
            state.goal = []
            self._note_hit(request, request.num_computed_tokens)

    def can_compute(self, request: RequestCache) -> bool:
        return not self._states[request].is_skipping

    def awaits_step(self, request: RequestCache) -> bool:
        if not self._due:
            return False
        worth_waiting = range(
            request.num_computed_tokens + _MIN_TOKENS_TO_WAIT_FOR, request.max_hit_blocks * BLOCK_SIZE + 1
        )
        return any(request.key_at(position) in self._due for position in request.forks if position in worth_waiting)

    def begin_step(self) -> None:
        self._due.clear()
        for request in list(self._unsettled):
            self._settle(request)

    def publish(self, request: RequestCache, indices: range) -> None:
        for position in request.forks:
            if position // BLOCK_SIZE - 1 in indices:
                self._due.add(request.key_at(position))

    def state_blocks(self, request: RequestCache, start: int, end: int) -> StateBlocks:
        state = self._states[request]
        if state.goal:
            self._release_goal(state)
        if state.pending:
            # These followed drafts that were rejected.
            self._drop_pending(state, after=start)

        read = state.blocks if start else []
        if state.source:
            read = state.source
            state.is_source_read = True
            self._unsettled[request] = None
        if end // BLOCK_SIZE == start // BLOCK_SIZE or request.root_key is None:
            return StateBlocks(read=read, write=state.blocks)
        return StateBlocks(read=read, write=state.blocks, snapshots=self._start_snapshots(request, start, end))

    def abandon(self, request: RequestCache, start: int) -> bool:
        self._drop_pending(self._states[request], after=start)
        return False

    def held_blocks(self, request: RequestCache) -> list[int]:
        state = self._states[request]
        return state.blocks + state.source + state.goal

    def finish(self, request: RequestCache) -> None:
        self._settle(request)
        state = self._states[request]
        self._drop_pending(state, after=0)
        if state.progress:
            request.add_fork(state.progress.position, Fork.TIP)
            self._publish_snapshot(request, state.progress, EvictionPriority.BATCH)
            state.progress = None

    def computed_blocks(self, request: RequestCache) -> list[tuple[int, bytes, int]]:
        self._settle(request)
        computed = []
        for position in self._reached_forks(request):
            # A prefill engine is asked for the snapshot at the prompt's end, whatever that is worth.
            if request.forks[position] >= Fork.BOUNDARY or position == _aligned(request.num_prompt_tokens):
                key = request.key_at(position)
                blocks = zip(self._keys(key), self._find(key), strict=False)
                computed += [(position // BLOCK_SIZE - 1, part, block) for part, block in blocks]
        return computed

    def free(self, request: RequestCache) -> list[tuple[int, int]]:
        state = self._states[request]
        self._release_source(state)
        self._release_goal(state)
        self._pool.discard(state.blocks)

        kept = [position for position in self._reached_forks(request) if request.forks[position] > Fork.PASSED]
        if request.has_reached_tip:
            for key in set(request.superseded_keys).difference(map(request.key_at, kept)):
                self._pool.demote(self._find(key), EvictionPriority.BATCH)

        # Its snapshots now take their lasting priorities, and grow stale together with its other blocks.
        for position in reversed(kept):
            blocks = self._find(request.key_at(position))
            priority = self._priority(request, position)
            if position in state.published or request.forks[position] is Fork.BOUNDARY:
                self._pool.demote(blocks, priority)
            self._pool.share(blocks)
            self._pool.release(blocks, priority)
        del self._states[request]
        self._unsettled.pop(request, None)
        return []

    # Where snapshots go

    def _start_snapshots(self, request: RequestCache, start: int, end: int) -> list[tuple[int, list[int]]]:
        state = self._states[request]
        positions = self._snapshot_positions(request, start, end)
        started: list[tuple[int, list[int]]] = []
        for position in positions:
            fork = request.forks.get(position)
            if fork is not None and self._find(request.key_at(position)):
                continue
            # A guess must not crowd out a conversation that is going on.
            if fork is Fork.GUESS and self._pool.num_spare < (len(positions) - len(started)) * len(self._parts):
                continue
            # A snapshot after a draft must not overwrite the last one, since the draft may be rejected.
            is_certain = position <= len(request.token_ids)
            if is_certain and state.progress and state.progress.loan.blocks:
                loan: Loan | None = state.progress.loan
                state.progress = None
            else:
                loan = self._pool.borrow(len(self._parts))
            if loan:
                state.pending.append(_Snapshot(position=position, loan=loan))
                self._unsettled[request] = None
                started.append((position, loan.blocks))
        return started

    def _snapshot_positions(self, request: RequestCache, start: int, end: int) -> list[int]:
        """Each fork in a chunk, and its progress."""
        positions = {position for position, fork in request.forks.items() if fork is not Fork.PASSED}
        known_end = min(end, len(request.token_ids))
        # A hand-off needs the prompt's last whole block.
        prompt_end = _aligned(request.num_prompt_tokens)
        if known_end < prompt_end:
            progress = known_end // self._prefill_interval * self._prefill_interval
        else:
            progress = max(prompt_end, known_end // self._decode_interval * self._decode_interval)
        if not any(progress < position <= known_end for position in positions):
            positions.add(progress)
        # Any of a chunk's drafts may be the last to be accepted.
        positions.update(range(end // self._decode_interval * self._decode_interval, known_end, -self._decode_interval))
        return sorted(position for position in positions if start < position <= end)

    # What they are worth

    def _priority(self, request: RequestCache, position: int) -> EvictionPriority:
        """Its fork's, or the next lower if it saves fewer tokens for each byte than keys and values do."""
        fork = request.forks[position]
        priority = request.fork_priority(fork)
        num_saved_tokens = position - request.fork_before(position)
        num_tokens_to_pay = self._break_even_tokens
        if fork in (Fork.TIP, Fork.QUERY, Fork.SHARED):
            num_tokens_to_pay *= _TIP_SHARE
        return priority if num_saved_tokens >= num_tokens_to_pay else priority.lowered

    def _reached_forks(self, request: RequestCache) -> list[int]:
        return sorted(position for position in request.forks if position <= request.num_known_tokens)

    # From a step to the prefix cache

    def _settle(self, request: RequestCache) -> None:
        """Lets go of what the request held for steps that have been submitted."""
        state = self._states[request]
        if state.is_source_read:
            self._release_source(state)
        while state.pending and state.pending[0].position <= request.num_known_tokens:
            snapshot = state.pending.pop(0)
            if state.progress:
                self._pool.give_back(state.progress.loan)
                state.progress = None
            if snapshot.position in request.forks:
                # While it runs, its snapshots outlast those of conversations that have ended.
                self._publish_snapshot(request, snapshot, request.reuse_priority)
            else:
                state.progress = snapshot
        if not state.pending:
            self._unsettled.pop(request, None)

    def _publish_snapshot(self, request: RequestCache, snapshot: _Snapshot, priority: EvictionPriority) -> None:
        blocks = self._pool.keep(snapshot.loan)
        if not blocks:
            return
        key = request.key_at(snapshot.position)
        if not self._find(key):
            self._states[request].published.add(snapshot.position)
        for part, block in zip(self._keys(key), blocks, strict=True):
            self._pool.publish(block, part)
        self._pool.release(blocks, priority)

    def _drop_pending(self, state: _State, after: int) -> None:
        while state.pending and state.pending[-1].position > after:
            self._pool.give_back(state.pending.pop().loan)

    # Reading them

    def _note_hit(self, request: RequestCache, position: int) -> None:
        """The snapshot's writer, if it is still running, no longer decides alone what that is worth."""
        for other, state in self._states.items():
            if (
                other is not request
                and position in state.published
                and other.key_at(position) == request.key_at(position)
            ):
                state.published.remove(position)

    def _release_source(self, state: _State) -> None:
        self._pool.release(state.source, EvictionPriority.BATCH)
        state.source = []
        state.is_source_read = False

    def _release_goal(self, state: _State) -> None:
        self._pool.release(state.goal, EvictionPriority.BATCH)
        state.goal = []

    def _keys(self, key: bytes) -> list[bytes]:
        """Of the blocks of the snapshot after the tokens that `key` stands for."""
        return [part_key(key, part) for part in self._parts]

    def _find(self, key: bytes) -> list[int]:
        """A snapshot's blocks, if all are cached."""
        blocks = []
        for part in self._parts:
            block = self._pool.find(part_key(key, part))
            if block is None:
                return []
            blocks.append(block)
        return blocks


def _aligned(position: int) -> int:
    return position // BLOCK_SIZE * BLOCK_SIZE
