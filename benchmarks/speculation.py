"""Whole requests with and without drafts. Two servers take turns at the same work, so that drift cancels."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections import Counter
from statistics import median
from typing import Any

import aiohttp
from agent_conversations import HELD_OUT, Json
from trial import Reply, Table, Trial, send

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"

FILE = '''
import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    count: int
    price: float


def load_items(path):
    """Read the stock list, skipping rows that have no name."""
    with open(path, newline="") as handle:
        rows = [row for row in csv.DictReader(handle) if row["name"]]
    return [Item(row["name"], int(row["count"]), float(row["price"])) for row in rows]


def total_value(items):
    return sum(item.count * item.price for item in items)


def running_low(items, threshold=5):
    """Names of the items to order again, scarcest first."""
    low = [item for item in items if item.count < threshold]
    return [item.name for item in sorted(low, key=lambda item: item.count)]


def report(path):
    items = load_items(path)
    print(f"{len(items)} items, worth {total_value(items):.2f}")
    for name in running_low(items):
        print("Order more:", name)
'''
EDITS = [
    "Rename the function load_items to read_stock",
    "Change the default threshold to 10",
    "Rename the field count to quantity",
    "Add a docstring to total_value",
]
QUESTIONS = [
    "Why is the sky blue?",
    "Give me some advice for a first job interview.",
    "How do I make a good tomato soup?",
    "What should I see on a weekend in Lisbon?",
    "Explain the difference between a process and a thread.",
    "Write a short email asking my landlord to fix the heating.",
    "What caused the fall of the Roman Empire?",
    "Tell me a story about a lighthouse keeper.",
]
SUBJECTS = (
    "bees volcanoes chess sourdough jazz tides Iceland glaciers opera compilers tea vaccines cricket maps owls silk"
)
FORMS = [
    "Tell me about {}.",
    "Write a short poem about {}.",
    "What do people get wrong about {}?",
    "Begin a story that involves {}.",
    "How would you teach a child about {}?",
]

Wave = list[dict[str, Any]]


def _ask(text: str, tokens: int, temperature: float, seed: int) -> dict[str, Any]:
    return {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": tokens,
        "temperature": temperature,
        "seed": seed,
    }


def _chats(count: int, temperature: float, tokens: int = 128) -> list[Wave]:
    return [[_ask(QUESTIONS[seed % len(QUESTIONS)], tokens, temperature, seed)] for seed in range(count)]


async def _compare(name: str, off: aiohttp.ClientSession, on: aiohttp.ClientSession, waves: list[Wave]) -> list[str]:
    ratios, drafted = [], list[Reply]()
    for number, wave in enumerate(waves):
        replies, salt = {}, secrets.token_hex(8)
        for session in (off, on) if number % 2 else (on, off):
            replies[session] = await asyncio.gather(*(send(session, {"cache_salt": salt} | body) for body in wave))
        if [reply.text for reply in replies[on]] != [reply.text for reply in replies[off]]:
            raise SystemExit(f"Drafts changed the output of {wave}.")
        ratios.append(max(reply.seconds for reply in replies[off]) / max(reply.seconds for reply in replies[on]))
        drafted += replies[on]
    tokens, drafts, accepted = (
        sum(r.totals[f"{kind}_tokens"] for r in drafted) for kind in ("completion", "draft", "accepted")
    )
    rates = f"{drafts / tokens:.2f}", f"{accepted / drafts:.0%}" if drafts else ""
    return [name, str(len(waves)), *rates, f"{median(ratios):.3f}x"]


async def _table(trial: Trial, model: str, speculate: str, work: dict[str, list[Wave]]) -> Table:
    memory = ("--kv-cache-memory-bytes", "2GiB")
    async with (
        trial.serve(*memory, "--speculate", "off", model=model) as (off, _),
        trial.serve(*memory, "--speculate", speculate, model=model) as (on, _),
    ):
        rows = [await _compare(name, off, on, waves) for name, waves in work.items()]
    return [["Work", "Pairs", "Drafts a token", "Accepted", "Speed-up"], *rows]


async def ngram(trial: Trial) -> Table:
    edits = [f"```python{FILE}```\n{edit}. Reply with the whole updated file." for edit in EDITS]
    chats = list(itertools.chain(*_chats(16 * 15, 0.7, 64)))
    work = {
        "Edit a file": [[_ask(text, 400, 0, 0)] for text in edits * 2],
        "Chat": _chats(24, 0.7),
        "Unpredictable text": [[body | {"ignore_eos": True}] for [body] in _chats(40, 1.5, 64)],
        "Chat, 16 users": [chats[start : start + 16] for start in range(0, len(chats), 16)],
    }
    return await _table(trial, trial.model, "ngram", work)


async def draft_model(trial: Trial) -> Table:
    return await _table(trial, LARGE, SMALL, {f"Chat, temperature {t}": _chats(8, t) for t in (0, 0.7)})


async def _answer(session: aiohttp.ClientSession, body: Json, totals: Counter[str]) -> Json:
    started_at = time.perf_counter()
    async with session.post("/v1/chat/completions", json=body | {"include_timeline": True}) as response:
        response.raise_for_status()
        reply = await response.json()
    timeline = reply["timeline"]
    totals["whole_us"] += round(1e6 * (time.perf_counter() - started_at))
    totals["prefill_us"] += round(1e3 * timeline["first_token_ms"])
    totals["drafts"] += timeline["draft_tokens"]
    totals["accepted"] += timeline["accepted_tokens"]
    totals["tokens"] += reply["usage"]["completion_tokens"]
    message: Json = reply["choices"][0]["message"]
    return {key: message[key] for key in ("role", "content", "tool_calls") if key in message}


def _without_ids(message: Json) -> object:
    return message.get("content"), [call["function"] for call in message.get("tool_calls") or ()]


async def _converse(sessions: dict[str, aiohttp.ClientSession]) -> dict[str, Counter[str]]:
    """Each server starts with no history, and sees each request once."""
    totals = {name: Counter[str]() for name in sessions}
    order = list(sessions)
    for agent in HELD_OUT:
        for turns in agent.conversations:
            conversation = agent.converse(turns)
            with contextlib.suppress(StopIteration):
                body = next(conversation)
                while True:
                    order.reverse()
                    first, second = [await _answer(sessions[name], body, totals[name]) for name in order]
                    if _without_ids(first) != _without_ids(second):
                        raise SystemExit(f"Drafts changed the output of {body}.")
                    body = conversation.send(first)
    return totals


async def suffix(trial: Trial) -> Table:
    """Tool-using conversations, with suffix drafts against n-gram drafts.

    Suffix drafts start in the step that gives the first token. So both decode times are the whole time less the
    n-gram server's TTFT.
    """
    memory = ("--kv-cache-memory-bytes", "1GiB")
    async with (
        trial.serve(*memory, "--speculate", "ngram") as (ngram_session, _),
        trial.serve(*memory, "--speculate", "suffix") as (suffix_session, _),
    ):
        totals = await _converse({"ngram": ngram_session, "suffix": suffix_session})
    base = totals["ngram"]
    rows = []
    for name, own in totals.items():
        whole = base["whole_us"] / own["whole_us"]
        decode = (base["whole_us"] - base["prefill_us"]) / (own["whole_us"] - base["prefill_us"])
        counts = [str(own[key]) for key in ("tokens", "drafts", "accepted")]
        seconds = [f"{own[key] / 1e6:.1f}" for key in ("prefill_us", "whole_us")]
        rows.append([name, *counts, *seconds, f"{decode:.3f}x", f"{whole:.3f}x"])
    header = ["Tokens", "Drafts", "Accepted", "Sum of TTFTs, s", "Whole requests, s"]
    return [["Method", *header, "Decode speed-up", "Whole speed-up"], *rows]


async def no_loss(trial: Trial) -> Table:
    """Where drafts can hardly help, suffix drafts against none. The history lasts from each request to the next.

    No prompt comes twice, since its reply would then be drafted from the earlier one.
    """
    waves_of_texts = [[form.format(subject) for subject in SUBJECTS.split()] for form in FORMS]
    seeds = itertools.count()
    work = {
        "Unpredictable text": [[_ask(text, 40, 1.5, next(seeds)) | {"ignore_eos": True}] for text in waves_of_texts[0]],
        "Chat, 16 users": [[_ask(text, 32, 0.7, next(seeds)) for text in texts] for texts in waves_of_texts],
    }
    for name, waves in work.items():
        for body in itertools.chain(*waves):
            body["cache_salt"] = name
    return await _table(trial, trial.model, "suffix", work)
