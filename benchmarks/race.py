"""Races Tokenmill against a llama-server over HTTP on loopback, one server at a time.

llama.cpp is scored by its best setting for each scenario. The first round tries every setting, and later rounds
only those that came close. Results gather in --out, where the table and the chart cover all that is there.
"""

import argparse
import asyncio
import json
import os
import platform
import re
import secrets
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from contenders import OURS, PEER_SETTINGS, Contenders, gguf_metadata, is_peer
from report import write_report
from roofline import Roofline, WeightBytes
from scenarios import DEFAULT_SCENARIOS, SCENARIOS, Layout, Load, one_token_words
from servers import peak_bytes, running

from tokenmill.backends.cpu import choose_instruction_set, measure_ceilings
from tokenmill.checkpoint import read_model_spec
from tokenmill.checkpoint.source import Source
from tokenmill.errors import TokenmillError
from tokenmill.settings import Quantization
from tokenmill.sizing.host import usable_threads
from tokenmill.text.tokenizer import Tokenizer

GGUF_TYPES = {"int4": ("Q4_0", 2), "int8": ("Q8_0", 7)}
# A setting within this factor of the best may be the best, given the noise.
CLOSE = 1.15
# Small, since filling a cache takes as long as a prefill of its size.
FULL_CACHE = Layout(num_slots=16, kv_tokens=8192)
FILLING_PROMPT_TOKENS = 256

Scores = dict[str, dict[str, list[float]]]


def file_type(gguf: str) -> object:
    return gguf_metadata(gguf).get("general.file_type")


def may_be_best(setting: str, scores: dict[str, list[float]]) -> bool:
    medians = {server: statistics.median(runs) for server, runs in scores.items() if is_peer(server)}
    return medians.get(setting, 0) * CLOSE >= max(medians.values())


class Race:
    def __init__(
        self,
        contenders: Contenders,
        measure_limit: Callable[[], Roofline],
        words: list[str],
        names: list[str],
        log: Path,
    ) -> None:
        self._measure_limit = measure_limit
        self._contenders = contenders
        self._words = words
        self._log = log
        self.scores: Scores = {name: defaultdict(list) for name in names}
        self.shares: dict[str, list[float]] = {name: [] for name in names}
        """Of the machine's limit, for each of our scores."""

    async def run_round(self, is_first: bool) -> None:
        seed = secrets.randbits(32)
        peer_deadlines: dict[str, float] = {}
        for layout in dict.fromkeys(SCENARIOS[name].layout for name in self.scores):
            for server, command in self._contenders.commands(layout).items():
                names = [name for name in self.scores if SCENARIOS[name].layout == layout]
                if is_peer(server) and not is_first:
                    names = [name for name in names if may_be_best(server, self.scores[name])]
                if names:
                    await self._run_server(server, command, names, seed, peer_deadlines)

    async def _run_server(
        self, server: str, command: list[str], names: list[str], seed: int, peer_deadlines: dict[str, float]
    ) -> None:
        async with running(command, self._log) as (session, _):
            await Load(session, self._words, 0).send(self._words[0] * 16, 8)
            for name in names:
                scenario = SCENARIOS[name]
                load = Load(session, self._words, hash((seed, scenario.prompt_of or name)))
                # A setting that is already well behind another need not finish, if nothing runs after it.
                may_give_up = is_peer(server) and scenario.timed_whole and name == names[-1]
                # A shared machine's bandwidth can halve within a minute, so it is measured on both sides of a run.
                limits = [self._measure_limit()] if server == OURS else []
                started_at = time.monotonic()
                try:
                    score = await asyncio.wait_for(
                        scenario.run(load), peer_deadlines.get(name) if may_give_up else None
                    )
                except TimeoutError:
                    continue
                self.scores[name][server].append(score)
                if server == OURS:
                    limits.append(self._measure_limit())
                    self.shares[name].append(score / statistics.mean(map(scenario.bound, limits)))
                print(f"{self._contenders.model.name} {name} {server}: {score:.1f}", file=sys.stderr)
                if is_peer(server):
                    deadline = CLOSE * (time.monotonic() - started_at)
                    peer_deadlines[name] = min(peer_deadlines.get(name, deadline), deadline)

    async def peaks_with_a_full_cache(self) -> dict[str, int]:
        """Each server gets more prompts than its cache holds, since ours takes pages only as blocks are written."""
        num_prompts = FULL_CACHE.kv_tokens // FILLING_PROMPT_TOKENS + 1
        peaks = {}
        for server, command in self._contenders.commands(FULL_CACHE).items():
            async with running(command, self._log) as (session, process):
                load = Load(session, self._words, 0)
                await asyncio.gather(*(load.send(load.prompt(FILLING_PROMPT_TOKENS), 4) for _ in range(num_prompts)))
                peaks[server] = peak_bytes(process)
        return peaks


async def race(options: argparse.Namespace, model: str, quantization: Quantization, gguf: str) -> dict[str, Any]:
    source = Source(model, None)
    spec = read_model_spec(source.checkpoint)
    num_threads = usable_threads().amount
    isa = choose_instruction_set("auto")
    is_same_file = model == gguf
    contenders = Contenders(
        model=Path(gguf) if is_same_file else source.folder,
        spec=spec,
        quantization="auto" if is_same_file else quantization,
        gguf=gguf,
        llama_server=options.llama_server,
        peer_settings=options.settings,
        baseline_python=options.baseline,
        num_threads=num_threads,
        scratch=options.out,
    )
    source.fetch_weights()
    weights = WeightBytes.in_gguf(Path(gguf)) if is_same_file else WeightBytes.quantized(spec, quantization)
    ceilings = []

    def measure_limit() -> Roofline:
        ceilings.append(measure_ceilings(isa, num_threads, 1 << 30, sustained=True))
        return Roofline(spec, quantization, weights, ceilings[-1])

    measure_limit()
    words = one_token_words(Tokenizer(source.checkpoint))
    race = Race(contenders, measure_limit, words, options.only, options.out / "server.log")
    for number in range(options.rounds):
        await race.run_round(is_first=number == 0)

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "version": 2,
        "model": model,
        "quantization": quantization,
        "peer": [options.llama_server, gguf],
        "machine": f"{processor[1] if processor else platform.machine()}, {num_threads} threads, {isa}",
        "ceilings": msgspec.to_builtins(ceilings),
        "scores": race.scores,
        "shares": race.shares,
        "rounds": options.rounds,
        "full_cache_peak_bytes": await race.peaks_with_a_full_cache() if options.memory else {},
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
        "--settings", nargs="*", default=PEER_SETTINGS, metavar="FLAGS", help="llama.cpp's, each quoted"
    )
    parser.add_argument("--baseline", metavar="PYTHON", help="of another Tokenmill install, to race as well")
    parser.add_argument("--memory", action="store_true", help="also measure peak memory with a full KV cache")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", choices=SCENARIOS, default=DEFAULT_SCENARIOS)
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
        if results[quantization].exists() and not set(options.only) >= set(DEFAULT_SCENARIOS):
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
