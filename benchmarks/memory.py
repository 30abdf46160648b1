"""Checks `tokenmill plan`'s memory against a running server's, on real configs with random weights.

Each config of these families in a folder is cut to one round of its pattern of layers, and keeps its widths and its
vocabulary. It is served under `--load-format dummy` until the cache is full. It exits with 1 if a plan is off.

    python benchmarks/memory.py ../shared/data/configs
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from servers import TOKENMILL, peak_bytes, running

from tokenmill.checkpoint.overrides import overridden
from tokenmill.cli.flags import option_of
from tokenmill.json_config import Config
from tokenmill.lab.plan.cpu_engine import cpu_engine
from tokenmill.lab.plan.hardware import CPU
from tokenmill.lab.plan.layout import Layout
from tokenmill.lab.plan.subject import find_subject
from tokenmill.models.families import read_spec
from tokenmill.models.spec import AttentionSpec, ModelSpec
from tokenmill.settings.lab import PlanSettings

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "gemma4", "gemma4_unified")
TOLERANCE = 0.05
NUM_USERS = 16
PROMPT_TOKENS = 48
OUTPUT_TOKENS = 2
MIB = 1 << 20


def cut(config: dict[str, Any]) -> dict[str, Any]:
    """Up to and including the first layer of full attention."""
    mixers = read_spec(Config(config, "")).mixers
    is_full = [isinstance(mixer, AttentionSpec) and not mixer.sliding_window for mixer in mixers]
    return overridden(config, {"num_hidden_layers": is_full.index(True) + 1})


async def num_cached_tokens(session: aiohttp.ClientSession, prompt: list[int]) -> int:
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        usage = (await response.json())["usage"]
    return int(usage["prompt_tokens_details"]["cached_tokens"])


async def fill_cache(session: aiohttp.ClientSession, model: ModelSpec) -> None:
    """Until an early prompt has been evicted, which happens only once every block has been used."""
    generator = random.Random(0)
    sent: list[list[int]] = []
    while True:
        prompts = [generator.choices(range(model.vocab_size), k=PROMPT_TOKENS) for _ in range(NUM_USERS)]
        await asyncio.gather(*(num_cached_tokens(session, prompt) for prompt in prompts))
        sent += prompts
        if not await num_cached_tokens(session, sent.pop(0)):
            return


async def measure(path: Path, model: ModelSpec, flags: list[str]) -> tuple[int, int]:
    """The resident bytes of all the server's processes once the cache is full, and the sum of their peaks."""
    command = [*TOKENMILL, "serve", str(path), "--load-format", "dummy", *flags]
    async with running(command, path.with_suffix(".log")) as (session, server):
        await fill_cache(session, model)
        processes: list[psutil.Process] = [server, *server.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes), peak_bytes(server)


def check(path: Path, options: argparse.Namespace, folder: Path) -> bool:
    config = cut(json.loads(path.read_text()))
    model = read_spec(Config(config, f"{path}: "))
    cut_path = folder / path.name
    cut_path.write_text(json.dumps(config))
    quantization = "none" if "quantization_config" in config else options.quantization
    settings = {
        "quantization": quantization,
        "kv_cache_memory_bytes": options.cache,
        "max_model_len": 2048,
        "max_num_seqs": NUM_USERS,
    }
    flags = [word for name, value in settings.items() for word in (option_of(name), str(value))]

    # As `tokenmill plan --gpu cpu` has it. The command would first spend longer timing kernels than all the rest takes.
    layout = Layout(gpu=CPU, quantization=quantization)
    memory = cpu_engine(find_subject(str(cut_path), None), layout, PlanSettings.parse(settings)).memory
    planned = memory.weights + memory.overhead + memory.kv
    measured, peak = asyncio.run(measure(cut_path, model, flags))

    errors = [planned / each - 1 for each in (measured, peak)]
    sizes = [memory.weights, memory.kv, memory.overhead, planned, measured, peak]
    cells = [path.stem.partition("--")[2] or path.stem, model.num_layers, quantization]
    cells += [f"{size / MIB:,.0f}" for size in sizes] + [f"{error:+.1%}" for error in errors]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return max(map(abs, errors)) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", help="a glob for the configs' names")
    parser.add_argument("--quantization", default="int4", help="for configs that are not pre-quantized")
    parser.add_argument("--cache", default="256MiB")
    options = parser.parse_args()

    paths = sorted(options.folder.glob(f"{options.only}.json"))
    paths = [
        path for path in paths if json.loads(path.read_text()).get("model_type", "").removesuffix("_text") in FAMILIES
    ]
    if not paths:
        sys.exit(f"{options.folder} has no config of {', '.join(FAMILIES)}.")
    head = ["Config", "Layers", "Quantization", "Weights", "Cache", "Overhead", "Planned", "Resident", "Peak"]
    head += ["Error, resident", "Error, peak"]
    print(f"Sizes are in MiB.\n\n| {' | '.join(head)} |\n|{'---|' * len(head)}")
    with tempfile.TemporaryDirectory() as folder:
        are_within = [check(path, options, Path(folder)) for path in paths]
    if not all(are_within):
        sys.exit(f"A plan is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
