"""A request's body, read only as far as the gateway must: its fields stay as the client wrote them."""

import re
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw

from tokenmill.errors import InvalidRequestError
from tokenmill.protocol import form, handoff, resumption
from tokenmill.settings.fleet import Api
from tokenmill.settings.tasks import POOLED, ROUTES, Task

Value = TypeVar("Value")
Kind = Api | Literal["count_tokens", "tokenize", "detokenize"] | Task

PATHS: dict[Kind, str] = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "count_tokens": "/v1/messages/count_tokens",
    "tokenize": "/tokenize",
    "detokenize": "/detokenize",
    **{task: routes[0] for task, routes in ROUTES.items() if task != "generate"},
}
GENERATING = ("chat", "completions", "responses", "messages")
BYTES_A_TOKEN, _MEDIA_TOKENS, _WINDOW = 4, 1000, 2000
_ENCODED = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/\\]{4000,}')

_decode = msgspec.json.Decoder(dict[str, Raw]).decode
_PICTURE = re.compile(rb'"type": ?"(?:image|image_url|input_image|video_url)"')
_READ = ("model", "stream")
_WORDS = {str: "text", bool: "true or false", int: "a whole number", dict: "an object"}


def _json_fields(data: bytes) -> dict[str, Raw]:
    try:
        # Raw fields are not checked, and a backend that failed on such bytes would be ejected for it.
        if not data.isascii():
            data.decode()
        return _decode(data)
    except msgspec.ValidationError:
        raise InvalidRequestError("The body should be a JSON object.", code="invalid_json") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def _form_fields(data: bytes, content_type: str) -> dict[str, Raw]:
    """Only those that the gateway reads."""
    texts = {part.name: data[part.content][:4096] for part in form.parts(data, content_type) if part.name in _READ}
    fields = {"model": Raw(msgspec.json.encode(texts["model"].decode(errors="replace")))} if texts.get("model") else {}
    return fields | ({"stream": Raw(b"true")} if texts.get("stream", b"").lower() == b"true" else {})


class Asked:
    def __init__(self, kind: Kind, data: bytes, content_type: str = "") -> None:
        self.kind, self.data, self.generates = kind, data, kind in GENERATING
        self.is_piped = kind in ROUTES
        """Whether it is work for a model that is not a language model."""
        is_form = kind == "transcribe" or (kind == "video" and form.is_form(content_type))
        self.form_type = content_type if is_form else None
        self.fields = _form_fields(data, content_type) if is_form else _json_fields(data)
        for name in (resumption.FIELD, handoff.FIELD):
            if name in self.fields:
                raise InvalidRequestError("is for the gateway alone to send", name, "unsupported_parameter")
        self.model, self.salt = self.get("model", str), self.get("cache_salt", str)
        self.stream, self.priority = self.generates and bool(self.get("stream", bool)), self.get("priority", int)
        self.is_relayed = kind == "speak" or (kind in ("transcribe", "image") and bool(self.get("stream", bool)))
        """Whether its reply is passed on unread, as it comes."""
        if kind == "responses" and self.get("background", bool):
            raise InvalidRequestError(
                "is not supported, since no reply can be fetched later", "background", "unsupported_parameter"
            )
        self._n = self.get("n", int) or 1
        self.stream_options: dict[str, Any] = self.get("stream_options", dict) or {}

    def get(self, name: str, kind: type[Value]) -> Value | None:
        if (raw := self.fields.get(name)) is None:
            return None
        try:
            # No field that is read here is long, and decoding a hostile one could take many times its size.
            if len(raw) < 4096 and ((value := msgspec.json.decode(raw)) is None or type(value) is kind):
                return value
        except (ValueError, RecursionError):
            pass
        raise InvalidRequestError("is too long" if len(raw) >= 4096 else f"should be {_WORDS[kind]}", name)

    @property
    def shown(self) -> object:
        """The body as JSON, without a form's files."""
        if not self.form_type:
            return self.fields
        return {name: own for name, own in form.fields(self.data, self.form_type).items() if not isinstance(own, bytes)}

    @property
    def has_pictures(self) -> bool:
        return bool(_PICTURE.search(self.data))

    @property
    def choices(self) -> int:
        """How many the reply must have."""
        prompts = 1
        if self.kind == "completions" and re.match(rb'\[\s*["\[]', prompt := self.fields.get("prompt", b"")):
            prompts = len(msgspec.json.decode(prompt, type=list[Raw]))
        return max(1, self._n) * prompts

    @property
    def prompt_tokens(self) -> int:
        """A guess, in which an image or a file does not count by its size."""
        size = len(self.data) if self.generates or self.kind in POOLED else 0
        # Such a run fills at least one of these windows, and looking for a space is far quicker than for the run.
        is_prose = all(self.data.find(b" ", at, at + _WINDOW) >= 0 for at in range(0, size - _WINDOW, _WINDOW))
        for run in () if is_prose else _ENCODED.finditer(self.data):
            size -= run.end() - run.start() - _MEDIA_TOKENS * BYTES_A_TOKEN
        return size // BYTES_A_TOKEN
