"""A request's body, read only as far as the gateway must: its fields stay as the client wrote them."""

import asyncio
import codecs
import re
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol import form, handoff, json_limits, resumption
from tokenmill.protocol.body import whole_if_exact
from tokenmill.protocol.fields import chat, pooling
from tokenmill.settings.fleet import Api
from tokenmill.settings.tasks import POOLED, ROUTES, SCORE, Task

Value = TypeVar("Value")
RequestKind = Api | Literal["count_tokens", "tokenize", "detokenize", "tokenizer_info", "score"] | Task

PATHS: dict[RequestKind, str] = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "count_tokens": "/v1/messages/count_tokens",
    "tokenize": "/tokenize",
    "detokenize": "/detokenize",
    "tokenizer_info": "/tokenizer_info",
    "score": SCORE,
    **{task: routes[0] for task, routes in ROUTES.items() if task != "generate"},
}
GENERATING = ("chat", "completions", "responses", "messages")
BYTES_PER_TOKEN = 4
_MEDIA_WINDOW_BYTES = 2000
MAX_TOKENS_NAMES: dict[RequestKind, tuple[str, ...]] = {
    "chat": ("max_completion_tokens", "max_tokens"),
    "completions": ("max_tokens",),
    "messages": ("max_tokens",),
    "responses": ("max_output_tokens",),
}
# Only some backends read these, so they may raise an estimate but never lower one.
_OTHER_MAX_TOKENS_NAMES = chat.CHAT.spellings_of("max_tokens")
_OTHER_CHOICES_NAMES = chat.CHAT.spellings_of("n")
_COUNT = re.compile(rb"([1-9]\d*)(?:\.0+)?")
_PROMPT_LISTS: dict[RequestKind, tuple[str, ...]] = {
    "completions": ("prompt",),
    "embed": ("input",),
    "classify": ("input",),
    "rerank": ("documents",),
    "score": ("documents", *pooling.SCORE.spellings_of("documents")),
}
_REPEATED_TEXTS: dict[RequestKind, tuple[str, ...]] = {
    "completions": ("suffix",),
    "rerank": ("query",),
    "score": ("queries", *pooling.SCORE.spellings_of("queries")),
}
_LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[{]')
_IMAGE_PART = re.compile(rb'"type": ?"(?:image|image_url|input_image|video_url)"')
_MAX_FIELD_BYTES = 4096
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", dict: "an object"}


def _is_form(kind: RequestKind, content_type: str) -> bool:
    return kind == "transcribe" or (kind == "video" and form.is_form(content_type))


async def parse_request(kind: RequestKind, data: bytes, content_type: str) -> "ParsedRequest":
    """A large body is checked in slices before it is decoded, and other requests get a turn between them."""
    num_values = None
    if not _is_form(kind, content_type):
        for count in json_limits.check_value_count(data):
            num_values = count
            await asyncio.sleep(0)
        if not data.isascii():
            await _check_utf8(data)
    return ParsedRequest(kind, data, content_type, num_values)


async def _check_utf8(data: bytes) -> None:
    """Raw fields are not checked, and a backend that failed on such bytes would be ejected for it."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    for start in range(0, len(data), json_limits.SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        end = start + json_limits.SLICE_BYTES
        try:
            decoder.decode(data[start:end], final=end >= len(data))
        except UnicodeError as error:
            raise InvalidRequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def _json_fields(data: bytes) -> dict[str, Raw]:
    try:
        return json_limits.raw_fields(data)
    except msgspec.ValidationError:
        raise InvalidRequestError("The body should be a JSON object.", code="invalid_json") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def _form_fields(data: bytes, content_type: str) -> dict[str, Raw]:
    """Only those that the gateway reads, as JSON."""
    fields = {}
    for part in form.parts(data, content_type):
        text = bytes(part.content[:_MAX_FIELD_BYTES])
        if part.name == "model" and text:
            fields["model"] = Raw(msgspec.json.encode(text.decode(errors="replace")))
        elif part.name == "stream" and text.lower() == b"true":
            fields["stream"] = Raw(b"true")
    return fields


def _count_texts(texts: Raw | bytes) -> int:
    if not texts or not _LIST_OF_PROMPTS.match(texts):
        return 1
    return len(msgspec.json.decode(texts, type=list[Raw]))


class ParsedRequest:
    def __init__(self, kind: RequestKind, data: bytes, content_type: str = "", num_values: int | None = None) -> None:
        self._num_values = num_values
        self.kind = kind
        self.data = data
        self.generates = kind in GENERATING
        self.is_pipeline_task = kind in ROUTES or kind == "score"
        """Whether it is work for a model that is not a language model."""
        self.has_prompt = self.generates or kind in (*POOLED, "score")
        """Whether its body is text that a model reads as tokens."""
        is_form = _is_form(kind, content_type)
        self.form_type = content_type if is_form else None
        if is_form:
            self.fields = _form_fields(data, content_type)
        else:
            self.fields = _json_fields(data)
        for name in (resumption.FIELD, handoff.FIELD):
            if name in self.fields:
                raise InvalidRequestError("is for the gateway alone to send", name, "unsupported_parameter")
        self.model = self.get("model", str)
        self.salt = self.get("cache_salt", str)
        self.stream = self.generates and bool(self.get("stream", bool))
        self.priority = self.get("priority", int)
        self.is_relayed = kind == "speak" or (kind in ("transcribe", "image") and bool(self.get("stream", bool)))
        """Whether its reply is passed on unread, as it comes."""
        if kind == "responses" and self.get("background", bool):
            raise InvalidRequestError(
                "is not supported, since no reply can be fetched later", "background", "unsupported_parameter"
            )
        if kind in _PROMPT_LISTS:
            self.num_prompts = _count_texts(self.prompts)
        else:
            self.num_prompts = 1
        self.choices = max(1, self.get("n", int) or 1) * self.num_prompts
        """How many the reply must have."""
        self.stream_options: dict[str, Any] = self.get("stream_options", dict) or {}

    def get(self, name: str, kind: type[Value]) -> Value | None:
        raw = self.fields.get(name)
        if raw is None:
            return None
        # No field that is read here is long, and decoding a hostile one could take many times its size.
        if len(raw) >= _MAX_FIELD_BYTES:
            raise InvalidRequestError("is too long", name)
        try:
            value = whole_if_exact(msgspec.json.decode(raw))
            if value is None or type(value) is kind:
                return value
        except (ValueError, RecursionError):
            pass
        raise InvalidRequestError(f"should be {_TYPE_NAMES[kind]}", name)

    @property
    def without_files(self) -> object:
        """The body as JSON, without a form's files."""
        if not self.form_type:
            return self.fields
        return {name: own for name, own in form.fields(self.data, self.form_type).items() if not isinstance(own, bytes)}

    @property
    def has_images(self) -> bool:
        return bool(_IMAGE_PART.search(self.data))

    @property
    def prompts(self) -> Raw | bytes:
        """The field that may hold several, on a route that has one."""
        return self._longest(_PROMPT_LISTS.get(self.kind, ()))

    @property
    def repeated_bytes(self) -> int:
        """A reranker reads a lone query again with each document, and a model a suffix with each prompt."""
        repeated = self._longest(_REPEATED_TEXTS.get(self.kind, ()))
        if _count_texts(repeated) > 1:
            return 0
        return len(repeated) * (self.num_prompts - 1)

    def _longest(self, names: tuple[str, ...]) -> Raw | bytes:
        return max((self.fields[name] for name in names if name in self.fields), key=len, default=b"")

    @property
    def max_choices(self) -> int:
        """Whichever name for `n` the backend reads."""
        counts = [self.get(name, int) or 1 for name in _OTHER_CHOICES_NAMES]
        return max(self.choices, max(counts) * self.num_prompts)

    @property
    def num_values(self) -> int:
        """At most."""
        if self._num_values is None:
            return json_limits.count_punctuation(self.data)
        return self._num_values

    @property
    def max_tokens(self) -> int | None:
        """For each choice. Backends differ in which name wins, and in what they make of other values than counts."""
        own_names = MAX_TOKENS_NAMES.get(self.kind, ())
        limits = {}
        for name in (*own_names, *_OTHER_MAX_TOKENS_NAMES):
            if name in self.fields:
                text = bytes(memoryview(self.fields[name])[:16])
                count = _COUNT.fullmatch(text)
                if count:
                    limits[name] = int(count[1])
                elif text != b"null":
                    return None
        if not limits.keys() & own_names:
            return None
        return max(limits.values())

    @property
    def may_have_media(self) -> bool:
        """An encoded file fills at least one of these windows, and looking for a space is quicker than parsing."""
        starts = range(0, len(self.data) - _MEDIA_WINDOW_BYTES, _MEDIA_WINDOW_BYTES)
        return any(self.data.find(b" ", start, start + _MEDIA_WINDOW_BYTES) < 0 for start in starts)
