"""Measures what the gateway adds to a request, beside other gateways, and what its open streams take.

    unshare --net sh -c 'ip link set lo up; python benchmarks/gateway.py --vllm-router PATH --litellm PATH'

Each gateway has one core, and wrk and the mock share another. The peers are run with no route out.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import aiohttp
import psutil
import yaml
from servers import ONE_CORE, OTHER_CORE, TOKENMILL, peak_bytes, serving, tokenmill

CHAT, MASTER_KEY = "/v1/chat/completions", "sk-benchmark"
SENTENCE = 'def parse(line):\n    return line.split("=")  # a setting and its value\n'
BODIES = {
    "small": [{"role": "user", "content": "Say hello."}],
    "250 KB": [{"role": ("user", "assistant")[n % 2], "content": f"{n} {SENTENCE * 32}"} for n in range(101)],
}
UNITS = {"us": 0.001, "ms": 1, "s": 1000}


def wrk(url: str, key: str, messages: list, connections: int, seconds: int) -> tuple[float, float]:
    """Requests a second, and the median in milliseconds."""
    Path("body.json").write_text(json.dumps({"model": "mock", "messages": messages, "max_tokens": 8}))
    Path("post.lua").write_text('wrk.method = "POST"\nwrk.body = io.open("body.json"):read("*a")')
    headers = "-H", "Content-Type: application/json", "-H", f"Authorization: Bearer {key}"
    command = [*OTHER_CORE, "wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", "--latency", *headers]
    said = subprocess.run([*command, "-s", "post.lua", url + CHAT], capture_output=True, text=True, check=True).stdout
    if "Non-2xx" in said or "Socket errors" in said:
        sys.exit(f"Requests to {url} failed:\n{said}")
    median, unit = re.search(r"50%\s+([\d.]+)(\w+)", said).groups()
    return float(re.search(r"Requests/sec:\s+([\d.]+)", said)[1]), float(median) * UNITS[unit]


@contextlib.contextmanager
def ours(mocks: list[str]) -> Iterator[tuple[str, str, psutil.Process]]:
    """With a key, usage records, prices and limits that are counted but never reached."""
    limits = {"requests_per_minute": 10**8, "tokens_per_minute": 10**12, "concurrency": 10**4, "monthly_budget": 10**9}
    deployment = {"endpoints": mocks, "prices": {"input": 1, "output": 2}}
    fleet = {"deployments": {"mock": deployment}, "callers": {"default": limits}, "gateway": {"store": "gateway.db"}}
    Path("fleet.yaml").write_text(yaml.safe_dump(fleet))
    key = tokenmill("keys", "create", "benchmark", "--config", "fleet.yaml").strip()
    with serving([*ONE_CORE, *TOKENMILL, "gateway", "--config", "fleet.yaml"], Path("gateway.log")) as (url, process):
        yield url, key, process


@contextlib.contextmanager
def router(program: str, mocks: list[str]) -> Iterator[tuple[str, str]]:
    command = [*ONE_CORE, program, "--host", "127.0.0.1", "--log-level", "warning", "--worker-urls", *mocks]
    with serving(command, Path("router.log")) as (url, _):
        yield url, "none"


@contextlib.contextmanager
def litellm(program: str, mocks: list[str]) -> Iterator[tuple[str, str]]:
    models = [{"model": "openai/mock", "api_base": f"{each}/v1", "api_key": "none"} for each in mocks]
    config = {"model_list": [{"model_name": "mock", "litellm_params": each} for each in models]}
    Path("litellm.yaml").write_text(yaml.safe_dump(config | {"general_settings": {"master_key": MASTER_KEY}}))
    quiet = "env", "LITELLM_LOCAL_MODEL_COST_MAP=True", "LITELLM_LOG=ERROR", "LITELLM_MODE=PRODUCTION"
    command = [*ONE_CORE, *quiet, program, "--config", "litellm.yaml", "--host", "127.0.0.1"]
    with serving(command, Path("litellm.log"), "/health/liveliness") as (url, _):
        yield url, MASTER_KEY


def overhead(mocks: list[str], arguments: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        fronts = {"Direct": (mocks[0], "none"), "Tokenmill": stack.enter_context(ours(mocks))[:2]}
        if arguments.vllm_router:
            fronts["vllm-router"] = stack.enter_context(router(arguments.vllm_router, mocks))
        if arguments.litellm:
            fronts["LiteLLM"] = stack.enter_context(litellm(arguments.litellm, mocks))
        print("| Body | Gateway | Requests/s | Ours over it | Added at p50, ms |\n|---|---|--:|--:|--:|")
        for size, messages in BODIES.items():
            for front in fronts.values():
                wrk(*front, messages, 2, 1)
            rounds = [
                {name: [wrk(*front, messages, n, arguments.seconds) for n in (1, 32)] for name, front in fronts.items()}
                for _ in range(arguments.rounds)
            ]
            for name in fronts:
                rate = statistics.median(each[name][1][0] for each in rounds)
                ratio = statistics.median(each["Tokenmill"][1][0] / each[name][1][0] for each in rounds)
                added = statistics.median(each[name][0][1] - each["Direct"][0][1] for each in rounds)
                print(f"| {size} | {name} | {rate:,.0f} | {ratio:.2f} | {added:.2f} |", flush=True)


async def streams(url: str, key: str, count: int, word: str, while_open: float | None = None) -> float:
    """Events a second, over all."""
    body = {"model": "mock", "messages": [{"role": "user", "content": f"{word} {SENTENCE * 50}"}], "stream": True}
    options = {"headers": {"Authorization": f"Bearer {key}"}, "connector": aiohttp.TCPConnector(limit=0)}

    async def read(session: aiohttp.ClientSession) -> int:
        async with session.post(url + CHAT, json=body, raise_for_status=True) as reply:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(while_open):
                    return (await reply.read()).count(b" word")
            return 0

    async with aiohttp.ClientSession(**options) as session:
        began = time.monotonic()
        events = await asyncio.gather(*(read(session) for _ in range(count)))
        if while_open and any(events):
            sys.exit("A stream that should have stayed open ended.")
        return sum(events) / (time.monotonic() - began)


def open_streams(mocks: list[str], rounds: int) -> None:
    with ours(mocks) as (url, key, process):
        rates = [[asyncio.run(streams(each, key, 300, "@slow")) for each in (url, mocks[0])] for _ in range(rounds)]
        print(f"\n300 streams, a token each 50 ms: {statistics.median(a / b for a, b in rates):.1%} of direct")
        asyncio.run(streams(url, key, 2000, "@hold", 10))
        print(f"2,000 open streams: {peak_bytes(process) / 1e6:.0f} MB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm-router", type=os.path.abspath)
    parser.add_argument("--litellm", type=os.path.abspath)
    parser.add_argument("--replicas", type=int, default=2, help="with several, prompts are hashed for affinity")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=4)
    parser.add_argument("--only", choices=("overhead", "streams"))
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    mock = [*OTHER_CORE, sys.executable, str(Path(__file__).resolve().with_name("instant_mock.py"))]
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.ExitStack() as stack:
        mocks = [stack.enter_context(serving(mock, Path("mock.log")))[0] for _ in range(arguments.replicas)]
        if arguments.only != "streams":
            overhead(mocks, arguments)
        if arguments.only != "overhead":
            open_streams(mocks, arguments.rounds)


if __name__ == "__main__":
    main()
