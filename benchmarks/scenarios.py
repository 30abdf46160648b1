"""Ways to load a server, each with the score that the machine's ceilings would allow."""

import asyncio
import json
import random
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import aiohttp
from roofline import Roofline

from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Timing:
    to_first_token: float
    to_last_token: float


def one_token_words(tokenizer: Tokenizer) -> list[str]:
    pieces = (tokenizer.pieces[token] for token in range(min(tokenizer.size, 4000)))
    words = [piece.decode() for piece in pieces if re.fullmatch(rb" [a-z]{4,}", piece)]
    return [word for word in words if len(tokenizer.encode(word * 3)) - len(tokenizer.encode(word)) == 2]


class Load:
    """Sends prompts of exact lengths, made of random one-token words so that no cache has seen them."""

    def __init__(self, session: aiohttp.ClientSession, words: list[str], seed: int) -> None:
        self.random = random.Random(seed)
        self._session = session
        self._words = words

    def prompt(self, tokens: int) -> str:
        return "".join(self.random.choices(self._words, k=tokens))

    async def send(self, prompt: str, outputs: int) -> Timing:
        sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "max_tokens": outputs, "ignore_eos": True}
        body = {"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}, **sampling}
        start, times, usage = time.perf_counter(), [], {}
        async with self._session.post("/v1/completions", json=body, raise_for_status=True) as response:
            async for line in response.content:
                event = json.loads(line.removeprefix(b"data:")) if line.startswith(b"data: {") else {}
                usage = event.get("usage") or usage
                if any(choice["text"] or choice["finish_reason"] for choice in event.get("choices", ())):
                    times.append(time.perf_counter() - start)
        # A server that did less work must not get a score for it. One extra prompt token may be a BOS.
        if usage.get("completion_tokens") != outputs or usage["prompt_tokens"] - prompt.count(" ") not in (0, 1):
            raise SystemExit(f"Sent {prompt.count(' ')} tokens and asked for {outputs}, but usage was {usage}.")
        return Timing(times[0], times[-1])


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How both servers are started."""

    num_slots: int
    kv_tokens: int
    stretched_context: int | None = None
    """Told to the model in place of its own context length. Its text is then poor, but its speed is the same."""


MANY_SLOTS = Layout(num_slots=16, kv_tokens=65_536)
ONE_LONG_SLOT = Layout(num_slots=1, kv_tokens=32_768, stretched_context=32_768)
LONG_PROMPT_TOKENS = 16_384


@dataclass(frozen=True)
class Scenario:
    title: str
    unit: str
    run: Callable[[Load], Awaitable[float]]
    bound: Callable[[Roofline], float]
    timed_whole: bool = True
    """Whether a run that takes longer must score lower."""
    layout: Layout = MANY_SLOTS
    prompt_of: str | None = None
    """The scenario whose prompt it sends again, so that it need not wait for a second prefill."""


def _one_stream(title: str, context: int, outputs: int) -> Scenario:
    async def run(load: Load) -> float:
        timing = await load.send(load.prompt(context), outputs)
        return (outputs - 1) / (timing.to_last_token - timing.to_first_token)

    return Scenario(title, "tokens/s", run, lambda limit: 1 / limit.decode(1, context + outputs // 2), False)


def _prefill(num_tokens: int) -> Scenario:
    async def run(load: Load) -> float:
        timing = await load.send(load.prompt(num_tokens), 2)
        return num_tokens / timing.to_first_token

    title = f"Prefill, {num_tokens:,} tokens"
    return Scenario(title, "tokens/s", run, lambda limit: num_tokens / limit.prefill(0, num_tokens))


async def _chat(load: Load) -> float:
    prompts = [load.prompt(load.random.randint(64, 192)) for _ in range(16)]
    timings = await asyncio.gather(*(load.send(prompt, 96) for prompt in prompts))
    return 16 * 96 / max(timing.to_last_token for timing in timings)


def _chat_bound(limit: Roofline) -> float:
    return 16 * 96 / (16 * limit.prefill(0, 128) + 95 * limit.decode(16, 128 + 48))


async def _agents(load: Load) -> float:
    async def agent(history: str, additions: list[str]) -> float:
        seconds = 0.0
        for addition in additions:
            history += addition
            seconds += (await load.send(history, 32)).to_last_token
        return seconds

    shared = load.prompt(1024)
    return 24 * 60 / max(await asyncio.gather(*(agent(shared, [load.prompt(96) for _ in range(3)]) for _ in range(8))))


def _agents_bound(limit: Roofline) -> float:
    turns = (8 * limit.prefill(at, at + 96) + 31 * limit.decode(8, at + 112, 1024) for at in (1024, 1120, 1216))
    return 24 * 60 / (limit.prefill(0, 1024) + sum(turns))


SCENARIOS = {
    "decode": _one_stream("Decode, one user", 32, 128),
    "prefill": _prefill(2048),
    "long_decode": _one_stream("Decode at 3,072 tokens", 3072, 64),
    "chat": Scenario("Chat, 16 users", "tokens/s", _chat, _chat_bound),
    "agents": Scenario("Agents, shared prefix", "turns/min", _agents, _agents_bound),
    "prefill_16k": replace(_prefill(LONG_PROMPT_TOKENS), layout=ONE_LONG_SLOT),
    "decode_16k": replace(
        _one_stream(f"Decode at {LONG_PROMPT_TOKENS:,} tokens", LONG_PROMPT_TOKENS, 128),
        layout=ONE_LONG_SLOT,
        prompt_of="prefill_16k",
    ),
}
# A long prefill takes llama.cpp many minutes on a large model, so those are run only when named.
DEFAULT_SCENARIOS = [name for name, scenario in SCENARIOS.items() if scenario.layout == MANY_SLOTS]
