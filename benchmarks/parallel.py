"""Measures what lies beyond one engine, with one core for each engine or stage.

python benchmarks/parallel.py [--only pipeline|memory|roles|transfer] [--model ID]
"""

import argparse
import asyncio
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from statistics import median

import psutil
import yaml
from scenarios import Load, one_token_words
from servers import CORES, OTHER_CORE, TOKENMILL, running, serving, tokenmill

from tokenmill.checkpoint.source import Source
from tokenmill.protocol import handoff
from tokenmill.telemetry.engines import parse_samples
from tokenmill.text.tokenizer import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ONE_THREAD = ["--threads=1", "--speculate=off", "--access-log=/dev/null"]
ROOMY, FOUR_PROMPTS = ["--kv-cache-memory-bytes=1536MiB"], ["--max-model-len=2048", "--max-num-seqs=2"]
LAYOUTS = {"TP 2": "-tp 2", "PP 2": "-pp 2 --backend torch", "TP 2 x PP 2": "-tp 2 -pp 2"}
MIXED = {
    "traffic": {
        "tenants": [
            {"name": "short", "weight": 4, "input_tokens": "32-96", "output_tokens": "96-160"},
            {"name": "long", "weight": 1, "input_tokens": "1000-2000", "output_tokens": "32-64"},
        ]
    },
    "targets": {"ttft": {"p95": "10s"}, "tpot": {"p95": "50ms"}},
}
SEND = """import socket, sys
data, link = bytes(1 << 20), socket.create_connection(("127.0.0.1", int(sys.argv[1])))
for _ in range(1024): link.sendall(data)"""


def pin(server: psutil.Process, cores: list[int]) -> None:
    """Whatever computes gets a core each. HTTP and the load generator run wherever there is time."""
    [engine] = server.children()
    for process, core in zip(engine.children() or [engine], cores, strict=False):
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {core})


def post(url: str, body: dict, headers: dict | None = None) -> dict:
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers or {})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def metric(url: str, name: str) -> list[float]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        samples = parse_samples(response.read().decode())
    return [value for series, value in samples.items() if series.partition("{")[0] == name]


async def pipeline(model: str, rounds: int) -> None:
    words, rates = one_token_words(Tokenizer(Source(model, None).checkpoint)), {}
    async with contextlib.AsyncExitStack() as stack:
        loads = {}
        for stages in (1, 2):
            command = [*TOKENMILL, "serve", model, *ONE_THREAD, *ROOMY, "-pp", str(stages)]
            session, server = await stack.enter_async_context(running(command, Path(f"{stages}.log")))
            pin(server, CORES)
            loads[stages] = Load(session, words, 0)
        for users, stages in ((16, 1), (16, 2), (8, 1), (1, 1), (1, 2)) * rounds:
            timings = await asyncio.gather(*(loads[stages].send(loads[stages].prompt(128), 128) for _ in range(users)))
            rates.setdefault((users, stages), []).append(users * 128 / max(each.to_last_token for each in timings))
    # A stage runs half of the layers for each of two batches of 8, which is the work of one core with 8 users.
    bounds = {16: 2 * median(b / a for a, b in zip(rates[16, 1], rates[8, 1], strict=True)), 1: 1}
    for users in (16, 1):
        one, two = rates[users, 1], rates[users, 2]
        ratio = median(b / a for a, b in zip(one, two, strict=True))
        cells = f"{median(one):.1f} | {median(two):.1f} | {ratio:.2f}x | {bounds[users]:.2f}x"
        print(f"| {Path(model).name} | {users} | {cells} |")


def memory(model: str, layouts: dict[str, str]) -> None:
    sizes, whole = ["--max-model-len=256", "--max-num-batched-tokens=16", "--kv-cache-memory-bytes=64MiB"], None
    for name, flags in layouts.items():
        with serving([*TOKENMILL, "serve", model, *sizes, *flags.split()], Path("log")) as (url, server):
            text = post(url, {"prompt": "The capital of France is", "max_tokens": 2, "temperature": 0})["choices"][0]
            weights = metric(url, "tokenmill:rank_weight_bytes")
            ranks = sorted(server.children()[0].children(), key=lambda each: each.cmdline()[-2])
            resident = ", ".join(f"{each.memory_info().rss >> 20:,}" for each in ranks)
        whole = whole or sum(weights)
        shares = ", ".join(f"{each / whole:.0%}" for each in weights)
        print(f"| {Path(model).name} | {name} | {whole / 2**20:,.0f} | {shares} | {resident} | {text['text']!r} |")


def pair(stack: contextlib.ExitStack, model: str, split: bool, sizes: list[str] = ROOMY) -> list[str]:
    urls = []
    for role, core in zip(("prefill", "decode"), CORES, strict=False):
        command = [*TOKENMILL, "serve", model, *ONE_THREAD, *sizes, *[f"--role={role}"] * split]
        url, server = stack.enter_context(serving(command, Path(f"{role}-{split}.log")))
        pin(server, [core])
        urls.append(url)
    return urls


