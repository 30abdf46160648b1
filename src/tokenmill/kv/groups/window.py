"""Sliding-window attention: blocks are given back as the window passes, and a hit needs only its last window."""

from tokenmill.kv.block_pool import EvictionPriority
from tokenmill.kv.block_tables import NULL_BLOCK
from tokenmill.kv.groups.base import Entry, GroupContext, GroupManager, HasKey, Hit
from tokenmill.kv.layout import WindowGroup
from tokenmill.kv.request_cache import Fork, RequestCache
from tokenmill.kv.spec import BLOCK_SIZE, blocks_for

# The next turn may differ from this far before a prompt's end, where a template opens the reply.
_REWRITTEN_TOKENS = 64


class WindowManager(GroupManager):
    def __init__(self, group: WindowGroup, context: GroupContext) -> None:
        super().__init__(group, context)
        self._offload_tier = context.offload_tier
        self._max_step_tokens = context.max_step_tokens
        self._window = group.window
        self._first_block = group.first_block
        self._first_held: dict[RequestCache, int] = {}
        """For each running request, the index before which it has given its blocks back."""

    def longest_hit(self, request: RequestCache, first: int, limit: int, has: HasKey) -> int:
        index = limit
        while limit > first and index > self._first_block(limit * BLOCK_SIZE):
            index -= 1
            if not all(has(request.key(index, table)) for table in self._tables):
                limit = index
        return limit

    def hit_keys(self, request: RequestCache, num_blocks: int) -> list[tuple[int, bytes]]:
        return [(index, request.key(index, table)) for index in self._window_at(num_blocks) for table in self._tables]

    def num_blocks_needed(self, request: RequestCache, hit: Hit) -> int:
        end = self._allocation_end(len(request.token_ids), hit.num_tokens)
        return len(self._tables) * (end - self._first_block(hit.num_tokens))

    def admit(self, request: RequestCache, hit: Hit) -> None:
        window = self._window_at(hit.num_blocks)
        self._share(request, window)
        self._first_held[request] = window.start

    def allocate(self, request: RequestCache, num_tokens: int) -> bool:
        return self._extend(request, self._allocation_end(num_tokens, request.num_computed_tokens))

    def num_slots(self, request: RequestCache) -> int:
        return len(request.block_tables[self._tables.start]) * BLOCK_SIZE

    def entries_to_skip(self, request: RequestCache, index: int) -> list[Entry] | None:
        if self._is_before_goal_window(request, index):
            return []
        return super().entries_to_skip(request, index)

    def skipped(self, request: RequestCache, index: int) -> None:
        if self._is_before_goal_window(request, index):
            self._release_before(request, index + 1)
        else:
            self._release_before(request, self._first_block(request.num_computed_tokens))

    def can_compute(self, request: RequestCache) -> bool:
        return self._first_held[request] <= self._first_block(request.num_computed_tokens)

    def begin_step(self) -> None:
        """Windows slide only now, since a step still reads from where it began."""
        reach = self._window + BLOCK_SIZE - 1
        for request, first in self._first_held.items():
            if request.num_computed_tokens >= first * BLOCK_SIZE + reach:
                end = self._first_block(request.num_computed_tokens)
                self._offload_passed(request, range(first, end))
                self._release_before(request, end)

    def finish(self, request: RequestCache) -> None:
        if request.has_reached_tip and request.root_key is not None:
            request.add_fork(request.num_known_tokens, Fork.TIP)

    def free(self, request: RequestCache) -> list[tuple[int, int]]:
        self._release_before(request, self._first_block(request.num_computed_tokens))
        if request.is_next_turn and request.has_reached_tip:
            self._review_passed_windows(request)
        del self._first_held[request]
        return super().free(request)

    def _window_at(self, num_blocks: int) -> range:
        return range(self._first_block(num_blocks * BLOCK_SIZE), num_blocks)

    def _is_before_goal_window(self, request: RequestCache, index: int) -> bool:
        return index < self._window_at(request.goal_blocks or 0).start

    def _allocation_end(self, num_tokens: int, num_computed_tokens: int) -> int:
        """One step ahead. A whole window is taken from the start, so that a prefill's needs do not grow as it goes."""
        return blocks_for(min(num_tokens, max(num_computed_tokens, self._window - 1) + self._max_step_tokens))

    def _offload_passed(self, request: RequestCache, indices: range) -> None:
        if self._offload_tier is None or not request.is_offloaded:
            return
        worth_keeping = [index for index in indices if self._priority(request, index) is not EvictionPriority.BATCH]
        chain = [
            (request.key(index, table), request.block_tables[table][index])
            for index in worth_keeping
            for table in self._tables
        ]
        self._offload_tier.keep(chain)

    def _release_before(self, request: RequestCache, end: int) -> None:
        tables = request.block_tables[self._tables.start : self._tables.stop]
        for index in range(self._first_held[request], end):
            self._pool.release([table[index] for table in tables], self._priority(request, index))
            for table in tables:
                table[index] = NULL_BLOCK
            self._first_held[request] = index + 1

    def _priority(self, request: RequestCache, index: int) -> EvictionPriority:
        """A prefix can be resumed only where its window is cached, so that is kept where prompts fork."""
        start = index * BLOCK_SIZE
        forks = [fork for position, fork in request.forks.items() if index in self._window_at(position // BLOCK_SIZE)]
        prompt_end = request.num_prompt_tokens
        if self._first_block(prompt_end - _REWRITTEN_TOKENS) <= index and start < prompt_end:
            forks.append(Fork.TIP)
        return max(map(request.fork_priority, forks), default=EvictionPriority.BATCH)

    def _review_passed_windows(self, request: RequestCache) -> None:
        """Refreshes the windows at a conversation's earlier forks, and lets those of the turn before go first."""
        indices: set[int] = set()
        for position in request.forks:
            first = self._first_block(position - _REWRITTEN_TOKENS)
            indices.update(range(first, min(position // BLOCK_SIZE, self._first_held[request])))
        for index in sorted(indices, reverse=True):
            found = (self._pool.find(request.key(index, table)) for table in self._tables)
            blocks = [block for block in found if block is not None]
            priority = self._priority(request, index)
            if priority < request.reuse_priority:
                self._pool.demote(blocks, priority)
            else:
                self._pool.share(blocks)
                self._pool.release(blocks, priority)
