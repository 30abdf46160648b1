"""What a grammar costs, and what a long history costs before the model sees it."""

import asyncio
import importlib.util
import json
import secrets
import shutil
import sysconfig
import time
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
from speculation import SMALL
from trial import Table, Trial, send

from tokenmill.checkpoint.source import Source

USERS, TOKENS, PAIRS = 16, 96, 15
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "reader"]},
        "city": {"type": "string"},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "city", "active"],
}
# More items than a reply has room for, so that both sides generate the same number of tokens.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 50}
GRAMMARS = {
    "JSON Schema": {"json": PEOPLE},
    "Regex": {"regex": r"([A-Z][a-z]{2,9} is [0-9]{1,2}, from [A-Z][a-z]{2,9}\n){50}"},
}
TEMPLATES = {"Generic": None, "Qwen3": "qwen3", "Qwen3-Coder": "qwen3_coder", "Qwen3.8": "qwen3_8"}


async def _wave(session: aiohttp.ClientSession, fields: dict[str, Any], number: int) -> float:
    """Seconds from the first request to the last token, the grammar's compilation included."""
    ask = [{"role": "user", "content": "List fifty people, with name, age, role, city and whether they are active."}]
    body = {"messages": ask, "max_tokens": TOKENS, "temperature": 0.7, "cache_salt": secrets.token_hex(8), **fields}
    started = time.perf_counter()
    replies = await asyncio.gather(*(send(session, body | {"seed": number * USERS + user}) for user in range(USERS)))
    if {reply.totals["completion_tokens"] for reply in replies} != {TOKENS}:
        raise SystemExit("A reply ended early.")
    return time.perf_counter() - started


async def constraints(trial: Trial) -> Table:
    rows = []
    for model, quantization in ((trial.model, "int8"), (trial.model, "int4"), (SMALL, "int8")):
        flags = ("--quantization", quantization, "--speculate", "off", "--kv-cache-memory-bytes", "1GiB")
        async with trial.serve(*flags, model=model) as (session, _):
            sides = {"": {"ignore_eos": True}} | {name: {"structured_outputs": each} for name, each in GRAMMARS.items()}
            rounds = []
            for number in range(PAIRS + 1):
                order = list(sides)[:: 1 if number % 2 else -1]
                rounds.append({name: await _wave(session, sides[name], number) for name in order})
        costs = [f"{median(each[name] / each[''] for each in rounds[1:]) - 1:+.1%}" for name in GRAMMARS]
        speed = USERS * TOKENS / median(each[""] for each in rounds[1:])
        rows.append([f"{model.split('/')[-1]}, {quantization}", f"{speed:.0f}", *costs])
    return [["Model", "Unconstrained tokens/s", *GRAMMARS], *rows]


def _turns(size: int) -> list[list[dict[str, Any]]]:
    """An agent that reads Python's own library, `size` characters a call."""
    code = "".join(path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py")))
    turns = []
    for start in range(0, len(code), size):
        function = {"name": "read", "arguments": json.dumps({"path": "library.py", "offset": start})}
        call = {"id": f"call_{start}", "type": "function", "function": function}
        result = {"role": "tool", "tool_call_id": call["id"], "content": code[start : start + size]}
        turns.append([{"role": "assistant", "content": "Reading on.", "tool_calls": [call]}, result])
    return turns


async def _count(session: aiohttp.ClientSession, turns: list[list[dict[str, Any]]], salt: str) -> tuple[int, float]:
    tools = [
        {"type": "function", "function": {"name": name, "parameters": PERSON}} for name in ("read", *"abcdefghijk")
    ]
    messages = [{"role": "user", "content": "Read it all."}, *(message for turn in turns for message in turn)]
    data = json.dumps({"messages": messages, "tools": tools, "cache_salt": salt})
    started = time.perf_counter()
    async with session.post("/tokenize", data=data) as response:
        response.raise_for_status()
        reply = await response.read()
    seconds = time.perf_counter() - started
    return json.loads(reply)["count"], seconds


async def history(trial: Trial) -> Table:
    folder = trial.out / "long-context"
    shutil.copytree(
        Source(trial.model, None).folder, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 131072}))
    trl = importlib.util.find_spec("trl")
    if not trl or not trl.origin:
        raise SystemExit("The templates come from trl, which `make test` installs.")
    rows = []
    for name, template in TEMPLATES.items():
        flags = ("--chat-template", Path(trl.origin).with_name("chat_templates") / f"{template}.jinja") * bool(template)
        async with trial.serve("--simulate", *flags, model=folder) as (session, _):
            for size in (4000, 600):
                turns, length = _turns(size), 1
                while (counted := await _count(session, turns[:length], "search"))[0] < 100_000:
                    length += 1 + length // 50
                unseen = [(await _count(session, turns[:length], f"{size} {salt}"))[1] for salt in range(5)]
                later = [(await _count(session, turns[: length + more], f"{size} 0"))[1] for more in range(1, 16)]
                times = [f"{1000 * median(each):.0f} ms" for each in (later, unseen)]
                rows.append([name, f"{counted[0]:,}", str(2 * length + 1), *times])
    return [["Template", "Tokens", "Messages", "Each turn", "Never seen"], *rows]
