"""An OpenAI-style endpoint with set timing, light enough to outrun any client. It notes when it really wrote.

The reply's first token comes after --first-ms and each other after --gap-ms. With a gap of 0 each event is still
its own write, and streams take turns. GET /truth gives what happened to each request, by its X-Request-Id.
"""

import argparse
import asyncio
import itertools
import json
import re
from time import perf_counter

import uvloop

TRUTH: dict[str, dict[str, float]] = {}
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\nX-Request-Id: %s\r\n\r\n"
)
NUMBERS = itertools.count()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(delta: dict[str, str], finish: str | None = None, **more: object) -> bytes:
    choices = [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]
    body = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "mock", "choices": choices}
    return chunk(b"data: %s\n\n" % json.dumps(body | more).encode())


TOKEN = event({"content": " word"})


class Connection(asyncio.Protocol):
    open = peak = 0

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.buffer, self.paused = options, b"", False

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.loop = transport, asyncio.get_running_loop()

    def pause_writing(self) -> None:
        self.paused = True

    def resume_writing(self) -> None:
        self.paused = False

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        head, found, body = self.buffer.partition(b"\r\n\r\n")
        size = re.search(rb"(?i)content-length: (\d+)", head)
        if not found or len(body) < int(size[1] if size else 0):
            return
        self.buffer = b""
        if head.startswith(b"POST"):
            self.begin(perf_counter(), json.loads(body))
            return
        truth = {"peak": Connection.peak, "requests": TRUTH}
        text = json.dumps(truth if b"/truth" in head else {"object": "list", "data": [{"id": "mock"}]}).encode()
        self.transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(text), text)
        )

    def begin(self, now: float, request: dict) -> None:
        self.arrived, self.sent, self.name = now, 0, str(next(NUMBERS))
        self.tokens = request.get("max_tokens") or request["max_completion_tokens"]
        Connection.open += 1
        Connection.peak = max(Connection.peak, Connection.open)
        self.transport.write(STREAM_HEAD % self.name.encode() + event({"role": "assistant"}))
        self.wait()

    def wait(self) -> None:
        left = self.arrived + (self.options.first_ms + self.sent * self.options.gap_ms) / 1000 - perf_counter()
        self.loop.call_later(max(left, 0.001 * self.paused), self.write)

    def write(self) -> None:
        if self.transport.is_closing():
            Connection.open -= 1
            return
        if not self.paused:
            now, self.sent = perf_counter(), self.sent + 1
            if self.sent == 1:
                self.first = now
            if self.sent == self.tokens:
                self.end(now)
                return
            self.transport.write(TOKEN)
        self.wait()

    def end(self, now: float) -> None:
        usage = {"prompt_tokens": 16, "completion_tokens": self.tokens, "total_tokens": 16 + self.tokens}
        self.transport.write(TOKEN + event({}, "length", usage=usage) + chunk(b"data: [DONE]\n\n") + chunk(b""))
        Connection.open -= 1
        if self.tokens > 1:
            seconds = {"ttft_ms": self.first - self.arrived, "e2e_ms": now - self.arrived}
            seconds["tpot_ms"] = (now - self.first) / (self.tokens - 1)
            TRUTH[self.name] = {name: 1000 * value for name, value in seconds.items()}


async def main(options: argparse.Namespace) -> None:
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(options), "127.0.0.1", options.port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--first-ms", type=float, default=0)
    parser.add_argument("--gap-ms", type=float, default=0)
    uvloop.run(main(parser.parse_args()))
