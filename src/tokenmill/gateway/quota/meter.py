"""What one attempt at a request has used: as its backend counts, or else as the gateway estimates."""

import itertools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tokenmill.gateway.parsed_request import ParsedRequest
from tokenmill.gateway.relay.reply_state import ReplyState
from tokenmill.gateway.routing.replica import Replica
from tokenmill.gateway.routing.table import Route
from tokenmill.protocol.metering import MAX_COUNT, Tokens

# A replica shows a meter to whoever has its id.
_ID_PREFIX = secrets.token_hex(12)
_id_numbers = itertools.count()
# More than prose has, so that a backend which sends one token an event is billed by its events.
_CHARACTERS_PER_TOKEN = 5
# Low, since nothing is known of the backend yet.
_DEFAULT_TOKENS_PER_SECOND = 10
# The time of a shorter reply is mostly its prompt's.
_MIN_TIMED_TOKENS = 16
# The weight of the newest reply in a backend's speed.
_SPEED_SMOOTHING = 0.1
# For a reply that only its duration is known of, if the request has no limit of its own.
_MAX_UNSEEN_TOKENS = 4096


class Used(msgspec.Struct, frozen=True, gc=False):
    tokens: Tokens
    is_estimate: bool


NOTHING = Used(Tokens(), is_estimate=False)


@dataclass(slots=True, eq=False)
class UsageMeter:
    route: Route
    replica: Replica
    """The one that is to answer, whose prices apply."""
    worker: Replica
    """The one that this attempt went to. It is another only for a prefill."""
    id: str | None = None
    """Only our own engine can be asked for a count."""
    sent_at: float = 0
    ended_at: float = 0
    has_failed: bool = False
    """Whether the backend refused or broke off. An attempt that the caller or a timeout ended has not failed."""
    reply_state: ReplyState | None = None
    reported: Tokens | None = None
    """The replica's latest answer about this meter, or the usage in a reply that has no `reply_state`."""
    is_report_final: bool = False

    def __post_init__(self) -> None:
        if self.worker.engine == "tokenmill":
            self.id = f"{_ID_PREFIX}{next(_id_numbers)}"

    def report(self, tokens: Tokens, is_final: bool) -> None:
        if not self.is_report_final:
            self.reported = tokens
            self.is_report_final = is_final

    @property
    def can_be_asked(self) -> bool:
        """Whether its replica knows more than the gateway does."""
        is_counted = self.is_report_final or (self.reply_state is not None and self.reply_state.is_count_final)
        return self.id is not None and bool(self.sent_at) and not is_counted

    def counted(self) -> Used | None:
        """None unless the backend has given its last word."""
        usage = None
        if self.reply_state and self.reply_state.is_count_final:
            usage = self.reply_state.counted
        # Some servers fill the usage with zeros, and no prompt is empty.
        if usage and usage.prompt_tokens:
            return Used(
                Tokens(prompt=usage.prompt_tokens, cached=usage.cached_tokens, output=usage.completion_tokens),
                is_estimate=False,
            )
        if self.reported is not None and self.is_report_final:
            return Used(self.reported, is_estimate=False)
        if self.sent_at:
            return None
        return NOTHING

    def estimated(self, parsed: ParsedRequest, estimate_prompt: Callable[[], int]) -> Used:
        known = self.reported or Tokens()
        prompt = known.prompt
        cached = known.cached
        output = known.output
        if self.reply_state:
            usage = self.reply_state.usage
            # Usage in the middle of a stream may be that of one prompt among several.
            if parsed.num_prompts == 1:
                prompt = max(prompt, usage.prompt_tokens)
                cached = max(cached, usage.cached_tokens)
            output = max(output, usage.completion_tokens)
            has_output_count = self.reply_state.is_count_final and usage.completion_tokens > 0
            if not self.reply_state.num_marked_tokens and not has_output_count:
                output = max(output, self.reply_state.num_characters // _CHARACTERS_PER_TOKEN)
        elif self.reported is None and not self.has_failed:
            output = self._unseen_output(parsed)
        # With no sign either way, a backend that has not failed is taken to have read the prompt.
        if not prompt and (output or (self.reported is None and not self.has_failed)):
            prompt = estimate_prompt()
            if self.route.context:
                prompt = min(prompt, self.route.context * parsed.num_prompts)
        # The caller's own numbers, such as `n`, go into an estimate, and the store must be able to add it up.
        tokens = Tokens(prompt=min(prompt, MAX_COUNT), cached=cached, output=min(output, MAX_COUNT))
        return Used(tokens, is_estimate=tokens.total > 0)

    def _unseen_output(self, parsed: ParsedRequest) -> int:
        """An unstreamed reply is taken to grow as fast as the backend's others did."""
        replica = self.replica
        if parsed.stream or not parsed.generates or self.worker is not replica or not replica.is_healthy:
            return 0
        seconds = (self.ended_at or time.monotonic()) - self.sent_at
        tokens = seconds * (replica.output_tokens_per_second or _DEFAULT_TOKENS_PER_SECOND)
        limit = min(parsed.max_tokens or _MAX_UNSEEN_TOKENS, self.route.context or MAX_COUNT)
        return int(min(tokens, limit)) * parsed.max_choices

    def learn_speed(self, reply_state: ReplyState) -> None:
        """From a whole reply. Its time includes queueing and the prompt, as that of an unseen reply does."""
        if reply_state.counted:
            num_tokens = reply_state.counted.completion_tokens // len(reply_state.finish_reasons)
        else:
            num_tokens = 0
        if num_tokens < _MIN_TIMED_TOKENS:
            return
        speed = num_tokens / max(self.ended_at - self.sent_at, 1e-3)
        previous = self.replica.output_tokens_per_second or speed
        self.replica.output_tokens_per_second = previous + _SPEED_SMOOTHING * (speed - previous)
