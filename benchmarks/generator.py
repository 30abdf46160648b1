"""Measures `tokenmill bench` itself: its error, its reach and its memory, and how it compares with GuideLLM.

    python benchmarks/generator.py accuracy memory
    unshare --net sh -c 'ip link set lo up; python benchmarks/generator.py events agreement --guidellm PATH'

The client has one core and the mock another. GuideLLM is run with no route out, and needs MODEL in the cache.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import huggingface_hub
import numpy as np
from servers import ONE_CORE, OTHER_CORE, TOKENMILL, running

from tokenmill.telemetry.engines import parse_samples

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")
# A process starts with its parent's peak memory, so the parent must be small.
WATCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:], stdout=2)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def url_of(session: aiohttp.ClientSession) -> str:
    return str(session._base_url).rstrip("/")


@contextlib.asynccontextmanager
async def mock(folder: Path, first_ms: float, gap_ms: float) -> AsyncIterator[aiohttp.ClientSession]:
    script = [sys.executable, str(Path(__file__).with_name("timed_mock.py"))]
    command = [*OTHER_CORE, *script, f"--first-ms={first_ms}", f"--gap-ms={gap_ms}"]
    async with running(command, folder / "mock.log") as (session, _):
        yield session


def run(command: list[object], folder: Path, environment: dict[str, str] | None = None) -> float:
    """Returns the peak memory, in MiB."""
    with (log := folder / "client.log").open("wb") as output:
        watched = [sys.executable, "-c", WATCHER, *map(str, command)]
        done = subprocess.run(watched, env=environment, stdout=subprocess.PIPE, stderr=output)
    if done.returncode:
        sys.exit(log.read_text()[-2000:])
    return int(done.stdout) / 1024


def bench(url: str, folder: Path, flags: str, pin: list[str] = ONE_CORE) -> dict:
    record, result = folder / "run.jsonl", folder / "run.json"
    record.unlink(missing_ok=True)
    peak = run([*pin, *TOKENMILL, "bench", url, *flags.split(), "--record", record, "--json", result], folder)
    found = json.loads(result.read_text()) | {"peak_mib": peak}
    if found["failed"]:
        sys.exit(f"Requests failed: {found['failures']}")
    return found


def guidellm(program: str, url: str, folder: Path, shape: tuple[int, int, int, int], pin: list[str], seed: int) -> dict:
    users, requests, prompt, output = shape
    tokenizer = huggingface_hub.snapshot_download(MODEL, allow_patterns="tokenizer*", local_files_only=True)
    result = folder / "guidellm.json"
    options = {
        "backend": f"kind=openai_http,target={url}",
        "profile": f"kind=concurrent,streams={users}",
        "constraint": f"kind=max_requests,count={requests}",
        "tokenizer": f"kind=huggingface_auto,model={tokenizer}",
        "data": f"kind=synthetic_text,prompt_tokens={prompt},output_tokens={output}",
        "seed": f"kind=static,value={seed}",
        "output": f"kind=json,path={result}",
    }
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(folder), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    run([*pin, program, "run", *flags, "--disable-console"], folder, environment)
    return json.loads(result.read_text())["benchmarks"][0]["metrics"]


async def accuracy(folder: Path, _: argparse.Namespace) -> None:
    print("| Load | Streams | Events/s | Core | First token | Time a token | End to end | Requests | Percentiles |")
    for label, first, gap, flags in (
        ("1 user", 100, 10, "--concurrency 1 --requests 40 --output-tokens 20"),
        ("32 users", 100, 10, "--concurrency 32 --requests 640 --output-tokens 20-60"),
        ("50 requests/s, Poisson", 100, 10, "--rate 50 --requests 500 --output-tokens 20-60"),
        ("1,000 users, 20 tokens/s", 500, 50, "--concurrency 1000 --requests 4000 --output-tokens 100-300"),
        ("1,000 users, 50 tokens/s", 500, 20, "--concurrency 1000 --requests 4000 --output-tokens 200-600"),
    ):
        async with mock(folder, first, gap) as session:
            found = bench(url_of(session), folder, flags)
            truth = await (await session.get("/truth")).json()
        rows = [
            row for row in map(json.loads, (folder / "run.jsonl").read_text().splitlines()) if row["row"] == "request"
        ]
        real = np.array([[truth["requests"][row["request_id"]][name] for name in LATENCIES] for row in rows])
        errors = np.abs(np.array([[row[name] for name in LATENCIES] for row in rows]) - real)
        cells = [f"{np.median(column):.2f}, {np.quantile(column, 0.99):.2f}" for column in errors.T]
        within = (errors <= 2 + 0.02 * real).all(axis=1).mean()
        exact = np.quantile(real, [0.5, 0.9, 0.95, 0.99], axis=0, method="inverted_cdf")
        told = np.array([[found[name][each] for name in LATENCIES] for each in ("p50", "p90", "p95", "p99")])
        close = np.abs(told - exact) <= 2 + 0.02 * exact
        busy = f"{found['client']['cpu_share']:.0%}{', limited' * found['client_limited']}"
        load = f"{label} | {truth['peak']:,} | {found['output_tokens_per_s']:,.0f} | {busy}"
        print(f"| {load} | {' | '.join(cells)} | {within:.1%} | {close.sum()} of {close.size} |")
    print("Errors are each request's against the mock's own clock: the median and p99, in ms.")
    print("The last two columns count what is within 2 ms + 2%.")


async def memory(folder: Path, _: argparse.Namespace) -> None:
    for rows in (10_000, 100_000, 1_000_000):
        with (trace := folder / "trace.jsonl").open("w") as file:
            for row in range(rows):
                entry = {"timestamp": row, "input_length": 600, "output_length": 1, "hash_ids": [row % 97, 100 + row]}
                print(json.dumps(entry), file=file)
        async with mock(folder, 0, 0) as session:
            began = time.monotonic()
            found = bench(url_of(session), folder, f"--trace {trace} --time-scale 0.2 --max-concurrency 64")
            spent = time.monotonic() - began
        print(f"{found['succeeded']:,} rows: peak {found['peak_mib']:.0f} MiB, ", end="")
        print(f"{found['requests_per_s']:,.0f} requests/s, {spent - found['duration_s']:.1f} s before and after")


async def events(folder: Path, options: argparse.Namespace) -> None:
    """The mock writes as fast as it can. GuideLLM has worker processes, so it is also tried on every core."""
    best: dict[str, list[float]] = {"Tokenmill": [], "GuideLLM, one core": [], "GuideLLM, every core": []}
    for seed in range(options.rounds):
        rates: dict[str, list[float]] = {name: [] for name in best}
        for users in (16, 128):
            async with mock(folder, 0, 0) as session:
                flags = f"--concurrency {users} --requests 1024 --input-tokens 16 --output-tokens 1000"
                rates["Tokenmill"].append(bench(url_of(session), folder, flags)["output_tokens_per_s"])
                for name, pin in (("GuideLLM, one core", ONE_CORE), ("GuideLLM, every core", [])):
                    found = guidellm(options.guidellm, url_of(session), folder, (users, 512, 16, 1000), pin, seed)
                    rates[name].append(found["output_tokens_per_second"]["successful"]["mean"])
        for name, each in rates.items():
            best[name].append(max(each))
    for name, each in best.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(best["Tokenmill"], each, strict=True))
        print(f"{name}: {statistics.median(each):,.0f}/s ({min(each):,.0f} to {max(each):,.0f}); ours is {ratio:.2f}x")


async def first_tokens(session: aiohttp.ClientSession) -> np.ndarray:
    """The sum in ms and the count of the server's own times to the first token."""
    samples = parse_samples(await (await session.get("/metrics")).text())
    total, count = (
        sum(value for name, value in samples.items() if name.startswith(f"vllm:time_to_first_token_seconds_{part}"))
        for part in ("sum", "count")
    )
    return np.array([1000 * total, count])


