"""What is sent to one replica: the client's own body where it speaks that API, with the gateway's few changes."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec

from tokenmill.errors import InvalidRequestError
from tokenmill.gateway.call import GatewayCall
from tokenmill.gateway.identity.caller import ANONYMOUS
from tokenmill.gateway.parsed_request import MAX_TOKENS_NAMES, PATHS, ParsedRequest, RequestKind
from tokenmill.gateway.quota.meter import UsageMeter
from tokenmill.gateway.relay.translate import READERS, Translation
from tokenmill.gateway.routing.replica import HOSTED, Replica
from tokenmill.protocol import form, metering, resumption
from tokenmill.protocol.ollama.requests import Conversion
from tokenmill.protocol.request import ReplyContext, ReplyWriter
from tokenmill.protocol.responses_turn import Turn
from tokenmill.settings.fleet import Api, Engine

# No other header of the client's goes on, so neither its credential nor a forged identity can.
_FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta", "traceparent", "tracestate")
_TARGETS: tuple[RequestKind, ...] = ("chat", "messages")
# They change no reply, and a hosted API refuses what it does not know.
_OUR_HINTS = ("include_timeline", "priority", "cache_salt")
# What a request in Ollama's API is converted to, though it only asks for what such an API does or refuses anyway.
_NOT_FOR_HOSTED = ("chat_template_kwargs", "truncate_prompt_tokens")
# Rewriting a body takes far more time and memory than passing it on. Beyond these it would delay other streams.
_HEAVY_BYTES = 256 << 10
_HEAVY_VALUES = 4096
# A rewritten body is also held as text, at up to four bytes a character, and as an object for each value.
_PARSED_TEXT_COPIES = 4
_PARSED_VALUE_BYTES = 256
_RENAMING_ENGINES = ("sglang", "llama.cpp")
_encode = msgspec.json.Encoder().encode


def apis_for(kind: RequestKind, replica: Replica, isolates_tenants: bool) -> list[RequestKind]:
    """Those in which a request of that kind may be sent, best first."""
    if kind not in READERS:
        if not replica.supports(kind):
            return []
        return [kind]
    # Its other APIs drop the field that keeps tenants apart.
    if isolates_tenants and replica.engine == "llama.cpp":
        if not replica.supports("chat"):
            return []
        return ["chat"]
    return list(filter(replica.supports, dict.fromkeys((kind, *_TARGETS))))


class Rewrite(NamedTuple):
    """What it takes to decode a whole body and write it anew."""

    is_heavy: bool
    held_bytes: int


def rewrite_for(parsed: ParsedRequest, kind: RequestKind, engine: Engine) -> Rewrite | None:
    """None if the body is passed on with its fields as they are."""
    is_translated = kind != parsed.kind
    if not is_translated and not _renames_thoughts(parsed, engine):
        return None
    return rewrite_of(len(parsed.data), parsed.num_values, is_translated)


def rewrite_of(size: int, num_values: int, is_translated: bool = True) -> Rewrite:
    return Rewrite(
        is_heavy=size > _HEAVY_BYTES or num_values > _HEAVY_VALUES,
        held_bytes=_PARSED_TEXT_COPIES * size * is_translated + _PARSED_VALUE_BYTES * num_values,
    )


def _renames_thoughts(parsed: ParsedRequest, engine: Engine) -> bool:
    return parsed.kind == "chat" and engine in _RENAMING_ENGINES and b'"reasoning"' in parsed.data


class UpstreamRequest:
    def __init__(
        self, call: GatewayCall, replica: Replica, model: str, kind: RequestKind, isolates_tenants: bool
    ) -> None:
        self.kind = kind
        self.api = cast(Api, kind)
        self._call = call
        self._replica = replica
        self.writer: ReplyWriter | None = None
        """For a translation."""
        self.read_logprobs: Callable[[bytes], None] | None = None
        """Gives `writer` those of an event or a whole reply, which the usual reader skips."""
        self.turn: Turn | None = None
        """For a reply that is passed through, if the response store must see it."""
        self.hides_usage = False
        self.ignored: list[str] = []
        parsed = call.parsed
        engine = replica.engine
        self._engine = engine
        self._is_hosted = engine in HOSTED
        self._fields: dict[str, Any] = dict(parsed.fields)
        turn = call.turn if call.turn and call.turn.changes_response else None
        if kind != parsed.kind:
            translation = Translation(parsed, self.api, engine)
            self._fields = translation.fields
            self.ignored = translation.ignored
            context = ReplyContext(request_id=call.id, model=model, fingerprint=engine, pieces={})
            if turn:
                context = replace(context, request_id=turn.request_id, stamp=turn.stamp)
            self.writer = translation.request.writer(context)
        elif engine != "tokenmill":
            hints = _OUR_HINTS if self._is_hosted else _OUR_HINTS[:1]
            self.ignored = [name for name in hints if self._fields.pop(name, None) is not None]
        if call.conversion:
            self._adapt_conversion(call.conversion, model)
        if call.turn:
            self.ignored += call.turn.ignored
        if kind == "responses":
            self.turn = turn
            # OpenAI takes a thought back only if it has stored it, or if the client has asked for it encrypted.
            if not (engine == "openai" and turn and turn.is_stored):
                self._set("store", False)
        # Its reasoning models refuse the older name.
        if kind == "chat" and engine == "openai":
            limit = self._fields.pop("max_tokens", None)
            if limit is not None:
                self._fields.setdefault("max_completion_tokens", limit)
        if kind in ("chat", "completions"):
            self.choices = parsed.choices
        else:
            self.choices = 1
        if kind == parsed.kind and _renames_thoughts(parsed, engine):
            self._rename_thoughts()
        if parsed.stream and kind in ("chat", "completions"):
            options = {} if self.writer else parsed.stream_options
            self.hides_usage = not options.get("include_usage")
            self._set("stream_options", options | {"include_usage": True})
        if isolates_tenants and not self._is_hosted and not parsed.is_pipeline_task:
            self._set_tenant()
        takes_priority = engine == "tokenmill" or "priority" in self._fields
        if parsed.generates and takes_priority and call.priority != (parsed.priority or 0):
            self._set("priority", call.priority)
        self._set("model", model)
        self._model = model

    def _set(self, name: str, value: object) -> None:
        """Last, so that it also wins where a backend reads names in any case."""
        self._fields.pop(name, None)
        self._fields[name] = value

    def lower_max_tokens(self, max_tokens: int) -> None:
        names = MAX_TOKENS_NAMES.get(self.kind, ())
        given = [name for name in names if name in self._fields]
        for name in given or names[-1:]:
            self._set(name, max_tokens)

    def _adapt_conversion(self, conversion: Conversion, model: str) -> None:
        """The client spoke Ollama's API, and so could not choose the fields that this engine knows."""
        self.ignored = [conversion.field_names.get(name, name) for name in (*conversion.ignored, *self.ignored)]
        if self._is_hosted:
            for name in _NOT_FOR_HOSTED:
                if self._fields.pop(name, None) is not None:
                    self.ignored.append(conversion.field_names.get(name, name))
        if self._engine == "llama.cpp" and "repetition_penalty" in self._fields:
            self._set("repeat_penalty", self._fields.pop("repetition_penalty"))
        if self._call.parsed.generates:
            context = ReplyContext(request_id=self._call.id, model=model, fingerprint=self._engine, pieces={})
            writer = conversion.writer(context)
            self.writer = writer
            if conversion.num_alternatives is not None:
                self.read_logprobs = partial(writer.read_logprobs, num_alternatives=conversion.num_alternatives)

    def _rename_thoughts(self) -> None:
        """These engines know a replayed thought by its older name only."""
        raw = self._fields.get("messages")
        if raw is None:
            return
        try:
            messages = msgspec.json.decode(raw, type=list[dict[str, msgspec.Raw]])
        except (ValueError, RecursionError) as error:
            raise InvalidRequestError(f"should be a list of objects: {error}", "messages") from None
        for index, message in enumerate(messages):
            if "reasoning" in message:
                messages[index] = {"reasoning_content": message["reasoning"]} | message
        self._fields["messages"] = messages

    def _set_tenant(self) -> None:
        salt = self._call.caller.salt
        request_salt = self._call.parsed.salt
        # It has no salt, so the only way to keep tenants apart is to reuse nothing.
        if self._engine == "llama.cpp":
            self._set("cache_prompt", False)
        elif self.kind != "detokenize":
            if request_salt:
                salt = hashlib.sha256(f"{salt}{request_salt!a}".encode()).hexdigest()[:32]
            self._set("cache_salt", salt)

    def request(
        self,
        meter: UsageMeter,
        trace_headers: dict[str, str] | None,
        added_fields: Mapping[str, object],
        added_headers: Mapping[str, str] = {},
    ) -> bytes:
        """The bytes to send."""
        call = self._call
        given = self._call.request.headers
        headers = {
            name: given[name] for name in _FORWARDED_HEADERS if name in given and not (self.writer and name[0] == "a")
        }
        headers["x-request-id"] = call.backend_id
        if call.caller is not ANONYMOUS and not self._is_hosted:
            headers["x-tokenmill-caller"] = call.caller.header
        if meter.id:
            headers[metering.HEADER] = meter.id
        if call.parsed.stream and self._engine == "tokenmill":
            headers[resumption.HEADER] = resumption.VERSION
        form_type = call.parsed.form_type
        if self.kind == "tokenizer_info":
            body = None
        elif form_type:
            body, headers["content-type"] = form.with_field(call.parsed.data, form_type, "model", self._model)
        else:
            body = _encode({**self._fields, **added_fields} if added_fields else self._fields)
        return self._replica.request(PATHS[self.kind], body, {**headers, **added_headers, **(trace_headers or {})})
