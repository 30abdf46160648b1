"""What the experiments of targets.py share: servers, prompts and a streaming client."""

import itertools
import json
import random
import sys
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from scenarios import one_token_words
from servers import running

from tokenmill.checkpoint.source import Source
from tokenmill.text.tokenizer import Tokenizer

Table = list[list[str]]
Server = AbstractAsyncContextManager[tuple[aiohttp.ClientSession, psutil.Process]]


class Trial:
    def __init__(self, model: str, out: Path, peer: list[str] | None) -> None:
        self.model, self.out, self.peer = model, out, peer
        self.random = random.Random(0)
        self._words = one_token_words(Tokenizer(Source(model, None).checkpoint))
        self._logs = itertools.count()

    def run(self, *command: object) -> Server:
        return running(list(map(str, command)), self.out / f"server-{next(self._logs)}.log")

    def serve(self, *flags: object, model: str | Path | None = None) -> Server:
        return self.run(sys.executable, "-m", "tokenmill", "serve", model or self.model, *flags)

    def filler(self, tokens: int, outputs: int) -> dict[str, Any]:
        """A request of exact lengths that no cache has seen."""
        prompt = "".join(self.random.choices(self._words, k=tokens))
        return {"prompt": prompt, "max_tokens": outputs, "ignore_eos": True, "temperature": 0.8, "top_k": 40}


@dataclass
class Reply:
    sent: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)
    text: str = ""
    totals: dict[str, Any] = field(default_factory=dict)
    retry_after: float | None = None
    done: bool = False

    @property
    def first_token(self) -> float:
        return self.times[0] - self.sent

    @property
    def seconds(self) -> float:
        return self.times[-1] - self.sent


async def send(session: aiohttp.ClientSession, body: dict[str, Any], reply: Reply | None = None) -> Reply:
    """Fills in `reply` as it streams. Any failure but a request to retry ends the run."""
    reply = reply or Reply()
    body = {**body, "stream": True, "stream_options": {"include_usage": True}, "include_timeline": True}
    async with session.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body) as response:
        if response.status == 503:
            reply.retry_after = float(response.headers["Retry-After"])
            return reply
        response.raise_for_status()
        async for line in response.content:
            reply.done |= line.startswith(b"data: [DONE]")
            event = json.loads(line.removeprefix(b"data:")) if line.startswith(b"data: {") else {}
            if event.get("error", {}).get("code") in ("queue_full", "overloaded"):
                reply.retry_after = 1
                return reply
            reply.totals |= (event.get("usage") or {}) | event.get("timeline", {})
            for choice in event.get("choices", ()):
                reply.text += choice["text"] if "text" in choice else choice["delta"]["content"]
                reply.times.append(time.perf_counter())
    if not reply.done or (body.get("ignore_eos") and reply.totals["completion_tokens"] != body["max_tokens"]):
        raise SystemExit(f"A reply was cut short: {reply.totals}")
    return reply


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
