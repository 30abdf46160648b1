"""Turns one choice's tokens into deltas of text, reasoning and tool calls, and applies stop strings."""

import hashlib
import itertools
from collections.abc import Iterable

from tokenmill.backends.step import SampledToken
from tokenmill.frontend.input_processor import ProcessedRequest
from tokenmill.results import Delta, FinishReason, PromptDetails, TokenLogprob, ToolCallDelta
from tokenmill.scheduler.output import EngineOutput
from tokenmill.telemetry.timeline import ReplyFlags
from tokenmill.text import gemma, harmony
from tokenmill.text.decoding import IncrementalDecoder, StopStrings
from tokenmill.text.reply import Event, ReplyParser, ReplyPart, ReplyShape
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools.formats import GEMMA4

# A character has at most four bytes, so this many tokens hold any that a prompt leaves unfinished.
_PRIMING_TOKENS = 4


def _only_tokens_are_markers(shape: ReplyShape, tokenizer: Tokenizer) -> bool:
    """In Harmony and Gemma 4, text that spells a marker is only text. But a grammar lets the model write either."""
    markers: tuple[str, ...]
    if shape.constrained:
        return False
    if shape.in_harmony:
        markers = harmony.MARKERS
    elif shape.thought == gemma.THOUGHT and shape.format in (None, GEMMA4):
        markers = gemma.MARKERS
        # A strict tool's grammar has quote tokens.
        if any(tool.strict for tool in shape.tools.values()):
            return False
    else:
        return False
    return all(tokenizer.added_id(marker) is not None for marker in markers)


