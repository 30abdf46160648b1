"""Where later prompts are likely to part from a request's tokens.

A hit can end only where there is a snapshot of recurrent state, and where a sliding window's blocks are still cached.
Either takes as much memory as thousands of tokens of full attention, so both are kept only at these forks.
"""

from collections import OrderedDict
from dataclasses import dataclass

from tokenmill.kv.layout import CacheConfig
from tokenmill.kv.request_cache import Fork, RequestCache
from tokenmill.kv.spec import BLOCK_SIZE

# However many messages a prompt has, about this many boundaries are kept at most.
_MAX_BOUNDARIES = 32
# A fork that is nearer than this to the hit before it is served well enough by that hit.
_MIN_FORK_GAIN_TOKENS = 32
# Prompts that share a long text differ in what follows it. These are guesses at the length of that part.
_GUESSED_SUFFIX_TOKENS = (2048, 512, 128)
_MIN_GUESS_GAIN_TOKENS = 256
_MAX_REMEMBERED_TURNS = 4096


@dataclass(frozen=True, slots=True)
class _Turn:
    """What a finished request leaves for the next turn of its conversation."""

    forks: dict[int, Fork]
    tip_keys: list[bytes]


class ForkPlanner:
    def __init__(self, config: CacheConfig) -> None:
        self._break_even_tokens = config.break_even_tokens
        self._turns: OrderedDict[bytes, _Turn] = OrderedDict()
        """By the keys of the blocks where a next turn may go on. The oldest is first."""

    def plan(self, request: RequestCache, num_hit_tokens: int, num_matched_tokens: int) -> None:
        """Fills in a request's forks, when it is first admitted."""
        previous_turn = self._take_previous_turn(request)
        if previous_turn:
            self._inherit(request, *previous_turn)
        elif num_matched_tokens - num_hit_tokens >= _MIN_FORK_GAIN_TOKENS:
            request.add_fork(num_matched_tokens, Fork.SHARED)
        else:
            request.add_fork(num_hit_tokens, Fork.SHARED)

        turn_start = _turn_start(request)
        request.add_fork(turn_start, Fork.QUERY if request.ends_with_query else Fork.TIP)
        if request.message_boundaries:
            request.add_fork(min(request.message_boundaries[0], turn_start), Fork.SYSTEM)
        else:
            request.add_fork(request.num_prompt_tokens, Fork.TIP)
        self._add_boundaries(request, num_hit_tokens)
        if not previous_turn:
            _add_guesses(request, num_hit_tokens)

    def remember(self, request: RequestCache) -> None:
        """Call it when a request leaves, once its last tip is among its forks."""
        if not request.has_reached_tip:
            return
        forks = {
            position: fork
            for position, fork in request.forks.items()
            if fork >= Fork.BOUNDARY and position <= request.num_known_tokens
        }
        tips = [position for position, fork in forks.items() if fork in (Fork.TIP, Fork.QUERY)]
        turn = _Turn(forks=forks, tip_keys=[request.key_at(position) for position in tips])
        for key in turn.tip_keys:
            self._turns[key] = turn
            self._turns.move_to_end(key)
        while len(self._turns) > _MAX_REMEMBERED_TURNS:
            self._turns.popitem(last=False)

    def _take_previous_turn(self, request: RequestCache) -> tuple[_Turn, int] | None:
        """With the last of its tips that this prompt has. A second prompt that goes on from there finds a fork."""
        for index in reversed(range(request.num_prompt_tokens // BLOCK_SIZE)):
            turn = self._turns.get(request.key(index))
            if turn is None:
                continue
            for key in turn.tip_keys:
                if self._turns.get(key) is turn:
                    del self._turns[key]
            return turn, (index + 1) * BLOCK_SIZE
        return None

    def _inherit(self, request: RequestCache, turn: _Turn, num_shared_tokens: int) -> None:
        request.is_next_turn = True
        request.superseded_keys = turn.tip_keys
        last_kept = 0
        for position, fork in sorted(turn.forks.items()):
            if position > num_shared_tokens:
                break
            is_superseded = fork is Fork.TIP or (fork is Fork.QUERY and request.ends_with_query)
            if is_superseded:
                fork = Fork.BOUNDARY if position - last_kept >= self._min_gap_tokens(request) else Fork.PASSED
            request.add_fork(position, fork)
            if fork is not Fork.PASSED:
                last_kept = position

    def _add_boundaries(self, request: RequestCache, num_hit_tokens: int) -> None:
        """Those that it is going to compute, and that are far enough apart to pay for their memory."""
        for boundary in request.message_boundaries:
            position = boundary // BLOCK_SIZE * BLOCK_SIZE
            is_ahead = num_hit_tokens < position < request.num_prompt_tokens
            if is_ahead and position - request.fork_before(position) >= self._min_gap_tokens(request):
                request.add_fork(position, Fork.BOUNDARY)

    def _min_gap_tokens(self, request: RequestCache) -> float:
        return max(self._break_even_tokens, request.num_prompt_tokens / _MAX_BOUNDARIES)


def _turn_start(request: RequestCache) -> int:
    # The same prompt, sent again, must still compute its last token.
    last_position = request.num_prompt_tokens - 1
    if request.message_boundaries:
        return min(request.message_boundaries[-1], last_position)
    return last_position


def _add_guesses(request: RequestCache, num_hit_tokens: int) -> None:
    for num_suffix_tokens in _GUESSED_SUFFIX_TOKENS:
        position = request.num_prompt_tokens - num_suffix_tokens
        gain = position - max(num_hit_tokens, request.fork_before(position + 1))
        if gain >= max(_MIN_GUESS_GAIN_TOKENS, num_suffix_tokens):
            request.add_fork(position, Fork.GUESS)
