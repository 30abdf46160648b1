"""Compares the gateway's choice of replica with round-robin, and kills a real replica under load.

python benchmarks/routing.py [--only affinity|kill] [--capacity USERS]

For affinity, four simulated replicas serve the agents preset. They, its pauses and its targets all run at four times
their usual speed.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import aiohttp
from servers import TOKENMILL, serving, tokenmill

from tokenmill.telemetry.engines import parse_samples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_BYTES_A_TOKEN, REPLICAS, LOAD = 23_040, 4, 0.7
SIMULATED = ["--simulate", "--simulate-step-ms=5", "--simulate-token-ms=0.25", "--target-itl-ms=62"]
FASTER = ["--set=load.time_scale=0.25", "--set=targets.ttft.p95=1250ms", "--set=targets.tpot.p95=25ms"]
# The preset's two shared prompts, and what one conversation has added by its end, on average.
SHARED_TOKENS, OWN_TOKENS = 2 * 2000, 6 * (185 + 70)
FRONTS = {
    "Tokenmill": [*TOKENMILL, "gateway", "--store=gateway.db"],
    "Round-robin": [sys.executable, str(Path(__file__).resolve().with_name("round_robin.py"))],
}


@contextlib.contextmanager
def replicas(count: int, *flags: object) -> Iterator[list]:
    with contextlib.ExitStack() as stack:
        command = [*TOKENMILL, "serve", MODEL, "--access-log=/dev/null", *map(str, flags)]
        yield [stack.enter_context(serving(command, Path(f"replica-{n}.log"))) for n in range(count)]


def in_front(front: str, servers: list) -> contextlib.AbstractContextManager:
    return serving([*FRONTS[front], *(f"--backend={url}" for url, _ in servers)], Path("front.log"))


def bench(front: str, servers: list, *flags: object) -> dict:
    with in_front(front, servers) as (url, _):
        common = "--workload=agents", *FASTER, f"--record={time.time_ns()}.jsonl", "--json=-"
        return json.loads(tokenmill("bench", url, *common, *flags))


def affinity(capacity: float | None, rounds: int) -> None:
    if not capacity:
        with replicas(REPLICAS, *SIMULATED, "--kv-cache-memory-bytes=16GiB") as servers:
            found = bench("Tokenmill", servers, "--sweep", "--concurrency=32", "--duration=20s", "--repeats=2")
        capacity = found["capacity"]["value"]
    users = round(LOAD * capacity)
    tokens = round(SHARED_TOKENS + OWN_TOKENS * users / 3)
    print(f"Capacity with ample cache is {capacity:g} users. With {users}, and {tokens:,} tokens of cache each:")
    with replicas(REPLICAS, *SIMULATED, f"--kv-cache-memory-bytes={tokens * KV_BYTES_A_TOKEN}") as servers:
        load = f"--concurrency={users}", f"--requests={30 * users}", f"--set=load.warmup={3 * users}"
        runs = [
            {front: bench(front, servers, *load, f"--set=load.seed={n}") for front in FRONTS} for n in range(rounds)
        ]
    print("| Routing | First token p50, ms | p95 | Cache hits | Requests/s | Failed |\n|---|--:|--:|--:|--:|--:|")
    for front in FRONTS:
        own = [
            (r["ttft_ms"]["p50"], r["ttft_ms"]["p95"], r["cache_hit_share"], r["requests_per_s"])
            for r in (each[front] for each in runs)
        ]
        p50, p95, hits, rate = map(statistics.median, zip(*own, strict=True))
        failed = sum(each[front]["failed"] for each in runs)
        print(f"| {front} | {p50:.0f} | {p95:.0f} | {hits:.1%} | {rate:.1f} | {failed} |")
    ratios = [each["Tokenmill"]["ttft_ms"]["p95"] / each["Round-robin"]["ttft_ms"]["p95"] for each in runs]
    print("Our p95 over round-robin's:", *(f"{ratio:.2f}" for ratio in ratios))


async def stories(url: str, interrupt: object = None) -> tuple[list, float]:
    """Each reply's text and log probabilities, and the longest gap in any."""
    gaps, heard = [0.0], []

    async def tell(session: aiohttp.ClientSession, n: int) -> tuple[str, list]:
        body = {"messages": [{"role": "user", "content": f"Tell a long story about {n + 2} foxes."}], "stream": n < 12}
        body |= {"seed": n, "temperature": 0.8, "max_tokens": 120, "ignore_eos": True, "logprobs": True}
        choices, last = [], None
        async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as reply:
            async for line in reply.content:
                if line.startswith((b"data: {", b"{")):
                    choices += json.loads(line.removeprefix(b"data: "))["choices"]
                    gaps.append((now := time.monotonic()) - (last or now))
                    last = now
                    heard.append(n)
                    if len(heard) == 12 * 50 and callable(interrupt):
                        interrupt()
        scores = [token["logprob"] for each in choices for token in (each["logprobs"] or {}).get("content", ())]
        return "".join(each.get("delta", each.get("message"))["content"] for each in choices), scores

    async with aiohttp.ClientSession(read_bufsize=1 << 20) as session:
        return await asyncio.gather(*(tell(session, n) for n in range(16))), max(gaps)


def kill() -> None:
    # The second round would be drafted from the first, in too few events to be interrupted.
    with replicas(2, "--threads=1", "--speculate=off") as servers, in_front("Tokenmill", servers) as (url, _):
        unbroken, _ = asyncio.run(stories(url))
        victim = servers[0][1]
        broken, gap = asyncio.run(stories(url, lambda: [each.kill() for each in (*victim.children(), victim)]))
        with urllib.request.urlopen(f"{url}/metrics") as reply:
            samples = parse_samples(reply.read().decode())
    moved = {kind: sum(n for name, n in samples.items() if f'kind="{kind}"' in name) for kind in ("resumed", "replica")}
    same = sum(one == other for one, other in zip(unbroken, broken, strict=True))
    print(f"{moved['resumed']:.0f} streams were continued and {moved['replica']:.0f} requests sent again.")
    print(f"{same} of {len(broken)} replies and their scores equal the unbroken ones. The longest gap: {gap:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=("affinity", "kill"))
    parser.add_argument("--capacity", type=float, help="from an earlier run, to save its sweep")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if arguments.only != "kill":
            affinity(arguments.capacity, arguments.rounds)
        if arguments.only != "affinity":
            kill()


if __name__ == "__main__":
    main()
