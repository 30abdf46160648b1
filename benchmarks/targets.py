"""Measures latency targets, fair shares, speculation, the caches and agents' needs over HTTP, and prints tables."""

import argparse
import asyncio
from pathlib import Path

import agents
import caches
import latency
import speculation
import tool_tasks
from trial import Trial

EXPERIMENTS = {
    "long_prompt": latency.long_prompt,
    "overload": latency.overload,
    "flood": latency.flood,
    "ngram": speculation.ngram,
    "suffix": speculation.suffix,
    "no_loss": speculation.no_loss,
    "draft_model": speculation.draft_model,
    "int8_kv": caches.int8_kv,
    "disk": caches.disk,
    "long_conversation": caches.long_conversation,
    "constraints": agents.constraints,
    "history": agents.history,
    "tool_tasks": tool_tasks.tool_tasks,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hub id or a folder")
    parser.add_argument("--llama-server", metavar="PATH", help="to stand beside long_prompt")
    parser.add_argument("--q8", metavar="GGUF", help="the model in Q8_0, for --llama-server")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--out", type=Path, default=Path("build/targets"), metavar="FOLDER")
    options = parser.parse_args()
    if bool(options.llama_server) != bool(options.q8):
        parser.error("--llama-server and --q8 go together")
    options.out.mkdir(parents=True, exist_ok=True)
    trial = Trial(options.model, options.out, [options.llama_server, "-m", options.q8] if options.q8 else None)
    for name in options.only:
        header, *rows = asyncio.run(EXPERIMENTS[name](trial))
        lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
        table = "\n".join([f"### {name}\n", lines[0], "|---" + "|--:" * (len(header) - 1) + "|", *lines[1:], ""])
        (options.out / f"{name}.md").write_text(table)
        print(table, flush=True)


if __name__ == "__main__":
    main()
