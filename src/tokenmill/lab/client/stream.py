"""Reads a reply's server-sent events, and decides whether it was whole."""

import asyncio
import json
import re
from collections.abc import Callable
from time import perf_counter

import aiohttp
import msgspec

from tokenmill.lab.client.reply import Ask, Reply, StreamError

Take = Callable[[Reply, bytes, float], None]

_LONGEST_EVENT = 16 << 20
_FAILED_ENDS = ("error", "abort", "aborted", "cancelled")


def error_text(body: bytes) -> str:
    """The message in an error's body, on one line that is safe to print."""
    text: object = body.decode(errors="replace")
    try:
        text = json.loads(str(text))
        for key in ("error", "message", "detail"):
            text = text[key] if isinstance(text, dict) and text.get(key) else text
    except (ValueError, RecursionError):
        pass
    return printable(str(text))


def printable(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+", " ", text).strip()


async def read_stream(content: aiohttp.StreamReader, ask: Ask, reply: Reply, take: Take) -> None:
    """Sets the reply's outcome, unless it raises."""
    rest = pending = b""
    while not reply.done:
        data = await content.readany()
        now = perf_counter()
        *lines, rest = (rest + (data or b"\n\n")).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                if line.startswith(b"error:"):
                    raise StreamError(line[6:])
                # At the end of the body, an event that does not parse was cut.
                if pending and data and not line.strip():
                    raise StreamError(b"an event is not JSON: " + pending)
                continue
            if line[5:].strip() == b"[DONE]":
                reply.done = True
                break
            try:
                take(reply, pending + line[5:], now)
                pending = b""
            except msgspec.ValidationError as error:
                raise StreamError(f"an event is not in this API's form: {error}".encode()) from None
            except (ValueError, RecursionError):
                # An event may go on in the next line.
                pending += line[5:].strip()
            if ask.cancel_after and reply.tokens >= ask.cancel_after and not reply.finish_reason:
                reply.outcome, reply.ended = "cancelled", now
                return
            if ask.read_rate:
                await asyncio.sleep(1 / ask.read_rate)
                now = perf_counter()
        if len(rest) + len(pending) > _LONGEST_EVENT:
            raise StreamError(b"an event has no end")
        if not data:
            break
    reply.ended = now
    _judge(ask, reply, broken=bool(pending))


def _judge(ask: Ask, reply: Reply, broken: bool) -> None:
    if reply.finish_reason in _FAILED_ENDS:
        raise StreamError(f"the reply ended with {reply.finish_reason}".encode())
    # A proxy may close a broken stream politely, so [DONE] alone proves nothing.
    if broken or not (reply.finish_reason or (reply.done and reply.tokens >= ask.max_tokens)):
        reply.outcome = "cut"
        reply.error = "the stream ended with no finish reason" if reply.times else "the reply had no stream of tokens"
    elif not reply.tokens:
        raise StreamError(b"the reply had no token")
    else:
        reply.outcome = "ok"
        # Tokens with no text, such as an end token alone, are seen only when the reply ends.
        reply.times = reply.times or [reply.ended]
