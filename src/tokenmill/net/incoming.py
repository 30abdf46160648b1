"""Reads what every listener needs from a request: its id, its credentials, its origin and its body."""

import asyncio
import re
import time
import zlib
from collections.abc import Callable, Iterable

from aiohttp import hdrs, web

from tokenmill.errors import InvalidRequestError

_REQUEST_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_NOT_A_NAME = re.compile(r"[^][A-Za-z0-9_.$-]")
# No page can get its own name to stand for one of these.
_FIXED_HOST = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?", re.IGNORECASE)
_MIN_BYTES_PER_SECOND = 1 << 16
_ZLIB_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
# About a millisecond of inflating.
_INFLATED_BYTES_PER_TURN = 256 << 10
TRUNCATED_HEADER = "X-Tokenmill-Truncated-Inputs"
_EXPOSED = (
    "X-Request-Id, Request-Id, Retry-After, X-Should-Retry, X-Tokenmill-Ignored-Fields, X-Tokenmill-Model, "
    "X-Tokenmill-Backend, X-Tokenmill-Fallback, X-Tokenmill-Attempts, X-Tokenmill-Caller, Server-Timing, "
    f"X-Tokenmill-Weights, {TRUNCATED_HEADER}"
)


def given_id(request: web.BaseRequest) -> str | None:
    given = request.headers.get("X-Request-Id")
    if given and _REQUEST_ID.fullmatch(given):
        return given
    return None


def wants_anthropic(request: web.BaseRequest) -> bool:
    path = request.path
    return path.startswith("/v1/messages") or (path.startswith("/v1/models") and "anthropic-version" in request.headers)


def routed_method(request: web.BaseRequest) -> str:
    """A route that takes GET also takes HEAD."""
    if request.method == "HEAD":
        return "GET"
    return request.method


def wrong_method(allowed: Iterable[str]) -> InvalidRequestError:
    return InvalidRequestError(f"This route takes {' or '.join(allowed)}.", code="method_not_allowed")


def field_names(fields: list[str]) -> list[str]:
    """Callers' own words, made fit for a header."""
    fields = fields[:32]
    # Proxies limit the size of headers, so the names share 2 KiB.
    max_length = 2048 // max(len(fields), 8)
    return [_NOT_A_NAME.sub("?", name[:max_length]) for name in fields]


def credentials(request: web.BaseRequest) -> list[str]:
    """Anthropic's clients may send both headers."""
    scheme, _, key = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    return [each.strip() for each in (key * (scheme.lower() == "bearer"), request.headers.get("X-Api-Key")) if each]


def is_own_page(request: web.BaseRequest, origin: str, needs_credentials: bool) -> bool:
    """Where anyone may call, a name proves nothing: a hostile page can point its own at this machine."""
    host = request.headers.get(hdrs.HOST, "")
    return origin.partition("://")[2] == host and (needs_credentials or bool(_FIXED_HOST.fullmatch(host)))


def foreign_origin(origin: str, setting: str) -> InvalidRequestError:
    """Refused outright: a page can send a POST that needs no preflight, and the work would still be done."""
    reason = f"Pages from {origin[:200]!a} may not call this server; see {setting}."
    return InvalidRequestError(reason, code="origin_not_allowed")


def cors_headers(origin: str) -> dict[str, str]:
    return {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": _EXPOSED}


def preflight_headers(request: web.BaseRequest) -> dict[str, str]:
    asked = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    return {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": "600",
    }


async def read_body(
    request: web.BaseRequest,
    arrived: float,
    limit: int,
    timeout: float,
    hold: Callable[[int], None],
    settings: tuple[str, str],
) -> bytes:
    """Inflated, if it was compressed. `hold` hears how many bytes are held, and may raise.

    `settings` name the limit and the timeout.
    """
    encoding = request.headers.get(hdrs.CONTENT_ENCODING, "").lower()
    if encoding in ("br", "zstd"):
        reason = f"Content-Encoding: {encoding} is not supported. Send gzip, deflate or a plain body."
        raise InvalidRequestError(reason, code="invalid_json")
    content = request.content
    pieces: list[bytes] = []
    size = 0
    try:
        while True:
            known_size = max(size, request.content_length or 0)
            if known_size > limit:
                raise _too_large(known_size, limit, settings[0])
            data = content.read_nowait()
            if not data and not content.at_eof():
                # A body holds memory, so it must not trickle in for ever.
                due = arrived + timeout + size / _MIN_BYTES_PER_SECOND
                async with asyncio.timeout(min(timeout, due - time.monotonic())):
                    data = await content.readany()
            if not data:
                break
            size += len(data)
            if size <= limit:
                hold(size)
                pieces.append(data)

    except TimeoutError:
        raise InvalidRequestError(f"The body came too slowly ({settings[1]}).", code="body_timeout") from None
    except web.RequestPayloadError:
        raise _broken_encoding() from None
    if encoding in _ZLIB_WINDOW_BITS:
        pieces = await _inflate(pieces, _ZLIB_WINDOW_BITS[encoding], limit, hold, settings[0])
    return b"".join(pieces)


async def _inflate(
    compressed: list[bytes], window_bits: int, limit: int, hold: Callable[[int], None], setting: str
) -> list[bytes]:
    """Other requests get a turn after each slice, and nothing past the limit is inflated."""
    inflater = zlib.decompressobj(window_bits)
    compressed_size = sum(map(len, compressed))
    pieces: list[bytes] = []
    size = 0
    for data in compressed:
        is_drained = False
        while not is_drained:
            try:
                piece = inflater.decompress(data, _INFLATED_BYTES_PER_TURN)
            except zlib.error:
                raise _broken_encoding() from None
            if inflater.unused_data:
                raise _broken_encoding()
            size += len(piece)
            if size > limit:
                raise _too_large(size, limit, setting)
            hold(max(size, compressed_size))
            pieces.append(piece)
            data = inflater.unconsumed_tail
            is_drained = len(piece) < _INFLATED_BYTES_PER_TURN
            await asyncio.sleep(0)
    if not inflater.eof:
        raise _broken_encoding()
    hold(size)
    return pieces


def _too_large(size: int, limit: int, setting: str) -> InvalidRequestError:
    reason = f"The body has {size:,} bytes or more, but the limit is {limit:,} ({setting})."
    return InvalidRequestError(reason, code="body_too_large")


def _broken_encoding() -> InvalidRequestError:
    return InvalidRequestError("The body's encoding is broken.", code="invalid_json")