class Detokenizer:
    """The private methods that return a bool say whether they ended the choice."""

    def __init__(self, index: int, prompt: ProcessedRequest, tokenizer: Tokenizer, quality: ReplyFlags) -> None:
        params = prompt.params
        shape = prompt.reply_shape
        prompt_token_ids = prompt.engine_request.prompt_token_ids
        self._index = index
        self._prompt = prompt
        self._params = params
        self._quality = quality
        self._decoder = IncrementalDecoder(tokenizer, prompt.marker_token_ids)
        self._skip_special = params.skip_special_tokens
        self._parser = ReplyParser(shape) if shape.thought or shape.format else None
        self._stop_strings = StopStrings(params.stop, params.include_stop_str_in_output)
        self._escapes_markers = _only_tokens_are_markers(shape, tokenizer)
        self._is_plain_text = not (
            self._parser or self._escapes_markers or params.stop or params.echo or params.logprobs is not None
        )

        self._deltas: list[Delta] = []
        self._tool_call: ToolCallDelta | None = None
        self._num_output_tokens = 0
        self._num_answer_tokens = 0
        """Tokens of text and tool calls, which later reasoning must not count as its own."""
        self._text_offset = 0

        self._is_first_delta = True
        self._prompt_logprobs: list[SampledToken] = []
        self._num_missing_prompt_logprobs = 0
        if prompt.engine_request.sampling.prompt_logprobs is not None:
            self._num_missing_prompt_logprobs = len(prompt_token_ids) - 1

        # A continuation keeps its first space, while an assistant's turn starts a text of its own.
        if prompt.continues_prompt and not params.echo:
            for token_id in prompt_token_ids[-_PRIMING_TOKENS:]:
                self._decoder.add(token_id, self._skip_special)

    def update(self, output: EngineOutput) -> list[Delta]:
        """The first delta has the output's tokens, and the last says whether the choice has ended."""
        sampled = output.sampled
        # The usual decode step. The weights have just flushed the CPU's caches, so each call saved counts.
        if self._is_plain_text and len(sampled) == 1 and not output.finish_reason and self._quality.visible:
            token_id = sampled[0][0]
            self._num_output_tokens += 1
            text = self._decoder.add(token_id, self._skip_special)
            return [Delta(self._index, text, [token_id], [])]

        if self._num_missing_prompt_logprobs:
            num_taken = min(len(sampled), self._num_missing_prompt_logprobs)
            self._prompt_logprobs += sampled[:num_taken]
            self._num_missing_prompt_logprobs -= num_taken
            sampled = sampled[num_taken:]
        if not sampled and not output.finish_reason:
            return []

        first = self._empty_delta()
        self._deltas = [first]
        if self._is_first_delta:
            self._add_prompt(first)
        for count, (token_id, logprob, top) in enumerate(sampled, 1):
            self._num_output_tokens += 1
            first.token_ids.append(token_id)
            if self._params.logprobs is not None:
                first.logprobs.append(
                    TokenLogprob(token_id=token_id, logprob=logprob, top=top, offset=self._text_offset)
                )
            is_stop_token = output.finish_reason == "stop" and count == len(sampled)
            if is_stop_token and not self._params.include_stop_str_in_output:
                break
            text = self._decoder.add(token_id, self._skip_special)
            if self._escapes_markers and token_id not in self._prompt.marker_token_ids:
                text = harmony.disarm(text)
            if self._add(text):
                return self._deltas

        if output.finish_reason in ("stop", "length"):
            self._flush(output.finish_reason)
        last = self._deltas[-1]
        if output.finish_reason == "stop" and sampled[-1][0] in self._params.stop_token_ids:
            last.stop_reason = last.stop_reason or sampled[-1][0]
        return self._deltas

    def time_out(self) -> list[Delta]:
        self._deltas = [self._empty_delta()]
        self._flush("timeout")
        return self._deltas

    def _add(self, text: str) -> bool:
        self._text_offset += len(text)
        parser = self._parser
        if not parser:
            return self._add_text(text)
        was_thinking = parser.thinking
        events = parser.feed(text)
        if was_thinking or parser.thinking:
            self._quality.reasoning_tokens = self._num_output_tokens - self._num_answer_tokens
        elif self._quality.visible:
            self._num_answer_tokens += 1
        return self._add_events(events)

    def _add_events(self, events: list[Event]) -> bool:
        assert self._parser is not None
        self._quality.unparsed_calls = self._parser.unparsed
        for part, parsed in events:
            text = harmony.restore(parsed) if self._escapes_markers else parsed
            has_ended = False
            if part is ReplyPart.THOUGHT:
                self._delta_for(part).reasoning += text
            elif part is ReplyPart.TEXT:
                has_ended = self._add_text(text)
            elif part is ReplyPart.CALL:
                self._start_tool_call(name=text)
            else:
                has_ended = self._add_arguments(part, text)
            if has_ended:
                return True
        return False

    def _add_text(self, text: str) -> bool:
        """Stop strings apply here alone, since one in reasoning or a tool call would leave no answer."""
        stop_string = None
        if self._params.stop:
            may_stop = self._num_output_tokens >= self._params.min_tokens
            text, stop_string = self._stop_strings.add(text, active=may_stop)
        self._emit_text(text)
        if stop_string is None:
            return False
        self._end("stop")
        self._deltas[-1].stop_reason = stop_string
        return True

    def _emit_text(self, text: str) -> None:
        if not text:
            return
        self._delta_for(ReplyPart.TEXT).text += text
        if not text.isspace():
            self._quality.visible = True

    def _start_tool_call(self, name: str) -> None:
        self._emit_text(self._stop_strings.flush())
        index = self._tool_call.index + 1 if self._tool_call else 0
        # Derived from the nonce, so that a resumed stream gives its calls the same ids.
        digest = hashlib.blake2b(f"{self._prompt.nonce},{self._index},{index}".encode(), digest_size=12)
        self._tool_call = ToolCallDelta(index=index, id=f"call_{digest.hexdigest()}", name=name, arguments="")
        self._quality.visible = True
        self._add_arguments(ReplyPart.CALL, "")

    def _add_arguments(self, part: ReplyPart, text: str) -> bool:
        call = self._tool_call
        assert call is not None
        delta = self._delta_for(ReplyPart.CALL)
        if not delta.tool_call:
            delta.tool_call = ToolCallDelta(index=call.index, id=call.id, name=call.name, arguments="")
        delta.tool_call.arguments += text
        if part is ReplyPart.CUT:
            delta.tool_call.state = "cut"
        elif part is ReplyPart.MALFORMED:
            delta.tool_call.state = "malformed"
        elif part is ReplyPart.FINISHED:
            delta.tool_call.state = "finished"
            self._quality.tool_calls += 1
            if not self._prompt.parallel_tool_calls and not self._prompt.reply_shape.constrained:
                self._end("stop")
                return True
        return False

    def _delta_for(self, part: ReplyPart) -> Delta:
        """The last delta if it holds this kind of part or none yet, and else a new one."""
        last = self._deltas[-1]
        if last.tool_call:
            fits = part is ReplyPart.CALL and last.tool_call.state == "open"
        elif last.reasoning:
            fits = part is ReplyPart.THOUGHT
        else:
            fits = part is ReplyPart.TEXT or not last.text
        if not fits:
            self._deltas.append(self._empty_delta())
        return self._deltas[-1]

    def _empty_delta(self) -> Delta:
        # Keywords would cost a dictionary for every token.
        return Delta(self._index, "", [], [])

    def _flush(self, reason: FinishReason) -> None:
        """Emits what the decoder, the parser and the stop strings hold back, and ends the choice."""
        tail = self._decoder.flush()
        if tail and self._add(tail):
            return
        if self._parser and self._add_events(self._parser.finish(reason != "stop")):
            return
        self._emit_text(self._stop_strings.flush())
        self._end(reason)

    def _end(self, reason: FinishReason) -> None:
        if reason == "stop" and self._quality.tool_calls:
            reason = "tool_calls"
        self._deltas[-1].finish_reason = reason
        self._deltas[-1].fills_context = reason == "length" and self._prompt.is_limited_by_context

    def _add_prompt(self, delta: Delta) -> None:
        params = self._params
        token_ids = self._prompt.engine_request.prompt_token_ids
        if params.echo:
            self._echo(delta)
        if params.prompt_logprobs is not None:
            logprobs = self._scored_prompt(params.prompt_logprobs, offsets=[0] * len(token_ids))
            delta.prompt = PromptDetails(token_ids=token_ids, logprobs=logprobs)
        elif params.return_token_ids:
            delta.prompt = PromptDetails(token_ids=token_ids, logprobs=None)
        self._is_first_delta = False
        self._prompt_logprobs = []

    def _scored_prompt(self, num_alternatives: int, offsets: Iterable[int]) -> list[TokenLogprob]:
        first_token_id = self._prompt.engine_request.prompt_token_ids[0]
        scored = [(first_token_id, None, []), *self._prompt_logprobs]
        return [
            TokenLogprob(token_id=token_id, logprob=logprob, top=top[:num_alternatives], offset=max(0, offset))
            for (token_id, logprob, top), offset in zip(scored, offsets, strict=True)
        ]

    def _echo(self, delta: Delta) -> None:
        token_ids = self._prompt.engine_request.prompt_token_ids
        pieces = [self._decoder.add(token_id, skip_special=False) for token_id in token_ids]
        decoded = "".join(pieces)
        # The caller's own text comes back as it was, without what the tokenizer put in front of it.
        delta.text = self._prompt.echo_text or decoded
        if self._params.logprobs is not None:
            offsets = itertools.accumulate(map(len, pieces[:-1]), initial=len(delta.text) - len(decoded))
            delta.logprobs += self._scored_prompt(self._params.logprobs, offsets)
        self._text_offset = len(delta.text)