def roles(model: str, rates: list[float], rounds: int, seconds: int) -> None:
    Path("mixed.yaml").write_text(yaml.safe_dump(MIXED))
    with contextlib.ExitStack() as stack:
        (prefill, decode), plain = pair(stack, model, True), pair(stack, model, False)
        fleets = {
            "Prefill + decode": {"p": {"endpoints": prefill}, "d": {"endpoints": decode, "prefill": "p"}},
            "Two replicas": {"both": {"endpoints": plain}},
        }
        fronts = {}
        for number, (name, deployments) in enumerate(fleets.items()):
            fleet = {"deployments": deployments, "gateway": {"store": f"{number}.db"}}
            Path(f"{number}.yaml").write_text(yaml.safe_dump(fleet))
            command = [*TOKENMILL, "gateway", f"--config={number}.yaml"]
            fronts[name], _ = stack.enter_context(serving(command, Path(f"{number}.log")))
        for rate in rates:
            runs = {name: [] for name in fronts}
            for seed in range(rounds):
                for name, url in fronts.items():
                    load = f"--rate={rate}", f"--requests={round(rate * seconds)}", f"--set=load.seed={seed}"
                    kept = f"--record={time.time_ns()}.jsonl", "--json=-"
                    runs[name].append(
                        json.loads(tokenmill("bench", url, "--workload=mixed.yaml", *load, *kept, fails=(3,)))
                    )
            for name, own in runs.items():
                figures = [
                    (r["gap_ms"]["p99"], r["tpot_ms"]["p95"], r["ttft_ms"]["p95"], r["goodput_per_s"], r["good_share"])
                    for r in own
                ]
                cells = map(format, map(median, zip(*figures, strict=True)), (".0f", ".0f", ",.0f", ".2f", ".0%"))
                print(f"| {rate:g} | {name} | {' | '.join(cells)} | {sum(r['failed'] for r in own)} |", flush=True)


def loopback() -> float:
    """One stream from one core to another, of a buffer that stays in cache."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = subprocess.Popen([*OTHER_CORE, sys.executable, "-c", SEND, str(listener.getsockname()[1])])
        link, buffer, size = listener.accept()[0], bytearray(1 << 20), 0
        with link:
            os.sched_setaffinity(0, CORES[:1])
            started = time.perf_counter()
            while count := link.recv_into(buffer):
                size += count
            seconds = time.perf_counter() - started
        os.sched_setaffinity(0, CORES)
        sender.wait()
    return size / seconds


def transfer(model: str, rounds: int) -> None:
    words, rows = one_token_words(Tokenizer(Source(model, None).checkpoint)), []
    with contextlib.ExitStack() as stack:
        prefill, decode = pair(stack, model, True, FOUR_PROMPTS)
        for seed in range(5 + rounds):
            body = {"prompt": Load(None, words, seed).prompt(1024), "max_tokens": 2, "ignore_eos": True}
            handed = post(prefill, body, {handoff.HEADER: handoff.VERSION})
            before, reply = loopback(), post(decode, body | handed)
            with urllib.request.urlopen(f"{decode}/v1/requests/{reply['id']}") as response:
                found = json.load(response)
            if found["transfer"]["outcome"] != "pulled":
                sys.exit(found["summary"])
            size, ms, limit = found["transfer"]["bytes"], found["phases_ms"]["transfer"], (before + loopback()) / 2
            rows.append((size / 2**20, ms, size / ms / 1e6, limit / 1e9, 1000 * size / ms / limit))
    # The system maps a page when it is first written, so a cache's first filling is another case.
    for name, own in (("First filling", rows[:3]), ("After that", rows[5:])):
        cells = map(format, map(median, zip(*own, strict=True)), (".0f", ".0f", ".2f", ".2f", ".0%"))
        print(f"| {Path(model).name} | {name} | {' | '.join(cells)} |")


def heading(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["pipeline", "memory", "roles", "transfer"])
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.5, 0.8])
    parser.add_argument("--seconds", type=int, default=60)
    options = parser.parse_args()
    os.environ["TOKENMILL_KV_TRANSFER_KEY"] = secrets.token_hex(16)
    models = [options.model] if options.model else [SMOL.format("360M"), SMOL.format("1.7B")]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if options.only in (None, "pipeline"):
            heading("Model", "Users", "One core, tokens/s", "Two stages", "Ratio", "Bound")
            for model in models:
                asyncio.run(pipeline(model, options.rounds))
        if options.only in (None, "memory"):
            heading("Model", "Layout", "Weights, MiB", "Each rank's share", "Resident, MiB", "Answer")
            memory(SMOL.format("1.7B"), LAYOUTS)
            memory(GRANITE, {"EP 2": "-tp 2 --enable-expert-parallel"} | LAYOUTS)
        if options.only in (None, "transfer"):
            heading("Model", "Cache", "KV, MiB", "Transfer, ms", "GB/s", "Loopback, GB/s", "Share")
            for model in models:
                transfer(model, 2 * options.rounds + 1)
        if options.only in (None, "roles"):
            heading("Rate", "Layout", "Gap p99, ms", "TPOT p95", "TTFT p95", "Goodput/s", "Good", "Failed")
            roles(options.model or SMOL.format("135M"), options.rates, options.rounds, options.seconds)


if __name__ == "__main__":
    main()
