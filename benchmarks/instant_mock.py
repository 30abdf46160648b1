"""A chat server that costs next to nothing, so that what is in front of it can be measured.

A prompt with @slow gets 100 tokens 50 ms apart, with @hold a token a second, with @refuse a 400, and with @cut a
stream that breaks.
"""

import argparse
import asyncio
import json

import httptools
import uvloop

USAGE = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}
HEAD = {"id": "chatcmpl-1", "created": 1, "model": "mock"}


def response(status: str, body: object) -> bytes:
    data = json.dumps(body).encode()
    return b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (
        status.encode(),
        len(data),
        data,
    )


def chunk(*events: object) -> bytes:
    data = b"".join(
        b"data: %b\n\n" % (each if isinstance(each, bytes) else json.dumps(each).encode()) for each in events
    )
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(delta: dict, finish: str | None = None) -> dict:
    return HEAD | {
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
    }


CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Hello there"}, "finish_reason": "stop"}
WHOLE = response("200 OK", HEAD | {"object": "chat.completion", "choices": [CHOICE], "usage": USAGE})
MODELS = response("200 OK", {"object": "list", "data": [{"id": "mock", "object": "model"}]})
REFUSAL = response("400 Bad Request", {"error": {"message": "refused"}})
OPENING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = chunk(event({"content": " word"}))
ENDING = chunk(event({}, "stop"), HEAD | {"choices": [], "usage": USAGE}, b"[DONE]") + b"0\r\n\r\n"


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport, self.parser, self.pieces = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, data: bytes) -> None:
        self.pieces.append(data)

    def on_message_complete(self) -> None:
        pieces, self.pieces = self.pieces, []
        # Looking through a long body would cost more than all else.
        body = b"".join(pieces) if sum(map(len, pieces)) < 10_000 else b" "
        if not body or b"@refuse" in body:
            self.transport.write(REFUSAL if body else MODELS)
        elif b'"stream":true' not in body.replace(b" ", b""):
            self.transport.write(WHOLE)
        else:
            self.transport.write(OPENING + TOKEN)
            if b"@cut" in body:
                self.transport.close()
            else:
                self.go_on(*((99, 0.05) if b"@slow" in body else (600, 1) if b"@hold" in body else (0, 0)), wrote=True)

    def go_on(self, left: int, gap: float, wrote: bool = False) -> None:
        if self.transport.is_closing():
            return
        self.transport.write((b"" if wrote else TOKEN) + (b"" if left else ENDING))
        if left:
            asyncio.get_running_loop().call_later(gap, self.go_on, left - 1, gap)


async def serve(ports: list[int]) -> None:
    for port in ports:
        await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, action="append", required=True)
    uvloop.run(serve(parser.parse_args().port))
