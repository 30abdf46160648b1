"""Whole requests with and without drafts. Two servers take turns at the same work, so that drift cancels."""

import asyncio
import itertools
import secrets
from statistics import median
from typing import Any

import aiohttp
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
            replies[session] = await asyncio.gather(*(send(session, body | {"cache_salt": salt}) for body in wave))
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
    return await _table(trial, trial.model, "auto", work)


async def draft_model(trial: Trial) -> Table:
    return await _table(trial, LARGE, SMALL, {f"Chat, temperature {t}": _chats(8, t) for t in (0, 0.7)})