async def agreement(folder: Path, options: argparse.Namespace) -> None:
    """Closed loops of 4 users, in turn, on one real server."""
    names = {"ttft_ms": "time_to_first_token_ms", "tpot_ms": "inter_token_latency_ms", "e2e_ms": "request_latency"}
    figures: dict[str, list[tuple[float, float]]] = {}
    command = [*TOKENMILL, "serve", MODEL, "--speculate", "off", *["--simulate"] * options.simulate]
    async with running(command, folder / "server.log") as (session, _):
        bench(url_of(session), folder, "--requests 4", [])
        for seed in range(options.rounds):
            before = await first_tokens(session)
            theirs = guidellm(options.guidellm, url_of(session), folder, (4, 32, 128, 64), [], seed)
            between = await first_tokens(session)
            # GuideLLM's length leaves out the chat template, and ours includes it.
            prompt = round(theirs["prompt_token_count"]["successful"]["mean"])
            ours = bench(url_of(session), folder, f"--concurrency 4 --requests 32 --input-tokens {prompt}", [])
            told = [np.divide(*part) for part in (await first_tokens(session) - between, between - before)]
            figures.setdefault("ttft_ms mean, by the server", []).append((told[0], told[1]))
            for own, other in names.items():
                found, scale = theirs[other]["successful"], 1000 if own == "e2e_ms" else 1
                for name, value in (
                    ("mean", found["mean"]),
                    ("p50", found["median"]),
                    ("p95", found["percentiles"]["p95"]),
                ):
                    figures.setdefault(f"{own} {name}", []).append((ours[own][name], value * scale))
            rate = theirs["output_tokens_per_second"]["successful"]["mean"]
            figures.setdefault("output tokens/s", []).append((ours["output_tokens_per_s"], rate))
    print("| | Tokenmill | GuideLLM |")
    for name, pairs in figures.items():
        cells = [
            f"{statistics.median(side):,.1f} ({min(side):,.1f} to {max(side):,.1f})"
            for side in zip(*pairs, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parts = {part.__name__: part for part in (accuracy, memory, events, agreement)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--guidellm", default="guidellm", help="Its program, in an environment of its own.")
    parser.add_argument("--simulate", action="store_true", help="For agreement, a server that leaves the cores free.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(parts[name](Path(folder), options))


if __name__ == "__main__":
    main()
