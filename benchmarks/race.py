"""Races Tokenmill against a llama-server over HTTP on loopback, one server at a time.

llama.cpp is scored by its best setting for each scenario. The first round tries every setting, and later rounds
only those that came close. Results gather in --out, where the table and the chart cover all that is there.
"""

import argparse
import asyncio
import contextlib
import json
import os
import platform
import re
import secrets
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
from report import OURS, write_report
from roofline import Roofline, WeightBytes, state_bytes
from scenarios import SCENARIOS, Load, one_token_words
from servers import peak_bytes, running

from tokenmill.backends.cpu import choose_instruction_set, measure_ceilings
from tokenmill.checkpoint import read_model_spec
from tokenmill.checkpoint.source import Source
from tokenmill.errors import TokenmillError
from tokenmill.models.spec import ModelSpec
from tokenmill.settings import Quantization
from tokenmill.sizing.host import usable_threads
from tokenmill.text.tokenizer import Tokenizer

PEER_SETTINGS = ["-fa on -kvu", "-fa on", "-fa off"]
GGUF_TYPES = {"int4": ("Q4_0", 2), "int8": ("Q8_0", 7)}
KV_TOKENS = 65_536
NUM_SLOTS = 16
# llama.cpp's default microbatch, for which it keeps room beyond a sliding window.
PEER_UBATCH_TOKENS = 512
# A setting within this factor of the best may be the best, given the noise.
CLOSE = 1.15


def file_type(gguf: str) -> int | None:
    with Path(gguf).open("rb") as file:
        _, found, rest = file.read(32 << 20).partition(b"general.file_type")
    return int.from_bytes(rest[4:8], "little") if found else None


def peer_cache_bytes(model: ModelSpec) -> int:
    """The KV and states that llama.cpp reserves at start. Its checkpoints and its prompt cache come on top."""
    total = NUM_SLOTS * state_bytes(model)
    for attention in model.attentions:
        num_tokens = KV_TOKENS
        if attention.sliding_window:
            num_tokens = min(KV_TOKENS, NUM_SLOTS * attention.sliding_window + PEER_UBATCH_TOKENS)
        if attention.cache_spec:
            total += num_tokens * attention.cache_spec.bytes_per_token("float16")
    return total


def contenders(scores: dict[str, list[float]]) -> list[str]:
    medians = {server: statistics.median(runs) for server, runs in scores.items() if server != OURS}
    return [OURS, *(server for server, score in medians.items() if score * CLOSE >= max(medians.values()))]


async def race(options: argparse.Namespace, model: str, quantization: Quantization, gguf: str) -> dict[str, Any]:
    checkpoint, threads, isa = Source(model, None).checkpoint, usable_threads().amount, choose_instruction_set("auto")
    spec, words = read_model_spec(checkpoint), one_token_words(Tokenizer(checkpoint))
    kv_bytes = peer_cache_bytes(spec)
    weights = WeightBytes.in_gguf(Path(gguf)) if model == gguf else WeightBytes.quantized(spec, quantization)
    ours = (
        f"--quantization {'auto' if model == gguf else quantization} --kv-cache-memory-bytes {kv_bytes} --speculate off"
    )
    commands = {OURS: [sys.executable, "-m", "tokenmill", "serve", model, *ours.split()]}
    for setting in options.settings:
        commands[setting] = [
            options.llama_server,
            "-m",
            gguf,
            *f"-t {threads} -np {NUM_SLOTS} -c {KV_TOKENS} {setting}".split(),
        ]

    scores: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in options.only}
    bounds, peaks, ceilings = defaultdict(list), defaultdict(list), []
    for number in range(options.rounds):
        entrants = {name: contenders(scores[name]) if number else list(commands) for name in options.only}
        seed, quickest = secrets.randbits(32), {}
        ceilings.append(measure_ceilings(isa, threads, 1 << 30))
        for name in options.only:
            bounds[name].append(SCENARIOS[name].bound(Roofline(spec, quantization, weights, ceilings[-1])))
        for server, command in commands.items():
            if not (names := [name for name in options.only if server in entrants[name]]):
                continue
            async with running(command, options.out / "server.log") as (session, process):
                await Load(session, words, 0).send(words[0] * 16, 8)
                for name in names:
                    scenario, started = SCENARIOS[name], time.monotonic()
                    # A setting that is already well behind another need not finish, if nothing runs after it.
                    patience = quickest.get(name) if not number and scenario.timed_whole and name == names[-1] else None
                    with contextlib.suppress(TimeoutError):
                        score = await asyncio.wait_for(scenario.run(Load(session, words, hash((seed, name)))), patience)
                        scores[name][server].append(score)
                        print(f"{model} {quantization} {name} {server}: {score:.1f}", file=sys.stderr)
                        if server != OURS:
                            quickest[name] = min(quickest.get(name, 1e9), CLOSE * (time.monotonic() - started))
                peaks[server].append(peak_bytes(process))

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "version": 1,
        "model": model,
        "quantization": quantization,
        "peer": [options.llama_server, gguf],
        "machine": f"{processor[1] if processor else platform.machine()}, {threads} threads, {isa}",
        "ceilings": msgspec.to_builtins(ceilings),
        "scores": scores,
        "bounds": bounds,
        "peak_bytes": peaks,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama-server", required=True, type=os.path.abspath, metavar="PATH", help="built for this processor"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--q4", metavar="GGUF", help="the model in Q4_0, to race against int4")
    parser.add_argument("--q8", metavar="GGUF", help="the model in Q8_0, to race against int8")
    parser.add_argument("--gguf", nargs="+", default=[], metavar="GGUF", help="files for both servers to load")
    parser.add_argument(
        "--settings", nargs="+", default=PEER_SETTINGS, metavar="FLAGS", help="llama.cpp's, each quoted"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--out", type=Path, default=Path("build/race"), metavar="FOLDER")
    options = parser.parse_args()
    pairs: list[tuple[Quantization, str]] = [(q, f) for q, f in (("int4", options.q4), ("int8", options.q8)) if f]
    if not (pairs or options.gguf) or options.rounds < 1:
        parser.error("give --q4, --q8 or --gguf, and at least one round")
    for path in (options.llama_server, *options.gguf, *(gguf for _, gguf in pairs)):
        if not Path(path).is_file():
            parser.error(f"there is no file {path}")

    results = {
        quantization: options.out / f"{Path(options.model).name}-{quantization}.json" for quantization, _ in pairs
    }
    for quantization, gguf in pairs:
        name, number = GGUF_TYPES[quantization]
        if file_type(gguf) != number:
            parser.error(f"{gguf} is not a {name} file")
        if results[quantization].exists() and set(options.only) != set(SCENARIOS):
            parser.error(f"--only would replace {results[quantization]} with a part; give another --out")

    try:
        options.out.mkdir(parents=True, exist_ok=True)
        for quantization, gguf in pairs:
            result = asyncio.run(race(options, options.model, quantization, gguf))
            results[quantization].write_text(json.dumps(result, indent=1))
        for gguf in options.gguf:
            # The limit is that of the nearest of our own formats.
            nearest: Quantization = "int8" if file_type(gguf) == GGUF_TYPES["int8"][1] else "int4"
            result = asyncio.run(race(options, gguf, nearest, gguf))
            (options.out / f"{Path(gguf).name}.json").write_text(json.dumps(result, indent=1))
    except (TokenmillError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(write_report(options.out))


if __name__ == "__main__":
    main()
