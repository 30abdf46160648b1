"""Mixed callers for the soak, who each say how their request ended."""

import asyncio
import collections
import itertools
import json
import random
import socket

import aiohttp

from support.servers import CHAT, COMPLETIONS, MESSAGES, RESPONSES

WORDS = ["river", "stone", "market", "engine", "quiet", "seven", "letter", "north", "garden", "über", "你好", "glass"]
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": True}}
LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
# Only to end a request that has been lost.
PATIENCE = 240
# How long the gateway is set to bear with a client that reads nothing.
CLIENT_SECONDS = 4
# What a good request may be told, when there is too much load or a replica dies.
TURNED_AWAY = {"error 502", "error 503", "error 529", "error in a stream"}


def is_error(body):
    error = body.get("error") or (body.get("response") or {}).get("error") or (body.get("type") == "error" and body)
    return bool(error and error["message"])


def judge(status, text, is_stream):
    """How a reply ended: `whole`, `error N`, or else what is wrong with it."""
    if not is_stream:
        if is_error(body := json.loads(text)):
            return f"error {status}" if status >= 400 else "an error with status 200"
        ends = [each["finish_reason"] for each in body.get("choices", [])] or [
            body.get("stop_reason", body.get("status"))
        ]
        return "whole" if status == 200 and all(ends) and body["usage"] else f"unfinished: {text[:300]}"
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    events = [json.loads(each) for each in data if each != "[DONE]"]
    if any(map(is_error, events)):
        return "an error with an end marker" if "[DONE]" in data else "error in a stream"
    choices = [each for event in events for each in event.get("choices", [])]
    all_ended = {each["index"] for each in choices} == {each["index"] for each in choices if each.get("finish_reason")}
    if events and (events[-1].get("type") in LAST_EVENTS or (data[-1] == "[DONE]" and all_ended)):
        return "whole"
    return f"unfinished: {text[-300:]}"


def _narrow(address):
    """A socket that holds little, so that a slow reader is soon felt."""
    (raw := socket.socket(*address[:3])).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    # The sender's buffer is sized by the segment, and on loopback would take any reply whole.
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    return raw


class Crowd:
    def __init__(self, url, key):
        self.ends = collections.Counter()
        self._url, self._headers, self._random = url, {"Authorization": f"Bearer {key}"}, random.Random(0)
        self._prefixes = [self._words(120) for _ in range(6)]

    def _words(self, count):
        return " ".join(self._random.choices(WORDS, k=count))

    def _request(self):
        choose, text = self._random.choice, self._words(self._random.randint(3, 40))
        messages = [{"role": "user", "content": text}]
        most = {"max_tokens": self._random.randint(1, 32)}
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        path, body = choose(
            [
                (CHAT, {"messages": messages, **most}),
                (CHAT, {"messages": [{"role": "system", "content": choose(self._prefixes)}, *messages], **most}),
                (CHAT, {"messages": messages, "n": 2, "logprobs": True, "top_logprobs": 3, **most}),
                (CHAT, {"messages": messages, "response_format": schema, **most}),
                (CHAT, {"messages": messages, "tools": [TOOL], "tool_choice": "required", **most}),
                (COMPLETIONS, {"prompt": text, "stop": ["."], **most}),
                (MESSAGES, {"messages": messages, **most}),
                (RESPONSES, {"input": text, "max_output_tokens": 16}),
                (CHAT, choose([{"messages": 7}, {"messages": [{"role": "user", "content": self._words(9000)}]}])),
            ]
        )
        return path, {"model": "main", "stream": choose([True, True, False]), **body}

    async def _send(self, session, path, body, pause=0.0, stop_seconds=0):
        is_bad, data = body.get("messages") == 7 or len(json.dumps(body)) > 20_000, b""
        try:
            async with session.post(self._url + path, json=body) as reply:
                while piece := await reply.content.read(4096 if pause else 1 << 16):
                    is_first, data = len(data) < 1000 <= len(data + piece), data + piece
                    await asyncio.sleep(pause + stop_seconds * is_first)
                end = judge(reply.status, data.decode(), reply.content_type == "text/event-stream")
        except (aiohttp.ClientError, TimeoutError, ValueError, KeyError) as error:
            is_cut = stop_seconds and len(data) >= 1000 and isinstance(error, aiohttp.ClientPayloadError)
            return "cut off" if is_cut else f"{path}: {error!r}"
        return end if end in TURNED_AWAY or end == ("error 400" if is_bad else "whole") else f"wrongly: {end}"

    def _session(self, **options):
        connector = aiohttp.TCPConnector(limit=0, **options)
        timeout = aiohttp.ClientTimeout(PATIENCE)
        return aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=timeout, read_bufsize=1024)

    async def user(self, stop):
        async with self._session() as session:
            while not stop.is_set():
                self.ends["plain", await self._send(session, *self._request())] += 1
                await asyncio.sleep(0.2)

    async def slow_reader(self, stop):
        """Its replies are more than the gateway holds for a client. In every other one, it stops reading."""
        # The buffers of a connection that has been used grow to hold them.
        async with self._session(socket_factory=_narrow, force_close=True) as session:
            for kind, stop_seconds in itertools.cycle([("stopped", 2 * CLIENT_SECONDS), ("slow", 0)]):
                body = {
                    "model": "main",
                    "stream": True,
                    "prompt": [self._random.randrange(99, 9999) for _ in range(600)],
                }
                body |= {"echo": True, "logprobs": 20, "max_tokens": 600 if stop_seconds else 16, "ignore_eos": True}
                self.ends[kind, await self._send(session, COMPLETIONS, body, 0.02, stop_seconds)] += 1
                await asyncio.sleep(1)
                if stop.is_set():
                    return

    async def leaver(self, stop):
        """Hangs up at any stage, from connecting to the last token."""
        async with self._session() as session:
            while not stop.is_set():
                try:
                    async with asyncio.timeout(10 ** self._random.uniform(-3, 0.4)):
                        end = await self._send(session, *self._request())
                except TimeoutError:
                    end = "hung up"
                self.ends["leaving", end] += 1
                await asyncio.sleep(0.3)

    async def flood(self, count):
        async with self._session() as session:
            for end in await asyncio.gather(*(self._send(session, *self._request()) for _ in range(count))):
                self.ends["flood", end] += 1

    async def rush(self, count):
        """With no pause, and a quarter of them hang up."""

        async def caller(leaves):
            for _ in range(count // 8):
                try:
                    async with asyncio.timeout(10 ** self._random.uniform(-3, -1) if leaves else None):
                        end = await self._send(session, *self._request())
                except TimeoutError:
                    end = "hung up"
                self.ends["rush", end] += 1

        async with self._session() as session:
            await asyncio.gather(*(caller(number < 2) for number in range(8)))

    def count(self, prefix):
        return sum(number for (_, end), number in self.ends.items() if end.startswith(prefix))

    def faults(self):
        fine = {"whole", "hung up", "cut off", "error 400", *TURNED_AWAY}
        return {key: number for key, number in self.ends.items() if key[1] not in fine}
