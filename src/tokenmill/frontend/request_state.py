"""What the frontend keeps for one API request while the engine works on it."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.backends.step import SampledToken
from tokenmill.errors import TokenmillError
from tokenmill.frontend.input_processor import ProcessedRequest
from tokenmill.results import Delta, Timings, Usage
from tokenmill.telemetry.timeline import Timeline, summarize

# A delta takes several times the memory of its token, so a backlog of more than this many is merged.
_MAX_UNMERGED_DELTAS = 32
_MAX_TOKENS_PER_DELTA = 32


@dataclass(frozen=True)
class PrefillResult:
    """What a prefill engine made of a prompt."""

    first_tokens: list[SampledToken]
    """One for each choice."""
    num_cached_tokens: int


class RequestState:
    """A request has `n` choices for each prompt, indexed in that order. Each is one request in the engine.

    The output processor adds deltas and calls `on_change`. The request's owner takes them.
    """

    def __init__(
        self, prompts: Sequence[ProcessedRequest], arrival_time: float, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.prompts = prompts
        self.params = prompts[0].params
        self.on_change = on_change
        self.timelines = [
            Timeline(
                arrived=arrival_time,
                prompt_tokens=len(prompt.engine_request.prompt_token_ids),
                max_tokens=prompt.engine_request.max_tokens,
            )
            for prompt in prompts
            for _ in prompt.engine_request.seeds
        ]
        self.unfinished_ids: set[int] = set()
        """The engine's ids of the choices that are still running."""
        self.deltas: list[Delta] = []
        self.replayed_deltas: list[Delta] = []
        """For a resumed stream, those that the client already has."""
        self.first_choice_token_ids = array("I")
        self.prefill_result: PrefillResult | None = None
        self.error: TokenmillError | None = None
        self._last_delta: dict[int, Delta] = {}
        """By choice, the newest delta in a backlog."""

    def add(self, delta: Delta) -> None:
        if delta.index == 0:
            self.first_choice_token_ids.extend(delta.token_ids)
        if len(self.deltas) >= _MAX_UNMERGED_DELTAS:
            last = self._last_delta.get(delta.index)
            if last and _can_merge(last, delta):
                _merge(last, delta)
                return
            self._last_delta[delta.index] = delta
        self.deltas.append(delta)

    def take(self) -> list[Delta]:
        deltas = self.deltas
        self.deltas = []
        if self._last_delta:
            self._last_delta.clear()
        return deltas

    @property
    def has_started(self) -> bool:
        """A request that has started is never shed."""
        return self.timelines[0].scheduled is not None or bool(self.replayed_deltas)

    @property
    def timeline(self) -> Timings:
        return summarize(self.timelines, self.params.n)

    @property
    def num_scheduled_prompt_tokens(self) -> int:
        """Those of the prompts that the engine has begun on, each counted once."""
        num_tokens = 0
        for start in range(0, len(self.timelines), self.params.n):
            choices = self.timelines[start : start + self.params.n]
            if any(choice.scheduled for choice in choices):
                num_tokens += choices[0].prompt_tokens
        return num_tokens

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        first_choices = self.timelines[:: self.params.n]
        return Usage(
            prompt_tokens=sum(timeline.prompt_tokens for timeline in first_choices),
            cached_tokens=sum(min(timeline.cached_tokens, timeline.prompt_tokens) for timeline in first_choices),
            completion_tokens=sum(timeline.output_tokens for timeline in self.timelines),
            reasoning_tokens=sum(timeline.quality.reasoning_tokens for timeline in self.timelines),
        )


def _can_merge(last: Delta, delta: Delta) -> bool:
    """A delta holds only one of text, reasoning and a tool call."""
    if len(last.token_ids) >= _MAX_TOKENS_PER_DELTA:
        return False
    if delta.tool_call:
        return last.tool_call is not None and last.tool_call.state == "open"
    if delta.text and (last.reasoning or last.tool_call):
        return False
    return not (delta.reasoning and last.text)


def _merge(last: Delta, delta: Delta) -> None:
    last.text += delta.text
    last.reasoning += delta.reasoning
    if last.tool_call and delta.tool_call:
        last.tool_call.arguments += delta.tool_call.arguments
        last.tool_call.state = delta.tool_call.state
    last.token_ids += delta.token_ids
    last.logprobs += delta.logprobs
    last.finish_reason = delta.finish_reason
    last.stop_reason = delta.stop_reason
    last.fills_context = delta.fills_context
